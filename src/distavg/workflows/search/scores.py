"""Scores that outlive a search, each under a key for the weights and the evaluation that gave it."""

import contextlib
import inspect
import math
from collections.abc import Iterable
from functools import partial
from pathlib import PurePath
from types import CodeType
from typing import Any

from distavg import storage
from distavg.discovery.catalog import Catalog
from distavg.options import ContentOptions
from distavg.planning import record
from distavg.selection.choices import Selection
from distavg.storage import File, paths
from distavg.workflows.search.command import Command
from distavg.workflows.work_folder import WorkFolder

VERSION = 1
_SHAPING = [name for name in (*ContentOptions.__annotations__, "only", "max_shard_size") if name != "base"]


def folder_for(output: str) -> WorkFolder:
    return WorkFolder(paths.with_ending(output, ".search"), "scores.json", VERSION)


class Scores:
    """Without a `folder`, they are not stored. `evaluation` is all that bears on them but the weights."""

    def __init__(self, folder: WorkFolder | None, catalog: Catalog, evaluation: list[Any]) -> None:
        self._folder, self._catalog, self._evaluation = folder, catalog, evaluation
        self._files: dict[str, str] = {}
        # None stands for a score that is not finite, which JSON cannot hold.
        self.by_key: dict[str, float | None] = ((folder and folder.read()) or {}).get("scores", {})

    def key(self, selection: Selection) -> str:
        (choice,) = selection.choices
        options: dict[str, Any] = dict(choice.options)
        parts = [
            self._evaluation,
            [self._identity(source.file) for source in selection.sources],
            [choice.reference, [list(row.values()) for row in (choice.coefficients, *choice.overrides)]],
            [options[name] for name in (*_SHAPING, "weights_for")],
            selection.like and [paths.name(selection.like.path), selection.like.version],
        ]
        return record.digest(parts)[:32]

    def _identity(self, checkpoint: File) -> str:
        """It is the same on every node, unlike the fingerprint in a record."""
        if checkpoint.path not in self._files:
            files = dict.fromkeys(file.on_storage for file in self._catalog.index(checkpoint).extents.files)
            described = storage.each(lambda f: [f.size, f.version, storage.sample_digest(f)], list(files))
            self._files[checkpoint.path] = record.digest([paths.name(checkpoint.path), described])
        return self._files[checkpoint.path]

    def get(self, key: str) -> float | None:
        if key not in self.by_key:
            return None
        return math.nan if (score := self.by_key[key]) is None else score

    def add(self, key: str, score: float) -> None:
        self.by_key[key] = score if math.isfinite(score) else None
        if self._folder:
            self._folder.write({"scores": self.by_key})


def identity_of(evaluation: Any, depth: int = 3) -> list[Any]:
    """What tells one from another, and is the same when the program starts again. Its data is not seen."""
    if isinstance(evaluation, Command):
        return [evaluation.words, evaluation.scripts()]
    if isinstance(evaluation, partial):
        return [identity_of(evaluation.func), _plain([*evaluation.args, *evaluation.keywords.values()])]
    function = inspect.unwrap(evaluation if inspect.isroutine(evaluation) else type(evaluation).__call__)
    if (code := getattr(function, "__code__", None)) is None:
        return [getattr(evaluation, "__name__", type(evaluation).__name__)]
    # A decorator may hide the function that it wraps, and a factory the one that it was given.
    enclosed = []
    for cell in (function.__closure__ or ()) if depth else ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            enclosed.append(cell.cell_contents)
    named = (function.__globals__.get(name) for name in (_names_in(code) if depth else ()))
    helpers = [value for value in named if getattr(value, "__module__", None) == function.__module__]
    inner = [identity_of(value, depth - 1) for value in (*enclosed, *helpers) if inspect.isfunction(value)]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [_of_code(code), _plain(defaults), inner]


def _names_in(code: CodeType) -> list[str]:
    nested = (name for value in code.co_consts if isinstance(value, CodeType) for name in _names_in(value))
    return list(dict.fromkeys([*code.co_names, *nested]))


def _of_code(code: CodeType) -> list[Any]:
    nested = [_of_code(value) for value in code.co_consts if isinstance(value, CodeType)]
    return [code.co_name, code.co_code.hex(), code.co_names, _plain(code.co_consts), nested]


def _plain(values: Iterable[Any]) -> list[Any]:
    """Those that cannot change, and whose text is the same in every process."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, tuple):
            found.append(_plain(value))
        elif isinstance(value, frozenset):
            found.append(sorted(map(str, _plain(value))))
        elif isinstance(value, int | float | complex | str | bytes | PurePath | None):
            found.append(repr(value))
    return found
