"""Is the output that is already there the one that would be written?"""

from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.errors import OutputError
from distavg.formats.layout import Deferred, Hole, Layout, size_of
from distavg.storage import Buffer, File, paths


class _Existing:
    """One file of the output, read from front to back."""

    def __init__(self, file: File) -> None:
        self._chunks = storage.chunks(file)
        self._rest = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            self._rest = self._rest or next(self._chunks)
            chunk, self._rest = self._rest[:size], self._rest[size:]
            size -= len(chunk)
            yield chunk

    def goes_on_with(self, data: Buffer) -> bool:
        wanted = memoryview(data)
        for chunk in self.take(len(wanted)):
            if chunk.tobytes() != wanted[: len(chunk)].tobytes():  # Far faster than comparing the views.
                return False
            wanted = wanted[len(chunk) :]
        return True


def _open(output: str, name: str, size: int) -> _Existing | None:
    file = storage.look(paths.join(output, name) if name else output)
    if file is None or file.is_folder or file.is_stream or file.is_dangling or file.size != size:
        return None
    return _Existing(file)


def is_intact(output: str, layout: Layout) -> bool:
    """Whether all but the holes is there, byte for byte. It reads no weights of the inputs.

    The holes are filled from the output itself. So they are checked by the CRCs that the layout makes of
    them, which must come out as they were written. The layout is used up.
    """
    waiting: list[tuple[Deferred, bytes]] = []
    for name, items in layout.files.items():
        existing = _open(output, name, size_of(items))
        if existing is None:
            return False
        for item in items:
            if isinstance(item, Hole):
                for chunk in existing.take(item.size):
                    item.crc = crc32(chunk, item.crc)
                item.filled = item.size
            elif isinstance(item, Deferred):
                waiting.append((item, b"".join(existing.take(item.size))))
            elif not all(
                map(existing.goes_on_with, storage.chunks(item) if isinstance(item, File) else [item])
            ):
                return False
    return all(item.make() == found for item, found in waiting)


class Comparison:
    """A draft that writes nothing. It raises `refusal` at the first byte that the output does not have."""

    def __init__(self, output: str, refusal: OutputError) -> None:
        self._output, self._refusal = output, refusal
        self._existing: _Existing | None = None

    def start(self, name: str, size: int) -> None:
        self._existing = _open(self._output, name, size)
        if self._existing is None:
            raise self._refusal

    def write(self, data: Buffer) -> None:
        assert self._existing
        if not self._existing.goes_on_with(data):
            raise self._refusal

    def revise(self, data: bytes) -> None:
        """The record is the output's own, and so was final from the start."""

    def finish(self) -> None:
        """Nothing is buffered."""

    def commit(self) -> None:
        """The output stays as it is."""

    def abort(self) -> None:
        """There is nothing to remove."""
