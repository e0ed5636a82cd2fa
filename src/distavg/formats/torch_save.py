"""Files from torch.save: the zip form in and out, the legacy form in."""

import struct
from typing import Any

from distavg import limits
from distavg.errors import FormatError
from distavg.formats import zip_archive
from distavg.formats.base import FileFormat
from distavg.formats.blocks import Tensor
from distavg.formats.checkpoint import Checkpoint, Extents, Form
from distavg.formats.contents import Contents, Slot
from distavg.formats.footprint import check_pickle, check_tensor_count
from distavg.formats.headers import Window, truncated
from distavg.formats.layout import FileLayout, Hole, Layout, RecordText, deferred
from distavg.formats.pickles import opcodes, pickler, unpickler
from distavg.formats.pickles.pickler import Place
from distavg.formats.zip_archive import Archive

_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_RECORD = "distavg.json"


def read_zip(window: Window, extents: Extents, file: int) -> Checkpoint:
    path, directory = window.file.path, Archive(window, "data.pkl")
    check_tensor_count(path, len(directory.infos))
    if "constants.pkl" in directory.infos:
        raise FormatError(
            f"{path} is a TorchScript program. Save torch.jit.load(path).state_dict() and average that."
        )
    if "byteorder" in directory.infos and directory.read("byteorder") != b"little":
        raise _big_endian(path)
    known: dict[str, int] = {}

    def locate(key: str, needed: int) -> int:
        if key not in known:
            start, size, crc = directory.locate(f"data/{key}")
            known[key] = extents.add(file, window.start + start, size, crc)
        if extents.size[known[key]] < needed:
            raise truncated(path)
        return known[key]

    pickled = directory.read("data.pkl")
    check_pickle(pickled, path, len(directory.infos))
    tree = unpickler.loads(pickled, locate)
    record = directory.read(_RECORD).decode() if _RECORD in directory.infos else None
    return Checkpoint(Form(path, ZIP.name), {"": tree}, extents, record)


def _read_legacy(window: Window, extents: Extents, file: int) -> Checkpoint:
    path = window.file.path
    pickles = _five_pickles(window)
    if not unpickler.loads(pickles[2])["little_endian"]:
        raise _big_endian(path)
    known: dict[str, int] = {}

    def locate(key: str, size: int) -> int:
        if key not in known:
            known[key] = extents.add(file, 0, size)
        if extents.size[known[key]] != size:
            raise ValueError("a storage has two sizes")
        return known[key]

    keys = unpickler.loads(pickles[4])
    check_tensor_count(path, len(keys))
    check_pickle(pickles[3], path, len(keys))
    tree = unpickler.loads(pickles[3], locate)
    position = sum(map(len, pickles))
    for key in keys:
        extent = known.pop(key)
        extents.start[extent] = position + struct.calcsize("<q")  # Its element count comes first.
        position = extents.start[extent] + extents.size[extent]
    if known or position != window.size:
        raise truncated(path)
    return Checkpoint(Form(path, LEGACY.name), {"": tree}, extents)


def _five_pickles(window: Window) -> list[bytes]:
    """The magic number, the version, the system, the object and its storages' keys."""
    size = 1 << 14
    while True:
        data, ends = window.head(size), [0]
        try:
            for _ in range(5):
                ends.append(opcodes.end_of_pickle(data, ends[-1]))
        except EOFError:
            if size >= window.size:
                raise truncated(window.file.path) from None
            size = size * 2 if size < limits.HEADER_BYTES else window.size
            del data  # Or two copies would be in memory.
        else:
            return [data[ends[index] : ends[index + 1]] for index in range(5)]


def _big_endian(path: str) -> FormatError:
    return FormatError(f"{path} was saved on a big-endian machine. Load it and torch.save it again here.")


def _lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    tree, envelope = contents.tree, contents.form.envelope
    if envelope and contents.only is None:
        tree = envelope | tree
    return Layout({"": file_layout(tree, contents, record)})


def file_layout(tree: Any, contents: Contents, record: RecordText | None = None) -> FileLayout:
    keys: dict[Slot, str] = {}

    def place(tensor: Tensor) -> Place:
        slot = Slot.like(tensor) if tensor in contents.composites else contents.slot(tensor)
        return Place(slot, keys.setdefault(slot, str(len(keys))), slot.size)

    def content(slot: Slot) -> zip_archive.Content:
        if (parts := contents.composites.get(slot.tensor)) is None:
            return Hole(slot, 0, slot.size)
        return [part if isinstance(part, bytes) else Hole(part, 0, part.size) for part in parts]

    pickled = pickler.dumps(tree, place)
    # Tensors of one dtype follow each other, so that small ones can be summed together.
    storages = sorted(keys.items(), key=lambda item: item[0].dtype)
    return assemble(pickled, {key: content(slot) for slot, key in storages}, record)


def assemble(pickled: bytes, storages: dict[str, Any], record: RecordText | None = None) -> FileLayout:
    # There is no `.format_version`: with one, torch computes offsets instead of reading them.
    entries: dict[str, zip_archive.Content] = {"data.pkl": pickled, "byteorder": b"little"}
    entries |= {f"data/{key}": content for key, content in storages.items()}
    entries["version"] = b"3\n"
    if record:
        entries[_RECORD] = deferred(lambda: record.text().encode())
    return zip_archive.file_layout(entries, "archive/")


ZIP = FileFormat(
    name="torch",
    detect=lambda head: head.startswith(zip_archive.MAGIC),
    read=read_zip,
    lay_out=_lay_out,
    suffixes=(".pt", ".pth", ".ckpt", ".bin", ".pth.tar"),
)
LEGACY = FileFormat(
    name="torch (legacy)",
    detect=lambda head: head.startswith(b"\x80") and _LEGACY_MAGIC in head,
    read=_read_legacy,
    lay_out=_lay_out,
    suffixes=ZIP.suffixes,
)
