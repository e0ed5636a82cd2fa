"""The errors that distavg raises, and the wording that they share."""

import re
from collections.abc import Iterable

_USER_INFO = re.compile(r"(?<=://)(?:[^/@\s:]*:(?!\d+/)[^@\s]*@|[^/\s]*@(?<!://@))")
_QUERY = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*[^\s'\":,.)]")


def redact(text: str) -> str:
    """Remove what may be a credential from every URL in `text`: the user part and the query."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text)) if "://" in text else text


def listing(names: Iterable[str], most: int = 5) -> str:
    """Join names for a sentence, counting those past the first few."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class DistavgError(Exception):
    """The base of every error that distavg raises on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class UsageError(DistavgError, ValueError):
    """The options are wrong, whatever the files hold."""


class InputError(DistavgError):
    """An input cannot be read, or cannot be averaged."""


class NoInputsError(InputError, ValueError):
    """There is nothing to average."""


class MissingFileError(InputError):
    """An input does not exist."""


class FormatError(InputError):
    """A file is damaged, or is no checkpoint."""


class MismatchError(InputError):
    """The checkpoints do not fit each other, or the model."""


class OutputError(DistavgError):
    """An output cannot or must not be written."""


class RankError(DistavgError):
    """A rank died, or the run stopped making progress."""
