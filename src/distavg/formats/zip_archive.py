"""Zip archives as checkpoints use them: uncompressed entries, each aligned to 64 bytes."""

import struct
import zipfile
from collections.abc import Mapping
from functools import partial

from zlib_ng.zlib_ng import crc32, crc32_combine

from distavg.errors import FormatError
from distavg.formats.base import OtherFormat
from distavg.formats.footprint import check_tensor_count
from distavg.formats.headers import Window, truncated
from distavg.formats.layout import Deferred, FileLayout, Hole, size_of
from distavg.storage import File

MAGIC = b"PK\x03\x04"
_ALIGNMENT = 64
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_HAS_DESCRIPTOR, _UTF8 = 0x8, 0x800
_EPOCH = 0x21  # 1980-01-01: the same job must give the same bytes.
_MAX32 = 0xFFFFFFFF
_END64 = struct.Struct("<32xQ")  # The zip64 end record, up to its count of entries.
_END64_MAGIC = b"PK\x06\x06"
_OTHER_ENTRIES = 16  # Those that hold no tensor.

Content = bytes | Hole | Deferred | FileLayout  # A File in it is a member of another zip.
_Checked = int | Hole | Deferred | FileLayout  # A CRC, or what will have one.


class Archive:
    """The directory of a zip. With an `anchor`, names are relative to the folder that has that entry."""

    def __init__(self, window: Window, anchor: str | None = None) -> None:
        self._window = window
        check_tensor_count(window.file.path, _stated_count(window) - _OTHER_ENTRIES)
        try:
            directory = zipfile.ZipFile(window)
        except zipfile.BadZipFile:
            raise truncated(window.file.path) from None
        infos = directory.infolist()
        first = next((i for i in infos if anchor in (None, i.filename.rpartition("/")[2])), None)
        if first is None:
            raise OtherFormat
        prefix = first.filename.removesuffix(anchor) if anchor else ""
        self.infos = {i.filename[len(prefix) :]: i for i in infos if i.filename.startswith(prefix)}
        self._starts = _infer_starts(infos, directory.start_dir)
        if self._starts and self._starts[first] != self._read_start(first):
            self._starts = {}

    def locate(self, name: str) -> tuple[int, int, int]:
        """An entry's start in the window, its size and its CRC."""
        path = self._window.file.path
        info = self.infos.get(name)
        if info is None:
            raise FormatError(f"{path} is damaged: its record {name!r} is missing.")
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
            raise FormatError(
                f"{path} was zipped again with compression, so it cannot be streamed. "
                "Load it and torch.save it again, or zip it with `zip -0`."
            )
        start = self._starts.get(info) or self._read_start(info)
        if start + info.file_size > self._window.size:
            raise truncated(path)
        return start, info.file_size, info.CRC

    def read(self, name: str) -> bytes:
        start, size, crc = self.locate(name)
        data = self._window.at(start, size)
        if crc and crc32(data) != crc:
            raise FormatError(f"{self._window.file.path} is damaged: its record {name!r} fails its CRC.")
        return data

    def _read_start(self, info: zipfile.ZipInfo) -> int:
        magic, *_, name_size, extra_size = _LOCAL.unpack(self._window.at(info.header_offset, _LOCAL.size))
        if magic != MAGIC:
            raise truncated(self._window.file.path)
        return int(info.header_offset + _LOCAL.size + name_size + extra_size)


def _stated_count(window: Window) -> int:
    """How many entries a large archive has, without reading its directory. 0 if it does not say."""
    tail = window.tail(128)
    start = tail.rfind(_END64_MAGIC, 0, len(tail) - _END64.size)
    return 0 if start < 0 else int(_END64.unpack_from(tail, start)[0])


def _infer_starts(infos: list[zipfile.ZipInfo], end: int) -> dict[zipfile.ZipInfo, int]:
    """Where each entry's data starts, without a read for each local header.

    Data ends where its descriptor and the next header begin. Counting back from there has to land on an
    aligned offset just past the entry's own header, for every entry, or nothing is inferred.
    """
    starts = {}
    for info in reversed(infos):
        start = end - info.file_size
        if info.flag_bits & _HAS_DESCRIPTOR:
            start -= 24 if (start - 16) % _ALIGNMENT else 16
        end = info.header_offset
        if start % _ALIGNMENT or not 0 <= start - end - _LOCAL.size - len(info.filename) < 2 * _ALIGNMENT:
            return {}
        starts[info] = start
    return starts


def file_layout(contents: Mapping[str, Content], prefix: str = "") -> FileLayout:
    """An archive that is written front to back: each CRC follows its data."""
    items: FileLayout = []
    entries = []
    position = 0
    for name, content in contents.items():
        encoded = (prefix + name).encode()
        body: FileLayout = content if isinstance(content, list) else [content]
        size = size_of(body)
        wide = size >= _MAX32
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if wide else b""
        padding = -(position + _LOCAL.size + len(encoded) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        unknown = _MAX32 if wide else 0
        flags = _HAS_DESCRIPTOR | _UTF8
        header = _LOCAL.pack(MAGIC, 45, flags, 0, 0, _EPOCH, 0, unknown, unknown, len(encoded), len(extra))
        # What is deferred keeps a CRC and not the bytes, which outputs may then share.
        checked = crc32(content) if isinstance(content, bytes) else content
        descriptor = Deferred(24 if wide else 16, partial(_descriptor, checked, size), covers=size)
        items += (header + encoded + extra, *body, descriptor)
        entries.append((encoded, checked, size, position))
        position += len(header) + len(encoded) + len(extra) + size + descriptor.size
    size = sum(_CENTRAL.size + len(name) + len(_zip64_extra(n, at)) for name, _, n, at in entries)
    items.append(Deferred(size, lambda: b"".join(_central_entry(*entry) for entry in entries), position))
    items.append(_end(len(entries), position, size))
    return items


def _crc(content: _Checked | bytes | File) -> int:
    if isinstance(content, list):
        whole = 0
        for item in content:
            whole = crc32_combine(whole, _crc(item), size_of([item]))
        return whole
    if isinstance(content, File):
        assert content.inside and content.inside.crc is not None
        return content.inside.crc
    if isinstance(content, bytes):
        return crc32(content)
    if isinstance(content, Deferred):
        return crc32(content.make())
    return content.crc if isinstance(content, Hole) else content


def _descriptor(content: _Checked, size: int) -> bytes:
    return struct.pack("<4sI2Q" if size >= _MAX32 else "<4s3I", b"PK\x07\x08", _crc(content), size, size)


def _zip64_extra(size: int, position: int) -> bytes:
    if max(size, position) < _MAX32:
        return b""
    wide = [value for value in (size, size, position) if value >= _MAX32]
    return struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide)


def _central_entry(name: bytes, content: _Checked, size: int, position: int) -> bytes:
    extra = _zip64_extra(size, position)
    size, position = min(size, _MAX32), min(position, _MAX32)
    start = (b"PK\x01\x02", 45, 45, _HAS_DESCRIPTOR | _UTF8, 0, 0, _EPOCH, _crc(content), size, size)
    return _CENTRAL.pack(*start, len(name), len(extra), 0, 0, 0, 0, position) + name + extra


def _end(count: int, start: int, size: int) -> bytes:
    few = min(count, 0xFFFF)
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, start)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
        + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, few, few, min(size, _MAX32), min(start, _MAX32), 0)
    )
