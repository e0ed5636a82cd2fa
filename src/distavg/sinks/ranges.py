"""Several writers fill one output in place, each its own range, and one of them then completes it.

A node's cache writes whole pages back. So each page is written once, whole, by one writer, and with its
final bytes. What a writer cannot write that way, it leaves to `complete`: the ends of its range that share
a page with another's, and headers that depend on others' tensors.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from distavg import storage
from distavg.errors import InputError, OutputError
from distavg.formats.layout import Deferred, FileLayout, Hole, Layout, size_of
from distavg.storage import Buffer, File
from distavg.storage.local_writes import PAGE, FileWriter, writing
from distavg.storage.staging import inside

_COPY_BYTES = 8 << 20  # A file that is only copied is divided at multiples of this.


class Seam(NamedTuple):
    """Bytes of a page that is not one writer's alone."""

    name: str
    offset: int
    data: bytes


class Filled(NamedTuple):
    """What one writer has put into a hole, which is known by its place in the layout."""

    hole: int
    size: int
    crc: int


class Proof(NamedTuple):
    """The last page of a writer's in a file. It shows that the writing has reached this very file."""

    name: str
    offset: int
    size: int
    crc: int


class Written(NamedTuple):
    """One writer's account of one output."""

    size: int  # With its seams.
    filled: list[Filled]
    seams: list[Seam]
    deferred: list[tuple[str, int]]  # The file and the offset of each that it could not make.
    proofs: list[Proof]


class Assignment(NamedTuple):
    root: str  # The output's draft, which has all its files at their full size.
    number: int  # Of this writer.
    writers: int
    span: range  # Of the bytes of all holes in a row.
    files_at_once: int


