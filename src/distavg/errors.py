"""The errors that distavg raises, and the wording that they share."""

import copy
import re
import shlex
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

_USER_INFO = re.compile(r"(?<=://)(?:[^/@\s:]*:(?!\d+/)[^@\s]*@|[^/\s]*@(?<!://@))")
_QUERY = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*[^\s'\":,.)]")


def without_user(text: str) -> str:
    return _USER_INFO.sub("", text)


def redact(text: str) -> str:
    """Remove what may be a credential from every URL in `text`: the user part and the query."""
    return _QUERY.sub(r"\1", without_user(text)) if "://" in text else text


def printable(text: str) -> str:
    """Control characters as escapes, so that no name can command a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listing(names: Iterable[str], most: int = 5) -> str:
    """Join names for a sentence, counting those past the first few."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spelled(option: str) -> str:
    return "--" + option.replace("_", "-")


class Advice(NamedTuple):
    """One way out of an error: the same call with these changes. Its text is what to type."""

    inputs: tuple[str, ...]  # In place of all that were given. Empty: they stay.
    options: dict[str, Any]  # To set, as in Python.

    @classmethod
    def give(cls, *inputs: str) -> "Advice":
        return cls(inputs, {})

    @classmethod
    def use(cls, **options: Any) -> "Advice":
        return cls((), options)

    def __str__(self) -> str:
        words = list(self.inputs)
        for name, value in self.options.items():
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += [spelled(name)] if value is True else [spelled(name), text]
        return shlex.join(words)


class DistavgError(Exception):
    """The base of every error that distavg raises on purpose. Its text is a line, and one for each item."""

    def __init__(self, message: str, items: Iterable[str] = (), *, advice: Iterable[Advice] = ()) -> None:
        super().__init__(printable(redact(message)))
        self.items = [printable(redact(item)) for item in items]
        self.advice = list(advice)

    def __str__(self) -> str:
        return "\n  ".join([self.args[0], *self.items])

    def reworded(self, reword: Callable[[str], str]) -> "DistavgError":
        """The same error, with all its fields, and another first line."""
        error = copy.copy(self)
        error.args = (printable(reword(self.args[0])),)
        return error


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


class ChecksumError(FormatError):
    """Some of the bytes of the file `path` fail their CRC."""

    def __init__(self, message: str, *, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class NotFiniteError(InputError):
    """A checkpoint has a NaN or an infinity that the others do not share."""


class MismatchError(InputError):
    """The checkpoints do not fit each other, or the model."""


class OutputError(DistavgError):
    """An output cannot or must not be written."""


class EvaluationError(DistavgError):
    """A search's command failed, or an evaluation gave no score."""


class RankError(DistavgError):
    """A rank died, or the run stopped making progress."""


class Notice(UserWarning):
    """What a report's `notices` would have, from a call that returns no report."""
