"""The sum's array operations in NumPy."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from distavg.buffers import aligned
from distavg.engine.arrays.base import Array
from distavg.engine.arrays.halves import Halves
from distavg.formats.dtypes import SIZES

_HALVES = ("bfloat16", "float16")


class NumpyArrays(threading.local):
    def __init__(self, numbers: int, staging: int) -> None:
        self.staging = aligned(staging)
        self._scratch = {use: self.memory(8 * numbers) for use in ("wide", "term")}
        self._halves = Halves(*(self.memory(4 * numbers + 4) for _ in range(3)))

    def host(self, size: int) -> memoryview:
        return aligned(size)

    def memory(self, size: int) -> Array:
        return np.frombuffer(aligned(size), np.uint8)

    def view(self, memory: Array, start: int, count: int, dtype: str) -> Array:
        return np.frombuffer(memory, dtype, count, start)

    def scratch(self, use: str, count: int, dtype: str) -> Array:
        size = count * SIZES[dtype]
        if use not in self._scratch or len(self._scratch[use]) < size:
            self._scratch[use] = self.memory(1 << (size - 1).bit_length())
        return self.view(self._scratch[use], 0, count, dtype)

    def widen(self, data: memoryview, dtype: str, wide: str) -> Array:
        if dtype in _HALVES:
            values, dtype = self._halves.widen(np.frombuffer(data, np.uint16), dtype), "float32"
        else:
            values = np.frombuffer(data, dtype)
        if dtype == wide:
            return values
        widened = self.scratch("wide", len(values), wide)
        widened[...] = values
        return widened

    def add(self, total: Array, values: Array, weight: float, is_first: bool) -> None:
        if is_first:
            np.multiply(values, weight, out=total)
        elif weight == 1:
            total += values
        else:
            total += np.multiply(
                values, weight, out=np.frombuffer(self._scratch["term"], values.dtype, len(values))
            )

    def divide(self, total: Array, divisor: float) -> None:
        total /= divisor

    def narrow(self, values: Array, out: memoryview, dtype: str) -> None:
        if dtype in _HALVES:
            self._halves.narrow(values.astype(np.float32, copy=False), np.frombuffer(out, np.uint16), dtype)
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
