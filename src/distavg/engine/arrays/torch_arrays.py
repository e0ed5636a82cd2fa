"""The sum's array operations in torch: for GPUs and float8."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
import torch

from distavg.buffers import aligned
from distavg.engine.arrays.base import Array
from distavg.formats.dtypes import SIZES


class TorchArrays(threading.local):
    """On a GPU each thread has a stream and a pinned buffer, so one's copies overlap the others' reads."""

    def __init__(self, staging: int, device: str) -> None:
        self.staging = cache(lambda number: self.host(staging))
        self._scratch: dict[str, Array] = {}
        self._device = torch.device(device)
        self._on_gpu = self._device.type == "cuda"

    def _room(self, use: str, count: int, dtype: torch.dtype) -> Array:
        """Scratch space that grows to the size that is needed, since a GPU's is not allocated lazily."""
        size = count * dtype.itemsize
        if use not in self._scratch or len(self._scratch[use]) < size:
            self._scratch[use] = self.memory(1 << (size - 1).bit_length())
        return self._scratch[use][:size].view(dtype)

    def scratch(self, use: str, count: int, dtype: str) -> Array:
        return self._room(use, count, getattr(torch, dtype))

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def host(self, size: int) -> memoryview:
        if not self._on_gpu:
            return aligned(size)
        with torch.cuda.device(self._device):  # Pinning needs a context, and must not make one on GPU 0.
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data

    def memory(self, size: int) -> Array:
        if not self._on_gpu:
            return torch.frombuffer(aligned(size), dtype=torch.uint8)
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def view(self, memory: Array, start: int, count: int, dtype: str) -> Array:
        return memory[start : start + count * SIZES[dtype]].view(getattr(torch, dtype))

    def widen(self, data: memoryview, dtype: str, wide: str, out: Array | None = None) -> Array:
        values = torch.frombuffer(data, dtype=getattr(torch, dtype))
        if self._on_gpu:
            values = self._room("stored", len(values), values.dtype).copy_(values)
        if out is not None:
            return out.copy_(values)
        return (
            values if dtype == wide else self._room("wide", len(values), getattr(torch, wide)).copy_(values)
        )

    def add(self, total: Array, values: Array, weight: float, is_first: bool) -> None:
        if is_first:
            torch.mul(values, weight, out=total)
        elif weight == 1:
            total += values
        else:  # Not add's alpha, which rounds once or twice as the hardware likes.
            total += torch.mul(values, weight, out=self._room("term", len(values), values.dtype))

    def divide(self, total: Array, divisor: float) -> None:
        total /= total.new_full((), divisor)  # Given a number, CUDA would multiply by its rounded reciprocal.

    def narrow(self, values: Array, out: memoryview, dtype: str) -> None:
        result = torch.frombuffer(out, dtype=getattr(torch, dtype))
        if self._on_gpu and values.dtype != result.dtype:  # Or torch would cast it on the CPU.
            values = self._room("stored", len(values), result.dtype).copy_(values)
        result.copy_(values)

    def extremes(self, values: Array) -> tuple[float, float]:
        least, greatest = torch.stack(values.aminmax()).tolist()
        return least, greatest

    def to_numpy(self, values: Array) -> Array:
        return values.cpu().numpy()

    @contextlib.contextmanager
    def piece(self) -> Iterator[None]:
        with np.errstate(all="ignore"), torch.inference_mode():
            if not self._on_gpu:
                yield
                return
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
                self._stream.synchronize()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        if self._on_gpu:  # Memory that the caller has just freed may be in use still, on another stream.
            torch.cuda.synchronize(self._device)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # The pieces are the parallelism.
        try:
            yield
        finally:
            torch.set_num_threads(threads)
