"""`--scores`: the user's own, by checkpoint, step or epoch."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from distavg import storage
from distavg.discovery import tables
from distavg.discovery.alike import grouped
from distavg.discovery.candidates import Candidate
from distavg.errors import InputError, listing
from distavg.formats import inert
from distavg.formats.registry import SUFFIX
from distavg.frameworks.base import Row
from distavg.options import Options
from distavg.storage import File, paths

_KEYS = ("checkpoint", "step", "epoch")  # The most exact first.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([ ,.'\u00a0\u202f]\d{3})+")
_NO_VALUE = ("", "-", "na", "n/a", "#n/a", "none", "null")


class _Entry(NamedTuple):
    keys: dict[str, Any]
    cells: dict[str, Any]


class GivenScores:
    def __init__(self, options: Options) -> None:
        given, self._unnamed = options["scores"], options["metric"] or "score"
        self.file: File | None = None
        if isinstance(given, Mapping):
            self._source, rows = "`scores`", list(self._by_path(given))
        else:
            self.file = storage.stat(paths.clean(str(given)))
            self._source, rows = self.file.path, list(filter(None, tables.rows(self.file)))
            if len(rows) == 1 and _is_by_path(rows[0]):
                rows = list(self._by_path(rows[0]))
        self._entries = list(map(self._entry, rows))
        if not any(entry.keys and entry.cells for entry in self._entries):
            have = listing(map(repr, rows[0]), 20) if rows else "no rows"
            raise InputError(
                f"{self._source} needs a heading in its first line, with a column checkpoint, step or epoch, "
                f"and one for each metric. It has {have}."
            )
        self._users: dict[int, list[Candidate]] = {}

    def _by_path(self, scores: Mapping[Any, Any]) -> Iterator[Row]:
        for path, value in scores.items():
            yield {"checkpoint": path, **(value if isinstance(value, Mapping) else {self._unnamed: value})}

    def _entry(self, row: Row) -> _Entry:
        keys = {
            name.lower(): cell for name, cell in row.items() if name.lower() in _KEYS and cell is not None
        }
        if any(map(inert.is_container, keys.values())):
            raise InputError(f"{self._source} has a row for {keys}. Give each one checkpoint, step or epoch.")
        for unit in ("step", "epoch"):
            if isinstance(text := keys.get(unit), str):
                if _THOUSANDS.fullmatch(text):
                    raise InputError(f"{self._source} has the {unit} {text!r}. Write it with digits alone.")
                keys[unit] = tables.to_number(text)
        return _Entry(keys, {name: cell for name, cell in row.items() if name and name.lower() not in _KEYS})

    def attach(self, candidates: Sequence[Candidate]) -> None:
        """Give each candidate the scores of the rows that name it."""
        by_ending: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            for ending in _endings(candidate.file.path):
                by_ending.setdefault(ending, []).append(candidate)
        by_step = grouped(candidates, lambda candidate: candidate.info.step)
        by_epoch = grouped(candidates, lambda candidate: candidate.info.epoch)
        epochs = by_epoch.keys() - {None}
        has_steps = any(c.info.step is not None and not c.info.is_guess for c in candidates)
        for number, (keys, cells) in enumerate(self._entries):
            if "checkpoint" in keys:
                named = self._named(str(keys["checkpoint"]), by_ending)
            elif keys.get("step") is not None and (has_steps or keys.get("epoch") not in epochs):
                named = by_step.get(keys["step"], [])
            else:
                named = [] if keys.get("epoch") is None else by_epoch.get(keys["epoch"], [])
            self._users[number] = named
            for candidate in named:
                self._add(candidate, cells)

    def _named(self, text: str, by_ending: dict[str, list[Candidate]]) -> list[Candidate]:
        """By its whole path from here or from the file. Else by the longest end of its path."""
        path = paths.clean(text.strip().replace("\\", "/"))
        places = [path, *([paths.join(paths.parent(self.file.path), path)] if self.file else [])]
        wholes = [paths.flat(place).strip("/") for place in places]
        if is_elsewhere := storage.look(path) is not None and "/" in path:
            tried = [wholes[0], storage.identity(path)]
        else:
            tails = _tails(posixpath.normpath(path))
            tried = [*wholes, *(tails[:-1] or tails)]  # A path's name alone could be another run's too.
        for ending in tried:
            if found := by_ending.get(ending) or (not is_elsewhere and by_ending.get(ending.lower())):
                return found
        return []

    def _add(self, candidate: Candidate, cells: dict[str, Any]) -> None:
        for name, cell in cells.items():
            score = tables.to_number(cell.rstrip("% ")) if isinstance(cell, str) else inert.as_number(cell)
            if score is None:
                if isinstance(cell, str) and cell.lower() not in _NO_VALUE:
                    candidate.given_doubts[name] = f"{self._source} has {cell!r}, which is no number"
            elif (
                earlier := candidate.given_scores.setdefault(name, score)
            ) is not score and earlier != score:
                candidate.given_doubts[name] = f"{self._source} has both {earlier:g} and {score:g}"

    def check(self, kept: Sequence[Candidate]) -> list[str]:
        """Once twins count as one, a row may fit only one checkpoint. Returns notices."""
        remaining = set(kept)
        for number, named in self._users.items():
            if len(fitting := [candidate for candidate in named if candidate in remaining]) > 1:
                which = listing(candidate.file.path for candidate in fitting)
                doubt = f"one row of {self._source} fits {which}. Give each its path in a column `checkpoint`"
                for candidate in fitting:
                    candidate.given_doubts |= dict.fromkeys(self._entries[number].cells, doubt)
        if not any(self._users.values()):
            first = next(entry.keys for entry in self._entries if entry.keys)
            example = kept[0]
            raise InputError(
                f"No row of {self._source} fits a checkpoint. Its first is for {first}, and "
                f"{example.file.path} has the step {example.info.step} and the epoch {example.info.epoch}."
            )
        unknown = [
            str(entry.keys["checkpoint"])
            for number, entry in enumerate(self._entries)
            if "checkpoint" in entry.keys and not self._users[number]
        ]
        return [f"{self._source} names what is not among the inputs: {listing(unknown)}."] if unknown else []


def _is_by_path(row: Row) -> bool:
    """Whether it is a JSON object from paths to scores."""
    return not any(name.lower() in _KEYS or isinstance(cell, str) for name, cell in row.items())


def _tails(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = path.strip("/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _endings(path: str) -> set[str]:
    """All that a row may call it."""
    tails = _tails(paths.flat(path))
    endings = {*tails, *(SUFFIX.sub("", tail) for tail in tails), storage.identity(path)}
    return endings | {ending.lower() for ending in endings}
