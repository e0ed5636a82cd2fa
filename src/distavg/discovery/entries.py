"""What one entry of a checkpoint is, by its key and what it holds: a section, an optimizer, or envelope."""

import enum
from collections.abc import Collection
from typing import Any

from distavg import frameworks
from distavg.formats import inert
from distavg.formats.blocks import Tensor
from distavg.formats.dtypes import SUMMABLE
from distavg.formats.inert import Node, Path
from distavg.frameworks import conventions

# A container with more values than this and no tensor is a log, whose values need no names.
_LOG_LENGTH = 1000


class Kind(enum.Enum):
    DECLARED_SECTION = enum.auto()  # The user named it.
    ABOVE_DECLARED_SECTION = enum.auto()
    ENVELOPE = enum.auto()
    OPTIMIZER = enum.auto()
    UNDECIDED = enum.auto()  # That depends on whether it lies in a section, and on `looks_like_section`.


def classify(path: Path, value: Any, declared: Collection[str]) -> Kind:
    key = str(path[-1]) if isinstance(path[-1], str | int) else ""
    if declared:
        name = inert.dotted(path)
        if name in declared:
            return Kind.DECLARED_SECTION
        is_above = any(section.startswith(name + ".") for section in declared)
        if is_above and not looks_like_section(path, value):
            return Kind.ABOVE_DECLARED_SECTION
    if frameworks.ENVELOPE.fullmatch(key):
        return Kind.ENVELOPE
    return Kind.OPTIMIZER if is_optimizer(key, value) else Kind.UNDECIDED


def is_module(value: Any) -> bool:
    return type(value) is Node and isinstance(value.attributes.get("_modules"), dict)


def is_optimizer(key: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        containers = [] if inert.is_flat(value) else filter(inert.is_container, value)
        fits = (_has_optimizer_keys(key, container) for container in containers)
        return next(fits, False) and all(fits)
    if _has_optimizer_keys(key, value):
        return True
    return key.rpartition(".")[2] in frameworks.OPTIMIZERS and any(
        isinstance(inner, Tensor) or frameworks.is_optimizer_state(path[-1:])
        for path, inner in inert.walk(value)
    )


def _has_optimizer_keys(key: str, value: Any) -> bool:
    keys = inert.as_dict(value) or (value.attributes if type(value) is Node else ())
    return frameworks.is_optimizer_state(keys) or ("state" in keys and "optim" in key.lower())


def is_weight(value: Any) -> bool:
    tensor = inert.as_tensor(value)
    return tensor is not None and tensor.stored.dtype in SUMMABLE and tensor.stored.shape != ()


def looks_like_section(path: Path, value: Any) -> bool:
    if is_module(value):
        return True
    key = str(path[-1]) if path else ""
    if isinstance(value, list | tuple):
        return bool(conventions.PARAMETER_LIST.search(key)) and any(map(is_weight, value))
    items = inert.as_dict(value)
    if items is None:
        return False
    if key in frameworks.SECTIONS or hasattr(value, "_metadata"):
        return True
    layer_names = ("weight", "bias") if path else ()
    return any(
        isinstance(name, str) and ("." in name or name in layer_names) and is_weight(child)
        for name, child in items.items()
    )


def is_plain_container(value: Any) -> bool:
    """A dict or a list, also of a subclass, and not some other object."""
    return type(value) is not Node or bool(value.items)


def holds_only_tensors(tree: Any) -> bool:
    """Whether it is one tensor, or nothing but tensors. Bytes alone do not count: they are an RNG's state."""
    if not (inert.as_tensor(tree) or is_plain_container(tree)):
        return False
    values = [tree] if inert.as_tensor(tree) else [value for _, value in inert.children(tree)]
    if not all(type(value) is Tensor or inert.as_tensor(value) for value in values):
        return False
    return any(tensor and tensor.stored.dtype != "uint8" for tensor in map(inert.as_tensor, values))


def is_leaf(name: str, value: Any, is_root: bool) -> bool:
    """Whether an entry of a section is one value, and not a container of further entries."""
    if not inert.is_container(value) or name.endswith(frameworks.OPAQUE):
        return True
    if not is_root and inert.length(value) > _LOG_LENGTH and not any(inert.tensors_in(value)):
        return True
    if type(value) is Node:
        return value.name.startswith("_rebuild") or not (is_root or value.items or is_module(value))
    return any(mark in name for mark in frameworks.PACKED_CONTAINERS)
