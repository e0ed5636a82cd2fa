"""One checkpoint while it is being read: its open files, and the proof that its bytes were right."""

import threading
from collections.abc import Callable, Sequence

from zlib_ng.zlib_ng import crc32, crc32_combine

from distavg import storage
from distavg.engine.arrays import aligned
from distavg.errors import ChecksumError
from distavg.formats.blocks import Records

Segment = tuple[int, int, int]  # A record, an offset in it and a size.
_GAP_BYTES = 2048  # Reading over a header costs less than a second request.
_GAP = memoryview(bytearray(_GAP_BYTES))
_MOST_BUFFERS = 1022


class Source:
    def __init__(self, path: str, records: Records, layout: int) -> None:
        self.path, self.records, self.layout = path, records, layout
        self.bytes_read = 0
        self.has_crcs = any(records.crc)
        self._verified = bytearray(len(records.crc))
        self._readers: dict[int, storage.Reader] = {}
        # Runs of a record's bytes that have been seen, as (start, end, crc), under each of their two ends.
        self._starts: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._ends: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._lock = threading.Lock()

    def _reader(self, file: int) -> storage.Reader:
        return self._readers.get(file) or self._readers.setdefault(
            file, storage.reader(self.records.files[file])
        )

    def begin(self, segments: Sequence[Segment], buffers: Sequence[memoryview]) -> list[Callable[[], None]]:
        """Ask for the segments, with one read for all that adjoin. Calling the results fills the buffers."""
        files, starts = self.records.file, self.records.start
        reads: list[Callable[[], None]] = []
        run: list[memoryview] = []
        file = first = end = -1
        for (record, offset, size), buffer in zip(segments, buffers, strict=True):
            start = starts[record] + offset
            if files[record] != file or not 0 <= start - end <= _GAP_BYTES or len(run) > _MOST_BUFFERS:
                if run:
                    reads.append(self._reader(file).begin(first, end - first, run))
                file, first, run = files[record], start, []
            elif start > end:
                run.append(_GAP[: start - end])
            run.append(buffer)
            end = start + size
        if run:
            reads.append(self._reader(file).begin(first, end - first, run))
        return reads

    def fetch(self, record: int, offset: int, size: int) -> memoryview:
        buffer = aligned(size) if size > 8 << 20 else memoryview(bytearray(size))
        for read in self.begin([(record, offset, size)], [buffer]):
            read()
        self.account([(record, offset, size)], [crc32(buffer)], size)
        return buffer

    def account(self, segments: Sequence[Segment], crcs: Sequence[int], size: int) -> None:
        """Count what was read, and check each record's CRC as soon as all of the record has been seen."""
        expected, sizes = self.records.crc, self.records.size
        with self._lock:
            self.bytes_read += size
            for (record, start, length), crc in zip(segments, crcs, strict=True) if self.has_crcs else ():
                if length != sizes[record] and expected[record]:
                    length, crc = self._extend(record, start, start + length, crc)
                if length == sizes[record] and expected[record]:
                    if crc != expected[record]:
                        raise self._damaged(record)
                    self._verified[record] = 1

    def _extend(self, record: int, start: int, end: int, crc: int) -> tuple[int, int]:
        if before := self._ends.pop((record, start), None):
            self._starts.pop((record, before[0]), None)
            start, crc = before[0], crc32_combine(before[2], crc, end - start)
        if after := self._starts.pop((record, end), None):
            self._ends.pop((record, after[1]), None)
            end, crc = after[1], crc32_combine(crc, after[2], after[1] - end)
        if end - start < self.records.size[record]:
            self._starts[record, start] = self._ends[record, end] = (start, end, crc)
        return end - start, crc

    def _damaged(self, record: int) -> ChecksumError:
        file = self.records.files[self.records.file[record]]
        storage.check_unchanged(file)
        return ChecksumError(
            f"{file.path} is damaged: the {self.records.size[record]:,} bytes at offset "
            f"{self.records.start[record]:,} fail their CRC. Copy it again, or leave it out.",
            path=file.path,
        )

    @property
    def bytes_verified(self) -> int:
        sizes = (size for size, verified in zip(self.records.size, self._verified, strict=False) if verified)
        return min(sum(sizes), self.bytes_read)

    def check_unchanged(self) -> None:
        storage.each(storage.check_unchanged, self.records.files, self.path)

    def close(self) -> None:
        for reader in list(self._readers.values()):
            reader.close()
