"""Sinks that fill tensors in memory: a new checkpoint's, or a live module's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distavg.engine.revive import revive
from distavg.errors import MismatchError, listing
from distavg.formats import inert
from distavg.formats.blocks import Slot
from distavg.formats.dtypes import FLOATS
from distavg.formats.script import Contents
from distavg.planning import rules
from distavg.planning.matching import pair_names

_UNCHANGED = (
    "The model was not changed. If its library renames tensors as it saves them, as PEFT does, "
    "write the average with distavg.average and load that with the library."
)


class MemorySink:
    """Fills the slots' bytes in turn. `memory` says where, and `filled` hears when one is complete."""

    def __init__(
        self, slots: list[Slot], memory: Callable[[Slot], torch.Tensor], filled: Callable[[Slot], None]
    ) -> None:
        self.slots = sorted(slots, key=lambda slot: slot.dtype)
        self.size = sum(slot.size for slot in slots)
        self.has_written = False
        self._memory, self._filled = memory, filled
        self._left = [slot for slot in reversed(self.slots) if slot.size]
        self._target: torch.Tensor | None = None
        self._done = 0

    def open(self, tick: Callable[[], None]) -> None:
        pass

    def write(self, data: memoryview) -> None:
        self.has_written = True
        while data:
            slot = self._left[-1]
            if self._target is None:
                self._target, self._done = self._memory(slot), 0
            chunk, data = data[: slot.size - self._done], data[slot.size - self._done :]
            end = self._done + len(chunk)
            if self._target.is_cpu:  # Not torch's copy, which would wake all of its threads.
                self._target.numpy()[self._done : end] = np.frombuffer(chunk, np.uint8)
            else:
                self._target[self._done : end].copy_(torch.frombuffer(chunk, dtype=torch.uint8))
            self._done = end
            if end == slot.size:
                self._target = None
                self._filled(self._left.pop())

    def commit(self) -> None:
        pass

    def abort(self) -> None:
        pass


class CheckpointSink(MemorySink):
    """The whole tree, as `torch.load` would give it. It is built first, so that a refusal comes first."""

    def __init__(self, contents: Contents) -> None:
        self.value, memory = revive(contents.tree, contents.slot, contents.reference.path)
        super().__init__(list(memory), memory.__getitem__, lambda _: None)


class ModuleSink(MemorySink):
    """Straight into a module's own tensors. Every mismatch is refused here, before anything is written."""

    def __init__(self, contents: Contents, model: torch.nn.Module) -> None:
        self._model = model
        own = model.state_dict(keep_vars=True)
        live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        forms = (contents.tree, *contents.wrapped.values())  # The model may be the wrapper itself.
        closest = max(forms, key=lambda form: len(pair_names(own, form)))
        offered = _matched(own, closest, contents.reference.path)
        self._targets: dict[Slot, list[torch.Tensor]] = {}
        others = {}
        for name, value in offered.items():
            tensor, target = inert.as_tensor(value), own[name]
            if tensor and id(target) in live:
                dtype = str(target.dtype).removeprefix("torch.")
                slot = contents.slot(tensor, row_major=True, dtype=dtype if dtype in FLOATS else None)
                self._targets.setdefault(slot, []).append(target.detach())
            else:  # Extra state, or what a hook computes: only the module knows what to do with it.
                others[name] = value
        self._others, self._buffers = revive(others, contents.slot, contents.reference.path)
        super().__init__(list(self._targets | self._buffers), self._memory_of, self._deliver)

    def _memory_of(self, slot: Slot) -> torch.Tensor:
        if slot not in self._buffers:
            first = self._targets[slot][0]
            if first.is_contiguous() and first.dtype == getattr(torch, slot.dtype) and not first.is_conj():
                return first.view(-1).view(torch.uint8)
            self._buffers[slot] = torch.empty(slot.size, dtype=torch.uint8, device="cpu")
        return self._buffers[slot]

    def _deliver(self, slot: Slot) -> None:
        if targets := self._targets.get(slot):
            buffer = self._buffers.pop(slot, None)
            values = (
                targets[0] if buffer is None else buffer.view(getattr(torch, slot.dtype)).view(slot.shape)
            )
            with torch.inference_mode():
                for target in targets:
                    if target.data_ptr() != values.data_ptr():
                        target.copy_(values)
                    torch.autograd.graph.increment_version(target)

    def commit(self) -> None:
        if self._others:
            self._model.load_state_dict(self._others, strict=False)


def _matched(own: dict[str, Any], offered: dict[str, Any], path: str) -> dict[str, Any]:
    """The checkpoint's values under the model's names."""
    pairs = pair_names(own, offered)
    reached, used = {id(own[name]) for name in pairs}, set(pairs.values())
    shapes = {
        name: (tensor.stored.shape, own[name])
        for name, key in pairs.items()
        if (tensor := inert.as_tensor(offered[key]))
    }
    problems = {
        "The model's tensors must be plain and allocated, unlike": [
            name for name, value in own.items() if torch.is_tensor(value) and not _is_plain(value)
        ],
        f"{path} lacks": [
            n for n in own if n not in pairs and id(own[n]) not in reached and not rules.is_optional(n)
        ],
        "The model lacks": [name for name in offered if name not in used and not rules.is_optional(name)],
    }
    if not any(problems.values()):
        problems["The shapes differ:"] = [
            f"{name} is {list(shape)} in {path} but {list(target.shape)} in the model"
            for name, (shape, target) in shapes.items()
            if not rules.is_optional(name) and shape != tuple(target.shape)
        ]
    if found := [f"{what} {listing(names)}." for what, names in problems.items() if names]:
        raise MismatchError(" ".join([*found, _UNCHANGED]))
    return {name: offered[key] for name, key in pairs.items()}


def _is_plain(tensor: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or hasattr(tensor, "device_mesh"))
