"""What a format is: how to detect it, how to read its headers, and how to lay an output out in it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from distavg import storage
from distavg.errors import FormatError
from distavg.formats.checkpoint import Checkpoint, Extents
from distavg.formats.contents import Contents
from distavg.formats.headers import Window, parsing
from distavg.formats.layout import Layout, RecordText
from distavg.storage import File

_HEAD_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str  # As `inspect` shows it, and as its checkpoints give it.
    lay_out: Callable[[str, Contents, RecordText], Layout]  # The path is for messages.
    has_envelope: bool = True  # Whether its outputs keep more than one section.


@dataclass(frozen=True, kw_only=True)
class FileFormat(Format):
    detect: Callable[[bytes], bool]  # From the file's first bytes.
    read: Callable[[Window, Extents, int], Checkpoint]  # It adds to the extents, under that file number.
    suffixes: tuple[str, ...]  # An output with one of these has this format. The first is the default.


@dataclass(frozen=True, kw_only=True)
class FolderFormat(Format):
    detect: Callable[[Collection[str]], bool]  # From the names in it: whether its weights lie right there.
    read: Callable[[str, dict[str, File]], Checkpoint]
    is_shard: Callable[[str], bool] = lambda name: False  # Whether a file is no checkpoint by itself.
    # Whether it has a model in each of some files or subfolders, with its step, its scores and its optimizer
    # in files of their own. Otherwise it is one tree, as a file is.
    has_components: bool


def detect_file(file: File, formats: Sequence[FileFormat]) -> FileFormat | None:
    if file.is_stream:
        return None
    with contextlib.closing(storage.reader(file)) as reader:
        return _detect(reader.read(0, min(_HEAD_BYTES, file.size)), formats)


def read_file(file: File, formats: Sequence[FileFormat], extents: Extents) -> Checkpoint:
    if file.is_stream:
        raise FormatError(
            f"{file.path} has no known size, so it cannot be read in ranges. Copy it to a file."
        )
    with contextlib.closing(storage.reader(file)) as reader, parsing(file.path):
        window = Window(file, reader)
        head = window.head(_HEAD_BYTES)
        found = _detect(head, formats)
        if found is None:
            raise FormatError(f"{file.path} {_what_else(head)}")
        return found.read(window, extents, extents.add_file(file))


def _detect(head: bytes, formats: Sequence[FileFormat]) -> FileFormat | None:
    return next((candidate for candidate in formats if candidate.detect(head)), None)


def _what_else(head: bytes) -> str:
    if not head:
        return "is empty. Is it still being written, or was the disk full?"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the checkpoint itself. Fetch that with `git lfs pull`."
    if head.startswith(b"\x80"):
        return "is a plain pickle, not a checkpoint from torch.save. Load it and save it with torch.save."
    return f"is not a checkpoint: neither torch.save nor safetensors wrote it (it starts with {head[:16]!r})."


def no_weights(path: str) -> FormatError:
    return FormatError(f"{path} holds no model weights. Is it still being written?")
