"""Pickle bytes to an inert tree, with the C unpickler."""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from distavg import limits
from distavg.formats.blocks import Block, Shape, Stored, Tensor, checked_shape, span
from distavg.formats.dtypes import DTYPES, SIZES
from distavg.formats.inert import FROM_TYPE, LongText, Node, Storage, named
from distavg.formats.pickles import opcodes

# Given a storage's key and its size in bytes, the extent that holds it.
Locate = Callable[[str, int], int]

_STORAGES = {dtype.storage: name for name, dtype in DTYPES.items()} | {"UntypedStorage": "uint8"}
_LONG_TEXT_BYTES = 1 << 20


@lru_cache(4096)
def _bytes_spanned(shape: Shape, strides: Shape, item_size: int) -> int:
    """The bytes that a view spans, once it is known to be a sane one."""
    size = span(checked_shape(shape), checked_shape(strides)) * item_size
    if math.prod(shape) * item_size > size + limits.EXPANDED_BYTES:
        raise ValueError(f"a tensor of shape {list(shape)} is stored in {size} bytes")
    return size


def _tuple(value: Any) -> Shape:
    return tuple(value.args[0] if type(value) is Node else value)  # A Node is a torch.Size.


class Record:
    """Stands in for a small class of torch's, of which a pickle has many. It keeps its slots alone."""

    __slots__: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in self.__slots__:
            setattr(self, name, state.get(name))


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, locate: Locate | None, texts: list[LongText], classes: Mapping[str, type]
    ) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")  # The encoding is for Python 2's strings.
        self._locate, self._texts, self._classes = locate, texts, classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch._utils", "torch._tensor", "torch.tensor") and name in _BUILDERS:
            return _BUILDERS[name]
        if name in self._classes and module.partition(".")[0] == "torch":
            return self._classes[name]
        return named(module, name)

    def persistent_load(self, saved: Any) -> Any:
        if type(saved) is str:
            return self._texts[int(saved)]
        if saved[0] == "module":  # Legacy files keep a module's source beside its class.
            return saved[1]
        _, kind, key, _, count, *view = saved
        dtype = _STORAGES.get(kind.name)
        if dtype is None or self._locate is None or type(count) is not int or count < 0:
            raise ValueError(f"it has a storage of an unknown kind ({kind.name})")
        extent, first = self._locate(key, count * SIZES[dtype]), 0
        if view and view[0]:
            _, first, length = view[0]
            if not 0 <= first <= first + length <= count:
                raise ValueError("a storage lies outside its record")
            count = length
        shape = (count,)
        storage = Storage(Stored(dtype, shape, (Block(extent, first * SIZES[dtype], None, shape, (1,)),)))
        storage.kind = kind
        return storage


def _view(storage: Any, first: Any, shape: Any, strides: Any, grad: Any, dtype: Any, flags: Any) -> Any:
    if type(storage) is not Storage:  # Its bytes are hidden in the pickle itself.
        arguments: tuple[Any, ...] = (storage, first, shape, strides, grad, OrderedDict())
        return Node(named("torch._utils", "_rebuild_tensor_v2"), arguments)
    own_dtype, (count,), (whole,) = storage.stored
    dtype = dtype.name if dtype else own_dtype
    if type(shape) is not tuple or type(strides) is not tuple:
        shape, strides = _tuple(shape), _tuple(strides)
    if dtype not in SIZES:
        raise ValueError(f"it has a tensor of an unknown dtype ({dtype})")
    offset, size = first * SIZES[dtype], _bytes_spanned(shape, strides, SIZES[dtype])
    if type(first) is not int or first < 0 or (size and offset + size > count * SIZES[own_dtype]):
        raise ValueError("a tensor lies outside its storage")
    negated = None
    if flags and (flags.get("neg") or flags.get("conj")):
        negated = (bool(flags.get("neg")), bool(flags.get("neg")) != bool(flags.get("conj")))
    block = Block(whole.extent, whole.offset + offset, None, shape, strides, negated)
    return Tensor(Stored(dtype, shape, (block,)), grad is True)


class _Builder:
    """Stands in for one of torch's functions. It has no attribute that a pickle could set."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a pickle tries to change a function")


class _TensorV2(_Builder):
    def __call__(
        self, storage: Any, at: Any, shape: Any, strides: Any, grad: Any = False, _: Any = 0, flags: Any = 0
    ) -> Any:
        return _view(storage, at, shape, strides, grad, None, flags)


class _TensorV3(_Builder):
    def __call__(
        self, storage: Any, at: Any, shape: Any, strides: Any, grad: Any, _: Any, dtype: Any, flags: Any = 0
    ) -> Any:
        return _view(storage, at, shape, strides, grad, dtype, flags)


class _FromType(_Builder):
    def __call__(self, build: Any, kind: Any, arguments: Any, attributes: Any) -> Node:
        return Node(named("torch._tensor", FROM_TYPE), (build(*arguments), kind, attributes))


_BUILDERS = {
    "_rebuild_tensor": _TensorV2(),
    "_rebuild_tensor_v2": _TensorV2(),
    "_rebuild_tensor_v3": _TensorV3(),
    "_rebuild_from_type": _FromType(),
    FROM_TYPE: _FromType(),
}


def loads(data: bytes, locate: Locate | None = None, classes: Mapping[str, type] | None = None) -> Any:
    """The opcodes are scanned first: the unpickler allocates whatever a length or a memo index asks for."""
    view, position = memoryview(data), 0
    pieces: list[bytes | memoryview] = []
    texts: list[LongText] = []
    for _, start, end in opcodes.stretches(data):
        if end - start > _LONG_TEXT_BYTES and data[start] == pickle.BINUNICODE[0]:
            pieces += [view[position:start], pickle.PERSID + b"%d\n" % len(texts)]
            texts.append(LongText(view[start:end]))
            position = end
    shortened = b"".join([*pieces, view[position:]]) if texts else data
    return _Unpickler(shortened, locate, texts, classes or {}).load()
