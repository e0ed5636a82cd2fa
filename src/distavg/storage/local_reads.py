"""Range reads of a local file, from the page cache, a disk or a network filesystem."""

import errno
import io
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from distavg.errors import InputError
from distavg.storage import depth, local
from distavg.storage.base import Distance, File, Reader

_KEPT_OPEN = threading.Semaphore(os.sysconf("SC_OPEN_MAX") // 4)
_CACHE_SECONDS = 50e-6  # A cached byte takes a twentieth of this, and the fastest link twice as long.


def distance(file: File, offset: int) -> Distance:
    """Where the byte at `offset` would come from. What is wrong with the file is left to its reader."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            return _probe(descriptor, offset)
        finally:
            os.close(descriptor)
    except OSError:
        return Distance.CACHE


def _probe(descriptor: int, offset: int) -> Distance:
    """A disk's filesystem says whether a read would wait. The others cannot, so the read is timed."""
    if hasattr(os, "RWF_NOWAIT"):
        try:
            os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
        except OSError as error:
            if error.errno == errno.EAGAIN:
                return Distance.DISK
        else:
            return Distance.CACHE
    started = time.perf_counter()
    os.pread(descriptor, 1, offset)
    return Distance.CACHE if time.perf_counter() - started < _CACHE_SECONDS else Distance.NETWORK


def reader(file: File, distance: Distance = Distance.CACHE) -> Reader:
    local.check_not_dangling(file)
    if distance is Distance.CACHE:
        return _Reader(file)
    return _DeepReader(file, is_direct=distance is Distance.NETWORK)


class _Descriptor:
    """It is kept while the process has some to spare, and otherwise opened for each read."""

    def __init__(self, path: str, flags: int) -> None:
        self._path, self._flags = path, flags
        self._kept: int | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def preadv(self, buffers: Sequence[memoryview], start: int) -> int:
        kept = self._kept
        descriptor = os.open(self._path, self._flags) if kept is None else kept
        try:
            return os.preadv(descriptor, buffers, start)
        finally:
            if kept is None:
                self._keep_or_close(descriptor)

    def _keep_or_close(self, descriptor: int) -> None:
        with self._lock:
            if self._kept is None and not self._is_closed and _KEPT_OPEN.acquire(blocking=False):
                self._kept = descriptor
                return
        os.close(descriptor)

    def close(self) -> None:
        with self._lock:
            kept, self._kept, self._is_closed = self._kept, None, True
        if kept is not None:
            os.close(kept)
            _KEPT_OPEN.release()


class _Reader:
    """Reads in the caller's thread."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._descriptor = _Descriptor(file.path, os.O_RDONLY)

    def read(self, start: int, size: int) -> bytes:
        buffer = io.BytesIO(bytes(size))  # Unlike a bytearray, it becomes bytes without a copy.
        with buffer.getbuffer() as view:
            self._fill(start, size, [view])
        return buffer.getvalue()

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        return partial(self._fill, start, size, buffers)

    def _fill(self, start: int, size: int, buffers: Sequence[memoryview]) -> None:
        try:
            count = self._preadv(buffers, start)
        except OSError as error:
            raise local.unreadable(self._file.path, error) from None
        if count == 0 < size:
            raise InputError(f"{self._file.path} changed while it was being read: it is shorter now.")
        if count < size:  # Network and FUSE filesystems may answer in parts.
            self._fill(start + count, size - count, list(_after(buffers, count)))

    def _preadv(self, buffers: Sequence[memoryview], start: int) -> int:
        return self._descriptor.preadv(buffers, start)

    def close(self) -> None:
        self._descriptor.close()


class _DeepReader(_Reader):
    """Starts each read at once, in another thread.

    A direct read is one request of the full size. Through the cache, a network filesystem cuts it into
    small ones, and filling the cache takes more time than the sum. A disk is read through the cache,
    so that the next job on these checkpoints finds them there.
    """

    def __init__(self, file: File, is_direct: bool) -> None:
        super().__init__(file)
        self._direct = _Descriptor(file.path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
        self._is_direct = is_direct

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        return depth.requests().submit(self._fill, start, size, buffers).result

    def _preadv(self, buffers: Sequence[memoryview], start: int) -> int:
        if self._is_direct:
            try:
                return self._direct.preadv(buffers, start)
            except OSError:  # Some filesystems have no direct reads, or only aligned ones.
                self._is_direct = False
        return super()._preadv(buffers, start)

    def close(self) -> None:
        super().close()
        self._direct.close()


def _after(buffers: Sequence[memoryview], count: int) -> Iterator[memoryview]:
    for buffer in buffers:
        if count < len(buffer):
            yield buffer[max(count, 0) :]
        count -= len(buffer)
