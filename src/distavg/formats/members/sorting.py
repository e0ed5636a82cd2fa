"""Sort members by their names: models, optimizer state, side files, and what is left out."""

import posixpath
import re
from collections.abc import Collection

from distavg import frameworks
from distavg.errors import FormatError
from distavg.formats import dcp
from distavg.formats.checkpoint import Need
from distavg.formats.members import indexes
from distavg.formats.members.form import INDEX, SHARD, WEIGHT_FILE, MembersForm, ShardIndex, is_entry_file
from distavg.formats.members.listing import CONFIGS
from distavg.report import DANGLING
from distavg.storage import File

OTHER_WEIGHTS = "weights that cannot be averaged"
_FOREIGN_WEIGHTS = re.compile(r".*\.(h5|msgpack|onnx|onnx_data|gguf|ot|tflite|npz|pb|mlmodel|distcp|pkl)")
_STANDARD_STEM = re.compile(rf"({'|'.join(frameworks.MODEL_STEMS)})(?=$|\.)")
_SIDE_FILE_BYTES = 256 << 20

EntryFile = str | ShardIndex  # What a loader would open first.


def sort_members(files: dict[str, File], form: MembersForm, need: Need) -> dict[str, EntryFile]:
    """Put into `form` all that is no model. Returns each component's entry file, the main one first."""
    entry_files = _entry_files(files, form, need)
    claimed = {name for entry in entry_files.values() for name in _files_of(entry, files)}
    for name, file in files.items():
        if name not in claimed and name not in form.left_out and name not in form.optimizer_files:
            _set_aside(name, file, form, _is_optimizers(name))
    if "adapter" in entry_files and "model" not in entry_files:
        entry_files["model"] = entry_files.pop("adapter")
    return dict(sorted(entry_files.items(), key=lambda item: item[0] != "model"))


def _set_aside(name: str, file: File, form: MembersForm, is_optimizers: bool) -> None:
    """Find the place of a member that is no model."""
    base_name = posixpath.basename(name)
    if file.is_dangling and base_name not in CONFIGS:
        form.left_out[name] = DANGLING
    if is_optimizers:
        form.optimizer_files[name] = file
    elif name in form.left_out:
        return
    elif form.needs_every_member:
        form.side_files[name] = file
    elif SHARD.fullmatch(base_name):
        form.left_out[name] = "a shard that no index lists"
    elif _FOREIGN_WEIGHTS.fullmatch(base_name):
        form.left_out[name] = OTHER_WEIGHTS
    elif file.size > _SIDE_FILE_BYTES:
        form.left_out[name] = f"over {_SIDE_FILE_BYTES >> 20} MiB"
    else:
        form.side_files[name] = file


def _is_optimizers(name: str) -> bool:
    *folders, base_name = name.split("/")
    is_by_folder = any(map(frameworks.OPTIMIZER_FOLDER.fullmatch, folders))
    return is_by_folder or frameworks.OPTIMIZER_FILE.fullmatch(base_name) is not None


def _entry_files(files: dict[str, File], form: MembersForm, need: Need) -> dict[str, EntryFile]:
    has_whole_model = any(is_entry_file(name) for name in files if "/" not in name)
    by_component: dict[str, list[str]] = {}
    for name in files:
        if need is Need.RESUMING:
            is_wanted = not _is_optimizers(name) or bool(
                frameworks.MASTER_FILE.fullmatch(posixpath.basename(name))
            )
        elif has_whole_model and frameworks.RESUME_COPY.fullmatch(name):
            is_wanted, form.optimizer_files[name] = False, files[name]
        else:
            is_wanted = not _is_optimizers(name)
        if is_wanted and (component := _component_name(name)):
            by_component.setdefault(component, []).append(name)
    read = {name: indexes.read(name, files[name]) for name in files if INDEX.fullmatch(name)}
    shards = {shard for index in read.values() for shard in index.shard_of.values()}
    indexed = set(map(posixpath.dirname, read))
    entry_files: dict[str, EntryFile] = {}
    for component, names in by_component.items():
        is_stray_shard = SHARD.fullmatch(names[0]) and posixpath.dirname(names[0]) in indexed
        if (names := [name for name in names if name not in shards]) and not is_stray_shard:
            chosen = _choose(component, names, form)
            entry_files |= {key: read.get(name, name) for key, name in chosen.items()}
    return entry_files


def _files_of(entry: EntryFile, files: Collection[str]) -> list[str]:
    if isinstance(entry, ShardIndex):
        return [entry.name, *set(entry.shard_of.values())]
    folder, base_name = posixpath.split(entry)
    if not dcp.is_metadata(base_name):
        return [entry]
    inside = (name for name in files if posixpath.dirname(name) == folder)
    return [name for name in inside if dcp.is_own_file(name)]


def _component_name(name: str) -> str | None:
    """`unet/diffusion_pytorch_model.fp16.safetensors` is the component `unet.fp16`."""
    folder, base_name = posixpath.split(name)
    if dcp.is_metadata(base_name):
        return folder or "model"
    if frameworks.SETTINGS_FILE.fullmatch(base_name):
        return None
    if index := INDEX.fullmatch(base_name):
        stem = index[1] + (index[3] or "")
    elif weights := WEIGHT_FILE.fullmatch(base_name):
        stem = weights[1]
    elif frameworks.WEIGHT_FILE.fullmatch(base_name):
        stem = posixpath.splitext(base_name)[0]
    else:
        return None
    if standard := _STANDARD_STEM.match(stem):
        if standard[1] in frameworks.ADAPTER_STEMS:
            return f"{folder}.adapter".lstrip(".") + stem[standard.end() :]
        return (folder or "model") + stem[standard.end() :]
    return posixpath.join(folder, stem.replace("pytorch_model_", "model_"))


def _choose(component: str, names: list[str], form: MembersForm) -> dict[str, str]:
    """Like the loaders, prefer safetensors to the same weights in a .bin. Other files are other models."""
    if dcp.is_metadata(posixpath.basename(names[0])):  # Each rank may have one.
        names = names[:1] + [name for name in names if not dcp.is_metadata(posixpath.basename(name))]
    usual = [name for name in names if ".safetensors" in name or ".bin" in name]
    preferred = [name for name in usual if ".safetensors" in name] or usual or names[:1]
    if len(preferred) > 1:
        raise FormatError(
            f"{form.path} has both {' and '.join(preferred)}, and one may be stale. Remove that one."
        )
    form.left_out |= {name: f"{preferred[0]} is preferred" for name in usual if name not in preferred}
    others = [name for name in names if name not in usual and name not in preferred]
    return {component: preferred[0]} | {name: name for name in others}
