"""Files from torch.save: the zip form in and out, the legacy form in."""

import struct
from collections.abc import Callable
from typing import Any

from distavg import limits
from distavg.errors import FormatError
from distavg.formats import archive, opcodes, repickle, unpickle
from distavg.formats.archive import Archive
from distavg.formats.blocks import Checkpoint, Records, Slot, Tensor
from distavg.formats.footprint import check_pickle, check_tensor_count
from distavg.formats.repickle import Place
from distavg.formats.script import Hole, Record, Script, later
from distavg.formats.window import Window, truncated

LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_RECORD = "distavg.json"


def read_zip(window: Window, records: Records, file: int) -> Checkpoint:
    path, directory = window.file.path, Archive(window)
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
            known[key] = records.add(file, window.start + start, size, crc)
        if records.size[known[key]] < needed:
            raise truncated(path)
        return known[key]

    pickled = directory.read("data.pkl")
    check_pickle(pickled, path, len(directory.infos))
    tree = unpickle.loads(pickled, locate)
    record = directory.read(_RECORD).decode() if _RECORD in directory.infos else None
    return Checkpoint(path, "torch", tree, records, record)


def read_legacy(window: Window, records: Records, file: int) -> Checkpoint:
    path = window.file.path
    pickles = _five_pickles(window)
    if not unpickle.loads(pickles[2])["little_endian"]:
        raise _big_endian(path)
    known: dict[str, int] = {}

    def locate(key: str, size: int) -> int:
        if key not in known:
            known[key] = records.add(file, 0, size)
        if records.size[known[key]] != size:
            raise ValueError("a storage has two sizes")
        return known[key]

    keys = unpickle.loads(pickles[4])
    check_tensor_count(path, len(keys))
    check_pickle(pickles[3], path, len(keys))
    tree = unpickle.loads(pickles[3], locate)
    position = sum(map(len, pickles))
    for key in keys:
        record = known.pop(key)
        records.start[record] = position + struct.calcsize("<q")  # Its element count comes first.
        position = records.start[record] + records.size[record]
    if known or position != window.size:
        raise truncated(path)
    return Checkpoint(path, "torch (legacy)", tree, records)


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


def script(
    tree: Any,
    slot_of: Callable[[Tensor], Slot],
    record: Record | None = None,
    pickles: dict[bytes, bytes] | None = None,
) -> Script:
    """`pickles` has those of other outputs, so that a large one is in memory once."""
    keys: dict[Slot, str] = {}

    def place(tensor: Tensor) -> Place:
        slot = slot_of(tensor)
        return Place(slot, keys.setdefault(slot, str(len(keys))), slot.size)

    pickled = repickle.dumps(tree, place)
    if pickles is not None:
        pickled = pickles.setdefault(pickled, pickled)
    # Tensors of one dtype follow each other, so that small ones can be summed together.
    slots = sorted(keys, key=lambda slot: slot.dtype)
    return assemble(pickled, {keys[slot]: Hole(slot, 0, slot.size) for slot in slots}, record)


def assemble(pickled: bytes, storages: dict[str, Any], record: Record | None = None) -> Script:
    # There is no `.format_version`: with one, torch computes offsets instead of reading them.
    records: dict[str, archive.Content] = {"data.pkl": pickled, "byteorder": b"little"}
    records |= {f"data/{key}": content for key, content in storages.items()}
    records["version"] = b"3\n"
    if record:
        records[_RECORD] = later(lambda: record.text().encode())
    return archive.script(records)
