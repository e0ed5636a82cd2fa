"""The local filesystem, without fsspec in between: direct range reads in, a rename out."""

import contextlib
import errno
import fcntl
import glob as globbing
import os
import shutil
import stat as modes
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

from distavg.errors import InputError, MissingFileError, OutputError
from distavg.storage.base import Buffer, File

_WRITE_BACK_BYTES = 8 << 20
_KEPT_OPEN = threading.Semaphore(os.sysconf("SC_OPEN_MAX") // 4)


def _unreadable(path: str, error: OSError) -> InputError:
    missing = isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.ENAMETOOLONG
    return (MissingFileError if missing else InputError)(f"{path}: {error.strerror}.")


def stat(path: str) -> File:
    try:
        found = os.stat(path)
    except OSError as error:
        raise _unreadable(path, error) from None
    is_folder = modes.S_ISDIR(found.st_mode)
    is_stream = not (is_folder or modes.S_ISREG(found.st_mode))
    return File(path, found.st_size, str(found.st_mtime_ns), found.st_mtime, is_folder, is_stream)


def children(path: str) -> list[File]:
    try:
        return _existing([os.path.join(path, name) for name in os.listdir(path)])
    except OSError as error:
        raise _unreadable(path, error) from None


def glob(pattern: str) -> list[File]:
    return _existing([path.rstrip("/") for path in globbing.glob(pattern, recursive=True)])


def _existing(paths: list[str]) -> list[File]:
    """Dangling links drop out, as do files that a live run has just rotated away."""
    files = []
    for path in paths:
        with contextlib.suppress(InputError):
            files.append(stat(path))
    return files


def read_all(path: str, most: int) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read(most)
    except OSError as error:
        raise _unreadable(path, error) from None


def remove(path: str) -> None:
    (os.rmdir if os.path.isdir(path) else os.remove)(path)


class Reader:
    """Keeps its descriptor while the process has some to spare, and otherwise opens for each read."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._kept: int | None = None
        self._lock = threading.Lock()

    def read(self, start: int, size: int) -> bytes:
        buffer = bytearray(size)
        self._fill(start, size, [memoryview(buffer)])
        return bytes(buffer)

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


class Draft:
    """Grows in a hidden folder beside the output. A lock in it tells a live run from a killed one."""

    def __init__(self, path: str, replace: bool) -> None:
        self._path, self._replace = path, replace
        self._stream: BinaryIO | None = None
        self._written = self._flushed = 0
        self._folder, name = os.path.split(os.path.abspath(path))
        prefix = f".{name[:50]}.distavg-"
        with self._errors():
            os.makedirs(self._folder, exist_ok=True)
            for sibling in os.listdir(self._folder):
                if sibling.startswith(prefix):
                    _remove_if_abandoned(os.path.join(self._folder, sibling))
            self._staging = tempfile.mkdtemp(prefix=prefix, dir=self._folder)
            self._lock = os.open(os.path.join(self._staging, "lock"), os.O_RDWR | os.O_CREAT)
            _try_lock(self._lock)
        self._new = os.path.join(self._staging, "new")
        self._has_folder = False

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"{self._path} could not be written: {error.strerror}.") from None

    def start(self, name: str, size: int) -> None:
        with self._errors():
            self._finish_file()
            path = self._new
            if name and not self._has_folder:
                os.mkdir(path)
                self._has_folder = True
            # One level at a time, so that a draft that was swept away is never half made again.
            for part in name.split("/") if name else ():
                if path != self._new:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(path)
                path = os.path.join(path, part)
            self._stream = open(path, "xb", buffering=256 << 10)  # noqa: SIM115
            self._written = self._flushed = 0

    def write(self, data: Buffer) -> None:
        assert self._stream
        try:
            self._written += self._stream.write(data)
            if self._written - self._flushed >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                # Starts the write-back without waiting for it, which leaves little to the final sync.
                # It also frees the pages that are on disk by now, for the next writes to use again.
                start = max(0, self._flushed - 4 * _WRITE_BACK_BYTES)
                os.posix_fadvise(self._stream.fileno(), start, self._written - start, os.POSIX_FADV_DONTNEED)
                self._flushed = self._written
        except OSError:
            with self._errors():
                raise

    def _finish_file(self) -> None:
        if self._stream:
            self._stream.flush()
            os.fsync(self._stream.fileno())
            self._stream.close()
            self._stream = None

    def commit(self) -> None:
        with self._errors():
            self._finish_file()
            if self._replace or not self._link():
                self._rename()
            with contextlib.suppress(OSError):  # Not every filesystem can sync a folder.
                descriptor = os.open(self._folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        self.abort()

    def _link(self) -> bool:
        """Publish a file unless its name is taken, in one step, where the filesystem can."""
        try:
            os.link(self._new, self._path)
        except OSError:
            return False
        return True

    def _rename(self) -> None:
        if os.path.lexists(self._path) and not self._replace:
            raise OutputError(f"{self._path} appeared during the run, and is kept. --force replaces it.")
        if os.path.lexists(self._path) and (self._has_folder or os.path.isdir(self._path)):
            old = os.path.join(self._staging, "old")
            os.rename(self._path, old)
            try:
                os.rename(self._new, self._path)
            except BaseException:
                os.rename(old, self._path)
                raise
        else:
            os.replace(self._new, self._path)

    def abort(self) -> None:
        if self._stream:
            with contextlib.suppress(OSError):
                self._stream.close()
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1
            shutil.rmtree(self._staging, ignore_errors=True)


def _try_lock(descriptor: int) -> bool:
    """False if another run holds the lock. A filesystem without locks cannot object."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _remove_if_abandoned(staging: str) -> None:
    with contextlib.suppress(OSError), open(os.path.join(staging, "lock"), "ab") as lock:
        if _try_lock(lock.fileno()):
            # Renamed first: were its run alive after all, it fails rather than publish what is left.
            os.rename(staging, staging + "~")
            shutil.rmtree(staging + "~", ignore_errors=True)
