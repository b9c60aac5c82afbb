"""An experiment's folder: which runs are finished, and whether they still belong to the recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardhub.errors import InputError
from rewardhub.experiment.definition import Definition, definitions_of
from rewardhub.experiment.recipe import Experiment
from rewardhub.experiment.upgrade import upgraded
from rewardhub.plumbing.fingerprint import changed_keys
from rewardhub.plumbing.output import locked, read_versioned_json, require_empty, write_json
from rewardhub.runs.folder import read_record

FORMAT_VERSION = 1
_MANIFEST, _LOCK = "experiment.json", ".lock"


@dataclass(frozen=True)
class RunSlot:
    """Where one arm's run at one seed goes. Its folder takes its name only once the run has finished."""

    out: Path
    arm: str
    seed: int

    @property
    def folder(self) -> Path:
        return self.out / "runs" / self.arm / f"seed-{self.seed}"

    @property
    def partial(self) -> Path:
        return self.folder.with_suffix(".partial")

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"


def run_slots(experiment: Experiment, out: Path) -> list[RunSlot]:
    """Seed by seed, so that an experiment stopped early still has pairs."""
    arms = experiment.arms.items()
    return [RunSlot(out, name, seed) for seed in experiment.seeds for name, arm in arms if seed in arm.seeds]


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Hold `out`, which is new or an experiment's, against a second command."""
    if not (out / _LOCK).exists() and not (out / _MANIFEST).exists():
        require_empty(out)
    out.mkdir(parents=True, exist_ok=True)
    with locked(out / _LOCK):
        yield


def recorded_by_arm(experiment: Experiment, out: Path) -> dict[str, dict[str, Any]]:
    """Return the recipe that a finished run recorded, for each arm that has one at any seed."""
    recorded = {}
    for name in experiment.arms:
        finished = [path for path in (out / "runs" / name).glob("seed-*") if path.is_dir() and not path.suffix]
        if finished:
            recorded[name] = read_record(min(finished))["recipe"]
    return recorded


def record_arms(experiment: Experiment, out: Path) -> dict[str, Definition]:
    """Store and return what defines each arm. An arm that has finished runs may not change."""
    stored = read_versioned_json(out / _MANIFEST, FORMAT_VERSION)["arms"] if (out / _MANIFEST).exists() else {}
    current = definitions_of(experiment)
    recorded = recorded_by_arm(experiment, out)
    fixed = {name: upgraded(stored[name], recorded[name]) for name in recorded if name in stored}
    for name, was in fixed.items():
        now = current[name]
        if changed := changed_keys(was, now):
            key = changed[0]
            raise InputError(
                f"{out} holds runs of {name} in which {key} was {was.get(key, 'the default')}, and now it is "
                f"{now.get(key, 'the default')}: choose another --out, or give the changed arm a new name"
            )
    write_json(out / _MANIFEST, {"format_version": FORMAT_VERSION, "arms": stored | current | fixed})
    return current
