"""What to type for one series of several."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence

from distavg.discovery.candidates import Candidate, Series
from distavg.errors import Advice
from distavg.storage import paths

_NUMBER = re.compile(r"((?<=[=_])-?\d+\.\d+|\d+)")


def advice_for(series: Series, everything: Sequence[Candidate]) -> Advice:
    """The inputs that give this series: a glob, if possible with its `last` and `best`, or else its files."""
    pattern = series[0].name.pattern
    aliases = [
        other
        for other in everything
        if other.name.pattern.is_alias
        and (other.name.pattern.label, other.name.pattern.suffix) == (pattern.label, pattern.suffix)
    ]
    for wanted in (dict.fromkeys(series + aliases), dict.fromkeys(series)):
        others = [other.file.path for other in everything if other not in wanted]
        if found := _matching([candidate.file.path for candidate in wanted], others):
            return Advice.give(found)
    return Advice.give(*(candidate.file.path for candidate in series))


def _matching(wanted: Sequence[str], others: Sequence[str]) -> str | None:
    """None, if none of the usual shapes tells them apart."""
    folder, names = paths.below_common_folder([*wanted, *others])
    ours, theirs = names[: len(wanted)], names[len(wanted) :]
    if paths.is_pattern(folder) and paths.is_url(folder):
        return None
    for pattern in _patterns(ours):
        if all(_fits(name, pattern) for name in ours) and not any(_fits(name, pattern) for name in theirs):
            return paths.join(folder if paths.is_url(folder) else glob.escape(folder), pattern)
    return None


def _fits(name: str, pattern: str) -> bool:
    parts, patterns = name.split("/"), pattern.split("/")
    return len(parts) == len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))


def _for_numbers(numbers: Sequence[str], wildcard: str, keeps_constants: bool) -> str:
    if keeps_constants and len(set(numbers)) == 1:
        return glob.escape(numbers[0])
    return "*[0-9]" if any(text[0] == "-" for text in numbers) else wildcard


def _patterns(names: Sequence[str]) -> Iterator[str]:
    """The plainest first."""
    pieces = [_NUMBER.split(name) for name in names]  # Text and numbers in turn.
    if len({tuple(own[::2]) for own in pieces}) == 1:
        columns = list(zip(*pieces, strict=True))
        for keeps_constants in (False, True):
            for wildcard in ("[0-9]*", "*[0-9]"):
                yield "".join(
                    _for_numbers(column, wildcard, keeps_constants) if index % 2 else glob.escape(column[0])
                    for index, column in enumerate(columns)
                )
    start = os.path.commonprefix(list(names)).rstrip("0123456789.")  # noqa: RUF071 (by character)
    rests = [name[len(start) :] for name in names]
    end = os.path.commonprefix([rest[::-1] for rest in rests])[::-1]  # noqa: RUF071
    yield f"{glob.escape(start)}*{glob.escape(end)}"
    before_end = {rest[: len(rest) - len(end)][-1:] for rest in rests}
    if all(map(str.isalnum, before_end)):
        letters = "".join(sorted(filter(str.isalpha, before_end)))
        yield f"{glob.escape(start)}*[0-9{letters}]{glob.escape(end)}"
