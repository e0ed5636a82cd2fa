"""Small helpers that work on any `torch.nn.Module`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distavg import frameworks
from distavg.errors import MismatchError, listing
from distavg.planning import differences

StateDict = dict[str, Any]
_NO_TENSOR = (-1,)  # In place of the shape of a value that has none.


@dataclass(frozen=True)
class Loaded:
    """The names that were loaded, those of the state dict that were not, and the model's that got nothing."""

    loaded: list[str]
    skipped: list[str]
    missing: list[str]


def load_matching(
    model: nn.Module,
    state_dict: Mapping[str, Any],
    hook: Callable[[StateDict], StateDict | None] | None = None,
) -> Loaded:
    """Load the tensors whose name and shape match. `hook` may first change or replace a copy of the dict."""
    offered = dict(state_dict)
    if hook and (rewritten := hook(offered)) is not None:
        offered = rewritten
    outcome = _compare(model, offered)
    model.load_state_dict({name: offered[name] for name in outcome.loaded}, strict=False)
    return outcome


def _compare(model: nn.Module, offered: Mapping[str, Any]) -> Loaded:
    own = model.state_dict(keep_vars=True)

    ours = {name: _required_shape(name, value) for name, value in own.items()}
    theirs = {name: tuple(getattr(value, "shape", _NO_TENSOR)) for name, value in offered.items()}
    compared = differences.compare(ours, theirs, across_wrappers=False)
    fitting = compared.pairs.keys() - compared.reshaped
    loaded = dict.fromkeys(name for name in offered if name in fitting)
    reached = {id(own[name]) for name in loaded if torch.is_tensor(own[name])}  # Through a tie, perhaps.
    missing = [name for name, value in own.items() if name not in loaded and id(value) not in reached]
    return Loaded(list(loaded), [name for name in offered if name not in loaded], missing)


def _required_shape(name: str, value: Any) -> tuple[int, ...] | None:
    takes_any = name.endswith(frameworks.OPAQUE) or nn.parameter.is_lazy(value)
    return None if takes_any else tuple(getattr(value, "shape", _NO_TENSOR))


def trainable_state_dict(model: nn.Module) -> StateDict:
    """The state dict without the frozen parameters."""
    state = model.state_dict()
    frozen = {id(value) for value in model.parameters() if not value.requires_grad}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) in frozen:
            del state[name]
    return state


def load_trainable(model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> Loaded:
    """Load a state dict that may lack frozen parameters. On an error, the model is left as it was.

    A wrong shape is always an error. With `strict`, so is a name that is missing or unknown.
    """
    outcome, own, needed = _compare(model, state_dict), model.state_dict(), trainable_state_dict(model)
    missing = [name for name in outcome.missing if name in needed]
    problems = {
        "has the wrong shape for": [name for name in outcome.skipped if name in own],
        "lacks": [name for name in missing if strict and name not in state_dict],
        "has the unknown": [name for name in outcome.skipped if strict and name not in own],
    }
    if found := [f"{what} {listing(map(repr, names))}" for what, names in problems.items() if names]:
        raise MismatchError(f"The state dict {'; it '.join(found)}.")
    load_matching(model, state_dict)
    return Loaded(outcome.loaded, outcome.skipped, missing)


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """The total and the trainable number of elements, tied parameters once."""
    parameters = list(model.parameters())
    return sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
