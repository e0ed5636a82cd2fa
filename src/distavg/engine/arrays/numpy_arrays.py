"""The sum's array operations in NumPy. NumKong casts half precision, which NumPy does slowly or not."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, cast

import numpy as np

# isort: split
import numkong  # After NumPy, or it would import that itself, and swallow a signal that comes meanwhile.

from distavg.buffers import address, aligned
from distavg.engine.arrays.base import Array
from distavg.formats.dtypes import SIZES

_NAMES = {4: "float32", 8: "float64"}  # Of the sum's dtypes, by size. To ask NumPy takes long.
_HALVES = ("bfloat16", "float16")


class NumpyArrays(threading.local):
    def __init__(self, staging: int) -> None:
        self.staging = cache(lambda number: aligned(staging))
        self._scratch: dict[tuple[str, str], Array] = {}

    def host(self, size: int) -> memoryview:
        return aligned(size)

    def memory(self, size: int) -> Array:
        return np.frombuffer(aligned(size), np.uint8)

    def view(self, memory: Array, start: int, count: int, dtype: str) -> Array:
        return np.frombuffer(memory, dtype, count, start)

    def scratch(self, use: str, count: int, dtype: str) -> Array:
        room = self._scratch.get((use, dtype))
        if room is None or len(room) < count:
            size = 1 << (count * SIZES[dtype] - 1).bit_length()
            room = self._scratch[use, dtype] = self.memory(size).view(dtype)
        return room[:count]

    def widen(self, data: memoryview, dtype: str, wide: str, out: Array | None = None) -> Array:
        if dtype == wide and out is None:
            return np.frombuffer(data, dtype)
        if out is None:
            out = self.scratch("wide", len(data) // SIZES[dtype], wide)
        if dtype not in _HALVES:
            out[...] = np.frombuffer(data, dtype)
        elif wide == "float32":
            numkong.astype(_as_halves(data, dtype), "float32", out=out)
        else:  # NumKong has no vector code for this cast.
            out[...] = self.widen(data, dtype, "float32")
        return out

    def add(self, total: Array, values: Array, weight: float, is_first: bool) -> None:
        if is_first:
            np.multiply(values, weight, out=total)
        elif weight == 1:
            total += values
        else:
            total += np.multiply(
                values, weight, out=self.scratch("term", len(values), _NAMES[values.itemsize])
            )

    def divide(self, total: Array, divisor: float) -> None:
        total /= divisor

    def narrow(self, values: Array, out: memoryview, dtype: str) -> None:
        if dtype in _HALVES:
            # Through float32, as torch goes.
            numkong.astype(
                values.astype(np.float32, copy=False), cast(Any, dtype), out=_as_halves(out, dtype)
            )
        else:
            np.frombuffer(out, dtype)[...] = values

    def extremes(self, values: Array) -> tuple[float, float]:
        return float(values.min()), float(values.max())

    def to_numpy(self, values: Array) -> Array:
        return values

    def piece(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # The result is checked instead.

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        yield


def _as_halves(data: memoryview, dtype: Any) -> Any:
    return numkong.from_pointer(address(data), len(data) // 2, dtype, owner=data)
