"""torch.distributed.checkpoint folders: a pickled `.metadata`, and a small torch file for each chunk."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distavg import storage
from distavg.errors import FormatError
from distavg.formats import inert, torch_save
from distavg.formats.base import FolderFormat
from distavg.formats.blocks import Shape, Stored, Tensor, checked_shape
from distavg.formats.checkpoint import Checkpoint, Extents, Form
from distavg.formats.contents import Contents, Slot
from distavg.formats.dtypes import SIZES
from distavg.formats.footprint import check_tensor_count
from distavg.formats.headers import Window, parsing, truncated
from distavg.formats.inert import Node, Path, instance, named
from distavg.formats.layout import FileLayout, Hole, Layout, RecordText, size_of
from distavg.formats.pickles import pickler, unpickler
from distavg.formats.pickles.pickler import Place
from distavg.storage import File, manifest

METADATA, DATA_SUFFIX = ".metadata", ".distcp"
_MODULE = "torch.distributed.checkpoint.metadata"
_CHUNK_BYTES = 64 << 20  # dcp.load reads a whole chunk for any part of it.
_FILE_BYTES = 4 << 30


class Item(NamedTuple):
    """Where one chunk or one value lies."""

    file: str
    start: int
    size: int
    origin: Shape = ()
    shape: Shape = ()


@dataclass(eq=False)
class Blob:
    """A value that is no tensor. It is read only if someone asks."""

    item: Item


@dataclass
class DcpForm(Form):
    leaves: set[Path] = field(default_factory=set)  # The values that were each saved as one.
    is_nested: bool = True  # Whether the names stand for paths in a tree.


@dataclass(eq=False)
class DcpCheckpoint(Checkpoint):
    chunks: dict[Tensor, list[Item]] = field(default_factory=dict)  # Of the tensors not yet located.
    blobs: set[Blob] = field(default_factory=set)  # Its own: a tree may have those of several folders.
    _numbers: dict[str, int] = field(default_factory=dict)

    def locate(self, tensors: Iterable[Tensor]) -> None:
        wanted = {tensor: self.chunks.pop(tensor) for tensor in tensors if tensor in self.chunks}
        loaded = iter(self._load([item for items in wanted.values() for item in items]))
        for tensor, items in wanted.items():
            dtype, shape, _ = tensor.stored
            blocks = []
            for item, value in zip(items, loaded, strict=False):
                chunk = inert.as_tensor(value)
                if chunk is None or chunk.stored[:2] != (dtype, item.shape):
                    raise FormatError(f"{self.path}: a chunk in {item.file} does not fit its {METADATA}.")
                blocks.append(chunk.stored.blocks[0]._replace(origin=item.origin if len(items) > 1 else None))
            tensor.stored = Stored(dtype, shape, tuple(blocks))

    def _load(self, items: list[Item]) -> list[Any]:
        """The items' values, with their extents added to ours in an order that does not depend on timing."""
        with contextlib.ExitStack() as stack:
            readers = {}
            for name in dict.fromkeys(item.file for item in items):
                if name not in self.files:
                    raise FormatError(f"{self.path} lacks {name}. Is it still being written?")
                if name not in self._numbers:
                    self._numbers[name] = self.extents.add_file(self.files[name])
                readers[name] = stack.enter_context(contextlib.closing(storage.reader(self.files[name])))

            def parse(item: Item) -> Checkpoint:
                file = self.files[item.file]
                with parsing(file.path):
                    if not 0 <= item.start <= item.start + item.size <= file.size:
                        raise truncated(file.path)
                    window = Window(file, readers[item.file], item.start, item.size)
                    return torch_save.read_zip(window, Extents(), self._numbers[item.file])

            return [self._adopt(parsed) for parsed in storage.each(parse, items, self.path)]

    def _adopt(self, parsed: Checkpoint) -> Any:
        own, first = parsed.extents, len(self.extents.crc)
        for row in zip(own.file, own.start, own.size, own.crc, strict=True):
            self.extents.add(*row)
        for _, tensor in inert.tensors_in(parsed.tree):
            (block,) = tensor.stored.blocks
            tensor.stored = tensor.stored._replace(blocks=(block._replace(extent=first + block.extent),))
        return parsed.tree

    def unpack(self, value: Any) -> Any:
        if isinstance(value, Blob) and value in self.blobs:
            return self._load([value.item])[0]
        if isinstance(value, dict | list):
            for key, child in inert.children(value):
                value[key] = self.unpack(child)
        return value


