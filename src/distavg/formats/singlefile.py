"""Tell a file's format by its content, and read it."""

import contextlib
import re
from collections.abc import Callable

from distavg import storage
from distavg.errors import FormatError
from distavg.formats import archive, safetensors, torchfile
from distavg.formats.blocks import Checkpoint, Records
from distavg.formats.window import Window, parsing
from distavg.storage import File

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar")
SUFFIX = re.compile(r"\.(safetensors|pth\.tar|pth|pt|ckpt|bin)(?=$|\.)")
_HEAD_BYTES = 64


def _parser(head: bytes) -> Callable[[Window, Records, int], Checkpoint] | None:
    if head.startswith(archive.MAGIC):
        return torchfile.read_zip
    if head.startswith(b"\x80") and torchfile.LEGACY_MAGIC in head:
        return torchfile.read_legacy
    return safetensors.read if safetensors.has_magic(head) else None


def is_checkpoint(file: File) -> bool:
    """Whether the file starts like a checkpoint."""
    if file.is_stream:
        return False
    with contextlib.closing(storage.reader(file)) as reader:
        return _parser(reader.read(0, min(_HEAD_BYTES, file.size))) is not None


def read(file: File, records: Records | None = None) -> Checkpoint:
    if file.is_stream:
        raise FormatError(
            f"{file.path} has no known size, so it cannot be read in ranges. Copy it to a file."
        )
    records = records or Records()
    with contextlib.closing(storage.reader(file)) as reader, parsing(file.path):
        window = Window(file, reader)
        head = window.head(_HEAD_BYTES)
        parser = _parser(head)
        if parser is None:
            raise FormatError(f"{file.path} {_what_else(head)}")
        return parser(window, records, records.add_file(file))


def _what_else(head: bytes) -> str:
    if not head:
        return "is empty. Is it still being written, or was the disk full?"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the checkpoint itself. Fetch that with `git lfs pull`."
    if head.startswith(b"\x80"):
        return "is a plain pickle, not a checkpoint from torch.save. Load it and save it with torch.save."
    return f"is not a checkpoint: neither torch.save nor safetensors wrote it (it starts with {head[:16]!r})."
