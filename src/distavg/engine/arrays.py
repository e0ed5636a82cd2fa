"""The few array operations that the sum is written in, and NumPy's version of them."""

import contextlib
import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from distavg.planning.tasks import Task

Array = Any  # A flat np.ndarray or torch.Tensor.
# NumPy converts float16 some twenty times slower than torch. From here on, importing torch is cheaper.
_FLOAT16_NUMBERS = 800_000_000


class Arrays(Protocol):
    """Every thread has scratch space of its own, enough for one piece."""

    @property
    def staging(self) -> memoryview:
        """Host memory to read a piece into."""

    def host(self, size: int) -> memoryview:
        """Page-aligned memory to read into."""

    def memory(self, size: int) -> Array:
        """Bytes on the device."""

    def view(self, memory: Array, start: int, count: int, dtype: str) -> Array: ...

    def widen(self, data: memoryview, dtype: str, wide: str) -> Array:
        """The numbers on the device, valid until this thread's next call."""

    def add(self, total: Array, values: Array, weight: float, is_first: bool) -> None: ...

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
    recipes = {task.recipe: 0 for task in tasks}
    for task in tasks:
        recipes[task.recipe] += task.count
    dtypes = {stored.dtype for task in tasks for stored in task.stored.values()} | {r.write for r in recipes}
    halves = sum(
        count * ((recipe.read == "float16") * len(recipe.rows[0].coefficients) + (recipe.write == "float16"))
        for recipe, count in recipes.items()
    )
    if device == "cpu" and halves < _FLOAT16_NUMBERS and not any(d.startswith("float8") for d in dtypes):
        return NumpyArrays(numbers, staging)
    from distavg.engine.torch_arrays import TorchArrays

    return TorchArrays(numbers, staging, device)


def aligned(size: int) -> memoryview:
    """Anonymous pages. Reads into them are up to three times as fast as into a bytearray."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= 4 << 20 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


class NumpyArrays(threading.local):
    def __init__(self, numbers: int, staging: int) -> None:
        self.staging = aligned(staging)
        self._wide = self.memory(8 * numbers)
        self._spare = self.memory(8 * numbers)
        # NumPy has no bfloat16, but that is the upper half of a float32. Writing each as a uint32, two
        # bytes further on, fills in one upper half and clears the next lower one in a single pass.
        halves = self.memory(4 * numbers + 4)
        self._upper_halves = halves[2:-2].view(np.uint32)
        self._from_halves = halves.view(np.float32)

    def host(self, size: int) -> memoryview:
        return aligned(size)

    def memory(self, size: int) -> Array:
        return np.frombuffer(aligned(size), np.uint8)

    def view(self, memory: Array, start: int, count: int, dtype: str) -> Array:
        return np.frombuffer(memory, dtype, count, start)

    def widen(self, data: memoryview, dtype: str, wide: str) -> Array:
        if dtype == "bfloat16":
            count = len(data) // 2
            self._upper_halves[:count] = np.frombuffer(data, np.uint16)
            values, dtype = self._from_halves[:count], "float32"
        else:
            values = np.frombuffer(data, dtype)
        if dtype == wide:
            return values
        widened = self.view(self._wide, 0, len(values), wide)
        widened[...] = values
        return widened

    def add(self, total: Array, values: Array, weight: float, is_first: bool) -> None:
        if is_first:
            np.multiply(values, weight, out=total)
        elif weight == 1:
            total += values
        else:
            total += np.multiply(values, weight, out=np.frombuffer(self._spare, values.dtype, len(values)))

    def narrow(self, values: Array, out: memoryview, dtype: str) -> None:
        if dtype != "bfloat16":
            np.frombuffer(out, dtype)[...] = values
            return
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        rounded = np.right_shift(bits, 16, out=self.view(self._spare, 0, len(bits), "uint32"))
        rounded &= 1  # Ties go to even.
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        np.frombuffer(out, np.uint16)[...] = rounded

    def extremes(self, values: Array) -> tuple[float, float]:
        return float(values.min()), float(values.max())

    def to_numpy(self, values: Array) -> Array:
        return values

    def piece(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # The result is checked instead.

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        yield
