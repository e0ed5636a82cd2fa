"""Read a range of a tensor whose blocks are not stored in the output's order."""

import contextlib
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from distavg.errors import InputError
from distavg.formats.blocks import Block, Shape, Stored, axis_order, row_major, span
from distavg.formats.boxes import boxes_of_range
from distavg.formats.dtypes import DTYPES, SIZES, SUMMABLE
from distavg.sinks.files import no_room

Fetch = Callable[[int, int, int], memoryview]  # An extent, an offset and a size to those bytes.
_OPAQUE = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
_SLAB = 1 << 20
_TILE = 16
_ONE_AT_A_TIME = threading.Lock()


class Spill:
    """Holds one task's transposed blocks, in the output's order, in a nameless temporary file.

    Any range of such a block is spread over all of it. So each is read whole once, one at a time, which
    is the one exception to the memory bound.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._starts: dict[Any, int] = {}

    def fetcher(self, key: Any, load: Callable[[], Any]) -> Fetch:
        with _ONE_AT_A_TIME:
            if key not in self._starts:
                self._starts[key] = self._append(load())
        assert self._file
        descriptor, start = self._file.fileno(), self._starts[key]
        return lambda _, offset, size: memoryview(os.pread(descriptor, size, start + offset))

    def _append(self, block: Any) -> int:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _close, self._file)
            start = self._file.tell()
            for first in range(0, block.size, _SLAB):
                for origin, box in boxes_of_range(block.shape, first, min(first + _SLAB, block.size)):
                    slab = np.empty(box, block.dtype)
                    _copy(slab, block[_slices(origin, box)])
                    self._file.write(slab.data)
            self._file.flush()
        except OSError as error:
            raise no_room("A transposed tensor", error) from None
        return start


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # It would flush again what did not fit.
        file.close()


def _slices(origin: Shape, box: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(origin, box, strict=True))


def _copy(target: Any, source: Any) -> None:
    """In strips, if the source's columns lie so far apart that each would evict the last from the cache."""
    if source.strides[-1] < 1024 or source.size < 1 << 14:
        target[...] = source
        return
    for column in range(0, source.shape[-1], _TILE):
        target[..., column : column + _TILE] = source[..., column : column + _TILE]


def _strided(fetch: Fetch, block: Block, inner: Shape, box: Shape, size: int) -> Any:
    offset = block.offset + size * sum(
        start * stride for start, stride in zip(inner, block.strides, strict=True)
    )
    data = fetch(block.extent, offset, span(box, block.strides) * size)
    return np.ndarray(box, _OPAQUE[size], data, strides=[stride * size for stride in block.strides])


def read_range(
    stored: Stored, strides: Shape, first: int, out: memoryview, fetch: Fetch, spill: Spill | None, key: Any
) -> None:
    """Fill `out` with the elements from `first` on, in the order that `strides` give."""
    size, order = SIZES[stored.dtype], axis_order(strides)
    flat: Any = np.frombuffer(out, _OPAQUE[size])

    def permuted(values: Shape, scalar: int) -> Shape:
        return tuple(values[axis] for axis in order) or (scalar,)

    blocks = [
        b._replace(
            origin=permuted(b.origin or (0,) * len(order), 0),
            shape=permuted(b.shape, 1),
            strides=permuted(b.strides, 1),
        )
        for b in stored.blocks
    ]
    done = 0
    for origin, box in boxes_of_range(permuted(stored.shape, 1), first, first + len(flat)):
        target = flat[done : done + math.prod(box)].reshape(box)
        done += target.size
        for block in blocks:
            assert block.origin
            low = tuple(map(max, origin, block.origin))
            ends = zip(origin, box, block.origin, block.shape, strict=True)
            shared = tuple(min(a + m, b + n) - start for start, (a, m, b, n) in zip(low, ends, strict=True))
            if min(shared) > 0:
                inner = tuple(start - corner for start, corner in zip(low, block.origin, strict=True))
                at = tuple(start - corner for start, corner in zip(low, origin, strict=True))
                _copy(target[_slices(at, shared)], _read(fetch, block, inner, shared, size, spill, key))
    if negated := stored.blocks[0].negated:
        _flip_signs(out, stored.dtype, negated)


def _read(
    fetch: Fetch, block: Block, inner: Shape, box: Shape, size: int, spill: Spill | None, key: Any
) -> Any:
    if spill is None or span(box, block.strides) <= 2 * math.prod(box) + 4096:
        return _strided(fetch, block, inner, box, size)
    spilled = spill.fetcher((key, block), lambda: _strided(fetch, block, (0,) * len(box), block.shape, size))
    return _strided(spilled, block._replace(offset=0, strides=row_major(block.shape)), inner, box, size)


def _flip_signs(data: memoryview, dtype: str, negated: tuple[bool, bool]) -> None:
    if dtype not in SUMMABLE:
        raise InputError("An integer tensor was saved as a lazy negation. Call resolve_neg() before saving.")
    halves = 2 if DTYPES[dtype].real else 1
    sign_bytes = np.frombuffer(data, np.uint8).reshape(-1, halves, SIZES[dtype] // halves)[:, :, -1]
    sign_bytes ^= np.array(negated[:halves], np.uint8) << 7
