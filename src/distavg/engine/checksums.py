"""Verify an extent that nobody has read in one go: by several ranks, or around the padding in it."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from distavg import storage
from distavg.errors import ChecksumError
from distavg.storage import File

_PADDING_BYTES = 2048


class Extent(NamedTuple):
    file: File
    start: int
    size: int
    crc: int

    def damaged(self) -> ChecksumError:
        storage.check_unchanged(self.file)
        return ChecksumError(
            f"{self.file.path} is damaged: the {self.size:,} bytes at offset {self.start:,} fail their CRC. "
            "Copy it again, or leave it out.",
            path=self.file.path,
        )


class Seen(NamedTuple):
    """Some consecutive bytes of an extent."""

    start: int
    end: int
    crc: int


PartlySeen = dict[Extent, list[Seen]]


def verify(reports: Iterable[PartlySeen]) -> list[int]:
    """Check each extent that the reports cover together. Returns how many bytes of each that verifies."""
    reports = list(reports)
    together: PartlySeen = {}
    for report in reports:
        for extent, seen in report.items():
            together.setdefault(extent, []).extend(seen)
    verified = {extent for extent, seen in together.items() if _verify(extent, seen)}
    return [
        sum(part.end - part.start for extent in verified & report.keys() for part in _apart(report[extent]))
        for report in reports
    ]


def _apart(seen: list[Seen]) -> list[Seen]:
    """In order, and without those that overlap an earlier one."""
    apart: list[Seen] = []
    for part in sorted(seen):
        if not apart or part.start >= apart[-1].end:
            apart.append(part)
    return apart


def _verify(extent: Extent, seen: list[Seen]) -> bool:
    """A CRC covers the few bytes between the tensors of a flat buffer too. So those are read now."""
    apart = _apart([*seen, Seen(extent.size, extent.size, 0)])
    if extent.size - sum(end - start for start, end, _ in apart) > max(_PADDING_BYTES, extent.size // 100):
        return False
    whole = position = 0
    for start, end, crc in apart:
        if start > position:
            with contextlib.closing(storage.reader(extent.file)) as reader:
                whole = crc32(reader.read(extent.start + position, start - position), whole)
        whole, position = crc32_combine(whole, crc, end - start), end
    if whole != extent.crc:
        raise extent.damaged()
    return True
