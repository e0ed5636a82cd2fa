"""The pickled table of a DCP folder: which chunks each tensor has, and where they lie."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distavg import storage
from distavg.errors import FormatError
from distavg.formats.blocks import Shape, checked_shape
from distavg.formats.checkpoint import Form
from distavg.formats.dtypes import SIZES
from distavg.formats.footprint import check_tensor_count
from distavg.formats.headers import Window, parsing
from distavg.formats.inert import Path
from distavg.formats.pickles import unpickler
from distavg.storage import File

NAME = "DCP"
METADATA, DATA_SUFFIX = ".metadata", ".distcp"
MODULE = "torch.distributed.checkpoint.metadata"
_OF_ONE_RANK = re.compile(r"__\d+\.metadata")  # Saved without collectives.
# All else in the table is its framework's own, and is passed on. The plans tell of the old files.
_OWN_FIELDS = (
    "state_dict_metadata",
    "planner_data",
    "storage_data",
    "storage_meta",
    "version",
    "all_local_plans",
)


def is_metadata(name: str) -> bool:
    return name == METADATA or _OF_ONE_RANK.fullmatch(name) is not None


def is_own_file(path: str) -> bool:
    """A framework may put others into the folder."""
    return path.endswith(DATA_SUFFIX) or is_metadata(path.rpartition("/")[2])


class Item(NamedTuple):
    """Where one chunk or one value lies."""

    file: str
    start: int
    size: int
    origin: Shape = ()
    shape: Shape = ()


class Entry(NamedTuple):
    """A tensor, or without a dtype any other value."""

    dtype: str | None
    shape: Shape
    items: list[Item]


@dataclass
class DcpForm(Form):
    leaves: set[Path] = field(default_factory=set)  # The values that were each saved as one.
    is_nested: bool = True  # Whether the names stand for paths in a tree.
    further_fields: dict[str, Any] = field(default_factory=dict)


class Table(NamedTuple):
    entries: dict[str, Entry]
    paths: dict[str, Path]
    further_fields: dict[str, Any]


class _Index(unpickler.Record):
    __slots__ = ("fqn", "offset")


class _Place(unpickler.Record):
    __slots__ = ("length", "offset", "relative_path", "transform_descriptors")


class _Chunk(unpickler.Record):
    __slots__ = ("offsets", "sizes")


# There are several of these for each chunk, and a checkpoint may have millions.
_COMPACT = {"MetadataIndex": _Index, "_StorageInfo": _Place, "ChunkStorageMetadata": _Chunk, "Size": tuple}


def read(files: Iterable[File]) -> Table:
    """Several files are those of each rank, which list that rank's chunks."""
    table = Table({}, {}, {})
    for file in files:
        with contextlib.closing(storage.reader(file)) as reader, parsing(file.path):
            fields = unpickler.loads(Window(file, reader).at(0, file.size), classes=_COMPACT).attributes
            check_tensor_count(file.path, len(fields["state_dict_metadata"]))
            _add_entries(table.entries, fields, file.path)
            table.paths.update({name: tuple(at) for name, at in (fields.get("planner_data") or {}).items()})
            table.further_fields.update(
                {key: value for key, value in fields.items() if key not in _OWN_FIELDS}
            )
    return table


def _add_entries(entries: dict[str, Entry], fields: dict[str, Any], path: str) -> None:
    places: dict[tuple[str, Any], Any] = {}
    for index, place in fields["storage_data"].items():
        if place.transform_descriptors:
            raise FormatError(f"{path} is compressed, so it cannot be streamed. Save it without that.")
        places[index.fqn, index.offset] = place
    shapes: dict[Any, Shape] = {}  # Each is checked once, and is in memory once.

    def shape_of(value: Any) -> Shape:
        return shapes.get(value) or shapes.setdefault(value, checked_shape(value))

    def item(name: str, origin: Any, shape: Any) -> Item:
        place = places[name, origin]
        where = str(place.relative_path), int(place.offset), int(place.length)
        return Item(*where) if origin is None else Item(*where, shape_of(origin), shape_of(shape))

    for name, node in fields["state_dict_metadata"].items():
        entry = node.attributes
        if "chunks" not in entry:
            entries.setdefault(name, Entry(None, (), [item(name, None, None)]))
            continue
        dtype, shape = entry["properties"].states[0][0].name, shape_of(entry["size"])
        if dtype not in SIZES:
            raise ValueError(f"{name!r} has an unknown dtype ({dtype})")
        chunks = [item(name, chunk.offsets, chunk.sizes) for chunk in entry["chunks"] if 0 not in chunk.sizes]
        entries.setdefault(name, Entry(dtype, shape, [])).items.extend(chunks)
