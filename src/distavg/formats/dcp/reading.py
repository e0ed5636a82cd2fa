"""A DCP folder as a tree. Its chunks are looked into only when their tensors are wanted."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distavg import frameworks, storage
from distavg.errors import FormatError, listing
from distavg.formats import boxes, inert, torch_save
from distavg.formats.blocks import Block, Shape, Stored, Tensor
from distavg.formats.checkpoint import Checkpoint, Extents
from distavg.formats.dcp import metadata
from distavg.formats.dcp.metadata import METADATA, DcpForm, Item
from distavg.formats.footprint import check_tensor_count
from distavg.formats.headers import Window, parsing, truncated
from distavg.formats.inert import Path
from distavg.storage import File, Reader, paths

_DESCRIPTOR = b"PK\x07\x08"  # In a zip, it follows an entry's data, and is followed by its CRC.
_SMALL_BYTES = 16 << 10  # An item of this size is cheaper to read at once than at both ends.


@dataclass(eq=False)
class Blob:
    """A value that is no tensor. It is read only if someone asks."""

    item: Item


class _Chunk(NamedTuple):
    """What a chunk's own torch file says of it."""

    start: int  # Of its storage, in the item.
    size: int
    offset: int
    strides: Shape
    negated: tuple[bool, bool] | None
    head: bytes  # All that comes before its storage.


@dataclass(eq=False)
class DcpCheckpoint(Checkpoint):
    chunks: dict[Tensor, tuple[str, list[Item]]] = field(default_factory=dict)  # Of those not yet located.
    blobs: set[Blob] = field(default_factory=set)  # Its own: a tree may have those of several folders.
    _numbers: dict[str, int] = field(default_factory=dict)
    _known: dict[tuple[str, Shape, int], _Chunk] = field(default_factory=dict)

    def locate(self, tensors: Iterable[Tensor]) -> None:
        wanted = {tensor: self._tiling(tensor) for tensor in tensors if tensor in self.chunks}
        by_file: dict[str, list[tuple[str, Item]]] = {}
        for tensor, items in wanted.items():
            for item in items:
                by_file.setdefault(item.file, []).append((tensor.stored.dtype, item))
        numbers = {name: self._number(name) for name in by_file}
        # Extents are added in an order that does not depend on timing.
        looked = storage.each(self._look_into, list(by_file.values()), self.path)
        found = dict(zip(by_file, map(iter, looked), strict=True))
        for tensor, items in wanted.items():
            blocks = []
            for item in items:
                chunk, crc = next(found[item.file])
                extent = self.extents.add(numbers[item.file], item.start + chunk.start, chunk.size, crc)
                origin = item.origin if len(items) > 1 else None
                blocks.append(Block(extent, chunk.offset, origin, item.shape, chunk.strides, chunk.negated))
            tensor.stored = tensor.stored._replace(blocks=tuple(blocks))

    def _tiling(self, tensor: Tensor) -> list[Item]:
        """Its chunks in order, each once."""
        name, items = self.chunks.pop(tensor)
        distinct = {(item.origin, item.shape): item for item in reversed(items)}
        if not boxes.tile(tensor.stored.shape, distinct):
            raise FormatError(
                f"{self.path}: the chunks of {name!r} do not make up the tensor. {self._what_may_lack()}"
            )
        return [distinct[box] for box in sorted(distinct)]

    def _what_may_lack(self) -> str:
        if METADATA in self.files:
            return "Is this one rank's shard of a model?"
        ranks = {int(number[1]) for name in self.files if (number := re.match(r"__(\d+)[._]", name))}
        lacking = [f"__{rank}.metadata" for rank in range(max(ranks) + 2)]
        lacking = [name for name in lacking if name not in self.files]
        return f"It lacks {listing(lacking[:-1] or lacking)}."

    def _number(self, name: str) -> int:
        if name not in self.files:
            raise FormatError(f"{self.path} lacks {name}. Is it still being written?")
        if name not in self._numbers:
            self._numbers[name] = self.extents.add_file(self.files[name])
        return self._numbers[name]

    def _look_into(self, chunks: list[tuple[str, Item]]) -> list[tuple[_Chunk, int]]:
        """For chunks of one file, each with its CRC."""
        file = self.files[chunks[0][1].file]
        with contextlib.closing(storage.reader(file)) as reader, parsing(file.path):
            if len(self._numbers) >= 8:  # Many files are read side by side already.
                return [self._chunk(*chunk, file, reader) for chunk in chunks]
            return storage.each(lambda chunk: self._chunk(*chunk, file, reader), chunks, file.path)

    def _chunk(self, dtype: str, item: Item, file: File, reader: Reader) -> tuple[_Chunk, int]:
        """Chunks of one shape tend to begin with the same bytes. Then only their CRCs differ."""
        _check_inside(item, file)
        if known := self._known.get((dtype, item.shape, item.size)):
            end = known.start + known.size
            if item.size <= _SMALL_BYTES:
                head = reader.read(item.start, end + 8)
                after = head[end:]
            else:
                head, after = reader.read(item.start, known.start), reader.read(item.start + end, 8)
            if head.startswith(known.head) and after.startswith(_DESCRIPTOR):
                return known, int.from_bytes(after[4:], "little")
        window = Window(file, reader, item.start, item.size)
        parsed = torch_save.read_zip(window, Extents(), 0)
        tensor = inert.as_tensor(parsed.tree)
        if tensor is None or tensor.stored[:2] != (dtype, item.shape):
            raise FormatError(f"{self.path}: a chunk in {item.file} does not fit its {METADATA}.")
        (block,), extents = tensor.stored.blocks, parsed.extents
        start, size = extents.start[block.extent] - item.start, extents.size[block.extent]
        chunk = _Chunk(start, size, block.offset, block.strides, block.negated, window.head(start))
        if len(extents.crc) == 1 and b"data.pkl" in chunk.head:
            self._known[dtype, item.shape, item.size] = chunk
        return chunk, extents.crc[block.extent]

    def unpack(self, value: Any) -> Any:
        if isinstance(value, Blob) and value in self.blobs:
            number, file = self._number(value.item.file), self.files[value.item.file]
            with contextlib.closing(storage.reader(file)) as reader, parsing(file.path):
                _check_inside(value.item, file)
                return torch_save.read_zip(
                    Window(file, reader, value.item.start, value.item.size), self.extents, number
                ).tree
        if isinstance(value, dict | list):
            for key, child in inert.children(value):
                value[key] = self.unpack(child)
        return value


