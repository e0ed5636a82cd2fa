"""What a format is: how to detect it, how to read its headers, and how to lay an output out in it."""

import contextlib
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from distavg import storage
from distavg.errors import FormatError
from distavg.formats.checkpoint import Checkpoint, Extents, Need
from distavg.formats.contents import Contents
from distavg.formats.headers import Window, parsing
from distavg.formats.layout import Layout, RecordText
from distavg.storage import File, paths

_HEAD_BYTES = 512
LFS_POINTER = b"version https://git-lfs"


class OtherFormat(Exception):
    """A file starts as this format does, and is of another that starts so."""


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
    is_archive: bool = False  # Then it can be written only like a reference of its own format.


@dataclass(frozen=True, kw_only=True)
class FolderFormat(Format):
    detect: Callable[[Collection[str]], bool]  # From the names in it: whether its weights lie right there.
    read: Callable[[str, dict[str, File], Need], Checkpoint]
    # Given a folder's files, those that are no checkpoints by themselves.
    shards: Callable[[dict[str, File]], Collection[str]] = lambda files: ()
    # Whether it has a model in each of some files or subfolders, with its step, its scores and its optimizer
    # in files of their own. Otherwise it is one tree, as a file is.
    has_components: bool


def detect_file(file: File, formats: Sequence[FileFormat]) -> FileFormat | None:
    if file.is_stream:
        return None
    with contextlib.closing(storage.reader(file)) as reader:
        head = reader.read(0, min(_HEAD_BYTES, file.size))
    return next((known for known in formats if known.detect(head)), None)


def read_file(file: File, formats: Sequence[FileFormat], extents: Extents) -> Checkpoint:
    if file.is_stream:
        raise FormatError(
            f"{file.path} has no known size, so it cannot be read in ranges. Copy it to a file."
        )
    with contextlib.closing(storage.reader(file)) as reader, parsing(file.path):
        window = Window(file, reader)
        head = window.head(_HEAD_BYTES)
        number = extents.add_file(file)
        for known in formats:
            with contextlib.suppress(OtherFormat):
                if known.detect(head):
                    return known.read(window, extents, number)
        raise FormatError(f"{file.path} {_what_else(head, file.path)}")


def _what_else(head: bytes, path: str) -> str:
    if not head:
        return "is empty. Is it still being written, or was the disk full?"
    if head.startswith(LFS_POINTER):
        return "is a Git LFS pointer, not the checkpoint itself. Fetch that with `git lfs pull`."
    if head.startswith(b"PK"):
        return "is a zip archive, but not one that torch.save wrote."
    if head.startswith(b"\x1f\x8b"):
        unpacked = paths.join(paths.parent(path), "unpacked")
        command = f"mkdir -p {shlex.quote(unpacked)} && gzip -dc < {shlex.quote(path)} > "
        command += shlex.quote(paths.join(unpacked, paths.name(path).removesuffix(".gz")))
        return f"is compressed with gzip, so it cannot be streamed. Average unpacked copies: `{command}`."
    if head.startswith(b"\x80"):
        return "is a plain pickle, not a checkpoint from torch.save. Load it and save it with torch.save."
    return f"is not a checkpoint: neither torch.save nor safetensors wrote it (it starts with {head[:16]!r})."


def no_weights(path: str) -> FormatError:
    return FormatError(f"{path} holds no model weights. Is it still being written?")
