"""An inert tree back to pickle bytes, in protocol 2, which `weights_only=True` accepts."""

import io
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from distavg.formats.blocks import Shape, Tensor
from distavg.formats.contents import Slot
from distavg.formats.dtypes import DTYPES, SIZES
from distavg.formats.inert import FROM_TYPE, Global, LongText, Node, Storage, named

_INERT = (Tensor, Node, Global, LongText)
_NUMBERS = frozenset((float, int, bool, type(None)))
_MEMO_ENTRIES = 100_000
_BATCH = 1000  # As in pickle itself.
_EMPTY_LIST = pickle.dumps([], 2)  # What comes before a list's items, and the last opcode.


class Place(NamedTuple):
    """The storage that a tensor gets in the new file."""

    slot: Slot
    key: str
    size: int
    location: str = "cpu"


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode("ascii")


@lru_cache(4096)
def _literal(value: int | Shape) -> bytes:
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_literal, value)) + pickle.TUPLE
    return pickle.dumps(value, 2)[2:-1]


def _shared(memo: dict[int, tuple[int, Any]]) -> dict[int, tuple[int, Any]]:
    """The entries whose object has more than one owner, the memo aside."""
    owner = [object()]
    probe = (0, owner[0])
    once = sys.getrefcount(probe[1])
    return {key: entry for key, entry in memo.items() if sys.getrefcount(entry[1]) > once}


class _Pickler(pickle._Pickler):
    """Python's own pickler does the plain values, and keeps the memo."""

    write: Callable[[bytes | memoryview], Any]
    memo: dict[int, tuple[int, Any]]
    put: Callable[[int], bytes]
    get: Callable[[int], bytes]

    def __init__(self, stream: io.BytesIO, place: Callable[[Tensor], Place]) -> None:
        super().__init__(stream, 2)
        self._place = place
        self._memoized = 0
        self._prune_at = _MEMO_ENTRIES

    def memoize(self, obj: Any) -> None:
        """The memo takes more memory than the tree, so from time to time it forgets what cannot recur."""
        if len(self.memo) >= self._prune_at:
            self.memo = _shared(self.memo)
            self._prune_at = 2 * len(self.memo) + _MEMO_ENTRIES
        self.write(self.put(self._memoized))
        self.memo[id(obj)] = self._memoized, obj
        self._memoized += 1

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if type(obj) is list and len(obj) > _BATCH and id(obj) not in self.memo:
            self._save_long_list(obj)
        elif not isinstance(obj, _INERT) or id(obj) in self.memo:
            super().save(obj)  # type: ignore[misc]
        elif isinstance(obj, LongText):
            self.write(obj.opcode)
            self.memoize(obj)
        elif isinstance(obj, Global):
            self._save_global(obj)
        elif isinstance(obj, Node):
            self._save_node(obj)
        elif isinstance(obj, Storage):
            self._save_storage(self._place(obj), obj.kind)
            self.memoize(obj)
        else:
            self._save_function_and_arguments(obj)
            self.write(pickle.REDUCE)
            self.memoize(obj)

    def _save_long_list(self, values: list[Any]) -> None:
        """Numbers need no memo, and so can go through the C pickler, which is 50 times as fast."""
        self.write(pickle.EMPTY_LIST)
        self.memoize(values)
        for start in range(0, len(values), _BATCH):
            batch = values[start : start + _BATCH]
            if _NUMBERS.issuperset(map(type, batch)):
                self.write(pickle.dumps(batch, 2)[len(_EMPTY_LIST) - 1 : -1])
            else:
                self._save_batch(batch, pickle.APPENDS)

    def _save_global(self, name: Global) -> None:
        outer, dot, inner = name.name.rpartition(".")
        if dot:
            self.save(named("__builtin__", "getattr"))
            self.save((named(name.module, outer), inner))
            self.write(pickle.REDUCE)
        else:
            self.write(pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode())
        self.memoize(name)

    def _save_storage(self, place: Place, kind: Global | None = None) -> None:
        typed = DTYPES[place.slot.dtype].storage
        if kind is None or kind.name != "UntypedStorage":
            kind = named("torch", typed) if typed else named("torch.storage", "UntypedStorage")
        count = place.size // SIZES[place.slot.dtype] if typed else place.size
        self.write(pickle.MARK + _text("storage"))
        self.save(kind)
        self.write(_text(place.key) + _text(place.location) + _literal(count))
        self.write(pickle.TUPLE + pickle.BINPERSID)

    def _save_function_and_arguments(self, value: Tensor | Node, between: Any = None) -> None:
        place = self._place(value) if isinstance(value, Tensor) else None
        typed = place and DTYPES[place.slot.dtype].storage
        rebuild = named("torch._utils", "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3")
        self.save(value.func if isinstance(value, Node) else rebuild)
        if between is not None:
            self.save(between)
        if isinstance(value, Node):
            self.save(value.args)
            return
        assert place
        self.write(pickle.MARK)
        self._save_storage(place)
        self.write(_literal(0) + _literal(place.slot.shape) + _literal(place.slot.strides))
        self.write(pickle.NEWTRUE if value.requires_grad else pickle.NEWFALSE)
        self.save(OrderedDict)
        self.write(pickle.EMPTY_TUPLE + pickle.REDUCE)
        if not typed:
            self.save(named("torch", place.slot.dtype))
        self.write(pickle.TUPLE)

    def _save_node(self, node: Node) -> None:
        if node.name == FROM_TYPE and node.func.module == "torch._tensor":
            tensor, kind, attributes = node.args
            self.save(node.func)
            self.write(pickle.MARK)
            self._save_function_and_arguments(tensor, between=kind)
            self.save(attributes)
            self.write(pickle.TUPLE + pickle.REDUCE)
        else:
            self._save_function_and_arguments(node)
            if node.kwargs:
                self.save(node.kwargs)
                self.write(pickle.NEWOBJ_EX)
            else:
                self.write(pickle.REDUCE if node.kwargs is None else pickle.NEWOBJ)
        if id(node) in self.memo:  # Its own arguments led back to it.
            self.write(pickle.POP + self.get(self.memo[id(node)][0]))
            return
        self.memoize(node)
        self._save_batch(node.elements, pickle.APPENDS)
        self._save_batch([part for item in node.items.items() for part in item], pickle.SETITEMS)
        for state in node.states:
            self.save(state)
            self.write(pickle.BUILD)

    def _save_batch(self, values: list[Any], opcode: bytes) -> None:
        if values:
            self.write(pickle.MARK)
            for value in values:
                self.save(value)
            self.write(opcode)


def _no_tensors(tensor: Tensor) -> Place:
    raise ValueError("a tensor lies where none can be written")


def dumps(tree: Any, place: Callable[[Tensor], Place] = _no_tensors) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, place).dump(tree)
    return stream.getvalue()
