"""The sink that writes straight into a live module's own tensors."""

import torch

from distavg.formats import inert
from distavg.formats.contents import Contents, Slot
from distavg.formats.dtypes import FLOATS
from distavg.sinks import model_state
from distavg.sinks.objects import build_objects
from distavg.sinks.tensors import TensorSink


class ModuleSink(TensorSink):
    """Every mismatch is refused here, before anything is written.

    The sum is rounded to the module's dtypes, or if `rounds_as_saved` to those that a file would have.
    """

    def __init__(self, contents: Contents, model: torch.nn.Module, rounds_as_saved: bool = False) -> None:
        self.match = model_state.match(model, contents)
        own_tensors = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._targets: dict[Slot, list[torch.Tensor]] = {}
        others = {}
        for name, value in self.match.saved.items():
            tensor, target = inert.as_tensor(value), self.match.state.live[name]
            if tensor and id(target) in own_tensors and name not in self.match.resized:
                slot, dtype = contents.slot(tensor).contiguous(), str(target.dtype).removeprefix("torch.")
                if dtype in FLOATS and not rounds_as_saved:
                    slot = slot.cast(dtype)
                self._targets.setdefault(slot, []).append(target.detach())
            else:  # Such as extra state, or what a hook computes: only the module knows what to do with it.
                others[name] = value
        self._others, self._buffers = build_objects(others, contents)
        super().__init__(self._targets | self._buffers)

    def _bytes_of(self, slot: Slot) -> torch.Tensor:
        if slot not in self._buffers:
            first = self._targets[slot][0]
            if first.is_contiguous() and first.dtype == getattr(torch, slot.dtype) and not first.is_conj():
                return first.view(-1).view(torch.uint8)
            self._buffers[slot] = torch.empty(slot.size, dtype=torch.uint8, device="cpu")
        return self._buffers[slot]

    def _on_filled(self, slot: Slot) -> None:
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
            self.match.state.load(self._others)
