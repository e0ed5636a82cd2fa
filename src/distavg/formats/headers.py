"""Reading headers: a window on a file, and the errors for what is damaged."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

from distavg import limits, storage
from distavg.errors import DistavgError, FormatError
from distavg.formats import footprint
from distavg.storage import File, Reader

_EDGE_BYTES = 1024


class Window(io.RawIOBase):
    """Both ends are fetched once: that is where the small reads go, and each may be a request."""

    def __init__(self, file: File, reader: Reader, start: int = 0, size: int | None = None) -> None:
        self.file = file
        self.start = start
        self.size = file.size if size is None else size
        self._reader = reader
        self._edges: dict[int, bytes] = {}
        self._position = 0

    def at(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size:
            raise truncated(self.file.path)
        if size > limits.HEADER_BYTES:
            raise FormatError(
                f"{self.file.path} has a header of {size:,} bytes, over the limit of "
                f"{limits.HEADER_BYTES >> 20} MiB."
            )
        footprint.before_reading(size)
        edge_size = min(self.size, _EDGE_BYTES)
        for edge in (0, self.size - edge_size):
            if edge <= offset and offset + size <= edge + edge_size:
                if edge not in self._edges:
                    self._edges[edge] = self._reader.read(self.start + edge, edge_size)
                return self._edges[edge][offset - edge : offset - edge + size]
        return self._reader.read(self.start + offset, size)

    def head(self, size: int) -> bytes:
        return self.at(0, min(size, self.size))

    def tail(self, size: int) -> bytes:
        return self.at(max(0, self.size - size), min(size, self.size))

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self._position)
        data = self.at(self._position, left if size < 0 else min(size, left)) if left else b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("negative position")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True


def read_json(file: File) -> Any:
    text = storage.read_text(file)
    footprint.check_json(text.encode(), file.path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file.path} cannot be parsed: {error}.") from None


def truncated(path: str) -> FormatError:
    return FormatError(f"{path} is truncated or damaged. Is it still being written, or was a copy cut short?")


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Surrounds the decoding of a header, and nothing else: what goes wrong there is the file's fault."""
    try:
        with nesting(path):
            yield
    except (DistavgError, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"{path} is damaged: {str(error)[:200] or type(error).__name__}.") from error


@contextlib.contextmanager
def nesting(path: str) -> Iterator[None]:
    """Surrounds work that descends into a checkpoint's tree."""
    try:
        yield
    except RecursionError:
        raise too_deep(path) from None


def too_deep(path: str) -> FormatError:
    return FormatError(f"{path} is nested deeper than the limit of {limits.NESTING} levels.")
