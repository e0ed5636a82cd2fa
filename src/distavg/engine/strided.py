"""Read a range of a tensor whose blocks are not stored in the output's order."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np

from distavg.engine.transposed import Store
from distavg.errors import InputError
from distavg.formats.blocks import Block, Shape, Stored, axis_order, row_major, span
from distavg.formats.boxes import boxes_of_range
from distavg.formats.dtypes import DTYPES, SIZES, SUMMABLE

_OPAQUE = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
_SLAB = 1 << 20
_TILE = 16
Fetch = Callable[[int, int], bytes | memoryview]  # From an offset and a size to those bytes.


class Source(Protocol):
    def fetch(self, extent: int, offset: int, size: int) -> memoryview: ...
    def fetch_into(self, extent: int, offset: int, buffer: memoryview) -> None: ...


def _slices(origin: Shape, box: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(origin, box, strict=True))


def _copy(target: Any, source: Any) -> None:
    """In strips, if the source's columns lie so far apart that each would evict the last from the cache."""
    if source.strides[-1] < 1024 or source.size < 1 << 14:
        target[...] = source
        return
    whole = source.shape[-1] // _TILE * _TILE
    target[..., whole:] = source[..., whole:]
    # NumPy walks in the order of the target's memory. So in one call, only a target of strips is filled so.
    strips = np.ascontiguousarray(_as_strips(source[..., :whole]))
    _as_strips(target[..., :whole])[...] = strips


def _as_strips(array: Any) -> Any:
    return np.moveaxis(array.reshape(*array.shape[:-1], -1, _TILE), -2, 0)


def _strided(fetch: Fetch, block: Block, inner: Shape, box: Shape, size: int) -> Any:
    offset = block.offset + size * sum(
        start * stride for start, stride in zip(inner, block.strides, strict=True)
    )
    data = fetch(offset, span(box, block.strides) * size)
    return np.ndarray(box, _OPAQUE[size], data, strides=[stride * size for stride in block.strides])


def read_range(
    stored: Stored, strides: Shape, first: int, out: memoryview, source: Source, store: Store | None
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
                _read(target[_slices(at, shared)], block, inner, source, store)
    if negated := stored.blocks[0].negated:
        _flip_signs(out, stored.dtype, negated)


def _read(target: Any, block: Block, inner: Shape, source: Source, store: Store | None) -> None:
    """Fill `target` with the box of the block that begins at `inner`."""
    box, size, fetch = target.shape, target.itemsize, partial(source.fetch, block.extent)
    if store is None or span(box, block.strides) <= 2 * target.size + 4096:
        return _copy(target, _strided(fetch, block, inner, box, size))
    key, whole = (source, block), span(block.shape, block.strides) * size
    wanted = -(-whole * target.size // math.prod(block.shape))
    with store.in_memory(key, whole, wanted, partial(source.fetch_into, block.extent, block.offset)) as data:
        if data:
            return _copy(
                target, _strided(lambda at, _: data[at:], block._replace(offset=0), inner, box, size)
            )
    spilled = store.in_file(key, lambda: _slabs(_strided(fetch, block, (0,) * len(box), block.shape, size)))
    return _copy(
        target, _strided(spilled, block._replace(offset=0, strides=row_major(block.shape)), inner, box, size)
    )


def _slabs(block: Any) -> Iterator[memoryview]:
    """Its bytes in row-major order."""
    for first in range(0, block.size, _SLAB):
        for origin, box in boxes_of_range(block.shape, first, min(first + _SLAB, block.size)):
            slab = np.empty(box, block.dtype)
            _copy(slab, block[_slices(origin, box)])
            yield slab.data


def _flip_signs(data: memoryview, dtype: str, negated: tuple[bool, bool]) -> None:
    if dtype not in SUMMABLE:
        raise InputError("An integer tensor was saved as a lazy negation. Call resolve_neg() before saving.")
    halves = 2 if DTYPES[dtype].real else 1
    sign_bytes = np.frombuffer(data, np.uint8).reshape(-1, halves, SIZES[dtype] // halves)[:, :, -1]
    sign_bytes ^= np.array(negated[:halves], np.uint8) << 7
