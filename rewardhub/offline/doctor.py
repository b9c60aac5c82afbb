"""Checks of an installation and of what it talks to. Each finding says how to mend what is wrong."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, metadata, requires, version
from importlib.util import find_spec
from typing import Literal

from packaging.requirements import Requirement

from rewardhub.errors import RewardHubError, naming_missing_extras
from rewardhub.rpc.client import Client
from rewardhub.types import Abstention, Group, Reason, Rollout, ScorerInfo
from rewardhub.verifiers.sandbox import require_sandbox

_RIGHT = "Two and two make 4.\n\nSo it is \\boxed{4}."
_TRIAL = Group(
    "What is 2 + 2? Also write a Python function four() that returns it.",
    [Rollout(f"```python\ndef four():\n    return 4\n```\n\n{_RIGHT}")],
    answer="4",
    reference=_RIGHT,
    tests=["assert four() == 4"],
)
_REMEDIES = {
    Reason.SCORER_FAILED: "for a judge, start the endpoint, end url in /v1, and name a model that URL/models lists",
    Reason.UNREADABLE_VERDICT: "raise the judge's max_tokens, set max_field_chars, or choose a stronger model",
    Reason.REFERENCE_REJECTED: 'the judge could not solve 2 + 2: choose a stronger model, or reference = "dataset"',
    Reason.OVERLONG: "raise the model's window, or lower max_tokens",
}


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "absent", "FAILED"]  # what is absent matters only to those who need it
    subject: str
    detail: str
    remedy: str = ""


def extras() -> Iterator[Finding]:
    installed = []
    for extra in sorted(set(metadata("rewardhub").get_all("Provides-Extra") or ()) - {"all", "dev"}):
        missing, unfit = set(), set()
        for needed in _requirements(extra):
            try:
                if not needed.specifier.contains(found := version(needed.name), prereleases=True):
                    unfit.add(f"{needed.name} {found} is not {needed.specifier}")
            except PackageNotFoundError:
                missing.add(needed.name)
        if faults := sorted(unfit) + [f"lacks {', '.join(sorted(missing))}"] * bool(missing):
            # By the libraries' names, since rewardhub itself may have come from anywhere.
            wanted = sorted({f"'{each}'" for each in _requirements(extra) if any(each.name in f for f in faults)})
            yield Finding("absent", f"extra {extra}", "; ".join(faults), f"pip install {' '.join(wanted)}")
        else:
            installed.append(extra)
    yield Finding("ok", "extras", f"{', '.join(installed) or 'none'}, for {sys.executable}")


def _requirements(extra: str) -> Iterator[Requirement]:
    for needed in map(Requirement, requires("rewardhub") or ()):
        if needed.marker and needed.marker.evaluate({"extra": extra}):
            needed.marker = None
            if needed.name == "rewardhub":
                yield from (each for other in needed.extras for each in _requirements(other))
            else:
                yield needed


def device() -> Finding:
    if not find_spec("torch"):
        return Finding("absent", "device", "there is no torch", "models need the extra models, and clients do not")
    import torch

    if torch.cuda.is_available():
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return Finding(
            "ok", "device", ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards)
        )
    if not shutil.which("nvidia-smi"):
        return Finding("ok", "device", "the CPU; there is no NVIDIA driver")
    if not torch.version.cuda:
        return Finding(
            "absent", "GPU", f"torch {torch.__version__} is a CPU build", "install one for CUDA: pytorch.org"
        )
    remedy = f"check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a driver for CUDA {torch.version.cuda}"
    return Finding("absent", "GPU", "torch sees none", remedy)


def sandbox() -> Finding:
    try:
        require_sandbox()
    except RewardHubError as error:
        detail, _, remedy = str(error).rpartition("): ")
        return Finding("absent", "sandbox", f"{detail})", f"for the scorer code, {remedy}")
    return Finding("ok", "sandbox", "bubblewrap runs Python")


def scorers(subject: str, connect: Callable[[], AbstractContextManager[Client]], remedy: str) -> Iterator[Finding]:
    """Gives each scorer of a server one small rollout. A judge is so sent up to two requests, and their retries."""
    try:
        with naming_missing_extras(), connect() as client:
            for info in client.scorers().values():
                yield _tried(client, info)
    except (RewardHubError, OSError) as error:
        yield Finding("FAILED", subject, str(error), remedy)


def _tried(client: Client, info: ScorerInfo) -> Finding:
    subject = f"scorer {info.name}"
    try:
        [[result]] = client.score(info.name, [_TRIAL])
    except RewardHubError as error:
        return Finding("FAILED", subject, str(error))
    # A scorer for one task may know nothing of this problem.
    if isinstance(result, Abstention) and result.reason in _REMEDIES:
        return Finding("FAILED", subject, f"{result.reason}: {result.detail}", _REMEDIES[result.reason])
    return Finding("ok", subject, f"{info.model or 'it'} answers")
