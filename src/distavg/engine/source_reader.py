"""One checkpoint while it is being read: its open files, and the proof that its bytes were right."""

import threading
from collections.abc import Callable, Sequence

from zlib_ng.zlib_ng import crc32, crc32_combine

from distavg import storage
from distavg.buffers import aligned
from distavg.engine.routes import Segment
from distavg.errors import ChecksumError
from distavg.formats.checkpoint import Extents

_GAP_BYTES = 2048  # Reading over a header costs less than a second request.
_GAP = memoryview(bytearray(_GAP_BYTES))
_MOST_BUFFERS = 1022


class SourceReader:
    def __init__(self, path: str, extents: Extents, schema: int) -> None:
        self.path, self.extents, self.schema = path, extents, schema
        self.bytes_read = 0
        self.has_crcs = any(extents.crc)
        self._verified = bytearray(len(extents.crc))
        self._readers: dict[int, storage.Reader] = {}
        # Runs of an extent's bytes that have been seen, as (start, end, crc), under each of their two ends.
        self._starts: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._ends: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._lock = threading.Lock()

    def _reader(self, file: int) -> storage.Reader:
        return self._readers.get(file) or self._readers.setdefault(
            file, storage.reader(self.extents.files[file])
        )

    def begin(self, segments: Sequence[Segment], buffers: Sequence[memoryview]) -> list[Callable[[], None]]:
        """Ask for the segments, with one read for all that adjoin. Calling the results fills the buffers."""
        files, starts = self.extents.file, self.extents.start
        reads: list[Callable[[], None]] = []
        run: list[memoryview] = []
        file = first = end = -1
        for (extent, offset, size, _), buffer in zip(segments, buffers, strict=True):
            start = starts[extent] + offset
            if files[extent] != file or not 0 <= start - end <= _GAP_BYTES or len(run) > _MOST_BUFFERS:
                if run:
                    reads.append(self._reader(file).begin(first, end - first, run))
                file, first, run = files[extent], start, []
            elif start > end:
                run.append(_GAP[: start - end])
            run.append(buffer)
            end = start + size
        if run:
            reads.append(self._reader(file).begin(first, end - first, run))
        return reads

    def fetch(self, extent: int, offset: int, size: int) -> memoryview:
        buffer = aligned(size) if size > 8 << 20 else memoryview(bytearray(size))
        segment = Segment(extent, offset, size, 0)
        for read in self.begin([segment], [buffer]):
            read()
        self.account([segment], [crc32(buffer)], size)
        return buffer

    def account(self, segments: Sequence[Segment], crcs: Sequence[int], size: int) -> None:
        """Count what was read, and check each extent's CRC as soon as all of the extent has been seen."""
        expected, sizes = self.extents.crc, self.extents.size
        with self._lock:
            self.bytes_read += size
            for (extent, start, length, _), crc in zip(segments, crcs, strict=True) if self.has_crcs else ():
                if length != sizes[extent] and expected[extent]:
                    length, crc = self._extend(extent, start, start + length, crc)
                if length == sizes[extent] and expected[extent]:
                    if crc != expected[extent]:
                        raise self._damaged(extent)
                    self._verified[extent] = 1

    def _extend(self, extent: int, start: int, end: int, crc: int) -> tuple[int, int]:
        if before := self._ends.pop((extent, start), None):
            self._starts.pop((extent, before[0]), None)
            start, crc = before[0], crc32_combine(before[2], crc, end - start)
        if after := self._starts.pop((extent, end), None):
            self._ends.pop((extent, after[1]), None)
            end, crc = after[1], crc32_combine(crc, after[2], after[1] - end)
        if end - start < self.extents.size[extent]:
            self._starts[extent, start] = self._ends[extent, end] = (start, end, crc)
        return end - start, crc

    def _damaged(self, extent: int) -> ChecksumError:
        file = self.extents.files[self.extents.file[extent]]
        storage.check_unchanged(file)
        return ChecksumError(
            f"{file.path} is damaged: the {self.extents.size[extent]:,} bytes at offset "
            f"{self.extents.start[extent]:,} fail their CRC. Copy it again, or leave it out.",
            path=file.path,
        )

    @property
    def bytes_verified(self) -> int:
        sizes = (size for size, verified in zip(self.extents.size, self._verified, strict=False) if verified)
        return min(sum(sizes), self.bytes_read)

    def finish(self) -> None:
        self._verify_around_padding()
        self.check_unchanged()

    def _verify_around_padding(self) -> None:
        """A CRC covers the few bytes between the tensors of a flat buffer too. So those are read now."""
        runs: dict[int, list[tuple[int, int, int]]] = {}
        for (extent, _), run in sorted(self._starts.items()):
            if not self._verified[extent]:
                runs.setdefault(extent, []).append(run)
        for extent, seen in runs.items():
            size = self.extents.size[extent]
            apart: list[tuple[int, int, int]] = []
            for run in (*seen, (size, size, 0)):
                if not apart or run[0] >= apart[-1][1]:
                    apart.append(run)
            if size - sum(end - start for start, end, _ in apart) > max(_GAP_BYTES, size // 100):
                continue
            reader, whole, position = self._reader(self.extents.file[extent]), 0, 0
            for start, end, crc in apart:
                if start > position:
                    whole = crc32(reader.read(self.extents.start[extent] + position, start - position), whole)
                whole, position = crc32_combine(whole, crc, end - start), end
            if whole != self.extents.crc[extent]:
                raise self._damaged(extent)
            self._verified[extent] = 1

    def check_unchanged(self) -> None:
        storage.each(storage.check_unchanged, self.extents.files, self.path)

    def close(self) -> None:
        for reader in list(self._readers.values()):
            reader.close()


class SourceReaders:
    """Each is opened when first needed. Rank 0 needs another rank's only to trace a NaN or an infinity."""

    def __init__(self, paths: list[str], schema_of: list[int], extents_of: Callable[[int], Extents]) -> None:
        self.paths = paths
        self._schema_of, self._extents_of = schema_of, extents_of
        self._opened: dict[int, SourceReader] = {}
        self._lock = threading.Lock()

    def get(self, source: int) -> SourceReader:
        if source not in self._opened:
            with self._lock:
                reader = SourceReader(self.paths[source], self._extents_of(source), self._schema_of[source])
                self._opened.setdefault(source, reader)
        return self._opened[source]

    def __enter__(self) -> None:
        """Leaving closes them."""

    def __exit__(self, *_: object) -> None:
        for reader in list(self._opened.values()):
            reader.close()
