"""An output as data: literal bytes with holes for the tensors, and the sink that streams it."""

import contextlib
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.formats.blocks import Checkpoint, Slot, Tensor
from distavg.storage import Buffer, File

_COPY_BYTES = 4 << 20


class SlotOf(Protocol):
    def __call__(self, tensor: Tensor, *, row_major: bool = False, dtype: str | None = None) -> Slot:
        """A tensor's place in the output. A sink may ask for an order, and for the dtype of weights."""


@dataclass
class Contents:
    """What an output is to hold."""

    reference: Checkpoint
    tree: Any
    sections: dict[str, dict[str, Any]]  # Each as a flat state dict.
    wrapped: dict[str, dict[str, Any]]  # The same, with the wrappers that `only` takes off.
    only: str | None  # The section that `tree` is, if the rest was left out.
    slot: SlotOf
    dtype: str | None
    keep_optimizer: bool
    notices: list[str]


class Sink(Protocol):
    """Receives the bytes of `slots`, in that order, and ends in `commit` or `abort`."""

    slots: list[Slot]
    size: int

    def open(self) -> None: ...
    def write(self, data: memoryview) -> None: ...
    def commit(self) -> None: ...
    def abort(self) -> None: ...


class Hole:
    """`size` bytes of a slot, from `start` on. With `checksum`, `crc` is right once the hole is filled."""

    __slots__ = ("checksum", "crc", "size", "slot", "start")

    def __init__(self, slot: Slot, start: int, size: int, checksum: bool) -> None:
        self.slot, self.start, self.size, self.checksum = slot, start, size, checksum
        self.crc = 0


class Later(NamedTuple):
    """Bytes that depend on the holes before them."""

    size: int
    make: Callable[[], bytes]


Script = list[bytes | Hole | Later | File]  # A File is copied.


def size_of(script: Script) -> int:
    return sum(len(item) if isinstance(item, bytes) else item.size for item in script)


class FileSink:
    """Writes scripts as the files of a folder, or the script named "" as one file."""

    def __init__(self, path: str, scripts: dict[str, Script], replace: bool) -> None:
        self._path, self._scripts, self._replace = path, scripts, replace
        holes = [item for script in scripts.values() for item in script if isinstance(item, Hole)]
        self.slots = list(dict.fromkeys(hole.slot for hole in holes))
        self.is_folder = "" not in scripts
        self.size = sum(map(size_of, scripts.values()))
        # A format without ties has a slot's bytes under each name. They are kept aside for the later ones.
        self._repeated = _repeats(holes)
        self._draft: storage.Draft | None = None
        self._stream = self._play()

    def open(self) -> None:
        self._draft = storage.draft(self._path, self._replace)
        next(self._stream, None)

    def write(self, data: memoryview) -> None:
        with contextlib.suppress(StopIteration):
            self._stream.send(data)

    def _play(self) -> Generator[None, memoryview, None]:
        """Write all that can be written, and pause whenever a hole needs more bytes."""
        assert self._draft
        write, pending = self._draft.write, memoryview(b"")
        kept: dict[tuple[Slot, int], int] = {}
        with tempfile.SpooledTemporaryFile(_COPY_BYTES) as spool:
            for name, script in self._scripts.items():
                self._draft.start(name, size_of(script))
                for item in script:
                    if not isinstance(item, Hole):
                        for chunk in _chunks(item):
                            write(chunk)
                    elif (key := (item.slot, item.start)) in kept:
                        for chunk in _replay(spool, kept[key], item.size):
                            _fill(item, chunk, write)
                    else:
                        if keep := key in self._repeated:
                            kept[key] = spool.seek(0, 2)
                        left = item.size
                        while left:
                            pending = pending or (yield)
                            data, pending = pending[:left], pending[left:]
                            left -= len(data)
                            _fill(item, data, write)
                            if keep:
                                spool.write(data)

    def commit(self) -> None:
        assert self._draft and self._stream.gi_frame is None, "the output is not complete"  # type: ignore[attr-defined]
        self._draft.commit()

    def abort(self) -> None:
        if self._draft:
            self._draft.abort()


def write_file(path: str, content: bytes | File) -> None:
    """Replace a small file, whole or not at all."""
    sink = FileSink(path, {"": [content]}, replace=True)
    try:
        sink.open()
        sink.commit()
    finally:
        sink.abort()


def _repeats(holes: list[Hole]) -> set[tuple[Slot, int]]:
    seen: set[tuple[Slot, int]] = set()
    repeated: set[tuple[Slot, int]] = set()
    for hole in holes:
        key = (hole.slot, hole.start)
        (repeated if key in seen else seen).add(key)
    return repeated


def _fill(hole: Hole, data: Buffer, write: Callable[[Buffer], None]) -> None:
    if hole.checksum:
        hole.crc = crc32(data, hole.crc)
    write(data)


def _chunks(item: bytes | Later | File) -> Iterable[bytes]:
    if isinstance(item, File):
        return _copy(item)
    return (item if isinstance(item, bytes) else item.make(),)


def _copy(file: File) -> Iterator[bytes]:
    with contextlib.closing(storage.reader(file)) as reader:
        for start in range(0, file.size, _COPY_BYTES):
            yield reader.read(start, min(_COPY_BYTES, file.size - start))
    storage.check_unchanged(file)


def _replay(spool: IO[bytes], start: int, size: int) -> Iterator[bytes]:
    spool.seek(start)
    for done in range(0, size, _COPY_BYTES):
        yield spool.read(min(_COPY_BYTES, size - done))
