"""The sink that streams a layout into a draft."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator

from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.errors import OutputError
from distavg.formats.contents import Slot
from distavg.formats.layout import Deferred, Hole, Layout, size_of
from distavg.storage import Buffer, File

_SPOOL_BYTES = 4 << 20


class FileSink:
    def __init__(self, layout: Layout, draft: storage.Draft) -> None:
        self._layout, self._draft = layout, draft
        holes = layout.holes()
        self.slots = list(dict.fromkeys(hole.slot for hole in holes))
        self.size = layout.size
        self._repeated = _repeats(holes)
        self._is_complete = False

    def open(self, tick: Callable[[], None] = lambda: None) -> None:
        self._stream = self._write_files(tick)
        next(self._stream, None)

    def write(self, data: memoryview) -> None:
        with contextlib.suppress(StopIteration):
            self._stream.send(data)

    def _write_files(self, tick: Callable[[], None]) -> Generator[None, memoryview, None]:
        """Write all that can be written, and pause whenever a hole needs more bytes."""
        draft, pending = self._draft, memoryview(b"")
        with contextlib.closing(_Spool()) as spool:
            for name, items in self._layout.files.items():
                draft.start(name, size_of(items))
                for item in items:
                    if isinstance(item, Hole) and not spool.has(item):
                        left, is_repeated = item.size, (item.slot, item.start) in self._repeated
                        while left:
                            pending = pending or (yield)
                            data, pending = pending[:left], pending[left:]
                            left -= len(data)
                            self._write(item, data)
                            if is_repeated:
                                spool.append(item, data)
                    else:
                        for chunk in _chunks(item, spool):
                            self._write(item, chunk)
                            tick()
                if isinstance(head := items[0], Deferred):
                    draft.revise(head.make())
            draft.finish()
        self._is_complete = True

    def _write(self, item: object, data: Buffer) -> None:
        if isinstance(item, Hole):
            item.crc = crc32(data, item.crc)
            item.filled += len(data)
        self._draft.write(data)

    def commit(self) -> None:
        assert self._is_complete
        self._draft.commit()

    def abort(self) -> None:
        self._draft.abort()


def write_file(path: str, content: bytes | File) -> None:
    """Replace a small file, whole or not at all. A link there is replaced, and not what it leads to."""
    if storage.is_link(path):
        os.remove(path)
    sink = FileSink(Layout({"": [content]}), storage.draft(path, replace=True))
    try:
        sink.open()
        sink.commit()
    finally:
        sink.abort()


class _Spool:
    """A format without ties has a slot's bytes under each name. They are kept here for the later ones."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._starts: dict[tuple[Slot, int], int] = {}

    def has(self, hole: Hole) -> bool:
        return (hole.slot, hole.start) in self._starts

    def append(self, hole: Hole, data: Buffer) -> None:
        try:
            self._starts.setdefault((hole.slot, hole.start), self._file.seek(0, 2))
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise no_room("A tied tensor", error) from None

    def replay(self, hole: Hole) -> Iterator[bytes]:
        self._file.seek(self._starts[hole.slot, hole.start])
        for done in range(0, hole.size, _SPOOL_BYTES):
            yield self._file.read(min(_SPOOL_BYTES, hole.size - done))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It would flush again what did not fit.
            self._file.close()


def no_room(what: str, error: OSError) -> OutputError:
    return OutputError(
        f"{what} has to wait in a temporary file, and that failed: {error.strerror}. "
        "Set TMPDIR to a folder that has room."
    )


def _repeats(holes: list[Hole]) -> set[tuple[Slot, int]]:
    seen: set[tuple[Slot, int]] = set()
    repeated: set[tuple[Slot, int]] = set()
    for hole in holes:
        key = (hole.slot, hole.start)
        (repeated if key in seen else seen).add(key)
    return repeated


def _chunks(item: bytes | Deferred | File | Hole, spool: _Spool) -> Iterable[Buffer]:
    if isinstance(item, bytes):
        return (item,)
    if isinstance(item, Deferred):
        return (item.make(),)
    return spool.replay(item) if isinstance(item, Hole) else storage.chunks(item)