def _size(value: Any) -> Shape:
    """From a torch.Size."""
    return checked_shape(value.args[0])


def read(path: str, files: dict[str, File], extents: Extents | None = None) -> DcpCheckpoint:
    form = DcpForm(path, FORMAT.name)
    checkpoint = DcpCheckpoint(form, {"": {}}, extents or Extents(), files=files)
    checkpoint.extents.add_file(file := files[METADATA])
    if manifest.NAME in files:
        checkpoint.record = storage.read_text(files[manifest.NAME])
    with contextlib.closing(storage.reader(file)) as reader, parsing(file.path):
        metadata = unpickler.loads(Window(file, reader).at(0, file.size)).attributes
        check_tensor_count(path, len(metadata["state_dict_metadata"]))
        places = {}
        for index, info in metadata["storage_data"].items():
            key, where = index.attributes, info.attributes
            if where.get("transform_descriptors"):
                raise FormatError(f"{path} is compressed, so it cannot be streamed. Save it without that.")
            origin = _size(key["offset"]) if key.get("offset") is not None else None
            places[key["fqn"], origin] = Item(
                str(where["relative_path"]), int(where["offset"]), int(where["length"])
            )
        paths = metadata.get("planner_data") or {}
        form.is_nested = bool(paths)
        for name, entry in metadata["state_dict_metadata"].items():
            at = tuple(paths.get(name, (name,)))
            form.leaves.add(at)
            _insert(checkpoint.tree, at, _leaf(checkpoint, name, entry.attributes, places))
    return checkpoint


def _leaf(
    checkpoint: DcpCheckpoint, name: str, entry: dict[str, Any], places: dict[Any, Item]
) -> Tensor | Blob:
    if "chunks" not in entry:
        checkpoint.blobs.add(blob := Blob(places[name, None]))
        return blob
    dtype, shape = entry["properties"].states[0][0].name, _size(entry["size"])
    if dtype not in SIZES:
        raise ValueError(f"{name!r} has an unknown dtype ({dtype})")
    boxes = {
        (_size(chunk.attributes["offsets"]), _size(chunk.attributes["sizes"])) for chunk in entry["chunks"]
    }
    boxes = {(origin, box) for origin, box in boxes if 0 not in box}
    if not _tiles(shape, boxes):
        raise FormatError(
            f"{checkpoint.path}: the chunks of {name!r} do not make up the tensor. "
            "Is this one rank's shard of a model?"
        )
    tensor = Tensor(Stored(dtype, shape, ()))
    checkpoint.chunks[tensor] = [places[name, at]._replace(origin=at, shape=box) for at, box in sorted(boxes)]
    return tensor


def _tiles(shape: Shape, boxes: set[tuple[Shape, Shape]]) -> bool:
    """Boxes tile a tensor if and only if their signed corners cancel, all but the tensor's own."""
    if 0 in shape or len(boxes) < 2:
        return boxes == (set() if 0 in shape else {((0,) * len(shape), shape)})
    axes = [axis for axis, size in enumerate(shape) if any((o[axis], b[axis]) != (0, size) for o, b in boxes)]
    corners: dict[Shape, int] = {}
    for sign, (origin, box) in [(-1, ((0,) * len(shape), shape)), *((1, each) for each in boxes)]:
        for far in itertools.product((0, 1), repeat=len(axes)):
            corner = tuple(origin[axis] + box[axis] * side for axis, side in zip(axes, far, strict=True))
            corners[corner] = corners.get(corner, 0) + sign * (-1) ** sum(far)
    return not any(corners.values())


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


