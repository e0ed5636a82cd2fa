"""Every format, and the one way from the rest of distavg to them."""

import re
from collections.abc import Collection

from distavg import storage
from distavg.errors import OutputError
from distavg.formats import base, dcp, huggingface, safetensors, torch_save
from distavg.formats.base import FileFormat, FolderFormat, Format
from distavg.formats.checkpoint import Checkpoint, Extents
from distavg.formats.contents import Contents
from distavg.formats.headers import nesting
from distavg.formats.layout import Layout, RecordText, deferred
from distavg.storage import File, manifest, paths

# The first that fits is taken. A folder that none detects is read as the last, which looks in subfolders too.
FILE_FORMATS: list[FileFormat] = [torch_save.ZIP, torch_save.LEGACY, safetensors.FORMAT]
FOLDER_FORMATS: list[FolderFormat] = [dcp.FORMAT, huggingface.FORMAT]

_SUFFIXES = sorted({suffix for known in FILE_FORMATS for suffix in known.suffixes}, reverse=True)
SUFFIX = re.compile(rf"({'|'.join(map(re.escape, _SUFFIXES))})(?=$|\.)")  # Also as in `model.pt.ep3`.


def is_checkpoint_file(file: File) -> bool:
    """Whether the file starts like a checkpoint."""
    return base.detect_file(file, FILE_FORMATS) is not None


def detect_folder(names: Collection[str]) -> FolderFormat | None:
    return next((known for known in FOLDER_FORMATS if known.detect(names)), None)


def is_shard(name: str) -> bool:
    return any(known.is_shard(name) for known in FOLDER_FORMATS)


def read(file: File) -> Checkpoint:
    """A checkpoint's headers."""
    if not file.is_folder:
        return base.read_file(file, FILE_FORMATS, Extents())
    members = storage.children(file.path)
    if manifest.NAME in members:
        manifest.check_finished(file.path)
    return (detect_folder(members) or FOLDER_FORMATS[-1]).read(file.path, members)


def _references_format(contents: Contents) -> Format:
    return next(known for known in (*FILE_FORMATS, *FOLDER_FORMATS) if known.name == contents.form.format)


def default_suffix(contents: Contents) -> str:
    inherited = _references_format(contents)
    if not isinstance(inherited, FileFormat):
        return ""
    suffix = SUFFIX.search(paths.name(contents.form.path))
    return suffix[0] if suffix else inherited.suffixes[0]


def output_format(path: str, contents: Contents) -> Format:
    """The one that the path's suffix names, or else the reference's."""
    named = (known for known in FILE_FORMATS if paths.name(path).endswith(known.suffixes))
    return next(named, None) or _references_format(contents)


def lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    """An output as files of bytes and holes. It changes nothing in `contents`."""
    chosen, inherited = output_format(path, contents), _references_format(contents)
    has_optimizer_files = isinstance(inherited, FolderFormat) and inherited.has_components
    if contents.keep_optimizer and has_optimizer_files and chosen is not inherited:
        raise OutputError("--keep-optimizer copies a folder's optimizer files, so it needs a folder output.")
    with nesting(contents.form.path):
        layout = chosen.lay_out(path, contents, record)
    record.bind_layout(layout)
    if layout.is_folder:
        layout.files[manifest.NAME] = [deferred(lambda: record.text(indent=2).encode() + b"\n")]
    return layout
