"""Checkpoint formats: headers in, scripts out. Nothing here imports torch or runs a pickle."""

from distavg import storage
from distavg.errors import OutputError
from distavg.formats import dcp, huggingface, safetensors, singlefile, torchfile
from distavg.formats.blocks import Checkpoint
from distavg.formats.script import Contents, Record, Script, holes_of, later
from distavg.formats.window import nesting
from distavg.storage import File, manifest, paths


def read(file: File) -> Checkpoint:
    if not file.is_folder:
        return singlefile.read(file)
    files = storage.children(file.path)
    if manifest.NAME in files:
        manifest.check_finished(file.path)
    return dcp.read(file.path, files) if dcp.METADATA in files else huggingface.read(file.path)


def default_suffix(reference: Checkpoint) -> str:
    if isinstance(reference, dcp.Dcp | huggingface.Folder):
        return ""
    suffix = singlefile.SUFFIX.search(paths.name(reference.path))
    return suffix[0] if suffix else ".safetensors" if reference.format == "safetensors" else ".pt"


def has_envelope(path: str, contents: Contents) -> bool:
    """False if the output is one safetensors file."""
    name = paths.name(path)
    inherits = contents.reference.format == "safetensors" and not name.endswith(singlefile.TORCH_SUFFIXES)
    return not (name.endswith(".safetensors") or inherits)


def lay_out(path: str, contents: Contents, record: Record) -> dict[str, Script]:
    """The output's files by name, in the format that the path's suffix names, or else in the reference's."""
    reference = contents.reference
    is_torch = paths.name(path).endswith(singlefile.TORCH_SUFFIXES)
    with nesting(reference.path):
        if not has_envelope(path, contents):
            values = safetensors.flat_tensors(contents, path)
            scripts = {"": safetensors.script(values, contents, reference.metadata, record)}
        elif isinstance(reference, dcp.Dcp) and not is_torch:
            scripts = dcp.scripts(reference, contents)
        elif isinstance(reference, huggingface.Folder) and not is_torch:
            scripts = huggingface.scripts(reference, contents)
        elif isinstance(reference, huggingface.Folder) and contents.keep_optimizer:
            raise OutputError(
                "--keep-optimizer copies a folder's optimizer files, so it needs a folder output."
            )
        else:
            scripts = {"": torchfile.script(contents.tree, contents.slot, record, contents.pickles)}
    record.holes = holes_of(scripts)
    if "" not in scripts:
        record.fields = record.fields if record.is_final else record.fields | {"files": list(scripts)}
        scripts[manifest.NAME] = [later(lambda: record.text(indent=2).encode() + b"\n")]
    return scripts
