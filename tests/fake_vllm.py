"""vLLM's routes for rollouts around a transformers model, with faults that a real server will not have on demand."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import torch
from transformers import AutoModelForCausalLM

from rewardhub.rollout.builtin import LocalSampler
from rewardhub.rollout.settings import SamplingSettings


class FakeVllm(HTTPServer):
    request_queue_size = 128

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.model = (
            f"http://127.0.0.1:{self.server_port}",
            AutoModelForCausalLM.from_pretrained(model).eval(),
        )
        self.paths, self._seeds = [], count()
        self.window, self.dev_mode, self.reloads, self.raw_logprobs = 4096, True, True, False
        self.spoil, self.refused_resets = lambda choices: choices, 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        self.paths.append(path)
        if path == "/v1/models":
            return {"data": [{"id": "fake", "max_model_len": self.window}]}
        if path == "/v1/completions":
            return {"choices": self._choices(**request)}
        if path == "/collective_rpc" and self.reloads:
            self.model = AutoModelForCausalLM.from_pretrained(request["kwargs"]["weights_path"]).eval()
        if path == "/reset_prefix_cache":
            return {"success": self.paths.count(path) > self.refused_resets}
        return {} if self.dev_mode else None

    @torch.no_grad()
    def _logprobs(self, ids, temperature):
        logits = self.model(torch.tensor([ids])).logits[0]
        return (logits if self.raw_logprobs or not temperature else logits / temperature).log_softmax(1)

    def _choices(self, prompt, max_tokens, temperature, n=1, seed=None, stop_token_ids=None, **_):
        if stop_token_ids is None:  # one of the checks
            rows = self._logprobs(prompt, temperature) + 1e-7 * len(self.paths)  # as a GPU's rounding varies
            places = [{token: {"logprob": row[token].item()}} for token, row in zip(prompt[1:], rows, strict=False)]
            return [{"prompt_logprobs": [None, *places], "logprobs": {"top_logprobs": [{"": rows[-1].max().item()}]}}]
        settings = SamplingSettings.model_construct(group_size=n, max_tokens=max_tokens, temperature=temperature)
        seed = next(self._seeds) if seed is None else seed
        [(_, samples)] = LocalSampler(self.model, stop_token_ids).sample_groups([prompt], settings, seed)
        choices = []
        for index, sample in enumerate(samples):
            ids, rows = sample.response, self._logprobs(prompt + sample.response, temperature)[len(prompt) - 1 :]
            logprobs = {"token_logprobs": rows[range(len(ids)), ids].tolist()}
            choices.append({"index": index, "token_ids": ids, "logprobs": logprobs, "finish_reason": "abort"})
        return self.spoil(choices)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        reply = self.server.answer(self.path, request)
        self.send_response(404 if reply is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
