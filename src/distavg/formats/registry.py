"""Every format, and the one way from the rest of distavg to them."""

import posixpath
import re
from collections.abc import Collection

from distavg import storage
from distavg.errors import Advice, OutputError
from distavg.formats import base, members, safetensors, torch_save
from distavg.formats.base import FileFormat, FolderFormat, Format
from distavg.formats.checkpoint import Checkpoint, Extents, Form, Need
from distavg.formats.contents import Contents
from distavg.formats.headers import nesting
from distavg.formats.layout import Layout, RecordText, deferred
from distavg.storage import File, manifest, paths

# The first that fits is taken. A folder that none detects is read as the last.
FILE_FORMATS: list[FileFormat] = [
    torch_save.ZIP,
    torch_save.LEGACY,
    safetensors.FORMAT,
    members.ZIP,
    members.TAR,
]
FOLDER_FORMATS: list[FolderFormat] = [members.DCP_FOLDER, members.HUGGING_FACE, members.FOLDER]
PLAIN_FORMAT = torch_save.ZIP.name  # It holds any tree.
_NEVER_WRITTEN = (
    ".onnx",
    ".gguf",
    ".ggml",
    ".h5",
    ".keras",
    ".npz",
    ".msgpack",
    ".tflite",
    ".pb",
    ".gz",
    ".tgz",
)

_SUFFIXES = sorted({suffix for known in FILE_FORMATS for suffix in known.suffixes}, reverse=True)
SUFFIX = re.compile(rf"({'|'.join(map(re.escape, _SUFFIXES))})(?=$|\.)")  # Also as in `model.pt.ep3`.
ARCHIVE_SUFFIXES = tuple(suffix for known in FILE_FORMATS if known.is_archive for suffix in known.suffixes)


def is_checkpoint_file(file: File) -> bool:
    """Whether the file starts like a checkpoint."""
    return base.detect_file(file, FILE_FORMATS) is not None


def detect_folder(names: Collection[str]) -> FolderFormat | None:
    return next((known for known in FOLDER_FORMATS if known.detect(names)), None)


def shards_among(files: dict[str, File]) -> set[str]:
    return {name for known in FOLDER_FORMATS for name in known.shards(files)}


def lacks_index(names: Collection[str]) -> bool:
    """Whether a folder has shards that need an index, which is written last, and does not have it."""
    return members.has_shards_for_an_index(names) and detect_folder(names) is None


def read(file: File, need: Need = Need.WEIGHTS, children: dict[str, File] | None = None) -> Checkpoint:
    """A checkpoint's headers. A folder is listed, unless its `children` are given."""
    if not file.is_folder:
        return base.read_file(file, FILE_FORMATS, Extents())
    children = children or storage.children(file.path)
    if manifest.NAME in children:
        manifest.check_finished(file.path)
    return (detect_folder(children) or FOLDER_FORMATS[-1]).read(file.path, children, need)


def read_form(file: File) -> Checkpoint:
    """For `--like`, which may also be a folder with a config and no weights."""
    if not file.is_folder:
        return read(file)
    return members.read_folder(file.path, storage.children(file.path), Need.WEIGHTS, may_be_empty=True)


def _references_format(form: Form) -> Format:
    return next(known for known in (*FILE_FORMATS, *FOLDER_FORMATS, members.DCP) if known.name == form.format)


def default_suffix(form: Form) -> str:
    inherited = _references_format(form)
    if not isinstance(inherited, FileFormat):
        return ""
    name = paths.name(form.path)
    if inherited.is_archive:
        return posixpath.splitext(name)[1]
    suffix = SUFFIX.search(name)
    return suffix[0] if suffix and suffix[0] not in ARCHIVE_SUFFIXES else inherited.suffixes[0]


def output_format(path: str, form: Form) -> Format:
    """The one that the path's suffix names, or else the reference's."""
    name, inherited = paths.name(path), _references_format(form)
    named = next((known for known in FILE_FORMATS if name.endswith(known.suffixes)), inherited)
    own_suffix = SUFFIX.search(paths.name(form.path))
    if isinstance(inherited, FolderFormat) and own_suffix and name.endswith(own_suffix[0]):
        return inherited  # Lightning's folders are named as its files are.
    is_other_archive = named is not inherited and isinstance(named, FileFormat) and named.is_archive
    if is_other_archive or name.lower().endswith(_NEVER_WRITTEN):
        stem, suffix = posixpath.splitext(name)
        other = Advice.use(output=paths.join(paths.parent(path), stem + default_suffix(form)))
        raise OutputError(
            f"{path} would be no {suffix} file: this average is written as its reference is "
            f"({inherited.name}), or as a .pt or .safetensors file. Pass {other}.",
            advice=[other],
        )
    return named


def is_written_as(path: str | None, form: Form) -> bool:
    """Whether an output at that path, or else at the default one, has the format of `form`."""
    return path is None or output_format(path.rstrip("/"), form) is _references_format(form)


def lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    """An output as files of bytes and holes. It changes nothing in `contents`."""
    chosen, inherited = output_format(path, contents.form), _references_format(contents.form)
    if contents.keep_optimizer and contents.form.has_optimizer_files and chosen is not inherited:
        raise OutputError("--keep-optimizer copies a folder's optimizer files, so it needs a folder output.")
    if chosen is not inherited and contents.only is None and (why := contents.form.why_not_joined()):
        raise OutputError(why)
    with nesting(contents.form.path):
        layout = chosen.lay_out(path, contents, record)
    if chosen is not inherited and isinstance(contents.form, members.MembersForm):
        layout.members = contents.form.account_for({}, contents.form.left_out)
    record.bind_layout(layout)
    if layout.is_folder:
        layout.files[manifest.NAME] = [deferred(lambda: record.text(indent=2).encode() + b"\n")]
    return layout
