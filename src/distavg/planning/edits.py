"""Changes to the reference's tree that make it the output's."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from distavg.discovery.sections import Section
from distavg.errors import InputError
from distavg.formats import inert
from distavg.formats.checkpoint import Checkpoint
from distavg.planning import wrappers


def remove(container: Any, key: Any) -> None:
    if isinstance(container, list):
        container[key] = None  # The other items keep their places.
    elif isinstance(container, tuple):  # It cannot change, but what it holds can.
        for holder in _holders(container[key]):
            holder.clear()
    else:
        for holder in _holders(container):
            holder.pop(key, None)


def _holders(value: Any) -> list[Any]:
    if isinstance(value, inert.Node):
        return [value.items, value.attributes]
    return [value] if isinstance(value, dict | list) else []


def unwrapped(section: Section) -> dict[str, Any]:
    """A state dict for the plain model."""
    names = wrappers.plain_names(section.values)
    state: dict[str, Any] = OrderedDict()
    for old, new in names.items():
        state[new] = inert.as_tensor(section.values[old]) or section.values[old]
    versions = getattr(section.container, "_metadata", None)  # By layer; "" is the model itself.
    if isinstance(versions, dict) and names:
        prefix = _prefix(*next(iter(names.items())))
        inside = [layer for layer in versions if f"{layer}.".startswith(prefix)]
        vars(state)["_metadata"] = OrderedDict(
            (f"{name}."[len(prefix) : -1], versions[name]) for name in inside
        )
    return state


def _prefix(wrapped: str, plain: str) -> str:
    return wrapped.removesuffix(plain) if wrapped.endswith(plain) else ""


def complete(
    section: Section, whole: Section, base: Checkpoint, notify: Callable[[str], None]
) -> dict[str, str]:
    """Fill a section of trainable tensors up from the base's, in the base's order.

    Returns the names that were added, each with its name in the base.
    """
    holder = inert.as_dict(section.container)
    if holder is None or not section.values.keys() <= holder.keys():
        raise InputError(f"--base completes flat state dicts, and {section.name or 'the input'} is none.")
    pairs = wrappers.pair_names(whole.values, section.values)
    if not pairs:
        notify(f"The inputs share no tensor's name with the base, {base.path}.")
    trained = {whole.tensors[name].stored: own for name, own in pairs.items() if name in whole.tensors}
    for stored, own in trained.items():
        if own in section.tensors and section.tensors[own].stored.shape != stored.shape:
            notify(f"{own!r} has another shape in the base. The inputs' is written.")
    # For each of the base's names that the inputs supply, theirs. What is tied to such a tensor follows it.
    supplied = {
        name: trained[tensor.stored] for name, tensor in whole.tensors.items() if tensor.stored in trained
    }
    supplied |= pairs
    first = next(iter(section.values))
    prefix = _prefix(first, wrappers.without_wrappers(first))  # What is added gets the inputs' wrappers.
    completed, added = {}, {}
    for base_name, plain in wrappers.plain_names(whole.values).items():
        name = pairs.get(base_name, prefix + plain)
        if base_name in supplied:
            completed[name] = section.values[supplied[base_name]]
        else:
            completed[name] = base.unpack(whole.values[base_name])
            added[name] = base_name
    section.values = completed | section.values
    everything = section.values | holder
    holder.clear()
    holder.update(everything)
    if isinstance(holder, OrderedDict) and not prefix and hasattr(whole.container, "_metadata"):
        vars(holder).setdefault("_metadata", whole.container._metadata)
    return added
