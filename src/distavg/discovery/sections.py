"""Walk a checkpoint's tree, and list its sections and optimizers. `entries.py` says which is which."""

import copy
import re
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distavg import frameworks, limits
from distavg.discovery import entries
from distavg.discovery.entries import Kind
from distavg.errors import Advice, InputError, listing
from distavg.formats import inert
from distavg.formats.blocks import Stored, Tensor
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.dtypes import FLOATS
from distavg.formats.footprint import check_tensor_count, check_value_count
from distavg.formats.headers import nesting
from distavg.formats.inert import Node, Path
from distavg.frameworks import conventions
from distavg.options import Declared

MASTERS = "masters"  # The last part of the name of a section that lies in an optimizer.
_NONE_DECLARED = Declared()


@dataclass
class Section:
    name: str  # A dotted path; "" for the root.
    container: Any
    values: dict[str, Any] = field(default_factory=dict)  # As in a state dict.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Tensors inside an object that we cannot average (quantized, sparse), with its other arguments.
    packed: dict[str, str] = field(default_factory=dict)

    def stored(self) -> dict[str, Stored]:
        return {name: tensor.stored for name, tensor in self.tensors.items()}


class Optimizer(NamedTuple):
    path: Path
    container: Any  # What holds it.
    state: Any


@dataclass
class Structure:
    sections: dict[str, Section] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    problem: str | None = None  # Why the sections cannot be averaged, if they cannot.


def find_structure(
    checkpoint: Checkpoint, declared: Declared = _NONE_DECLARED, unshare: bool = False
) -> Structure:
    """`declared` paths are sections, whatever they hold. `unshare` gives every name an object of its own."""
    walker = _Walker(checkpoint.path, declared.sections, unshare)
    with nesting(checkpoint.path):
        for name, tree in checkpoint.trees.items():
            walker.visit_root(tree, (name,) if name else ())
    found = walker.found
    for name, tree in checkpoint.trees.items() if declared.has_masters else ():
        if tensors := _masters(tree, name, found):
            section = full_name(name, MASTERS)
            found.sections[section] = Section(section, None, dict(tensors), tensors)
    if declared.only and declared.only not in found.sections:
        _carve(found.sections, declared.only)
    found.sections = {name: section for name, section in found.sections.items() if section.tensors}
    check_tensor_count(checkpoint.path, sum(len(section.tensors) for section in found.sections.values()))
    return found


def is_masters(section: str) -> bool:
    return section.rpartition(".")[2] == MASTERS


def _masters(tree: Any, name: str, found: Structure) -> dict[str, Tensor]:
    """A trainer that resumes takes its weights from these, whatever the model's are."""
    in_sections = {tensor for section in found.sections.values() for tensor in section.tensors.values()}
    others = (
        (inert.dotted(path), tensor) for path, tensor in inert.tensors_in(tree) if tensor not in in_sections
    )
    return {
        key: tensor
        for key, tensor in others
        if tensor.stored.dtype in FLOATS and frameworks.MASTER_WEIGHT.fullmatch(full_name(name, key))
    }


def _carve(sections: dict[str, Section], name: str) -> None:
    """Make a section of the tensors in another whose names start alike, as `net.` in `state_dict.net`."""
    around = [outer for outer in sections if name.startswith(outer + ".")]
    if around:
        outer = max(around, key=len)
        start = name[len(outer) + 1 :]
    elif "" in sections and name not in conventions.NAMES_FOR_BARE:
        outer, (first, _, rest) = "", name.partition(".")
        start = rest if first in conventions.NAMES_FOR_BARE else name
    else:
        return
    whole = sections[outer]
    prefix = re.compile(rf"(?:{frameworks.ANY_WRAPPER.pattern})*?{re.escape(start)}\.")

    def take(entries: dict[str, Any]) -> dict[str, Any]:
        inside = {key: match.end() for key in entries if (match := prefix.match(key))}
        return {key[end:]: entries.pop(key) for key, end in inside.items()}

    container: dict[str, Any] = OrderedDict()
    if isinstance(versions := getattr(whole.container, "_metadata", None), dict):
        by_layer = take({f"{layer}.": version for layer, version in versions.items()})
        vars(container)["_metadata"] = OrderedDict(
            (layer[:-1], version) for layer, version in by_layer.items()
        )
    sections[name] = Section(name, container, take(whole.values), take(whole.tensors), take(whole.packed))


