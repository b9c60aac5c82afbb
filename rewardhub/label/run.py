"""Labels a file batch by batch. Each batch has a seed of its own, so that a resumed run writes the same rows."""

import hashlib
import json
import logging
import random
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rewardhub.data.problems import digest_of
from rewardhub.data.rollouts import FORMAT_FIELD, FORMAT_VERSION, SavedGroup
from rewardhub.errors import InputError, RewardHubError
from rewardhub.label.labeller import Labeller
from rewardhub.label.settings import LabelSettings
from rewardhub.models.loading import revision_of
from rewardhub.plumbing.fingerprint import decisive
from rewardhub.plumbing.output import json_line, locked
from rewardhub.rpc.client import Client
from rewardhub.types import Group
from rewardhub.verifiers import verifier_for

log = logging.getLogger(__name__)

_BATCH = 64  # groups

Labelled = Sequence[SavedGroup] | Sequence[Group]  # rollouts, or problems to sample them for


def problems_in(groups: Labelled) -> list[Group]:
    return [each if isinstance(each, Group) else each.group for each in groups]


def with_a_verifier(settings: LabelSettings, groups: Labelled) -> LabelSettings:
    """The one that the problems call for, unless one was named."""
    fitting, *others = sorted(set(filter(None, map(verifier_for, problems_in(groups))))) or [""]
    if others and not settings.verifier:
        raise InputError("some problems have tests, and others only answers: label them apart, or name a --verifier")
    if settings.continues and not (settings.verifier or fitting):
        raise InputError(f"{settings.method} checks each continuation, so the problems need `answer` or `tests`")
    return settings.model_copy(update={"verifier": settings.verifier or fitting or None})


def write_labels(client: Client, groups: Labelled, settings: LabelSettings, out: Path, resume: bool) -> dict[str, Any]:
    """Returns the counts of what this call wrote, left out and spent."""
    problems = problems_in(groups)
    with ExitStack() as stack:
        labeller = Labeller(client, settings, problems, stack)
        head = {FORMAT_FIELD: FORMAT_VERSION, "run": _digest(client, problems, settings), "method": settings.method}
        head["splitter"] = labeller.splitter
        output, written = stack.enter_context(locked(out)), 0
        for start in range(_resumed(out, head) if resume else 0, len(groups), _BATCH):
            seed = random.Random(f"{settings.seed} {start}").getrandbits(63)
            for each in labeller.label(groups[start : start + _BATCH], seed):
                row = {"group": start + each.group, "prompt": problems[start + each.group].problem}
                row |= {"completions": each.rollout.steps, "labels": each.labels, "correct": each.correct}
                output.write(json_line(head | row))
                written += 1
            output.flush()
            log.info("labelled %d of %d groups", min(start + _BATCH, len(groups)), len(groups))
    left_out = +labeller.left_out
    if not out.stat().st_size:
        reasons = "; ".join(f"{count} {why}" for why, count in left_out.items())
        raise RewardHubError(f"no rollout could be labelled: {reasons}")
    continuations = labeller.policy.monte_carlo.sampled if labeller.policy and settings.continues else 0
    spent = {"judged_rollouts": labeller.judged, "continuations": continuations}
    return {"rows": written, "left_out": left_out, **spent}


def _digest(client: Client, problems: Sequence[Group], settings: LabelSettings) -> str:
    """Return a digest of all that decides the labels."""
    inputs = [
        decisive(settings),
        settings.judges and client.info(settings.scorer).fingerprint,
        settings.policy and revision_of(settings.policy),
        digest_of(problems),
        [rollout.response for problem in problems for rollout in problem.rollouts],
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


def _resumed(out: Path, head: dict[str, Any]) -> int:
    """The first group of the last batch in `out`. That batch may be incomplete, so its rows are removed."""
    opening, start, kept, size = json.dumps(head).removesuffix("}").encode(), 0, 0, 0
    with out.open("rb+") as file:
        for number, line in enumerate(file, 1):
            if not line.startswith(opening[: len(line)]):
                raise InputError(f"cannot resume: {out}, line {number}, is not of this file and these options")
            if line.endswith(b"\n") and (batch := json.loads(line)["group"] // _BATCH * _BATCH) > start:
                start, kept = batch, size
            size += len(line)
        file.truncate(kept)
    return start
