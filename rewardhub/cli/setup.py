"""Commands for setting up."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from rewardhub.cli.hub import HubFlags
from rewardhub.plumbing.output import require_empty

_RECIPE_FOLDERS = "trainers", "serving"


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rewardhub {version('rewardhub')}")
        raise Exit


def common(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Compare reward sources for RL like for like."""


def recipes(folder: Annotated[Path, Argument(metavar="DIR", help="By default the current one.")] = Path()) -> None:
    """Copy the shipped recipes, scripts and server configs into DIR, as trainers/ and serving/."""
    package = Path(__file__).parents[1]
    shipped = package / "recipes" if (package / "recipes").exists() else package.parent  # a wheel's, or a checkout's
    for name in _RECIPE_FOLDERS:
        require_empty(folder / name, "choose another folder")
    for name in _RECIPE_FOLDERS:
        shutil.copytree(shipped / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        print(folder / name)


def doctor(hub: HubFlags) -> None:
    """Check the extras, the device, the sandbox, and any server, judge or config that the flags name."""
    from rewardhub.offline import doctor as checks

    hub = replace(hub, timeout=min(hub.timeout, 300))
    if hub.server:
        remedy = "start it with `rewardhub serve`; check the address, tls:// and REWARDHUB_TOKEN"
        served = [checks.scorers("server", partial(hub.connect, ()), remedy)]
    else:  # one by one, so that a scorer that cannot start hides no other
        names = hub.validated(hub.tables()).scorers
        served = [checks.scorers(f"scorer {name}", partial(hub.connect, [name]), "") for name in names]
    unasked = checks.Finding("absent", "server, judge", "not checked", "give --server, --config, or --judge-url")
    has_failed = False
    for found in chain(checks.extras(), [checks.device(), checks.sandbox()], *served or [iter([unasked])]):
        print(f"{found.status:7} {found.subject}: {found.detail}" + f"\n{'':7} -> {found.remedy}" * bool(found.remedy))
        has_failed |= found.status == "FAILED"
    if has_failed:
        raise Exit(1)
