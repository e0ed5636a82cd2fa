"""Read a Hugging Face folder: sort its members into components, side files and what is left out."""

import json
import posixpath
import re

from distavg import frameworks, storage
from distavg.errors import FormatError, listing
from distavg.formats import base, inert
from distavg.formats.checkpoint import Checkpoint, Extents
from distavg.formats.headers import parsing, read_json
from distavg.formats.huggingface.form import (
    NAME,
    SHARD,
    STANDARD_WEIGHTS,
    WEIGHT_FORMATS,
    Component,
    FolderForm,
    ShardIndex,
)
from distavg.formats.huggingface.members import CONFIGS, Members
from distavg.storage import File, manifest, paths

_INDEX = re.compile(r"(.+)\.(safetensors|bin)\.index(\.\w+)?\.json")
_SUFFIXES = {re.escape(suffix) for known in WEIGHT_FORMATS for suffix in known.suffixes}
_OWN_WEIGHTS = re.compile(rf"(.+)({'|'.join(_SUFFIXES)})")
_FOREIGN_WEIGHTS = re.compile(r".*\.(h5|msgpack|onnx|onnx_data|gguf|ot|tflite|npz|pb|mlmodel|distcp|pkl)")
_STANDARD_STEM = re.compile(rf"({'|'.join(frameworks.MODEL_STEMS)})(?=$|\.)")
_SIDE_FILE_BYTES = 256 << 20


def read(path: str, top: dict[str, File]) -> Checkpoint:
    members, form = Members(top), FolderForm(path, NAME)
    checkpoint = Checkpoint(form, {}, Extents(), configs=form.configs)
    if record := members.files.pop(manifest.NAME, None):
        checkpoint.record = storage.read_text(record)
    _refuse_dangling_components(members.files)
    entry_files = _sort_members(members.files, form)
    for component in sorted(entry_files, key=lambda component: component != "model"):
        entry_file = _choose_entry_file(entry_files[component], form)
        if _INDEX.fullmatch(posixpath.basename(entry_file)):
            _add_shards(checkpoint, form, component, entry_file, members.files | members.linked)
        else:
            _add_single_file(checkpoint, form, component, entry_file, members.files[entry_file])
    if not form.components:
        raise base.no_weights(path)
    if list(form.components) == ["model"]:
        form.components, checkpoint.trees = {"": form.components["model"]}, {"": checkpoint.trees["model"]}
    form.left_out = [
        f"{name} (a dangling link)" if members.files[name].is_dangling else name for name in form.left_out
    ]
    form.left_out += members.not_followed(
        {name for component in form.components.values() for name in component.files}
    )
    for name, file in form.side_files.items():
        if posixpath.basename(name) in CONFIGS:
            form.configs[name] = read_json(file)
            checkpoint.extents.add_file(file)
    return checkpoint


def _refuse_dangling_components(files: dict[str, File]) -> None:
    """A link that leads nowhere may have been a folder. It was a needed one if a marker file names it."""
    dangling = [name for name, file in files.items() if file.is_dangling]
    for marker in frameworks.MARKER_FILES & files.keys() if dangling else ():
        text = storage.read_text(files[marker])
        for name in dangling:
            if json.dumps(name) in text:
                raise FormatError(f"{files[name].path} is a dangling link, and {marker} lists it.")


def _sort_members(files: dict[str, File], form: FolderForm) -> dict[str, list[str]]:
    """Put into `form` all but the files that a loader would open first. Those are returned, by component."""
    entry_files: dict[str, list[str]] = {}
    for name, file in files.items():
        base_name = posixpath.basename(name)
        is_weights = SHARD.fullmatch(base_name) or _FOREIGN_WEIGHTS.fullmatch(base_name)
        if frameworks.OPTIMIZER_FILE.fullmatch(base_name):
            form.optimizer_files[name] = file
            if file.is_dangling:
                form.left_out.append(name)
        elif component := _component_name(name):
            entry_files.setdefault(component, []).append(name)
        elif is_weights or file.size > _SIDE_FILE_BYTES or (file.is_dangling and base_name not in CONFIGS):
            form.left_out.append(name)
        else:
            form.side_files[name] = file
    return entry_files


def _component_name(name: str) -> str | None:
    """`unet/diffusion_pytorch_model.fp16.safetensors` is the component `unet.fp16`."""
    folder, base_name = posixpath.split(name)
    if frameworks.SETTINGS_FILE.fullmatch(base_name):
        return None
    if index := _INDEX.fullmatch(base_name):
        stem = index[1] + (index[3] or "")
    elif (weights := _OWN_WEIGHTS.fullmatch(base_name)) and not SHARD.fullmatch(base_name):
        stem = weights[1]
    elif frameworks.WEIGHT_FILE.fullmatch(base_name):
        stem = posixpath.splitext(base_name)[0]
    else:
        return None
    if standard := _STANDARD_STEM.match(stem):
        adapter = ".adapter" if standard[1] == "adapter_model" and folder else ""
        return (folder or "model") + adapter + stem[standard.end() :]
    return posixpath.join(folder, stem.replace("pytorch_model_", "model_"))


def _choose_entry_file(names: list[str], form: FolderForm) -> str:
    """Like the loaders, prefer safetensors to the same weights in a .bin."""
    preferred = [name for name in names if ".safetensors" in name] or names
    if len(preferred) > 1:
        raise FormatError(
            f"{form.path} has both {' and '.join(preferred)}, and one may be stale. Remove that one."
        )
    form.left_out += [name for name in names if name not in preferred]
    return preferred[0]


def _add_single_file(checkpoint: Checkpoint, form: FolderForm, component: str, name: str, file: File) -> None:
    if not STANDARD_WEIGHTS.fullmatch(posixpath.basename(name)) and not base.detect_file(
        file, WEIGHT_FORMATS
    ):
        form.left_out.append(name)
        return
    single = base.read_file(file, WEIGHT_FORMATS, checkpoint.extents)
    if frameworks.is_optimizer_state(inert.as_dict(single.tree) or ()):
        form.optimizer_files[name] = file
    else:
        form.components[component] = Component({name: single.form}, None)
        checkpoint.trees[component] = single.tree


def _add_shards(
    checkpoint: Checkpoint, form: FolderForm, component: str, index_name: str, files: dict[str, File]
) -> None:
    fields = read_json(files[index_name])
    checkpoint.extents.add_file(files[index_name])
    with parsing(files[index_name].path):
        folder = posixpath.dirname(index_name)
        shard_of = {name: posixpath.join(folder, shard) for name, shard in fields["weight_map"].items()}
        names = paths.in_natural_order(set(shard_of.values()))
        if missing := [name for name in names if name not in files]:
            raise FormatError(f"{form.path} lacks {listing(missing)}, which {index_name} lists.")
        shards = {name: base.read_file(files[name], WEIGHT_FORMATS, checkpoint.extents) for name in names}
        tree = {
            name: value
            for shard in names
            for name, value in shards[shard].tree.items()
            if shard_of.get(name) == shard
        }
        if lost := shard_of.keys() - tree.keys():
            raise FormatError(f"{form.path}: {index_name} lists {min(lost)!r}, but its shard lacks it.")
    form.left_out = [name for name in form.left_out if name not in shards]
    forms = {name: shard.form for name, shard in shards.items()}
    form.components[component] = Component(forms, ShardIndex(index_name, fields, shard_of))
    checkpoint.trees[component] = tree