def _check_inside(item: Item, file: File) -> None:
    if not 0 <= item.start <= item.start + item.size <= file.size:
        raise truncated(file.path)


def read(path: str, files: dict[str, File], extents: Extents) -> DcpCheckpoint:
    names = [METADATA] if METADATA in files else paths.in_natural_order(filter(metadata.is_metadata, files))
    for name in names:
        extents.add_file(files[name])
    table = metadata.read(files[name] for name in names)
    form = DcpForm(path, metadata.NAME, is_nested=bool(table.paths), further_fields=table.further_fields)
    checkpoint = DcpCheckpoint(form, {"": {}}, extents, files=files)
    with parsing(files[names[0]].path):
        for name, entry in table.entries.items():
            at = table.paths.get(name) or _flat_path(name)
            form.leaves.add(at)
            if entry.dtype is None:
                checkpoint.blobs.add(blob := Blob(entry.items[0]))
                _insert(checkpoint.tree, at, blob)
            else:
                checkpoint.chunks[tensor := Tensor(Stored(entry.dtype, entry.shape, ()))] = name, entry.items
                _insert(checkpoint.tree, at, tensor)
    return checkpoint


def _flat_path(name: str) -> Path:
    """Where the names are no paths, an optimizer's still belong together."""
    optimizer = frameworks.FLAT_OPTIMIZER.match(name)
    return (optimizer[0][:-1], name[optimizer.end() :]) if optimizer else (name,)


def _insert(tree: Any, path: Path, leaf: Any) -> None:
    """As in torch, an int in a path indexes a list."""
    for key, following in zip(path, (*path[1:], None), strict=True):
        new = leaf if following is None else [] if type(following) is int else {}
        if isinstance(tree, list):
            check_tensor_count("A list", key)
            tree += [None] * (key + 1 - len(tree))
            tree[key] = new if tree[key] is None else tree[key]
        else:
            tree.setdefault(key, new)
        tree = tree[key]
