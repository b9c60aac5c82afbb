"""An experiment's folder: which runs are finished, and whether they still belong to the recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rewardhub.data.problems import digest_of, read_problems
from rewardhub.data.records import FieldName
from rewardhub.errors import InputError
from rewardhub.experiment.recipe import Experiment
from rewardhub.models.loading import revision_of
from rewardhub.plumbing.config import flattened
from rewardhub.plumbing.output import locked, read_versioned_json, require_empty, write_json
from rewardhub.runs.folder import decisive
from rewardhub.scorers.registry import scorer_config
from rewardhub.train.recipe import Recipe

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


def record_arms(experiment: Experiment, out: Path) -> dict[str, dict[str, Any]]:
    """Store and return what defines each arm. An arm that has finished runs may not change."""
    stored = read_versioned_json(out / _MANIFEST, FORMAT_VERSION)["arms"] if (out / _MANIFEST).exists() else {}
    fingerprint = cache(_fingerprint)
    current = {}
    for name, arm in experiment.arms.items():
        columns = {"data.train": arm.recipe.data.columns, "data.eval": arm.recipe.data.eval_columns}
        current[name] = {
            key: fingerprint(key, value, tuple(columns.get(key, {}).items())) if isinstance(value, str) else value
            for key, value in _settings(arm.recipe).items()
        }
    for name in stored.keys() & current.keys():
        was, now = stored[name], current[name]
        if was != now and any(path.is_dir() and not path.suffix for path in (out / "runs" / name).glob("seed-*")):
            key = min(key for key in was.keys() | now.keys() if was.get(key) != now.get(key))
            raise InputError(
                f"{out} holds runs of {name} in which {key} was {was.get(key, 'the default')}, and now it is "
                f"{now.get(key, 'the default')}: choose another --out, or give the changed arm a new name"
            )
    write_json(out / _MANIFEST, {"format_version": FORMAT_VERSION, "arms": stored | current})
    return current


def _settings(recipe: Recipe) -> dict[str, Any]:
    """Defaults are left out, so that a later release's new settings change nothing."""
    tables = recipe.model_dump(mode="json", exclude_defaults=True)
    tables["reward"]["scorers"] = {name: recipe.reward.scorers.get(name, {}) for name in recipe.scorer_names}
    for name, table in {} if recipe.reward.server else tables["reward"]["scorers"].items():
        # An edited plugin is another scorer, as a retrained model is.
        found = flattened(scorer_config(name, table).decisive)
        tables["reward"]["scorers"][name] = table | {k: v for k, v in found.items() if k.endswith("code_version")}
    return decisive(tables)


def _fingerprint(key: str, value: str, columns: tuple[tuple[FieldName, str], ...]) -> str:
    """Files count by their content, so that they may move but not change."""
    if key in ("data.train", "data.eval"):
        return digest_of(read_problems(value, dict(columns)))
    return revision_of(value) if key.endswith((".model", ".teacher")) and Path(value).is_dir() else value
