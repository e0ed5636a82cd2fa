"""Bytes in and out, for local paths and fsspec URLs alike."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from distavg import limits
from distavg.errors import InputError, MissingFileError
from distavg.storage import local, paths
from distavg.storage.base import Buffer, Draft, File, Reader

__all__ = ["Buffer", "Draft", "File", "Reader", "paths"]

T = TypeVar("T")
R = TypeVar("R")


class _Backend(Protocol):
    def stat(self, path: str, /) -> File: ...
    def children(self, path: str, /) -> list[File]: ...
    def glob(self, pattern: str, /) -> list[File]: ...
    def read_all(self, path: str, most: int, /) -> bytes: ...
    def remove(self, path: str, /) -> None: ...
    @property
    def Reader(self) -> Callable[[File], Reader]: ...
    @property
    def Draft(self) -> Callable[[str, bool], Draft]: ...


def _backend(path: str) -> _Backend:
    if not paths.is_url(path):
        return local
    from distavg.storage import remote  # Importing fsspec takes as long as a small job.

    return remote


def stat(path: str) -> File:
    return _backend(path).stat(path)


def look(path: str) -> File | None:
    """Like `stat`, for a path that need not exist."""
    try:
        return None if "\0" in path else stat(path)
    except MissingFileError:
        return None


def children(folder: str) -> dict[str, File]:
    return {paths.name(file.path): file for file in _backend(folder).children(folder)}


def glob(pattern: str) -> list[File]:
    return _backend(pattern).glob(pattern)


def remove(path: str) -> None:
    """Remove a file, or a folder that is empty."""
    _backend(path).remove(path)


def reader(file: File) -> Reader:
    return _backend(file.path).Reader(file)


def draft(path: str, replace: bool) -> Draft:
    return _backend(path).Draft(path, replace)


def read_text(file: File) -> str:
    """The whole of a list file or a side file."""
    too_long = InputError(f"{file.path} is over the limit of {limits.TEXT_BYTES >> 20} MiB for a text file.")
    if file.size > limits.TEXT_BYTES:
        raise too_long
    data = _backend(file.path).read_all(file.path, limits.TEXT_BYTES + 1)
    if len(data) > limits.TEXT_BYTES:
        raise too_long
    return decode(data, file.path)


def decode(data: bytes, source: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{source} is not UTF-8 text (see byte {error.start}). If it is text, save it as UTF-8."
        ) from None


def check_unchanged(
    file: File, when: str = "during the run. Run again once nothing is writing to it."
) -> None:
    now = look(file.path)
    if now is None or (now.size, now.version) != (file.size, file.version):
        what = "vanished" if now is None else "changed"
        raise InputError(f"{file.path} {what} {when}")


def each(function: Callable[[T], R], items: Sequence[T], where: str) -> list[R]:
    """Map `function` over `items`: concurrently if `where` is remote, since then most of it is waiting."""
    if len(items) < 2 or not paths.is_url(where):
        return [function(item) for item in items]
    with ThreadPoolExecutor(16, thread_name_prefix="distavg-header") as pool:
        return list(pool.map(function, items))
