"""Options that several commands share."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, get_args

from typer import Argument, Option

from rewardhub.errors import InputError

if TYPE_CHECKING:
    from rewardhub.data.records import Columns
    from rewardhub.saved import Groups
    from rewardhub.server.config import ServerConfig

log = logging.getLogger(__name__)


class Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


RolloutsFile = Annotated[str, Argument(metavar="FILE", help="Rollouts, one group a row; - is standard input.")]
Scorers = Annotated[
    list[str], Option("--scorer", metavar="NAME", help="A scorer's name, or your own package.module:Name; repeatable.")
]
Column = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=COLUMN", help="Read a field from this column, as in answer=gold; repeatable."),
]
Out = Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the results.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting; repeatable.")]
Server = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Use this server, or these replicas with commas between.")
]
Config = Annotated[Path | None, Option(metavar="FILE", help="A server config (TOML).")]
Prm = Annotated[str | None, Option(metavar="MODEL", help="Add the scorer prm from this checkpoint.")]
JudgeUrl = Annotated[str | None, Option(metavar="URL", help="Add the scorer judge, at this OpenAI-compatible API.")]
JudgeModel = Annotated[str | None, Option(metavar="NAME", help="The judge's model.")]
JudgeReference = Annotated[
    str | None, Option(metavar="MODE", help="The judge's reference: verified (default), dataset, unchecked or none.")
]
Cache = Annotated[Path | None, Option(metavar="FILE", help="Keep what the models work out in this SQLite file.")]
Dtype = Annotated[Precision | None, Option(help="The models' precision.")]
Splitter = Annotated[
    str | None, Option(metavar="NAME", help="paragraph, line, sentence or marker:TEXT. Default: each scorer's own.")
]
Aggregation = Annotated[str | None, Option(metavar="NAME", help="mean, min, product or last, for step scores.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Sample N groups from across the file.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The random seed.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="Each group's deadline, waiting included.")]
Concurrency = Annotated[int, Option(min=1, metavar="N", help="Groups in flight at once.")]


@contextmanager
def data_output() -> Iterator[TextIO]:
    """Standard output. Meanwhile, what a plugin prints goes to standard error, and so stays out of the data."""
    output = sys.stdout
    with redirect_stdout(sys.stderr):
        yield output


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def columns(pairs: list[str] | None) -> "Columns":
    from rewardhub.data.records import FieldName

    mapped: dict[Any, str] = {field: column for field, _, column in (pair.partition("=") for pair in pairs or ())}
    for field, column in mapped.items():
        if field not in get_args(FieldName) or not column:
            raise InputError(f"--column takes FIELD=COLUMN, where FIELD is one of {', '.join(get_args(FieldName))}")
    return mapped


def server_config(
    server: str | None,
    config: Path | None,
    overrides: list[str] | None,
    prm: str | None,
    judge_url: str | None,
    judge_model: str | None,
    judge_reference: str | None,
    groups: "Groups" = (),
    **settings: Any,
) -> "ServerConfig":
    """The config file with the flags laid over it."""
    from rewardhub.config import read_config, validate
    from rewardhub.server.config import ServerConfig

    tables = read_config(config, overrides or ()) | given(**settings)
    flags = {"prm": given(model=prm), "judge": given(url=judge_url, model=judge_model, reference=judge_reference)}
    for name, options in flags.items():
        if options:
            tables.setdefault("scorers", {}).setdefault(name, {}).update(options)
    if judge_url and groups:
        _fit_judge_to(groups, tables["scorers"]["judge"])
    if server and tables:
        raise InputError("--server uses a running server's scorers: give their settings to `rewardhub serve` instead")
    return validate(ServerConfig, tables, config or "the options")


def _fit_judge_to(groups: "Groups", judge: dict[str, Any]) -> None:
    """Fill in what the flags leave open, where the judge's own defaults would abstain on the whole file."""
    if any(saved.group.answer for saved in groups):
        return
    key, value = ("domain", "code") if any(saved.group.tests for saved in groups) else ("reference", "none")
    if key not in judge:
        log.info("the file has no answers, so the judge's %s is %s", key, value)
        judge[key] = value
