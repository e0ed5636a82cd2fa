"""List files, as people write them."""

import itertools
import re
import sys
from typing import NamedTuple

from distavg import limits, storage
from distavg.errors import InputError, NoInputsError
from distavg.storage import File, paths

_QUOTED = re.compile(r"[\"'\u201c\u2018](.*)[\"'\u201d\u2019]")
_WITH_NUMBER = re.compile(r"(.*[^\s,;])[\s,;]+([\"']?)([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\2[\s,;]*")


class Line(NamedTuple):
    """One input as it was given. `matches` is empty if it names nothing."""

    text: str
    matches: list[File]
    is_glob: bool = False
    weight: float | None = None


def find(text: str, beside: str | None = None) -> Line:
    """Look in the current folder and in `beside`. A literal path wins over a glob."""
    path = paths.clean(text)
    places = [path]
    if beside and not paths.is_url(path) and not path.startswith("/"):
        places.append(paths.join(beside, path))
    hits, is_glob = [[file] for place in places if (file := storage.look(place))], False
    if not hits and paths.is_pattern(path):
        patterns = [path, *(paths.join(re.sub(r"([*?\[])", r"[\1]", beside or ""), path) for _ in places[1:])]
        hits, is_glob = [files for pattern in patterns if (files := storage.glob(pattern))], True
    if len(hits) > 1 and len({frozenset(storage.identity(file.path) for file in hit) for hit in hits}) > 1:
        raise InputError(
            f"{text} is both in the current folder and beside the list, in {beside}. "
            "Write the whole path, or run from the list's folder."
        )
    return Line(text, hits[0] if hits else [], is_glob)


def read(file: File | None) -> list[Line]:
    """The lines of a list file, or of stdin."""
    name = file.path if file else "The standard input"
    text = storage.read_text(file) if file else storage.decode(_read_stdin(), name)
    if "\0" in text:
        raise InputError(f"{name} is neither a checkpoint nor UTF-8 text. If it is a list, save it as UTF-8.")
    trimmed = (_trimmed(match[0]) for match in re.finditer(r"[^\r\n]+", text))
    meant = (line for line in trimmed if line.strip(",; \t") and line[0] != "#")
    texts = list(itertools.islice(meant, limits.CHECKPOINTS + 1))
    if not texts:
        raise NoInputsError(f"{name} lists no checkpoints. Write one path a line.")
    if len(texts) > limits.CHECKPOINTS:
        raise InputError(f"{name} is over the limit of {limits.CHECKPOINTS:,} lines.")
    beside = paths.parent(file.path) if file and not file.is_stream else None
    where = beside if beside and paths.is_url(beside) else _unquoted(texts[0])
    lines = storage.each(lambda text: find(_unquoted(text), beside), texts, where)
    # A number at the end of a line is a coefficient only if the whole line names nothing.
    splits = [
        None if line.matches else _WITH_NUMBER.fullmatch(text)
        for text, line in zip(texts, lines, strict=True)
    ]
    numbered = list(filter(None, splits))
    weighted = storage.each(
        lambda match: find(_unquoted(match[1]), beside)._replace(weight=float(match[3])), numbered, where
    )
    if all(splits):
        return weighted
    for match, line in zip(numbered, weighted, strict=True):
        if line.matches:
            odd = texts[splits.index(None)]
            raise InputError(f"{name}: {odd!r} has no coefficient, but {match[0]!r} has. Give all or none.")
    return lines


def _read_stdin() -> bytes:
    try:
        return sys.stdin.buffer.read(limits.TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"The standard input could not be read: {error.strerror}.") from None


def _trimmed(text: str) -> str:
    return text.strip().strip("\ufeff\u200b\x1a").strip()


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[1] if quoted else text
