"""safetensors files: a JSON header, and then each tensor's bytes in row-major order."""

import json
import math
from functools import lru_cache
from typing import Any, NamedTuple

from distavg import frameworks
from distavg.errors import Advice, FormatError, OutputError, listing
from distavg.formats import inert
from distavg.formats.base import FileFormat
from distavg.formats.blocks import Block, Shape, Stored, Tensor, checked_shape, row_major
from distavg.formats.checkpoint import Checkpoint, Extents, Form
from distavg.formats.contents import Contents
from distavg.formats.dtypes import DTYPES, SIZES
from distavg.formats.footprint import check_json, check_tensor_count
from distavg.formats.headers import Window, truncated
from distavg.formats.layout import Deferred, FileLayout, Hole, Layout, RecordText

_DTYPES = {dtype.safetensors: name for name, dtype in DTYPES.items() if dtype.safetensors}
_RECORD = "distavg"
_HEADER_BYTES = 100_000_000


@lru_cache(4096)
def _count(shape: Shape) -> int:
    return math.prod(checked_shape(shape))


class _Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    data_size: int | None  # None: the tensors leave gaps, or overlap.


class _UnknownDType(Exception):
    pass


@lru_cache(1)  # The files of a run tend to have one and the same.
def _parse(encoded: bytes, extent: int) -> _Header:
    header = json.loads(encoded)
    metadata = {str(key): str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
    tensors, ranges = {}, []
    for name, entry in header.items():
        dtype, shape, (start, end) = _DTYPES.get(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        if dtype is None:
            raise _UnknownDType(f"{name!r} has the dtype {entry['dtype']}")
        if type(start) is not int or end - start != _count(shape) * SIZES[dtype]:
            raise ValueError(f"the size of {name!r} does not fit its shape")
        tensors[name] = Stored(dtype, shape, (Block(extent, start, None, shape, row_major(shape)),))
        ranges.append((start, end))
    ranges.sort()
    *starts, size = [0, *(end for _, end in ranges)]
    return _Header(tensors, metadata, size if starts == [start for start, _ in ranges] else None)


def _read(window: Window, extents: Extents, file: int) -> Checkpoint:
    path = window.file.path
    header_size = int.from_bytes(window.at(0, 8), "little")
    encoded = window.at(8, header_size)
    count = encoded.count(b'"data_offsets"')
    check_tensor_count(path, count)
    check_json(encoded, path, count)
    data_size = window.size - 8 - header_size
    try:
        header = _parse(encoded, extents.add(file, 8 + header_size, data_size))
    except _UnknownDType as error:
        raise FormatError(f"{path}: {error}, which distavg cannot read.") from None
    if header.data_size != data_size:
        raise truncated(path)
    tree, metadata = {name: Tensor(stored) for name, stored in header.tensors.items()}, dict(header.metadata)
    record = metadata.pop(_RECORD, None)
    return Checkpoint(Form(path, FORMAT.name, metadata), {"": tree}, extents, record)


def _lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    if len(contents.sections) > 1:
        names = listing(name or "tensors at the top" for name in contents.sections)
        one = Advice.use(only=next(filter(None, contents.sections)))
        raise OutputError(
            f"{path} can hold one section, and the checkpoints have {names}. "
            f"Write a .pt file, or choose one, as in {one}.",
            advice=[one],
        )
    if contents.keep_optimizer:
        raise OutputError(f"{path} cannot hold optimizer state. Write a .pt file, or drop --keep-optimizer.")
    (values,) = contents.sections.values()
    notices = notices_for(values)
    return Layout({"": file_layout(values, contents, contents.form.metadata, record)}, notices)


def file_layout(
    values: dict[str, Any],
    contents: Contents,
    metadata: dict[str, str] | None,
    record: RecordText | None = None,
) -> FileLayout:
    slots = {
        name: contents.slot(tensor).contiguous()
        for name, value in values.items()
        if (tensor := inert.as_tensor(value))
    }
    if unfit := [name for name, slot in slots.items() if not DTYPES[slot.dtype].safetensors]:
        raise OutputError(f"safetensors has no dtype for {listing(map(repr, unfit))}. Write a .pt file.")
    kept = {
        key: value for key, value in (metadata or {}).items() if not frameworks.CONTENT_HASH.fullmatch(key)
    }
    header: dict[str, Any] = dict.fromkeys(slots)
    holes: FileLayout = []
    position = 0
    # Wider dtypes first, which keeps every tensor aligned.
    for name, slot in sorted(slots.items(), key=lambda item: (-SIZES[item[1].dtype], item[1].dtype)):
        offsets = (position, position + slot.size)
        header[name] = {"dtype": DTYPES[slot.dtype].safetensors, "shape": slot.shape, "data_offsets": offsets}
        holes.append(Hole(slot, 0, slot.size))
        position += slot.size
    entries = _compact(header)[1:]  # Without the brace: the metadata goes before them.

    def head() -> bytes:
        own = {"format": "pt"} | kept | ({_RECORD: record.text()} if record else {})
        return b'{"__metadata__":' + _compact(own) + (b"," if header else b"")

    size = len(head()) + len(entries)
    padding = b" " * (-size % 8)
    if size + len(padding) > _HEADER_BYTES:
        raise OutputError(
            f"The safetensors header would take {size:,} bytes, and that library reads at most "
            f"{_HEADER_BYTES:,}. Write a .pt file."
        )
    length = (size + len(padding)).to_bytes(8, "little")
    start = Deferred(8 + size - len(entries), lambda: length + head()) if record else length + head()
    return [start, entries + padding, *holes]


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def notices_for(values: dict[str, Any]) -> list[str]:
    """What stays out of a file of these values. If that would be weights, it is an error."""
    others = [name for name, value in values.items() if not inert.as_tensor(value)]
    for name in others:
        if any(inert.tensors_in(values[name])):
            raise OutputError(
                f"safetensors cannot hold {name!r}, which is no plain tensor. Write a .pt file."
            )
    return [f"safetensors holds tensors alone, so {listing(map(repr, others))} stayed out."] if others else []


FORMAT = FileFormat(
    name="safetensors",
    detect=lambda head: head[8:9] == b"{" and head[5:8] == b"\0\0\0",
    read=_read,
    lay_out=_lay_out,
    suffixes=(".safetensors",),
    has_envelope=False,
)
