"""What local and remote storage have in common."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from distavg.errors import OutputError

Buffer = bytes | memoryview


class File(NamedTuple):
    """A file or folder as it was when we looked.

    `version` changes when it is written, but another file can have the same. `fingerprint` is this file's
    with this content alone. It is empty where the storage offers nothing that strong.
    """

    path: str
    size: int
    version: str
    mtime: float
    is_folder: bool = False
    is_stream: bool = False  # A pipe or a device.
    is_dangling: bool = False  # A link that leads nowhere. To read it is an error.
    fingerprint: str = ""
    inside: "Inside | None" = None  # For a member of an archive, whose `path` is then only a name.

    @property
    def on_storage(self) -> "File":
        """Itself, or the archive that it lies in."""
        return self.inside.archive if self.inside else self


class Inside(NamedTuple):
    archive: File
    start: int
    crc: int | None


class Distance(enum.IntEnum):
    """Where a file's bytes come from. Beyond the cache, only many reads at once go at full speed."""

    CACHE = enum.auto()
    DISK = enum.auto()
    NETWORK = enum.auto()


class Reader(Protocol):
    """Range reads of one file. Any thread may call; a short read is an error."""

    def read(self, start: int, size: int) -> bytes: ...

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        """Ask for `size` bytes. The buffers are filled, in order, once the result has returned."""

    def close(self) -> None: ...


class MemberReader:
    """Reads what lies in an archive from `start` on."""

    def __init__(self, archive: Reader, start: int) -> None:
        self._archive, self._start = archive, start

    def read(self, start: int, size: int) -> bytes:
        return self._archive.read(self._start + start, size)

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        return self._archive.begin(self._start + start, size, buffers)

    def close(self) -> None:
        self._archive.close()


class Draft(Protocol):
    """An output that nobody sees before `commit`. Its files are written one after another.

    Of a folder, what a loader looks for comes late, and the manifest last.
    """

    def start(self, name: str, size: int) -> None:
        """Begin a file of the output folder, or with the name "" the output file itself."""

    def write(self, data: Buffer) -> None: ...

    def revise(self, data: bytes) -> None:
        """Overwrite the start of the current file. An upload cannot, and keeps what it has."""

    def finish(self) -> None:
        """Bring all that was written onto the storage, so that the commit is brief."""

    def commit(self) -> None: ...

    def abort(self) -> None:
        """Remove what is left of the draft. After a commit, that is nothing."""


def appeared(path: str) -> OutputError:
    return OutputError(f"{path} appeared during the run, and is kept. --force replaces it.")
