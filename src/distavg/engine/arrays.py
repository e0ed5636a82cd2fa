"""The few array operations that the sum is written in, and NumPy's version of them."""

import contextlib
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from distavg.engine.halves import Halves
from distavg.formats.dtypes import SIZES
from distavg.planning.tasks import Task

Array = Any  # A flat np.ndarray or torch.Tensor.
_HUGE_PAGE = 2 << 20
_HALVES = ("bfloat16", "float16")


class Arrays(Protocol):
    """Every thread has scratch space of its own, enough for one piece. All versions round alike."""

    @property
    def staging(self) -> memoryview:
        """Host memory to read a piece into."""

    def host(self, size: int) -> memoryview:
        """Page-aligned memory to read into."""

    def memory(self, size: int) -> Array:
        """Bytes on the device."""

    def view(self, memory: Array, start: int, count: int, dtype: str) -> Array: ...

    def scratch(self, use: str, count: int, dtype: str) -> Array:
        """This thread's space on the device for one `use`. That of "term" lasts until the next `add`."""

    def widen(self, data: memoryview, dtype: str, wide: str) -> Array:
        """The numbers on the device, valid until this thread's next call."""

    def add(self, total: Array, values: Array, weight: float, is_first: bool) -> None: ...

    def divide(self, total: Array, divisor: float) -> None: ...

    def narrow(self, values: Array, out: memoryview, dtype: str) -> None:
        """Round to nearest, into host memory."""

    def extremes(self, values: Array) -> tuple[float, float]:
        """The least and the greatest, or NaN."""

    def to_numpy(self, values: Array) -> Array: ...

    def piece(self) -> AbstractContextManager[None]:
        """Surrounds a thread's work on one piece, which is complete on leaving."""

    def session(self) -> AbstractContextManager[None]:
        """Surrounds the whole run."""


def choose(tasks: Sequence[Task], device: str, numbers: int, staging: int) -> Arrays:
    """NumPy where it will do, since `import torch` takes longer than most jobs."""
    dtypes = {stored.dtype for task in tasks for stored in task.stored.values()}
    dtypes |= {task.recipe.write for task in tasks}
    float16 = sum(t.count * len(t.recipe.rows[0].coefficients) for t in tasks if t.recipe.read == "float16")
    # From here on, torch's faster conversions make up for its start.
    enough = 1e7 if "torch" in sys.modules else 7e9
    if device == "cpu" and float16 < enough and not any(d.startswith("float8") for d in dtypes):
        return NumpyArrays(numbers, staging)
    from distavg.engine.torch_arrays import TorchArrays

    return TorchArrays(staging, device)


def aligned(size: int) -> memoryview:
    """Anonymous pages. Reads into them are up to three times as fast as into a bytearray."""
    is_huge = size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")
    whole = size + -size % _HUGE_PAGE if is_huge else max(size, 1)
    try:
        pages = mmap.mmap(-1, whole, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"{whole:,} bytes could not be allocated") from error
    if is_huge:
        with contextlib.suppress(OSError):  # The last, partly used one stays small if it is a mere tail.
            pages.madvise(mmap.MADV_HUGEPAGE, 0, whole - _HUGE_PAGE * (0 < size % _HUGE_PAGE < size // 2))
    return memoryview(pages)[:size]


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
