"""One checkpoint while it is being read: its open files, and the proof that its bytes were right."""

import bisect
import itertools
import threading
from collections.abc import Callable, Sequence
from functools import cache

from zlib_ng.zlib_ng import crc32, crc32_combine

from distavg import storage
from distavg.buffers import aligned
from distavg.engine.checksums import Extent, PartlySeen, Seen
from distavg.engine.routes import Segment
from distavg.formats.blocks import span
from distavg.formats.checkpoint import Extents
from distavg.formats.dtypes import SIZES
from distavg.planning.tasks import Recipe, Task
from distavg.storage import Distance, paths

_GAP_BYTES = 2048  # Reading over a header costs less than a second request.
_GAP = memoryview(bytearray(_GAP_BYTES))
_MOST_BUFFERS = 1022
_PROBED = 16


class SourceReader:
    def __init__(self, path: str, extents: Extents, schema: int) -> None:
        self.path, self.extents, self.schema = path, extents, schema
        self.distance = Distance.CACHE
        self.fills_at_once = False  # Whether `begin` starts to fill the buffers, which then cannot be shared.
        self.bytes_read = 0
        self.has_crcs = any(extents.crc)
        self._verified = bytearray(len(extents.crc))
        self._readers: dict[int, storage.Reader] = {}
        # Runs of an extent's bytes that have been seen, under each of their two ends.
        self._starts: dict[tuple[int, int], Seen] = {}
        self._ends: dict[tuple[int, int], Seen] = {}
        self._lock = threading.Lock()

    def _reader(self, file: int) -> storage.Reader:
        return self._readers.get(file) or self._readers.setdefault(
            file, storage.reader(self.extents.files[file], self.distance)
        )

    def probe(self, tasks: Sequence[Task]) -> Distance:
        """Find out where these tasks' bytes come from, and from now on read in the way that suits that."""
        extents, places = self.extents, []
        for stored in (task.stored[self.schema] for task in tasks):
            block = stored.blocks[len(stored.blocks) // 2]
            start = extents.start[block.extent] + block.offset
            size = span(block.shape, block.strides) * SIZES[stored.dtype]
            places.append((extents.files[extents.file[block.extent]], range(start, start + size)))
        self.distance = storage.distance(places)
        self.fills_at_once = self.distance is not Distance.CACHE and not paths.is_url(self.path)
        return self.distance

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
        self.fetch_into(extent, offset, buffer)
        return buffer

    def fetch_into(self, extent: int, offset: int, buffer: memoryview) -> None:
        segment = Segment(extent, offset, len(buffer), 0)
        for read in self.begin([segment], [buffer]):
            read()
        self.account([segment], [crc32(buffer)], len(buffer))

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
                        raise self._extent(extent).damaged()
                    self._verified[extent] = 1

    def _extend(self, extent: int, start: int, end: int, crc: int) -> tuple[int, int]:
        if before := self._ends.pop((extent, start), None):
            self._starts.pop((extent, before.start), None)
            start, crc = before.start, crc32_combine(before.crc, crc, end - start)
        if after := self._starts.pop((extent, end), None):
            self._ends.pop((extent, after.end), None)
            end, crc = after.end, crc32_combine(crc, after.crc, after.end - end)
        if end - start < self.extents.size[extent]:
            self._starts[extent, start] = self._ends[extent, end] = Seen(start, end, crc)
        return end - start, crc

    def _extent(self, number: int) -> Extent:
        extents = self.extents
        file = extents.files[extents.file[number]]
        return Extent(file, extents.start[number], extents.size[number], extents.crc[number])

    @property
    def bytes_verified(self) -> int:
        sizes = (size for size, verified in zip(self.extents.size, self._verified, strict=False) if verified)
        return min(sum(sizes), self.bytes_read)

    def partly_seen(self) -> PartlySeen:
        """What was read of the extents that have a CRC and could not be verified."""
        found: PartlySeen = {}
        for extent, seen in {(key[0], seen) for key, seen in (*self._starts.items(), *self._ends.items())}:
            if not self._verified[extent]:
                found.setdefault(self._extent(extent), []).append(seen)
        return found

    def check_unchanged(self) -> None:
        storage.each(storage.check_unchanged, self.extents.files, self.path)

    def close(self) -> None:
        for reader in list(self._readers.values()):
            reader.close()


class SourceReaders:
    """Each is opened when first needed. Rank 0 needs another rank's only to trace a NaN or an infinity."""

    def __init__(self, names: list[str], schema_of: list[int], extents_of: Callable[[int], Extents]) -> None:
        self.paths = names
        self._schema_of, self._extents_of = schema_of, extents_of
        self._opened: dict[int, SourceReader] = {}
        self._lock = threading.Lock()

    def get(self, source: int) -> SourceReader:
        if source not in self._opened:
            with self._lock:
                reader = SourceReader(self.paths[source], self._extents_of(source), self._schema_of[source])
                self._opened.setdefault(source, reader)
        return self._opened[source]

    def probe(self, sources: Sequence[int], tasks: Sequence[Task]) -> bool:
        """Whether any of them lies beyond the page cache. Of many, a few stand for all if cached."""
        recipes = {task.recipe for task in tasks}

        @cache
        def spread(recipes: frozenset[Recipe]) -> list[Task]:
            own = [task for task in tasks if task.recipe in recipes]
            ends = list(itertools.accumulate(task.count for task in own))
            return [own[bisect.bisect(ends, ends[-1] * k // 4)] for k in (1, 2, 3) if ends and ends[-1]]

        def distance(source: int) -> Distance:
            own = (recipe for recipe in recipes if any(source in row.coefficients for row in recipe.rows))
            return self.get(source).probe(spread(frozenset(own)))

        few = sources[:: len(sources) // _PROBED + 1]
        has_urls = any(paths.is_url(self.paths[source]) for source in sources)
        if set(storage.each(distance, few)) <= {Distance.CACHE} and not has_urls:
            return False
        storage.each(distance, [source for source in sources if source not in few])
        return True

    def __enter__(self) -> None:
        """Leaving closes them."""

    def __exit__(self, *_: object) -> None:
        for reader in list(self._opened.values()):
            reader.close()
