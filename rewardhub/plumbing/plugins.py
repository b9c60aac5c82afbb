"""Finds a user's class by its import path, `package.module:Name`, or by the name of its entry point."""

import ast
import hashlib
import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path
from typing import TypeVar, cast

from rewardhub.errors import InputError

SCORER_GROUP, RULE_GROUP = "rewardhub.scorers", "rewardhub.rules"

Base = TypeVar("Base")

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+")
_NO_PLUGINS = {"rewardhub", "pydantic", *sys.stdlib_module_names}


@cache  # reading every package's metadata takes tens of milliseconds
def _installed(group: str) -> EntryPoints:
    return entry_points(group=group)


def plugin_names(group: str) -> list[str]:
    return sorted(_installed(group).names)


def find_plugin(group: str, name: str, built_in: Collection[str]) -> EntryPoint | None:
    """The plugin that `name` means, if any. Nothing is imported. A name with two meanings is refused."""
    if ":" in name:
        if not _IMPORT_PATH.fullmatch(name):
            raise InputError(f"{name!r} is not an import path, which reads package.module:Name")
        return EntryPoint(name, name, group)
    found = {entry.value: entry for entry in _installed(group).select(name=name)}
    offers = " and ".join(f"{path} of the package {e.dist and e.dist.name}" for path, e in sorted(found.items()))
    if found and name in built_in:
        raise InputError(f"{name!r} is built in, and also names {offers}: rename that entry point in {group}")
    if len(found) > 1:
        raise InputError(f"{name!r} names both {offers}: give the import path of the one that you mean")
    return next(iter(found.values()), None)


def load_plugin(entry: EntryPoint, base: type[Base]) -> type[Base]:
    if entry.module not in sys.modules:
        _import(entry)
    with blaming(f"cannot load {entry.value}"):
        found = entry.load()
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{entry.value} is not a subclass of rewardhub.{base.__name__}")
    if missing := getattr(found, "__abstractmethods__", ()):
        raise InputError(f"{entry.value} lacks the method {', '.join(sorted(missing))}")
    code_version(cast(type, found))  # now, while the file still holds what was imported
    return found


def _import(entry: EntryPoint) -> None:
    with blaming(f"cannot import {entry.value}"), redirect_stdout(sys.stderr):  # standard output is for data
        try:
            __import__(entry.module)
            return
        except ModuleNotFoundError as error:
            if not f"{entry.module}.".startswith(f"{error.name}."):  # it is there, and lacks a library
                raise
    raise InputError(
        f"cannot import {entry.value}: there is no module {entry.module}. "
        f"Install its package for {sys.executable}, or put its folder on PYTHONPATH"
    )


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an error in a plugin's code into one that says whose it is, and where."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}: {described(error)}") from error


def described(error: BaseException) -> str:
    """With the line of the plugin's package that led to it."""
    frames = [(_package(f.f_globals.get("__name__", "")), f, n) for f, n in traceback.walk_tb(error.__traceback__)]
    theirs = next((package for package, *_ in frames if package not in _NO_PLUGINS), None)
    places = [f" at {Path(f.f_code.co_filename).name}:{line}" for package, f, line in frames if package == theirs]
    if isinstance(error, InputError) and not places:
        return str(error)
    return f"{type(error).__name__}{places[-1] if places else ''}: {error}"


def _package(module: str) -> str:
    return module.partition(".")[0]


def import_path(plugin: type) -> str:
    return f"{plugin.__module__}:{plugin.__qualname__}"


@cache
def code_version(plugin: type) -> str:
    """The class's own `code_version`, or else a digest of its code and its bases', without comments and layout."""
    if stated := getattr(plugin, "code_version", ""):
        return str(stated)
    digest = hashlib.sha256()
    for each in plugin.__mro__:
        if _package(each.__module__) not in _NO_PLUGINS:
            with suppress(OSError, TypeError, SyntaxError):  # a class typed at a prompt has no source
                digest.update(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each)))).encode())
    return f"code:{digest.hexdigest()[:16]}"
