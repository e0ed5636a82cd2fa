"""safetensors files: a JSON header, and then each tensor's bytes in row-major order."""

import json
import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from distavg import limits
from distavg.errors import FormatError, OutputError, listing
from distavg.formats import inert
from distavg.formats.blocks import Block, Checkpoint, Records, Shape, Stored, Tensor, row_major
from distavg.formats.dtypes import DTYPES, SIZES
from distavg.formats.footprint import check_json, check_tensor_count
from distavg.formats.script import Contents, Hole, Later, Record, Script
from distavg.formats.window import Window, truncated

_DTYPES = {dtype.safetensors: name for name, dtype in DTYPES.items() if dtype.safetensors}
_RECORD = "distavg"
_HEADER_BYTES = 100_000_000
_CONTENT_HASH = re.compile(r"(sshs_.*hash|modelspec\.hash.*|.*sha256|.*checksum|(model_)?hash)", re.I)


def has_magic(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == b"\0\0\0"


@lru_cache(4096)
def _count(shape: Shape) -> int:
    if len(shape) > limits.DIMENSIONS or not all(type(n) is int and 0 <= n < 2**62 for n in shape):
        raise ValueError("a tensor has an impossible shape")
    return math.prod(shape)


def read(window: Window, records: Records, file: int) -> Checkpoint:
    path = window.file.path
    header_size = int.from_bytes(window.at(0, 8), "little")
    encoded = window.at(8, header_size)
    count = encoded.count(b'"data_offsets"')
    check_tensor_count(path, count)
    check_json(encoded, path, count)
    header = json.loads(encoded)
    metadata = {str(key): str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
    data_size = window.size - 8 - header_size
    record = records.add(file, 8 + header_size, data_size)
    tree, ranges = {}, []
    for name, entry in header.items():
        dtype, shape, (start, end) = _DTYPES.get(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        if dtype is None:
            raise FormatError(f"{path}: {name!r} has the dtype {entry['dtype']}, which distavg cannot read.")
        if type(start) is not int or end - start != _count(shape) * SIZES[dtype]:
            raise ValueError(f"the size of {name!r} does not fit its shape")
        tree[name] = Tensor(Stored(dtype, shape, (Block(record, start, None, shape, row_major(shape)),)))
        ranges.append((start, end))
    ranges.sort()
    if [0, *(end for _, end in ranges)] != [*(start for start, _ in ranges), data_size]:
        raise truncated(path)
    return Checkpoint(path, "safetensors", tree, records, metadata.pop(_RECORD, None), metadata)


def flat_tensors(contents: Contents, path: str) -> dict[str, Any]:
    """The one section that a safetensors file can hold."""
    if len(contents.sections) > 1:
        names = listing(name or "tensors at the top" for name in contents.sections)
        raise OutputError(
            f"{path} can hold one section, and the checkpoints have {names}. "
            f"Write a .pt file, or choose one, as in --only {next(filter(None, contents.sections))}."
        )
    if contents.keep_optimizer:
        raise OutputError(f"{path} cannot hold optimizer state. Write a .pt file, or drop --keep-optimizer.")
    (values,) = contents.sections.values()
    return values


def script(
    values: dict[str, Any], contents: Contents, metadata: dict[str, str], record: Record | None
) -> Script:
    slots = {
        name: contents.slot(tensor, row_major=True)
        for name, tensor in _plain(values, contents.notices.append)
    }
    if unfit := [name for name, slot in slots.items() if not DTYPES[slot.dtype].safetensors]:
        raise OutputError(f"safetensors has no dtype for {listing(map(repr, unfit))}. Write a .pt file.")
    metadata = {"format": "pt"} | {k: v for k, v in metadata.items() if not _CONTENT_HASH.fullmatch(k)}
    header: dict[str, Any] = dict.fromkeys(slots)
    holes: Script = []
    position = 0
    # Wider dtypes first, which keeps every tensor aligned.
    for name, slot in sorted(slots.items(), key=lambda item: (-SIZES[item[1].dtype], item[1].dtype)):
        offsets = (position, position + slot.size)
        header[name] = {"dtype": DTYPES[slot.dtype].safetensors, "shape": slot.shape, "data_offsets": offsets}
        holes.append(Hole(slot, 0, slot.size))
        position += slot.size
    entries = _compact(header)[1:]  # Without the brace: the metadata goes before them.

    def head() -> bytes:
        own = metadata | ({_RECORD: record.text()} if record else {})
        return b'{"__metadata__":' + _compact(own) + (b"," if header else b"")

    size = len(head()) + len(entries)
    padding = b" " * (-size % 8)
    if size + len(padding) > _HEADER_BYTES:
        raise OutputError(
            f"The safetensors header would take {size:,} bytes, and that library reads at most "
            f"{_HEADER_BYTES:,}. Write a .pt file."
        )
    length = (size + len(padding)).to_bytes(8, "little")
    return [Later(8 + size - len(entries), lambda: length + head()), entries + padding, *holes]


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _plain(values: dict[str, Any], notify: Callable[[str], None]) -> list[tuple[str, Tensor]]:
    tensors, others = [], []
    for name, value in values.items():
        if tensor := inert.as_tensor(value):
            tensors.append((name, tensor))
        elif any(inert.tensors_in(value)):
            raise OutputError(
                f"safetensors cannot hold {name!r}, which is no plain tensor. Write a .pt file."
            )
        else:
            others.append(repr(name))
    if others:
        notify(f"safetensors holds tensors alone, so {listing(others)} stayed out.")
    return tensors
