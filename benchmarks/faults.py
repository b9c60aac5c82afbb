"""Injects faults, and counts those after which the result is the undisturbed one."""

import asyncio
import json
import random
import signal
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count, product
from pathlib import Path
from tempfile import mkdtemp

import psutil

from benchmarks.commands import serving, started, status_of
from benchmarks.workload import Workload
from rewardhub import Abstention, AsyncClient, Group, Rollout
from rewardhub.plumbing.output import write_json_lines
from rewardhub.rollout.vllm.server import free_port
from rewardhub.server import connect
from rewardhub.server.config import ServerConfig
from tests.fake_endpoint import CUT, HANG, FakeEndpoint, verdict

_JUDGE_FAULTS = [
    *((429, "slow down"), (500, "broken"), (503, "busy"), CUT, HANG),
    *({"message": {"content": None}}, verdict()[:-9], f"<think>{verdict()}"),
]


class Trainer:
    """A small run of `train` or `train-prm`, and what it leaves when nothing disturbs it."""

    def __init__(self, command: str, model: str, folder: Path, *settings: str) -> None:
        self._folder = Path(mkdtemp(dir=folder))
        self.log, data, recipe = self._folder / "log", self._folder / "data.jsonl", self._folder / "recipe.toml"
        rows = ({"prompt": f"{n} + 1", "completions": ["1", "2"], "labels": [True, n % 2 == 0]} for n in range(9))
        write_json_lines(data, rows)
        if command == "train":
            recipe.write_text(f"""
                policy.model = {json.dumps(model)}
                data.train = {json.dumps(str(data))}
                sampling = {{ problems = 2, group_size = 4, max_tokens = 12 }}
                reward = {{ scorer = "tfidf", verifier = "none" }}
                train = {{ steps = 3, learning_rate = 1e-3, save_every = 1 }}
                eval.problems = 0
            """)
            self._words, self._weights = [command, recipe], "final/model.safetensors"
        else:
            recipe.write_text("pack_tokens = 0\npacks_per_update = 2\nsave_every = 1\nlearning_rate = 0.01")
            self._words, self._weights = [command, data, "--base", model, "--config", recipe], "model.safetensors"
        self._words += [f"--set={setting}" for setting in settings]
        if status_of(self.words(out := self.new_folder()), self.log):
            raise SystemExit(self.log.read_text())
        self._expected = self._result(out)

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self._folder)) / "run"

    def words(self, out: Path) -> list[object]:
        return [*self._words, "--out", out, "--resume"]

    def is_undisturbed(self, out: Path) -> bool:
        return self._result(out) == self._expected

    def recovers(self, out: Path) -> bool:
        return status_of(self.words(out), self.log) == 0 and self.is_undisturbed(out)

    def _result(self, out: Path) -> tuple[bytes, list[float]]:
        losses = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
        return (out / self._weights).read_bytes(), losses


def kills_at_changes(trainer: Trainer, changes: Iterable[int], once: str = "") -> Iterator[bool]:
    """Before each of these changes to the run's folder, until the run has no more."""
    for change in changes:
        if status_of(trainer.words(out := trainer.new_folder()), trainer.log, die_at_change=change, once=once) == 0:
            return
        yield trainer.recovers(out)


def kills_at_random(trainer: Trainer, times: int) -> Iterator[bool]:
    rng, began = random.Random(0), time.monotonic()
    status_of(trainer.words(trainer.new_folder()), trainer.log)
    seconds = time.monotonic() - began
    for _ in range(times):
        out = trainer.new_folder()
        if status_of(trainer.words(out), trainer.log, rng.uniform(0.3, 0.9) * seconds) == -signal.SIGKILL:
            yield trainer.recovers(out)


def full_disks(trainer: Trainer, sizes: Iterable[int]) -> Iterator[bool]:
    """Each strikes a run that has been killed half way, and so has a state to lose."""
    for size in sizes:
        out = trainer.new_folder()
        status_of(trainer.words(out), trainer.log, die_at_change=1, once="state/1")
        log = out.with_name("log")
        is_clear = status_of(trainer.words(out), log, file_bytes=size) == 1 and "make room" in log.read_text()
        yield is_clear and (out / "state/1/progress.json").exists() and trainer.recovers(out)