def set_aside_others(checkpoint: Checkpoint, declared: Declared) -> None:
    """Of its members, leave in its trees only those that have a section."""
    others = {}
    for name, tree in checkpoint.trees.items() if len(checkpoint.trees) > 1 else ():
        walker = _Walker(
            checkpoint.path, [*declared.sections, *(f"{name}.{s}" for s in declared.sections)], False
        )
        with nesting(checkpoint.path):
            walker.visit_root(tree, (name,))
        has_weights = any(section.tensors for section in walker.found.sections.values())
        if not (
            has_weights
            or walker.found.problem
            or (declared.has_masters and _masters(tree, name, walker.found))
        ):
            # A file with the step and the settings is needed, though it may have an optimizer's too.
            states = [optimizer.state for optimizer in walker.found.optimizers]
            has_moments = any(tensor.stored.shape for _, tensor in inert.tensors_in(states))
            if has_moments and frameworks.PIECE_FILE.search(name):
                continue  # The loader opens each rank's, so it is written again without the optimizer.
            others[name] = has_moments or entries.is_optimizer("", tree)
    if others:
        checkpoint.set_aside(others)


def main_section(names: Collection[str]) -> str | None:
    names = [name for name in names if not is_masters(name)] or names
    if len(names) == 1:
        return next(iter(names))
    for known in ("", *frameworks.SECTIONS):
        if known in names:
            return known
    for known in frameworks.SECTIONS:
        nested = [name for name in names if name.endswith("." + known)]
        if len(nested) == 1:
            return nested[0]
    return None


def require_main(names: Collection[str], path: str) -> str:
    main = main_section(names)
    if main is None:
        raise InputError(
            f"{path} has the sections {listing(names)}, and none is the main one. Choose with --only.",
            advice=[Advice.use(only=name) for name in names],
        )
    return main


def full_name(section: str, name: str) -> str:
    return f"{section}.{name}" if section and name else section or name


