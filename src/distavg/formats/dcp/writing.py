"""Lay a tree out as a DCP folder that loads at any world size."""

from collections.abc import Iterator
from typing import Any

from distavg.formats import inert, torch_save
from distavg.formats.blocks import Shape, Stored, Tensor
from distavg.formats.checkpoint import Form
from distavg.formats.contents import Contents, Slot
from distavg.formats.dcp.metadata import DATA_SUFFIX, METADATA, MODULE, DcpForm
from distavg.formats.inert import Node, Path, instance, named
from distavg.formats.layout import FileLayout, Hole, size_of
from distavg.formats.pickles import pickler
from distavg.formats.pickles.pickler import Place

_CHUNK_BYTES = 64 << 20  # dcp.load reads a whole chunk for any part of it.
_FILE_BYTES = 4 << 30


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
        self.places[instance(MODULE, "MetadataIndex", key)] = info
        self._position += size_of(item)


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
            entries[name] = instance(MODULE, "BytesStorageMetadata", None)
            data.add({"fqn": name, "index": None}, torch_save.file_layout(value, contents))
    state = form.further_fields | {
        "state_dict_metadata": entries,
        "planner_data": paths if form.is_nested else None,
        "storage_data": data.places,
        "storage_meta": None,
        "version": "1.0.0",
    }
    return {**data.files, METADATA: [pickler.dumps(instance(MODULE, "Metadata", state))]}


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
    contiguous = Node(named(MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (named("torch", slot.dtype), strided, False, contiguous, False)
    chunks = [
        instance(MODULE, "ChunkStorageMetadata", {"offsets": _as_size(origin), "sizes": _as_size(shape)})
        for origin, shape in boxes
    ]
    state = {"properties": instance(MODULE, "TensorProperties", properties), "size": _as_size(slot.shape)}
    return instance(MODULE, "TensorStorageMetadata", state | {"chunks": chunks})
