"""Stands in for `vllm serve`: it has a worker process, and passes requests on to a `FakeVllm` in the test's process.

It imports no torch, so it starts at once. It records how it was started in a JSON file.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("record", type=Path)
parser.add_argument("--port", type=int)
parser.add_argument("--forward-to", type=int)
parser.add_argument("--fault", choices=["dies-at-start", "never-answers", "dies-while-sampling", "stuck-worker"])
flags, _ = parser.parse_known_args()


def die():
    print("(Worker) torch.OutOfMemoryError: CUDA out of memory", *["(APIServer) a traceback"] * 40, sep="\n")
    print("RuntimeError: Engine core initialization failed", flush=True)
    os._exit(3)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if flags.fault == "dies-while-sampling" and b"stop_token_ids" in body:
            die()
        status, reply = 200, b""
        if self.path != "/health":
            fake = HTTPConnection("127.0.0.1", flags.forward_to)
            fake.request(self.command, self.path, body)
            response = fake.getresponse()
            status, reply = response.status, response.read()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST


if flags.fault == "stuck-worker":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the worker inherits this, so only SIGKILL ends it
worker = subprocess.Popen(["sleep", "600"])
signal.signal(signal.SIGTERM, signal.SIG_DFL)
started = {"arguments": sys.argv[2:], "environment": dict(os.environ), "pids": [os.getppid(), os.getpid(), worker.pid]}
with flags.record.open("a") as record:
    print(json.dumps(started), file=record)
if flags.fault == "dies-at-start":
    die()
if flags.fault == "never-answers":
    time.sleep(600)
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", flags.port), Handler).serve_forever()
