"""A sink that gets some tensors from memory, in place of their sums."""

from collections.abc import Callable, Mapping

import torch

from distavg.formats.contents import Slot
from distavg.sinks.base import Sink


class ReplacingSink:
    """`values` has the whole tensor for each of those slots, which may be a shard of it."""

    def __init__(self, inner: Sink, values: Mapping[Slot, torch.Tensor]) -> None:
        self._inner, self._values = inner, values
        self.slots, self.size = inner.slots, inner.size
        self._left = [slot for slot in reversed(self.slots) if slot.size]
        self._done = 0  # Of the next slot's bytes.

    def open(self, tick: Callable[[], None]) -> None:
        self._inner.open(tick)

    def write(self, data: memoryview) -> None:
        while data:
            slot = self._left[-1]
            chunk, data = data[: slot.size - self._done], data[slot.size - self._done :]
            if slot not in self._values:
                self._inner.write(chunk)
            elif not self._done:
                self._inner.write(_bytes_of(self._values[slot], slot))
            self._done += len(chunk)
            if self._done == slot.size:
                self._left.pop()
                self._done = 0

    def commit(self) -> None:
        self._inner.commit()

    def abort(self) -> None:
        self._inner.abort()


def _bytes_of(whole: torch.Tensor, slot: Slot) -> memoryview:
    for axis, start in enumerate(slot.origin or ()):
        whole = whole.narrow(axis, start, slot.shape[axis])
    data = torch.empty(slot.size, dtype=torch.uint8, device="cpu")
    data.view(getattr(torch, slot.dtype)).as_strided(slot.shape, slot.strides).copy_(whole)
    return data.numpy().data