class _DataFiles:
    """The `.distcp` files of an output, and for its metadata where each item lies in them."""

    def __init__(self) -> None:
        self.files: dict[str, FileLayout] = {}
        self.places: dict[Node, Node] = {}
        self._file, self._position = "", _FILE_BYTES

    def add(self, key: dict[str, Any], item: FileLayout) -> None:
        if self._position >= _FILE_BYTES:
            self._file, self._position = f"__0_{len(self.files)}{DATA_SUFFIX}", 0
        self.files.setdefault(self._file, []).extend(item)
        where = {"relative_path": self._file, "offset": self._position, "length": size_of(item)}
        info = instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", where)
        self.places[instance(_MODULE, "MetadataIndex", key)] = info
        self._position += size_of(item)


def _lay_out(output: str, contents: Contents, record: RecordText) -> Layout:
    return Layout(file_layouts(contents.tree, contents.form, contents))


def file_layouts(tree: Any, form: Form, contents: Contents) -> dict[str, FileLayout]:
    assert isinstance(form, DcpForm)
    data, entries, paths = _DataFiles(), {}, {}
    for path, value in _flatten(tree, (), form.leaves if contents.only is None else None):
        name = inert.dotted(path)
        paths[name] = path
        if tensor := inert.as_tensor(value):
            slot = contents.slot(tensor).contiguous()
            chunks = dict(_chunks(slot))
            entries[name] = _tensor_entry(slot, list(chunks))
            for number, ((origin, _), chunk) in enumerate(chunks.items()):
                data.add({"fqn": name, "index": number, "offset": _as_size(origin)}, chunk)
        else:
            entries[name] = instance(_MODULE, "BytesStorageMetadata", None)
            data.add({"fqn": name, "index": None}, torch_save.file_layout(value, contents.slot))
    state = {
        "state_dict_metadata": entries,
        "planner_data": paths if form.is_nested else None,
        "storage_data": data.places,
        "storage_meta": None,
        "version": "1.0.0",
    }
    return {**data.files, METADATA: [pickler.dumps(instance(_MODULE, "Metadata", state))]}


def _flatten(value: Any, path: Path, leaves: set[Path] | None) -> Iterator[tuple[Path, Any]]:
    """With `leaves`, the values that the reference stored whole; without, those of a flat state dict."""
    is_leaf = bool(path) if leaves is None else path in leaves
    if is_leaf or inert.as_tensor(value):
        yield path, value
    else:
        for key, child in inert.children(value):
            yield from _flatten(child, (*path, key), leaves)


def _chunks(slot: Slot) -> Iterator[tuple[tuple[Shape, Shape], FileLayout]]:
    """The slot as runs of whole rows, each a torch file of its own."""
    rows = slot.shape[0] if slot.shape else 1
    row_size = slot.size // max(rows, 1)
    step = max(1, _CHUNK_BYTES // row_size if row_size else rows)
    for row in range(0, max(rows, 1), step):
        shape = (min(step, rows - row), *slot.shape[1:]) if slot.shape else ()
        origin = (row, *(0 for _ in shape[1:])) if shape else ()
        chunk = Slot.like(Tensor(Stored(slot.dtype, shape, ())))
        pickled = pickler.dumps(chunk.tensor, {chunk.tensor: Place(chunk, "0", chunk.size)}.__getitem__)
        yield (origin, shape), torch_save.assemble(pickled, {"0": Hole(slot, row * row_size, chunk.size)})


def _as_size(shape: Shape) -> Node:
    return Node(named("torch", "Size"), (shape,))


def _tensor_entry(slot: Slot, boxes: list[tuple[Shape, Shape]]) -> Node:
    strided = Node(named("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Node(named(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (named("torch", slot.dtype), strided, False, contiguous, False)
    chunks = [
        instance(_MODULE, "ChunkStorageMetadata", {"offsets": _as_size(origin), "sizes": _as_size(shape)})
        for origin, shape in boxes
    ]
    state = {"properties": instance(_MODULE, "TensorProperties", properties), "size": _as_size(slot.shape)}
    return instance(_MODULE, "TensorStorageMetadata", state | {"chunks": chunks})


FORMAT = FolderFormat(
    name="DCP folder",
    detect=lambda names: METADATA in names,
    read=read,
    lay_out=_lay_out,
    has_components=False,
)