class _Walker:
    """It is in one of two states: it searches for sections, or it collects the entries of one."""

    def __init__(self, path: str, declared: Collection[str], unshare: bool) -> None:
        self.found = Structure()
        self._path, self._declared, self._unshare = path, declared, unshare
        self._searched: set[int] = set()
        self._collecting: set[int] = set()  # The containers above the current entry, to end cycles.
        self._visited = 0

    def visit_root(self, tree: Any, path: Path) -> None:
        if entries.is_optimizer("", tree):
            return
        if inert.is_flat(tree):
            self._count(tree, path)
        elif entries.is_module(tree):
            self._start_section(tree, path)
        elif entries.holds_only_tensors(tree) or entries.looks_like_section((), tree):
            self._start_section(tree, path, is_root=True)
        else:
            before = len(self.found.sections)
            self._search(tree, path)
            # Weights beside an epoch or a loss are a section still, if there is no other.
            is_only_one = len(self.found.sections) == before and entries.is_plain_container(tree)
            if is_only_one and any(entries.is_weight(value) for _, value in inert.children(tree)):
                self._start_section(tree, path, is_root=True)

    def _search(self, container: Any, path: Path) -> None:
        """Look for sections and optimizers in a container that is neither."""
        if id(container) in self._searched:
            return
        self._searched.add(id(container))
        children = self._children(container, path)
        if inert.is_flat(container):
            return
        for key, child in children:
            if type(key) is int and inert.is_row(child):
                self._count(child, path)
                continue
            inner = (*path, key)
            if (inert.is_container(child) and not inert.as_tensor(child)) or self._is_declared(inner):
                self._visit(container, child, inner, entries.classify(inner, child, self._declared))

    def _visit(self, container: Any, value: Any, path: Path, kind: Kind) -> None:
        """Deal with an entry that is no part of a section."""
        if kind is Kind.OPTIMIZER:
            self.found.optimizers.append(Optimizer(path, container, value))
        elif kind is Kind.DECLARED_SECTION or (
            kind is Kind.UNDECIDED and entries.looks_like_section(path, value)
        ):
            self._start_section(value, path)
        elif kind is not Kind.ENVELOPE:
            self._search(value, path)

    def _start_section(self, value: Any, path: Path, is_root: bool = False) -> None:
        section = self.found.sections[inert.dotted(path)] = Section(inert.dotted(path), value)
        if inert.as_tensor(value):
            self._add(section, "", value)
        else:
            self._collect(section, value, path, "", is_root)

    def _collect(
        self, section: Section, container: Any, path: Path, prefix: str, is_root: bool = False
    ) -> None:
        if id(container) in self._collecting:
            return
        self._collecting.add(id(container))
        if entries.is_module(container):
            self._collect_module(section, container, path, prefix)
        else:
            self._collect_entries(section, container, path, prefix, is_root)
        self._collecting.discard(id(container))

    def _collect_entries(
        self, section: Section, container: Any, path: Path, prefix: str, is_root: bool
    ) -> None:
        """At the root of a checkpoint, what lies beside the weights is envelope or further sections."""
        for key, value in self._children(container, path):
            name = prefix + (key if type(key) is str else inert.dotted((key,)))
            if type(value) is Tensor and name not in section.values:
                section.values[name] = section.tensors[name] = value
            elif entries.is_leaf(name, value, is_root):
                if not is_root or inert.is_container(value) or name.endswith(frameworks.OPAQUE):
                    self._add(section, name, value)
            else:
                kind = entries.classify((*path, key), value, self._declared)
                if kind is Kind.UNDECIDED and not is_root:
                    self._collect(section, value, (*path, key), name + ".")
                else:
                    self._visit(container, value, (*path, key), kind)

    def _collect_module(self, section: Section, module: Node, path: Path, prefix: str) -> None:
        """Name its tensors as `state_dict` would."""
        state = module.attributes
        transient = {
            name for _, name in inert.walk(state.get("_non_persistent_buffers_set")) if type(name) is str
        }
        for group in ("_parameters", "_buffers"):
            for key, value in self._children(state.get(group), path):
                if value is not None and key not in transient:
                    self._add(section, f"{prefix}{key}", value)
        for key, child in inert.children(state["_modules"]):
            if self._is_declared((*path, key)):
                self._start_section(child, (*path, key))
            elif child is not None:
                self._collect(section, child, (*path, key), f"{prefix}{key}.")

    def _add(self, section: Section, name: str, value: Any) -> None:
        if name in section.values:
            self.found.problem = (
                f"{self._path}: two entries are both named {full_name(section.name, name)!r}."
            )
        section.values[name] = value
        if tensor := inert.as_tensor(value):
            section.tensors[name] = tensor
        elif inert.is_container(value) and not inert.is_flat(value) and not name.endswith(frameworks.OPAQUE):
            self._add_packed(section, name, value)

    def _add_packed(self, section: Section, name: str, value: Any) -> None:
        """An object that is built from tensors, as a quantized or a sparse one is."""
        for _, inner in inert.walk(value):
            if isinstance(inner, Node | inert.Global) and (why := frameworks.UNREADABLE.get(inner.name)):
                self.found.problem = f"{self._path}: {full_name(section.name, name)!r} {why}."
        if tensors := [tensor for _, tensor in inert.tensors_in(value)]:
            arguments = repr([inner for _, inner in inert.walk(value) if type(inner) in (int, float)])
            for number, tensor in enumerate(tensors):
                section.tensors[f"{name}[{number}]"] = tensor
                section.packed[f"{name}[{number}]"] = arguments

    def _is_declared(self, path: Path) -> bool:
        return bool(self._declared) and inert.dotted(path) in self._declared

    def _children(self, container: Any, path: Path) -> Iterable[tuple[Any, Any]]:
        self._count(container, path)
        if self._unshare:
            _unshare_children(container)
        return inert.children(container)

    def _count(self, container: Any, path: Path) -> None:
        """Hold the walk to the limits."""
        self._visited += inert.length(container)
        if len(path) > limits.NESTING:
            raise RecursionError
        check_value_count(self._path, self._visited)


def _unshare_children(container: Any) -> None:
    holder = inert.as_dict(container) or container
    if isinstance(holder, dict | list):
        for key, child in list(inert.children(container)):
            if inert.as_tensor(child) or type(child) in (dict, OrderedDict, list):
                holder[key] = _clone(child)


def _clone(value: Any) -> Any:
    if type(value) is Node:
        return Node(value.func, (_clone(value.args[0]), *value.args[1:]), value.kwargs)
    return Tensor(value.stored, value.requires_grad) if type(value) is Tensor else copy.copy(value)
