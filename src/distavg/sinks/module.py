"""The sink that writes straight into a live module's own tensors."""

from typing import Any

import torch

from distavg import frameworks
from distavg.errors import MismatchError, listing
from distavg.formats import inert
from distavg.formats.blocks import Shape
from distavg.formats.contents import Contents, Slot
from distavg.formats.dtypes import FLOATS
from distavg.planning import differences, rules, wrappers
from distavg.sinks.objects import build_objects
from distavg.sinks.tensors import TensorSink


class ModuleSink(TensorSink):
    """Every mismatch is refused here, before anything is written."""

    def __init__(self, contents: Contents, model: torch.nn.Module) -> None:
        self._model = model
        state = model.state_dict(keep_vars=True)
        own_tensors = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        # The model may be the wrapper itself.
        closest = max(
            (contents.tree, *contents.wrapped.values()),
            key=lambda saved: len(wrappers.pair_names(state, saved)),
        )
        self._targets: dict[Slot, list[torch.Tensor]] = {}
        others = {}
        for name, value in _under_models_names(state, closest, contents.form.path).items():
            tensor, target = inert.as_tensor(value), state[name]
            if tensor and id(target) in own_tensors:
                dtype = str(target.dtype).removeprefix("torch.")
                slot = contents.slot(tensor).contiguous().cast(dtype if dtype in FLOATS else None)
                self._targets.setdefault(slot, []).append(target.detach())
            else:  # Extra state, or what a hook computes: only the module knows what to do with it.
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
            self._model.load_state_dict(self._others, strict=False)


def _under_models_names(state: dict[str, Any], saved: dict[str, Any], path: str) -> dict[str, Any]:
    ours = {name: tuple(value.shape) if _is_plain_tensor(value) else None for name, value in state.items()}
    theirs = {name: _saved_shape(name, value) for name, value in saved.items()}
    compared = differences.compare(ours, theirs)
    reached = {id(state[name]) for name in compared.pairs}  # Through a tie, perhaps.
    problems = {
        "The model's tensors must be plain and allocated, unlike": [
            name for name, value in state.items() if torch.is_tensor(value) and not _is_plain_tensor(value)
        ],
        f"{path} lacks": [
            name
            for name in compared.lacking
            if id(state[name]) not in reached and not rules.is_optional(name)
        ],
        "The model lacks": [name for name in compared.extra if not rules.is_optional(name)],
    }
    if not any(problems.values()):
        problems["The shapes differ:"] = [
            f"{name} is {list(theirs[compared.pairs[name]] or ())} in {path} "
            f"but {list(state[name].shape)} in the model"
            for name in compared.reshaped
        ]
    if found := [f"{what} {listing(names)}." for what, names in problems.items() if names]:
        raise MismatchError(
            f"{' '.join(found)} The model was not changed. "
            f"If its library renames tensors as it saves them, as {listing(frameworks.RENAMING)} does, "
            "write the average with distavg.average and load that with the library."
        )
    return {name: saved[saved_name] for name, saved_name in compared.pairs.items()}


def _saved_shape(name: str, value: Any) -> Shape | None:
    tensor = inert.as_tensor(value)
    return tensor.stored.shape if tensor and not rules.is_optional(wrappers.without_wrappers(name)) else None


def _is_plain_tensor(value: Any) -> bool:
    if not torch.is_tensor(value):
        return False
    return not (torch.nn.parameter.is_lazy(value) or value.is_meta or hasattr(value, "device_mesh"))