class RangeSink:
    """Takes the bytes of one span of the holes, and writes them with all that lies between and after them.

    A slot with several holes, such as a tied tensor in a format without ties, is summed for each.
    """

    def __init__(self, path: str, layout: Layout) -> None:
        self._path, self._layout = path, layout
        self.slots = [hole.slot for hole in layout.holes() if not hole.start]
        self.size = layout.size
        self.written = Written(0, [], [], [], [])
        self._pages: _Pages | None = None
        self._lock = threading.Lock()

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        if not os.path.lexists(assignment.root):
            raise OutputError(
                f"Rank {assignment.number} cannot see the folder of {self._path}. With --parallel tensors "
                "every rank writes, so choose an -o on a filesystem that all share, or drop that option."
            )

    def open(self, tick: Callable[[], None]) -> None:
        self._stream = self._write_files(tick)
        with self._lock, writing(self._path):
            next(self._stream, None)

    def write(self, data: memoryview) -> None:
        with self._lock, writing(self._path):
            try:
                self._stream.send(data)
            except StopIteration:
                return

    def commit(self) -> None:
        """Its bytes are on the storage by now. Whoever completes the output publishes it."""

    def abort(self) -> None:
        if self._pages and self._lock.acquire(timeout=1):  # Or a write hangs, and keeps the file.
            try:
                self._pages.close()
            finally:
                self._lock.release()

    def _write_files(self, tick: Callable[[], None]) -> Generator[None, memoryview, None]:
        """Write all that can be written, and pause whenever a hole needs more bytes."""
        pending, size = memoryview(b""), 0
        for name, size_of_file, items in self._own_items():
            self._pages = pages = _Pages(self._assignment, name, size_of_file, self.written)
            for offset, item, part, number in items:
                pages.seek(offset + part.start)
                if isinstance(item, Hole):
                    item.crc, left = 0, len(part)
                    while left:
                        pending = pending or (yield)
                        data, pending = pending[:left], pending[left:]
                        item.crc, left = crc32(data, item.crc), left - len(data)
                        pages.write(data)
                    self.written.filled.append(Filled(number, len(part), item.crc))
                elif isinstance(item, Deferred) and item.covers > pages.bytes_in_a_row:
                    self.written.deferred.append((name, offset))
                    continue
                else:
                    for chunk in _chunks(item, part):
                        pages.write(chunk)
                        tick()
                size += len(part)
            pages.finish()
        self.written = self.written._replace(size=size)

    def _own_items(self) -> Iterator[tuple[str, int, list["_Item"]]]:
        """Each file that this writer has a part in, with its size."""
        _, number, writers, span, _ = self._assignment
        holes = done = 0  # How many have been passed, and their bytes.
        for name, items in self._layout.files.items():
            own, offset = [], 0
            for item in items:
                size = size_of([item])
                if isinstance(item, Hole):
                    part = range(max(span.start - done, 0), min(span.stop - done, size))
                    holes, done = holes + 1, done + size
                elif isinstance(item, File) and len(items) == 1 and not item.inside:
                    start, end = (-(-size * k // writers // _COPY_BYTES) for k in (number, number + 1))
                    part = range(start * _COPY_BYTES, min(end * _COPY_BYTES, size))
                else:  # It goes with the last byte of a hole before it.
                    part = range(size if (done - 1 in span if done else not number) else 0)
                if part:
                    own.append(_Item(offset, item, part, holes - 1))
                offset += size
            if own:
                yield name, offset, own


class _Item(NamedTuple):
    offset: int  # In its file.
    item: bytes | Hole | Deferred | File
    part: range  # Of its bytes.
    hole: int  # If it is one: its number.


def _chunks(item: bytes | Deferred | File, part: range) -> Iterator[Buffer]:
    if isinstance(item, File):
        yield from storage.chunks(item, part)
    else:
        yield item if isinstance(item, bytes) else item.make()


class _Pages:
    """Of each run of bytes, it writes the whole pages and keeps the two ends as seams."""

    def __init__(self, assignment: Assignment, name: str, size: int, written: Written) -> None:
        self._name, self._size, self._written = name, size, written
        self._writer = FileWriter(inside(assignment.root, name), 0, size, assignment.files_at_once)
        self._start = self._position = 0  # Of the current run.
        self._head = bytearray()

    @property
    def bytes_in_a_row(self) -> int:
        return self._position - self._start

    def seek(self, offset: int) -> None:
        if offset != self._position:
            self._end_run()
            self._start = self._position = offset
            self._writer.seek(offset + -offset % PAGE)

    def write(self, data: Buffer) -> None:
        lacking = -self._start % PAGE - len(self._head)
        self._position += len(data)
        if lacking:
            self._head += data[:lacking]
            data = memoryview(data)[lacking:]
        self._writer.write(data)

    def _end_run(self) -> None:
        tail = b"" if self._position == self._size else self._writer.take_back_partial_page()
        for offset, data in ((self._start, bytes(self._head)), (self._position - len(tail), tail)):
            if data:
                self._written.seams.append(Seam(self._name, offset, data))
        end = self._position - len(tail)
        if size := min(end - self._start - len(self._head), PAGE):
            page = self._writer.last_bytes(size)
            self._written.proofs.append(Proof(self._name, end - len(page), len(page), crc32(page)))
        self._head.clear()

    def finish(self) -> None:
        self._end_run()
        self._writer.finish()

    def close(self) -> None:
        self._writer.close()


def has_arrived(root: str, written: Written) -> bool:
    """Whether the draft holds what a writer has put there, going by the last page of each run."""

    def holds(proof: Proof) -> bool:
        try:
            with contextlib.closing(storage.reader(storage.stat(inside(root, proof.name)))) as reader:
                return crc32(reader.read(proof.offset, proof.size)) == proof.crc
        except InputError:
            return False

    return all(storage.each(holds, written.proofs))


def complete(path: str, layout: Layout, root: str, accounts: Sequence[Written]) -> int:
    """Write what the writers, given in order, have left. Returns how many bytes of that were no writer's."""
    holes = layout.holes()
    for hole in holes:
        hole.crc = hole.filled = 0
    for number, size, crc in (filled for written in accounts for filled in written.filled):
        holes[number].crc = crc32_combine(holes[number].crc, crc, size)
        holes[number].filled += size
    left = {place for written in accounts for place in written.deferred}
    made = [
        Seam(name, offset, item.make())
        for name in {name for name, _ in left}
        for offset, item in _deferred(layout.files[name])
        if (name, offset) in left
    ]
    size = sum(len(seam.data) for seam in made)
    assert size + sum(written.size for written in accounts) == layout.size
    by_file: dict[str, list[Seam]] = {}
    for seam in sorted([*made, *(seam for written in accounts for seam in written.seams)]):
        by_file.setdefault(seam.name, []).append(seam)
    with writing(path):
        storage.each(lambda name: _write_seams(inside(root, name), by_file[name]), list(by_file))
    return size


def _deferred(items: FileLayout) -> Iterator[tuple[int, Deferred]]:
    offset = 0
    for item in items:
        if isinstance(item, Deferred):
            yield offset, item
        offset += size_of([item])


def _write_seams(path: str, seams: list[Seam]) -> None:
    writer = FileWriter(path, 0, sum(len(seam.data) for seam in seams))
    try:
        for seam in seams:
            writer.seek(seam.offset)
            writer.write(seam.data)
        writer.finish()
    finally:
        writer.close()
