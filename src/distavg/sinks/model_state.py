"""Which of a live module's tensors each saved one belongs in. What does not fit is refused."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from distavg.errors import MismatchError, UsageError, listing
from distavg.formats import inert
from distavg.formats.blocks import Shape
from distavg.formats.contents import Contents
from distavg.frameworks import peft, transformers
from distavg.planning import configs, differences, rules, wrappers

StateDict = dict[str, Any]


class ModelState(NamedTuple):
    """A module's state, under the names by which it is saved."""

    live: StateDict  # The module's own tensors, and not copies.
    required: Collection[str]
    load: Callable[[StateDict], object]  # Takes some of those names.
    adapter_config: dict[str, Any] | None = None  # If only the adapter is required.


class Match(NamedTuple):
    state: ModelState
    saved: StateDict  # Under the names of `state`.
    resized: list[str]  # Buffers that take their shape from what they load, as those of a QAT model do.


def match(model: torch.nn.Module, contents: Contents) -> Match:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"The model must be an instance of torch.nn.Module, not {model!r:.200}.")
    # The model may be the wrapper itself, and one with an adapter may have been saved whole.
    state, saved = max(
        (
            (state, saved)
            for state in _states_of(model)
            for saved in (contents.tree, *contents.wrapped.values())
        ),
        key=lambda pair: len(wrappers.pair_names(pair[0].live, pair[1])),
    )
    live, path = state.live, contents.form.path
    ours = {name: tuple(value.shape) if _is_plain_tensor(value) else None for name, value in live.items()}
    theirs = {name: _saved_shape(name, value) for name, value in saved.items()}
    compared = differences.compare(ours, theirs)
    if unfit := [name for name, value in live.items() if torch.is_tensor(value) and ours[name] is None]:
        raise _mismatch(f"The model's tensors must be plain and allocated, unlike {listing(unfit)}.")
    _check_names(state, compared, path)
    shapes = {name: theirs[compared.pairs[name]] or () for name in compared.reshaped}
    if reshaped := [name for name in shapes if not _takes_shape(model, live[name], shapes[name])]:
        each = (
            f"{name} is {list(shapes[name])} in {path} but {list(live[name].shape)} in the model"
            for name in reshaped
        )
        raise _mismatch(f"The shapes differ: {listing(each)}.")
    _check_scale(state, contents)
    return Match(
        state, {name: saved[saved_name] for name, saved_name in compared.pairs.items()}, list(shapes)
    )


def _states_of(model: torch.nn.Module) -> list[ModelState]:
    """The whole of it, and its adapter if it has one."""
    whole = model.state_dict(keep_vars=True)
    states = [ModelState(whole, whole, partial(_load_some, model))]
    if (adapted := _adapted(model)) is not None:
        adapter, base = peft.live_state(adapted)
        states.append(
            ModelState(base | adapter, adapter, partial(peft.load, adapted), peft.live_config(adapted))
        )
    return states


def _adapted(model: torch.nn.Module) -> torch.nn.Module | None:
    """The model inside any wrappers, if PEFT has given it an adapter."""
    children = dict(model.named_children())
    if len(children) == 1 and not wrappers.without_wrappers(f"{next(iter(children))}."):
        return _adapted(*children.values())
    return model if peft.active_adapter(model) else None


def _load_some(model: torch.nn.Module, values: StateDict) -> None:
    """Without their versions, some layers would take the names that are left out for an old file's."""
    state = OrderedDict(values)
    vars(state)["_metadata"] = getattr(model.state_dict(), "_metadata", None)
    model.load_state_dict(state, strict=False)


def _check_names(state: ModelState, compared: differences.Differences, path: str) -> None:
    reached = {id(state.live[name]) for name in compared.pairs}  # Through a tie, perhaps.
    lacking = [
        name
        for name in compared.lacking
        if name in state.required and id(state.live[name]) not in reached and not rules.is_optional(name)
    ]
    extra = [name for name in compared.extra if not rules.is_optional(name)]
    problems = [
        f"{who} lacks {listing(names)}." for who, names in ((path, lacking), ("The model", extra)) if names
    ]
    if problems:
        raise _mismatch(" ".join(problems), transformers.RENAMED if lacking and extra else "")


def _takes_shape(model: torch.nn.Module, buffer: torch.Tensor, shape: Shape) -> bool:
    """Only the buffer's own layer knows, so a copy of that layer is asked."""
    owners = (
        (layer, name)
        for layer in model.modules()
        for name, own in layer.named_buffers(recurse=False)
        if own is buffer
    )
    layer, name = next(owners, (None, ""))
    if layer is None:
        return False
    try:
        _load_some(copy.deepcopy(layer), {name: buffer.new_zeros(shape)})
    except RuntimeError:
        return False
    return True


def _check_scale(state: ModelState, contents: Contents) -> None:
    """The factors are right for the reference's scale alone."""
    saved, live = contents.form.config(peft.CONFIG), state.adapter_config
    if saved and live and (keys := configs.differing(peft.OF_SCALE, saved, live)):
        raise _mismatch(f"The model's adapter has another {keys[0]} than {contents.form.path}.")


def _mismatch(problem: str, way_out: str = "") -> MismatchError:
    return MismatchError(f"{problem} The model was not changed. {way_out}".rstrip())


def _saved_shape(name: str, value: Any) -> Shape | None:
    tensor = inert.as_tensor(value)
    return tensor.stored.shape if tensor and not rules.is_optional(wrappers.without_wrappers(name)) else None


def _is_plain_tensor(value: Any) -> bool:
    if not torch.is_tensor(value):
        return False
    return not (torch.nn.parameter.is_lazy(value) or value.is_meta or hasattr(value, "device_mesh"))
