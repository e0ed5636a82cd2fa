"""Keep a transposed block at hand while its ranges are summed. Any range of it is spread over all of it."""

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from distavg.buffers import aligned
from distavg.sinks.files import no_room

_POOL_BYTES = 96 << 20
_ONE_AT_A_TIME = threading.Lock()


class Pool:
    """Memory for the blocks of one job. It is used again, since fresh memory is dear."""

    def __init__(self) -> None:
        self._free: list[memoryview] = []
        self._taken = 0
        self._lock = threading.RLock()  # A store may be collected while this thread holds it.

    def take(self, size: int) -> memoryview | None:
        """`size` bytes, if the pool has room. A model has few sizes."""
        with self._lock:
            fitting = next((k for k, free in enumerate(self._free) if len(free) == size), None)
            if fitting is None and self._taken + size > _POOL_BYTES:
                return None
            memory = aligned(size) if fitting is None else self._free.pop(fitting)
            self._taken += len(memory)
            while self._free and self._taken + sum(map(len, self._free)) > _POOL_BYTES:
                del self._free[0]
            return memory

    def give_back(self, memory: memoryview) -> None:
        with self._lock:
            self._taken -= len(memory)
            self._free.append(memory)


@dataclass
class _Held:
    memory: memoryview
    unused: int  # How many of its bytes are still to be asked for.
    users: int = 0


class Store:
    """One task's blocks: in the pool's memory as they are stored, or else in a nameless temporary file.

    For that file each is read whole, one at a time, which is the one exception to the memory bound.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._held: dict[object, _Held] = {}
        self._file: IO[bytes] | None = None
        self._starts: dict[object, int] = {}  # In the file.
        self._locks: dict[object, threading.Lock] = {}

    def __del__(self) -> None:
        """A rank may have wanted only a part of a block."""
        for held in self._held.values():
            self._pool.give_back(held.memory)

    @contextlib.contextmanager
    def in_memory(
        self, key: object, size: int, wanted: int, fill: Callable[[memoryview], object]
    ) -> Iterator[memoryview | None]:
        """The block's `size` bytes, if there is room. It is let go once as many have been `wanted`."""
        lock = self._locks.setdefault(key, threading.Lock())
        with lock:
            if key not in self._held and key not in self._starts and (memory := self._pool.take(size)):
                fill(memory)
                self._held[key] = _Held(memory, size)
            if held := self._held.get(key):
                held.users += 1
        yield held.memory if held else None
        if held:
            with lock:
                held.users, held.unused = held.users - 1, held.unused - wanted
                if held.unused <= 0 and not held.users:
                    self._pool.give_back(self._held.pop(key).memory)

    def in_file(self, key: object, slabs: Callable[[], Iterable[memoryview]]) -> Callable[[int, int], bytes]:
        """Reads, by offset and size, what `slabs` gives."""
        with _ONE_AT_A_TIME:
            if key not in self._starts:
                self._starts[key] = self._append(slabs())
        assert self._file
        descriptor, start = self._file.fileno(), self._starts[key]
        return lambda offset, size: os.pread(descriptor, size, start + offset)

    def _append(self, slabs: Iterable[memoryview]) -> int:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _close, self._file)
            start = self._file.tell()
            self._file.writelines(slabs)
            self._file.flush()
        except OSError as error:
            raise no_room("A transposed tensor", error) from None
        return start


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # It would flush again what did not fit.
        file.close()