def server_restarts(model: str, folder: Path, stops: Iterable[signal.Signals]) -> Iterator[bool]:
    port, config, log = free_port(), folder / "tfidf.toml", folder / "server.log"
    config.write_text("[scorers.tfidf]")
    with serving([config], port, log):
        trainer = Trainer("train", model, folder, f"reward.server=127.0.0.1:{port}", "train.steps=30")
    for stop in stops:
        out = trainer.new_folder()
        with serving([config], port, log) as server, started(trainer.words(out), out.with_name("log")) as run:
            while run.is_alive() and not (out / "checkpoints/step-2").exists():
                time.sleep(0.01)
            psutil.Process(server.pid).send_signal(stop)
            server.join()
            while run.is_alive() and "lost the reward server" not in out.with_name("log").read_text():
                time.sleep(0.01)
            was_waiting = run.is_alive()
            with serving([config], port, log):
                run.join(300)
        yield was_waiting and run.exitcode == 0 and trainer.is_undisturbed(out)


def judge_faults(times: int) -> Iterator[bool]:
    """Each rollout's first request meets one fault, and its right verdict is step 1."""
    faults = {f"Case {n}.": fault for n, (_, fault) in enumerate(product(range(times), _JUDGE_FAULTS))}
    groups = [Group(name, [Rollout(steps=["a", "b"])]) for name in faults]
    with FakeEndpoint() as endpoint:
        endpoint.grade = lambda request: faults.pop(request["messages"][-1]["content"].split("\n")[1][2:], verdict(1))
        config = ServerConfig(scorers={"judge": endpoint.table(reference="none", retries=3, timeout=2)})
        with connect(None, config, ["judge"]) as hub:
            scored = hub.score("judge", groups)
    assert not faults
    return (not isinstance(result, Abstention) and result.first_mistake == 1 for [result] in scored)


def worker_kills(folder: Path, times: int) -> Iterator[bool]:
    """A kill may cost the one answer that the worker held, which abstains."""
    port, config = free_port(), folder / "math.toml"
    config.write_text("[scorers.math]\nworkers = 2")
    group = Group("Half?", [Rollout(f"\\boxed{{\\frac{{{n}}}{{{2 * n + n % 2}}}}}") for n in range(1, 201)], "0.5")

    async def survives(server: psutil.Process) -> bool:
        async with AsyncClient(f"127.0.0.1:{port}") as hub:
            await hub.score("math", [group])
            call = asyncio.create_task(hub.score("math", [group]))
            await asyncio.sleep(0.02)
            server.children()[0].kill()
            scores = [result.score for result in (await call)[0]]
        return scores.count(None) <= 1 and all(score in (None, n % 2) for n, score in enumerate(scores))

    with serving([config], port, folder / "server.log") as server:
        for _ in range(times):
            yield asyncio.run(survives(psutil.Process(server.pid)))


def faults(workload: Workload) -> None:
    model, folder, times = workload.tiny.language_model, workload.folder, workload.size
    trials = {
        "the judge's endpoint: 429, 500, 503, a cut, a hang, null, cut JSON, an open think block": judge_faults(times),
        "a math worker killed": worker_kills(folder, times),
        "the server killed or stopped under a run": server_restarts(
            model, folder, [signal.SIGKILL, signal.SIGTERM] * max(times // 4, 1)
        ),
    }
    for command in ("train", "train-prm"):
        trainer = Trainer(command, model, folder)
        trials[f"`{command}` killed before each change to its folder"] = kills_at_changes(trainer, count(1))
        trials[f"`{command}` killed at a random time"] = kills_at_random(trainer, times)
        trials[f"`{command}` refused a write, as on a full disk"] = full_disks(trainer, (20_000, 60_000, 120_000))
    print("\nFaults.\n\n| fault | injected | survived |\n| --- | --- | --- |")
    total = Counter[bool]()
    for name, trial in trials.items():
        total += (outcomes := Counter(trial))
        print(f"| {name} | {outcomes.total()} | {outcomes[True]} |", flush=True)
    if total[False]:
        raise SystemExit(f"{total[False]} faults were not survived.")
