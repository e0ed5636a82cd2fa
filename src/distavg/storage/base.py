"""What local and remote storage have in common."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

Buffer = bytes | memoryview


class File(NamedTuple):
    """A file or folder as it was when we looked. `version` changes when its content does."""

    path: str
    size: int
    version: str
    mtime: float
    is_folder: bool = False
    is_stream: bool = False  # A pipe or a device.


class Reader(Protocol):
    """Range reads of one file. Any thread may call; a short read is an error."""

    def read(self, start: int, size: int) -> bytes: ...

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        """Ask for `size` bytes. The buffers are filled, in order, when the result is called."""

    def close(self) -> None: ...


class Draft(Protocol):
    """An output that nobody sees before `commit`. Its files are written one after another."""

    def start(self, name: str, size: int) -> None:
        """Begin a file of the output folder, or with the name "" the output file itself."""

    def write(self, data: Buffer) -> None: ...

    def commit(self) -> None: ...

    def abort(self) -> None: ...
