"""Follows each page of the manual in an empty folder. docs/contributing.md has the conventions."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT
from typer.main import get_command

from rewardhub.cli import app
from rewardhub.rollout.vllm.server import free_port
from rewardhub.server.config import ServerConfig

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|test adds): ([^\n]+) -->\n)?^ *```(\w+)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def lines_of(script):
    """Each command, and its words. A quoted text may run over lines."""
    command = ""
    for line in script.replace("\\\n", "").splitlines():
        command += line
        if command.count("'") % 2 == 0:
            yield command, shlex.split(command, comments=True)
            command = ""


def check_words(words):
    for word in words:
        assert not word.startswith(("trainers/", "serving/")) or Path(word).exists()
    if "rewardhub" in words:
        name, *arguments = (word for word in words[words.index("rewardhub") + 1 :] if word != "&")
        get_command(app).commands[name].make_context(name, arguments)


class Reader:
    """Types a page's commands. Ours run in this process, which has imported torch already."""

    def __init__(self, cli, monkeypatch, servers):
        self.cli, self.monkeypatch, self.servers, self.names = cli, monkeypatch, servers, {}
        self.ports = {"50051": str(free_port()), "8080": str(free_port())}

    def follow(self, language, text, added):
        for documented, free in self.ports.items():
            text = text.replace(documented, free)
        if saved := re.match(r"# (\w+\.(?:py|toml))\n", text):
            Path(saved[1]).write_text(text)
        elif language == "python":
            exec(text, self.names)
        elif language == "sh":
            for line, words in lines_of(text):
                self.type(line, words, added)

    def type(self, line, words, added):
        match words:
            case ["export", "PYTHONPATH=."]:
                self.monkeypatch.syspath_prepend(Path.cwd())
            case ["rewardhub", "serve", *flags, "&"]:
                command = "rewardhub", "serve", *flags, "--port", self.ports["50051"]
                server = self.servers.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
                self.servers.callback(server.terminate)
                assert any(", tfidf on 127.0.0.1" in logged for logged in server.stderr)
            case ["rewardhub", *arguments, ">", file]:
                Path(file).write_text(self.cli(*arguments, *added))
            case ["rewardhub", *arguments]:
                assert self.cli(*arguments, *added)
            case [program, *_] if program != "grpcurl" or shutil.which(program):
                subprocess.run(["bash", "-c", line], check=True, timeout=60)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_and_snippets_work(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("CI", "1")  # stops TRL's telemetry
    written = (ROOT / page).read_text()
    if "rewardhub recipes " not in written:
        cli("recipes")
    with ExitStack() as servers:
        reader = Reader(cli, monkeypatch, servers)
        for marker, remark, language, text in BLOCK.findall(written):
            text = textwrap.dedent(text)
            if language == "json":
                assert json.loads(text)
            if language == "toml" and "scorers" in (tables := tomllib.loads(text)):
                assert ServerConfig(**tables).scorers
            if marker == "not run":
                for _, words in lines_of(text):
                    check_words(words)
            else:
                reader.follow(language, text, remark.split())


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def test_pages_followed_in_one_folder_do_not_write_to_the_same_place():
    typed = ("".join(b[3] for b in BLOCK.findall((ROOT / page).read_text()) if b[0] != "not run") for page in PAGES)
    outs = [out for text in typed for out in set(re.findall(r"--out (\S+)", text))]
    assert sorted(outs) == sorted(set(outs))


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []
