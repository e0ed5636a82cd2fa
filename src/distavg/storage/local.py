"""The local filesystem, as an input: listings and range reads, without fsspec in between."""

import contextlib
import errno
import glob as globbing
import io
import os
import stat as modes
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from distavg.errors import InputError, MissingFileError, OutputError
from distavg.storage.base import File

_KEPT_OPEN = threading.Semaphore(os.sysconf("SC_OPEN_MAX") // 4)


def _unreadable(path: str, error: OSError) -> InputError:
    missing = isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.ENAMETOOLONG
    return (MissingFileError if missing else InputError)(f"{path}: {error.strerror}.")


def _check_not_dangling(file: File) -> None:
    if file.is_dangling:
        raise MissingFileError(f"{file.path} is a dangling link: what it leads to is gone, or out of reach.")


def stat(path: str) -> File:
    try:
        found = os.stat(path)
    except OSError as error:
        if os.path.islink(path):
            return File(path, 0, "", 0, is_dangling=True)
        raise _unreadable(path, error) from None
    is_folder = modes.S_ISDIR(found.st_mode)
    return File(
        path,
        found.st_size,
        str(found.st_mtime_ns),
        found.st_mtime,
        is_folder,
        is_stream=not (is_folder or modes.S_ISREG(found.st_mode)),
        # No program can set the change time. The device's number is left out: it differs between nodes.
        fingerprint=f"{found.st_ino} {found.st_ctime_ns}" if found.st_ino else "",
    )


def children(path: str) -> list[File]:
    try:
        return _existing([os.path.join(path, name) for name in os.listdir(path)])
    except OSError as error:
        raise _unreadable(path, error) from None


def glob(pattern: str) -> list[File]:
    """A dangling link in the place of a folder on the way is given too, since it may have held a match."""
    found = [path.rstrip("/") for path in globbing.glob(pattern, recursive=True)]
    folders = pattern
    while found and globbing.has_magic(folders := os.path.dirname(folders)) and "**" not in folders:
        found += [path for path in globbing.glob(folders) if not os.path.exists(path)]
    return _existing(found)


def _existing(paths: list[str]) -> list[File]:
    """Files that a live run has just rotated away drop out."""
    files = []
    for path in paths:
        with contextlib.suppress(InputError):
            files.append(stat(path))
    return files


def read_all(file: File, most: int) -> bytes:
    _check_not_dangling(file)
    try:
        with open(file.path, "rb") as stream:
            return stream.read(most)
    except OSError as error:
        raise _unreadable(file.path, error) from None


def remove(path: str) -> None:
    try:
        (os.rmdir if os.path.isdir(path) else os.remove)(path)
    except OSError as error:
        raise OutputError(f"{path} could not be removed: {error.strerror}.") from None


def reader(file: File) -> "_Reader":
    _check_not_dangling(file)
    return _Reader(file)


class _Reader:
    """Keeps its descriptor while the process has some to spare, and otherwise opens for each read."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._kept: int | None = None
        self._lock = threading.Lock()

    def read(self, start: int, size: int) -> bytes:
        buffer = io.BytesIO(bytes(size))  # Unlike a bytearray, it becomes bytes without a copy.
        with buffer.getbuffer() as view:
            self._fill(start, size, [view])
        return buffer.getvalue()

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        return partial(self._fill, start, size, buffers)

    def _fill(self, start: int, size: int, buffers: Sequence[memoryview]) -> None:
        try:
            descriptor = self._open() if self._kept is None else self._kept
            try:
                count = os.preadv(descriptor, buffers, start)
            finally:
                if descriptor != self._kept:
                    os.close(descriptor)
        except OSError as error:
            raise _unreadable(self._file.path, error) from None
        if count == 0 < size:
            raise InputError(f"{self._file.path} changed while it was being read: it is shorter now.")
        if count < size:  # Network and FUSE filesystems may answer in parts.
            self._fill(start + count, size - count, list(_after(buffers, count)))

    def _open(self) -> int:
        descriptor = os.open(self._file.path, os.O_RDONLY)
        with self._lock:
            if self._kept is None and _KEPT_OPEN.acquire(blocking=False):
                self._kept = descriptor
        return descriptor

    def close(self) -> None:
        if self._kept is not None:
            os.close(self._kept)
            self._kept = None
            _KEPT_OPEN.release()


def _after(buffers: Sequence[memoryview], count: int) -> Iterator[memoryview]:
    for buffer in buffers:
        if count < len(buffer):
            yield buffer[max(count, 0) :]
        count -= len(buffer)
