"""Sinks that fill tensors in memory."""

from collections.abc import Callable, Collection

import numpy as np
import torch

from distavg.formats.contents import Contents, Slot
from distavg.sinks.objects import build_objects


class TensorSink:
    """Fills the slots' bytes in turn."""

    def __init__(self, slots: Collection[Slot]) -> None:
        self.slots = sorted(slots, key=lambda slot: slot.dtype)
        self.size = sum(slot.size for slot in slots)
        self.has_written = False
        self._left = [slot for slot in reversed(self.slots) if slot.size]
        self._target: torch.Tensor | None = None
        self._done = 0

    def _bytes_of(self, slot: Slot) -> torch.Tensor:
        """Where the slot goes."""
        raise NotImplementedError

    def _on_filled(self, slot: Slot) -> None:
        """The slot is complete."""

    def open(self, tick: Callable[[], None]) -> None:
        """There is nothing to prepare."""

    def write(self, data: memoryview) -> None:
        self.has_written = True
        while data:
            slot = self._left[-1]
            if self._target is None:
                self._target, self._done = self._bytes_of(slot), 0
            chunk, data = data[: slot.size - self._done], data[slot.size - self._done :]
            end = self._done + len(chunk)
            if self._target.is_cpu:  # Not torch's copy, which would wake all of its threads.
                self._target.numpy()[self._done : end] = np.frombuffer(chunk, np.uint8)
            else:
                self._target[self._done : end].copy_(torch.frombuffer(chunk, dtype=torch.uint8))
            self._done = end
            if end == slot.size:
                self._target = None
                self._on_filled(self._left.pop())

    def commit(self) -> None:
        """The tensors are in their places."""

    def abort(self) -> None:
        """What was overwritten cannot be restored."""


class CheckpointSink(TensorSink):
    """The whole tree, as `torch.load` would give it. It is built first, so that a refusal comes first."""

    def __init__(self, contents: Contents) -> None:
        self.value, self._memory = build_objects(contents.tree, contents)
        super().__init__(self._memory)

    def _bytes_of(self, slot: Slot) -> torch.Tensor:
        return self._memory[slot]
