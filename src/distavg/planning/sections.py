"""Tell a checkpoint's sections from its optimizer state and its envelope."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from distavg import limits
from distavg.errors import InputError, listing
from distavg.formats import inert
from distavg.formats.blocks import Checkpoint, Tensor
from distavg.formats.dtypes import SUMMABLE
from distavg.formats.footprint import check_tensor_count, check_value_count
from distavg.formats.inert import Node, Path
from distavg.formats.window import nesting
from distavg.planning import frameworks

_LONG = 1000  # A container with more values than this and no tensor is a log, whose values need no names.
_UNREADABLE = {
    "_load_from_bytes": "is hidden in a pickle of its own, which is unsafe to read. Save it with torch.save",
    "_rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values",
    "_rebuild_device_tensor_from_numpy": "was saved from an XLA device. Move it to the CPU and save it again",
    **dict.fromkeys(
        ("DTensor", "ShardedTensor"),
        "is one rank's shard of a model. Save the full state dict, or use torch.distributed.checkpoint",
    ),
}


@dataclass
class Section:
    name: str  # A dotted path; "" for the root.
    container: Any
    values: dict[str, Any] = field(default_factory=dict)  # As in a state dict.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Tensors inside an object that we cannot average (quantized, sparse), with its other arguments.
    packed: dict[str, str] = field(default_factory=dict)


@dataclass
class Anatomy:
    sections: dict[str, Section]
    optimizers: list[tuple[Path, Any, Any]]  # Path, container and value.
    problem: str | None  # Why the sections cannot be averaged, if they cannot.


def dissect(checkpoint: Checkpoint, declared: Collection[str] = (), unshare: bool = False) -> Anatomy:
    """`declared` paths are sections, whatever they hold. `unshare` gives every name an object of its own."""
    walker = _Walker(checkpoint.path, declared, unshare)
    with nesting(checkpoint.path):
        for name, tree in checkpoint.roots().items():
            walker.visit_root(tree, (name,) if name else ())
    sections = {name: section for name, section in walker.sections.items() if section.tensors}
    check_tensor_count(checkpoint.path, sum(len(section.tensors) for section in sections.values()))
    return Anatomy(sections, walker.optimizers, walker.problem and f"{checkpoint.path}: {walker.problem}.")


def main_section(names: Collection[str]) -> str | None:
    if len(names) == 1:
        return next(iter(names))
    exact = (known for known in ("", *frameworks.SECTIONS) if known in names)
    nested = ([name for name in names if name.endswith("." + known)] for known in frameworks.SECTIONS)
    return next(itertools.chain(exact, (each[0] for each in nested if len(each) == 1)), None)


def require_main(names: Collection[str], path: str) -> str:
    main = main_section(names)
    if main is None:
        raise InputError(
            f"{path} has the sections {listing(names)}, and none is the main one. Choose with --only."
        )
    return main


def full_name(section: str, name: str) -> str:
    return f"{section}.{name}" if section and name else section or name


def _is_module(value: Any) -> bool:
    return type(value) is Node and isinstance(value.attributes.get("_modules"), dict)


def _is_optimizer(key: str, value: Any) -> bool:
    if inert.is_flat(value) and not isinstance(value, dict):
        return False
    if isinstance(value, list | tuple):
        return any(_has_optimizer_keys(key, item) for item in value) and not any(
            inert.is_container(item) and not _has_optimizer_keys(key, item) for item in value
        )
    if _has_optimizer_keys(key, value):
        return True
    return key in frameworks.OPTIMIZERS and any(
        isinstance(inner, Tensor) or path[-1:] == ("param_groups",) for path, inner in inert.walk(value)
    )


def _has_optimizer_keys(key: str, value: Any) -> bool:
    keys = inert.as_dict(value) or (value.attributes if type(value) is Node else ())
    return "param_groups" in keys or ("state" in keys and "optim" in key.lower())


def _is_weight(value: Any) -> bool:
    tensor = inert.as_tensor(value)
    return tensor is not None and tensor.stored.dtype in SUMMABLE and tensor.stored.shape != ()


def _looks_like_section(path: Path, value: Any) -> bool:
    if _is_module(value):
        return True
    key = str(path[-1]) if path else ""
    if isinstance(value, list | tuple):
        return bool(frameworks.PARAMETER_LIST.search(key)) and any(map(_is_weight, value))
    items = inert.as_dict(value)
    return items is not None and (
        key in frameworks.SECTIONS
        or hasattr(value, "_metadata")
        or any(
            isinstance(name, str)
            and ("." in name or (path and name in ("weight", "bias")))
            and _is_weight(child)
            for name, child in items.items()
        )
    )


class _Walker:
    def __init__(self, path: str, declared: Collection[str], unshare: bool) -> None:
        self.sections: dict[str, Section] = {}
        self.optimizers: list[tuple[Path, Any, Any]] = []
        self.problem: str | None = None
        self._path = path
        self._declared = declared
        self._unshare = unshare
        self._ancestors: set[int] = set()
        self._outside: set[int] = set()
        self._visited = 0

    def visit_root(self, tree: Any, path: Path) -> None:
        if _is_optimizer("", tree):
            return None
        before = len(self.sections)
        if _is_module(tree):
            return self._start(tree, path)
        if inert.is_flat(tree):
            return self._spend(tree, path)
        values = [value for _, value in inert.children(tree)]
        is_mapping = type(tree) is not Node or bool(tree.items)
        tensors = [inert.as_tensor(tree)] if inert.as_tensor(tree) else list(map(inert.as_tensor, values))
        # Bytes alone are an RNG's state.
        is_bare = all(tensors) and any(tensor and tensor.stored.dtype != "uint8" for tensor in tensors)
        is_section = (is_bare and (is_mapping or inert.as_tensor(tree))) or _looks_like_section((), tree)
        if not is_section:
            self._search(tree, path)
            # Weights beside an epoch or a loss are a section still, if there is no other.
            is_section = is_mapping and len(self.sections) == before and any(map(_is_weight, values))
        if is_section:
            self._start(tree, path, is_root=True)
        return None

    def _is_declared(self, path: Path) -> bool:
        return bool(self._declared) and inert.dotted(path) in self._declared

    def _leads_to_declared(self, path: Path) -> bool:
        return any(name.startswith(inert.dotted(path) + ".") for name in self._declared)

    def _spend(self, container: Any, path: Path) -> None:
        self._visited += inert.length(container)
        if len(path) > limits.NESTING:
            raise RecursionError
        check_value_count(self._path, self._visited)

    def _children(self, container: Any, path: Path) -> Iterable[tuple[Any, Any]]:
        self._spend(container, path)
        holder = inert.as_dict(container) or container
        if self._unshare and isinstance(holder, dict | list):
            for key, child in list(inert.children(container)):
                if inert.as_tensor(child) or type(child) in (dict, OrderedDict, list):
                    holder[key] = _clone(child)
        return inert.children(container)

    def _search(self, container: Any, path: Path) -> None:
        """Look for sections and optimizers in a container that is neither."""
        if id(container) in self._outside:
            return
        self._outside.add(id(container))
        items = self._children(container, path)
        for key, child in () if inert.is_flat(container) else items:
            if type(key) is int and inert.is_row(child):
                self._spend(child, path)
            elif self._is_declared((*path, key)) or (
                inert.is_container(child) and not inert.as_tensor(child)
            ):
                self._classify(container, child, (*path, key))

    def _classify(self, container: Any, value: Any, path: Path, in_section: bool = False) -> bool:
        """Deal with `value` if the rules say what it is; otherwise it is up to the caller."""
        key = str(path[-1]) if isinstance(path[-1], str | int) else ""
        if self._is_declared(path):
            self._start(value, path)
        elif self._leads_to_declared(path) and not _looks_like_section(path, value):
            self._search(value, path)
        elif frameworks.ENVELOPE.fullmatch(key):
            pass
        elif _is_optimizer(key, value):
            self.optimizers.append((path, container, value))
        elif in_section:
            return False
        elif _looks_like_section(path, value):
            self._start(value, path)
        else:
            self._search(value, path)
        return True

    def _start(self, value: Any, path: Path, is_root: bool = False) -> None:
        section = self.sections[inert.dotted(path)] = Section(inert.dotted(path), value)
        if inert.as_tensor(value):
            self._add(section, "", value)
        else:
            self._collect(section, value, path, "", is_root)

    def _collect(self, section: Section, container: Any, path: Path, prefix: str, is_root: bool) -> None:
        if id(container) in self._ancestors:
            return
        self._ancestors.add(id(container))
        if _is_module(container):
            self._collect_module(section, container, path, prefix)
        else:
            for key, value in self._children(container, path):
                name = prefix + (key if type(key) is str else inert.dotted((key,)))
                if type(value) is Tensor and name not in section.values:
                    section.values[name] = section.tensors[name] = value
                elif _is_leaf(name, value, is_root):
                    if not is_root or inert.is_container(value) or name.endswith("_extra_state"):
                        self._add(section, name, value)
                elif not self._classify(container, value, (*path, key), in_section=not is_root):
                    self._collect(section, value, (*path, key), name + ".", False)
        self._ancestors.discard(id(container))

    def _collect_module(self, section: Section, module: Node, path: Path, prefix: str) -> None:
        """Name its tensors as `state_dict` would."""
        state = module.attributes
        transient = {
            value for _, value in inert.walk(state.get("_non_persistent_buffers_set")) if type(value) is str
        }
        for group in ("_parameters", "_buffers"):
            for key, value in self._children(state.get(group), path):
                if value is not None and key not in transient:
                    self._add(section, f"{prefix}{key}", value)
        for key, child in inert.children(state["_modules"]):
            if self._is_declared((*path, key)):
                self._start(child, (*path, key))
            elif child is not None:
                self._collect(section, child, (*path, key), f"{prefix}{key}.", False)

    def _add(self, section: Section, name: str, value: Any) -> None:
        if name in section.values:
            self.problem = f"two entries are both named {full_name(section.name, name)!r}"
        section.values[name] = value
        if tensor := inert.as_tensor(value):
            section.tensors[name] = tensor
        elif not name.endswith("_extra_state") and inert.is_container(value):
            for _, part in () if inert.is_flat(value) else inert.walk(value):
                kind = part.name if isinstance(part, Node | inert.Global) else None
                if kind in _UNREADABLE:
                    self.problem = f"{full_name(section.name, name)!r} {_UNREADABLE[kind]}"
            tensors = [tensor for _, tensor in inert.tensors_in(value)]
            numbers = (part for _, part in inert.walk(value) if type(part) in (int, float))
            arguments = repr(list(numbers)) if tensors else ""
            for number, tensor in enumerate(tensors):
                section.tensors[f"{name}[{number}]"] = tensor
                section.packed[f"{name}[{number}]"] = arguments


def _is_leaf(name: str, value: Any, is_root: bool) -> bool:
    """Whether an entry of a section is one value, and not a container of further entries."""
    if not inert.is_container(value) or name.endswith("_extra_state"):
        return True
    if inert.length(value) > _LONG and not is_root and not any(inert.tensors_in(value)):
        return True
    if type(value) is Node:
        return value.name.startswith("_rebuild") or not (is_root or value.items or _is_module(value))
    return "_packed_params" in name


def _clone(value: Any) -> Any:
    if type(value) is Node:
        return Node(value.func, (_clone(value.args[0]), *value.args[1:]), value.kwargs)
    return Tensor(value.stored, value.requires_grad) if type(value) is Tensor else copy.copy(value)
