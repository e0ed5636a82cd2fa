"""The tree that every format gives: dicts, lists, tensors, and objects as plain data that is never run."""

import copyreg
import itertools
import struct
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from distavg import limits
from distavg.formats.blocks import Tensor

Path = tuple[Any, ...]
FROM_TYPE = "_rebuild_from_type_v2"  # Its Node holds (tensor, class, attributes).
_WRAPPERS = {"_rebuild_parameter", "_rebuild_parameter_with_state", FROM_TYPE}
_WRAPPERS |= {"_rebuild_device_tensor_from_cpu_tensor"}


class Global(type):
    """A name that a pickle refers to. It is a class because NEWOBJ insists on one."""

    module: str
    name: str

    def __call__(cls, *args: Any) -> Any:
        if cls.name == "getattr" and len(args) == 2 and isinstance(args[0], Global):
            return named(args[0].module, f"{args[0].name}.{args[1]}")  # A nested class.
        return Node(cls, args)

    def __setstate__(cls, state: Any) -> None:
        raise TypeError("a pickle tries to change a class")


@lru_cache(4096)
def named(module: str, name: str) -> Global:
    if not (module + name).isprintable():
        raise ValueError("a class has a control character in its name")

    def new(cls: Global, /, *args: Any, **kwargs: Any) -> Node:
        return Node(cls, args, kwargs)

    return Global("Global", (), {"module": module, "name": name, "__new__": new})


copyreg.pickle(Global, lambda name: (named, (name.module, name.name)))


class Storage(Tensor):
    """A torch storage: the flat tensor that others are views of."""

    __slots__ = ("kind",)
    kind: Global


@dataclass(eq=False)
class LongText:
    """A long string, left as the opcode that it was read as. This is how a NumPy array's bytes are saved."""

    opcode: bytes | memoryview

    def __reduce__(self) -> tuple[Any, ...]:
        return LongText, (bytes(self.opcode),)


class Node:
    """The result of a call that was not made, and what the pickle then did to it.

    `kwargs` is None for a plain call, and a dict where the pickle asked for `__new__`.
    """

    __slots__ = ("args", "elements", "func", "items", "kwargs", "states")

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.elements: list[Any] = []
        self.items: dict[Any, Any] = {}
        self.states: tuple[Any, ...] = ()

    def __call__(self, *args: Any) -> "Node":
        return Node(self, args)

    def __setstate__(self, state: Any) -> None:
        self.states += (state,)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.elements.extend(values)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a plan that is pickled. It names its own setter, since `__setstate__` only takes notes."""
        return Node, (None, ()), [getattr(self, slot) for slot in self.__slots__], None, None, _restore

    @property
    def name(self) -> str:
        return self.func.name if isinstance(self.func, Global) else ""

    @property
    def attributes(self) -> dict[Any, Any]:
        state = self.states[0] if self.states else None
        if isinstance(state, tuple) and len(state) == 2:  # The form for a class with slots.
            state = state[0] or state[1]
        return state if isinstance(state, dict) else {}


def _restore(node: Node, values: list[Any]) -> None:
    for slot, value in zip(Node.__slots__, values, strict=True):
        setattr(node, slot, value)


def instance(module: str, name: str, state: Any) -> Node:
    node = Node(named(module, name), (), {})
    node.states = (state,) if state else ()
    return node


def as_tensor(value: Any) -> Tensor | None:
    """The tensor that `value` is, be it wrapped as a Parameter or a subclass."""
    for _ in range(3):
        if type(value) is Node and value.name in _WRAPPERS and value.args:
            value = value.args[0]
    return value if type(value) is Tensor else None


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The items of a dict, or of an instance of some subclass."""
    if isinstance(value, dict):
        return value
    return value.items if type(value) is Node and value.items else None


def as_number(value: Any) -> float | None:
    """The value of a Python or NumPy number."""
    if type(value) in (int, float):
        return value if type(value) is float or abs(value) < 2**63 else None
    if type(value) is Node and value.name == "scalar" and len(value.args) == 2:
        dtype, data = value.args
        if type(data) is Node and data.name == "encode" and data.args and isinstance(data.args[0], str):
            data = data.args[0].encode("latin1", "replace")
        codes = {"f8": "<d", "f4": "<f", "f2": "<e", "i8": "<q", "i4": "<i"}
        code = codes.get(str(dtype.args[0])) if type(dtype) is Node and dtype.args else None
        if code and isinstance(data, bytes) and len(data) == struct.calcsize(code):
            number: float = struct.unpack(code, data)[0]
            return number
    return None


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """What a container holds, by key, index or attribute."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if type(value) is not Node:
        return ()
    attributes, unnamed = _inside(value)
    return itertools.chain(value.items.items(), attributes.items(), enumerate(itertools.chain(*unnamed)))


def _inside(node: Node) -> tuple[dict[Any, Any], list[Collection[Any]]]:
    """Its attributes, if they are a plain dict, and the values that have no name."""
    has_dict = bool(node.states) and node.attributes is node.states[0]
    unnamed = [node.elements, node.args, (node.kwargs or {}).values(), () if has_dict else node.states]
    return node.attributes if has_dict else {}, unnamed


def length(value: Any) -> int:
    """How many children it has."""
    if type(value) is not Node:
        return len(value) if is_container(value) else 0
    attributes, unnamed = _inside(value)
    return len(value.items) + len(attributes) + sum(map(len, unnamed))


_CONTAINERS = frozenset((dict, OrderedDict, list, tuple, Node))
_BRANCHES = _CONTAINERS | {Tensor, Storage}


def is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS


def is_flat(value: Any) -> bool:
    """Whether it is a list or a dict of plain values alone. For millions of them, this is quick to tell."""
    if type(value) is Node or type(value) not in _CONTAINERS:
        return False
    return _BRANCHES.isdisjoint(map(type, value.values() if isinstance(value, dict) else value))


def is_row(value: Any) -> bool:
    """Flat and short, like a line of a log. To remember having seen one costs more than to see it again."""
    return type(value) in _CONTAINERS and type(value) is not Node and len(value) <= 32 and is_flat(value)


def walk(tree: Any, path: Path = (), into_flat: bool = True) -> Iterator[tuple[Path, Any]]:
    """Every value under `tree`, in order; a container or tensor that recurs, only the first time."""
    yield path, tree
    seen = {id(tree)}
    stack = [(path, iter(children(tree)))] if into_flat or not is_flat(tree) else []
    while stack:
        outer, rest = stack[-1]
        for key, value in rest:
            is_branch = type(value) in _BRANCHES and (into_flat or not is_row(value))
            if is_branch and id(value) in seen:
                continue
            path = (*outer, key)
            yield path, value
            if is_branch:
                seen.add(id(value))
                if len(path) > limits.NESTING:
                    raise RecursionError
                if is_container(value) and (into_flat or not is_flat(value)):
                    stack.append((path, iter(children(value))))
                    break
        else:
            stack.pop()


def tensors_in(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    return ((at, value) for at, value in walk(tree, path, into_flat=False) if isinstance(value, Tensor))


def dotted(path: Path) -> str:
    return ".".join(str(key) if isinstance(key, str | int | float) else "?" for key in path)
