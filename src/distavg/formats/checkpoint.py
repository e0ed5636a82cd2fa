"""What every format's reader gives: a tree whose tensors say where their bytes lie."""

import contextlib
import enum
import math
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from distavg import storage
from distavg.formats.blocks import Tensor
from distavg.formats.dtypes import SIZES
from distavg.storage import File

_STRUCT_CODES = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i"}


class Need(enum.Enum):
    """How much of a checkpoint of many files is read."""

    EVIDENCE = enum.auto()  # Its step and its scores: the first rank's files will do.
    WEIGHTS = enum.auto()
    RESUMING = enum.auto()  # Also the master weights in its optimizer's files.


class Extents:
    """Where one checkpoint's data lies. An extent is a run of bytes in a file, with a CRC-32 (0 if none).

    Kept as columns, since a run can have millions.
    """

    def __init__(self) -> None:
        self.files: list[File] = []
        self.file = array("I")
        self.start = array("Q")
        self.size = array("Q")
        self.crc = array("I")

    def add_file(self, file: File) -> int:
        self.files.append(file)
        return len(self.files) - 1

    def add(self, file: int, start: int, size: int, crc: int = 0) -> int:
        self.file.append(file)
        self.start.append(start)
        self.size.append(size)
        self.crc.append(crc)
        return len(self.crc) - 1

    def read(self, extent: int, offset: int, size: int) -> bytes:
        with contextlib.closing(storage.reader(self.files[self.file[extent]])) as reader:
            return reader.read(self.start[extent] + offset, size)


@dataclass
class Form:
    """All that a format needs to write another checkpoint like this one. It holds no tensor.

    A format that needs more, such as the names of shards, has a subclass.
    """

    path: str
    format: str
    metadata: dict[str, str] | None = None  # Text that it has in place of an envelope.
    envelope: dict[Any, Any] | None = None  # What lies in a file of its own here, and in a torch file within.

    def why_not_joined(self) -> str | None:
        """If it has shards that cannot be put together: what to do instead."""
        return None

    def of_section(self, section: str) -> "Form":
        """The form in which this section is written by itself."""
        return self

    def file_of(self, section: str) -> tuple[str, "Form"]:
        """The member that has a section, and that file's form. A checkpoint that is one file has no name."""
        return "", self

    def config(self, name: str) -> Any:
        """The side file of that name, parsed, or None."""
        return None

    def rewrite_config(self, name: str, config: Any) -> None:
        """Write this in place of the side file of that name."""
        raise NotImplementedError

    @property
    def has_optimizer_files(self) -> bool:
        """Whether optimizer state would lie outside the trees."""
        return False


@dataclass(eq=False)
class Checkpoint:
    """One input, from its headers. `extents.files` has every file that its average depends on."""

    form: Form
    trees: dict[str, Any]  # Those that were saved separately, by name. A lone one is named "".
    extents: Extents
    record: str | None = None  # What distavg noted in it, if it is an average.
    configs: dict[str, Any] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)  # Its members, if it is a folder or an archive.
    models: tuple[str, ...] = ()  # The names of the members that `trees` come from, also of a lone one.
    envelopes: list[Any] = field(default_factory=list)  # The trees of members that hold no model.
    may_lack: str = ""  # If nothing says how many shards it has: the one that would come next.
    is_joined: bool = False  # Whether a model of it was put together from shards.
    is_partial: bool = False  # Whether more would be read for another need.

    @property
    def path(self) -> str:
        return self.form.path

    @property
    def tree(self) -> Any:
        """All of it, as one value."""
        return next(iter(self.trees.values())) if len(self.trees) == 1 else self.trees

    def set_aside(self, trees: dict[str, bool]) -> None:
        """Treat these of its members as files that hold no model. True marks optimizer state."""

    def locate(self, tensors: Iterable[Tensor]) -> None:
        """Fill in the blocks of these tensors, in a format where that takes further reads."""

    def unpack(self, value: Any) -> Any:
        """`value` with all that the format stores out of line read in."""
        return value

    def number(self, value: Any) -> float | None:
        """The value of a tensor with one element."""
        if not isinstance(value, Tensor) or math.prod(value.stored.shape) != 1:
            return None
        self.locate([value])
        dtype, _, (block,) = value.stored
        data = self.extents.read(block.extent, block.offset, SIZES[dtype])
        if dtype == "bfloat16":
            dtype, data = "float32", b"\0\0" + data
        return struct.unpack("<" + _STRUCT_CODES[dtype], data)[0] if dtype in _STRUCT_CODES else None
