"""Hugging Face folders: components that are each one weight file or several shards, and side files."""

import json
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from natsort import natsorted

from distavg import storage
from distavg.errors import FormatError, InputError, listing
from distavg.formats import inert, safetensors, singlefile, torchfile
from distavg.formats.blocks import Checkpoint, Records
from distavg.formats.script import Contents, Hole, Script
from distavg.formats.window import parsing, read_json
from distavg.storage import File, manifest

STANDARD_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|diffusion_pytorch_model|pytorch_lora_weights)"
    r"(\.([a-z_]+|[a-z]{2}\d\d?))?\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
)
SHARD = re.compile(r".*-\d{5}-of-\d{5}(\.\w+)+")
RESUME_STATE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|scaler|sampler|dl|rng|random)(_states?(_dict)?)?(_\d+)?"
    r"\.(pt|pth|bin|pkl|safetensors)"
)
_INDEX = re.compile(r"(.+)\.(safetensors|bin)\.index(\.\w+)?\.json")
_OWN_WEIGHTS = re.compile(r"(.+)\.(safetensors|bin|pt|pth|pth\.tar|ckpt)|(custom_checkpoint_\d+)\.pkl")
_FOREIGN_WEIGHTS = re.compile(r".*\.(h5|msgpack|onnx|onnx_data|gguf|ot|tflite|npz|pb|mlmodel|distcp|pkl)")
_STANDARD_STEM = re.compile(r"(model|pytorch_model|adapter_model|diffusion_pytorch_model)(?=$|\.)")
_CONFIGS = ("config.json", "adapter_config.json")
_SIDE_FILE_BYTES = 256 << 20


@dataclass
class Component:
    """One model of a folder. `files` maps each weight file's name in the folder to what it holds."""

    files: dict[str, Checkpoint]
    tree: Any
    index: tuple[str, dict[str, Any]] | None

    @property
    def folder(self) -> str:
        return posixpath.dirname(next(iter(self.files)))


@dataclass(eq=False)
class Folder(Checkpoint):
    components: dict[str, Component] = field(default_factory=dict)
    side_files: dict[str, File] = field(default_factory=dict)
    resume_files: dict[str, File] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def roots(self) -> dict[str, Any]:
        return {name: component.tree for name, component in self.components.items()}


@dataclass
class _Listing:
    """By name in the folder. What lies behind a link to a folder may be anything, and is kept apart."""

    files: dict[str, File] = field(default_factory=dict)
    linked: dict[str, File] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)

    def add(self, path: str, prefix: str = "", depth: int = 2) -> None:
        for name, file in natsorted(storage.children(path).items()):
            if name.startswith(".") or file.is_stream:
                continue
            if not file.is_folder:
                self.files[prefix + name] = file
            elif not depth or re.fullmatch(r"(global_step|optimizer_|checkpoint-)\d+|runs|wandb", name):
                continue
            elif storage.is_link(file.path):
                self._add_linked(prefix + name, file)
            else:
                self.add(file.path, f"{prefix}{name}/", depth - 1)

    def _add_linked(self, link: str, folder: File) -> None:
        """A model there is a component, with its config. Shards there count if an index lists them."""
        try:
            inside = {
                name: file for name, file in storage.children(folder.path).items() if not file.is_folder
            }
        except InputError:
            inside = {}
        has_model = any(map(STANDARD_WEIGHTS.fullmatch, inside))
        for name, file in natsorted(inside.items()):
            is_model = has_model and (name in _CONFIGS or STANDARD_WEIGHTS.fullmatch(name))
            (self.files if is_model else self.linked)[f"{link}/{name}"] = file
        self.links.append(link)


def read(path: str) -> Folder:
    listed = _Listing()
    listed.add(path)
    files = listed.files
    folder = Folder(path, "Hugging Face folder", None, Records())
    if record := files.pop(manifest.NAME, None):
        folder.record = storage.read_text(record)
    entries: dict[str, list[str]] = {}
    for name, file in files.items():
        base = posixpath.basename(name)
        if RESUME_STATE.fullmatch(base):
            folder.resume_files[name] = file
            if file.is_dangling:
                folder.left_out.append(name)
        elif component := _component_name(name):
            entries.setdefault(component, []).append(name)
        elif (
            (file.is_dangling and base not in _CONFIGS)
            or SHARD.fullmatch(base)
            or _FOREIGN_WEIGHTS.fullmatch(base)
            or file.size > _SIDE_FILE_BYTES
        ):
            folder.left_out.append(name)
        else:
            folder.side_files[name] = file
    for component, names in sorted(entries.items(), key=lambda item: item[0] != "model"):
        _add_component(folder, component, _choose_entry(folder, names), files | listed.linked)
    if not folder.components:
        raise no_weights(path)
    folder.left_out = [
        f"{name} (a dangling link)" if files[name].is_dangling else name for name in folder.left_out
    ]
    folder.left_out += _not_followed(listed, folder)
    if list(folder.components) == ["model"]:
        folder.components = {"": folder.components["model"]}
    roots = folder.roots()
    folder.tree = next(iter(roots.values())) if len(roots) == 1 else roots
    for name, file in folder.side_files.items():
        if posixpath.basename(name) in _CONFIGS:
            folder.configs[name] = read_json(file)
            folder.records.add_file(file)
    return folder


def _not_followed(listed: _Listing, folder: Folder) -> list[str]:
    used = {name for component in folder.components.values() for name in component.files}
    followed = {posixpath.dirname(name) for name in used}
    passed = [name for name in listed.linked if name not in used and posixpath.dirname(name) in followed]
    return [f"{name} (in a linked folder)" for name in passed] + [
        f"{link} (a link to a folder)" for link in listed.links if link not in followed
    ]


def no_weights(path: str) -> FormatError:
    return FormatError(f"{path} holds no model weights. Is it still being written?")


def _component_name(name: str) -> str | None:
    """`unet/diffusion_pytorch_model.fp16.safetensors` is the component `unet.fp16`."""
    folder, base = posixpath.split(name)
    if index := _INDEX.fullmatch(base):
        stem = index[1] + (index[3] or "")
    elif (weights := _OWN_WEIGHTS.fullmatch(base)) and not SHARD.fullmatch(base):
        stem = weights[1] or weights[3]
    else:
        return None
    if stem == "training_args":
        return None
    if standard := _STANDARD_STEM.match(stem):
        adapter = ".adapter" if standard[1] == "adapter_model" and folder else ""
        return (folder or "model") + adapter + stem[standard.end() :]
    return posixpath.join(folder, stem.replace("pytorch_model_", "model_"))


def _choose_entry(folder: Folder, names: list[str]) -> str:
    """Like the loaders, prefer safetensors to the same weights in a .bin."""
    preferred = [name for name in names if ".safetensors" in name] or names
    if len(preferred) > 1:
        raise FormatError(
            f"{folder.path} has both {' and '.join(preferred)}, and one may be stale. Remove that one."
        )
    folder.left_out += [name for name in names if name not in preferred]
    return preferred[0]


def _add_component(folder: Folder, component: str, entry: str, files: dict[str, File]) -> None:
    if not _INDEX.fullmatch(posixpath.basename(entry)):
        if not STANDARD_WEIGHTS.fullmatch(posixpath.basename(entry)) and not singlefile.is_checkpoint(
            files[entry]
        ):
            folder.left_out.append(entry)
            return
        single = singlefile.read(files[entry], folder.records)
        if "param_groups" in (inert.as_dict(single.tree) or ()):
            folder.resume_files[entry] = files[entry]
        else:
            folder.components[component] = Component({entry: single}, single.tree, None)
        return
    index = read_json(files[entry])
    folder.records.add_file(files[entry])
    with parsing(files[entry].path):
        homes = {key: posixpath.join(posixpath.dirname(entry), to) for key, to in index["weight_map"].items()}
        names = natsorted(set(homes.values()))
        if missing := [name for name in names if name not in files]:
            raise FormatError(f"{folder.path} lacks {listing(missing)}, which {entry} lists.")
        shards = {name: singlefile.read(files[name], folder.records) for name in names}
        tree = {
            key: value for name in names for key, value in shards[name].tree.items() if homes.get(key) == name
        }
        if lost := homes.keys() - tree.keys():
            raise FormatError(f"{folder.path}: {entry} lists {min(lost)!r}, but its shard lacks it.")
    folder.left_out = [name for name in folder.left_out if name not in shards]
    folder.components[component] = Component(shards, tree, (entry, index))


def scripts(folder: Folder, contents: Contents) -> dict[str, Script]:
    """The reference's files again. What a loader looks for comes last, for stores that cannot rename."""
    components, root = folder.components, ""
    if contents.only is not None:
        names = [
            name for name in components if name in ("", contents.only) or contents.only.startswith(name + ".")
        ]
        chosen = components[max(names, key=len)]
        components, root = {"": Component(chosen.files, contents.tree, chosen.index)}, chosen.folder
    hidden = [name for name, file in folder.side_files.items() if _hides_weights(name, file)]
    side_files = {name: file for name, file in folder.side_files.items() if name not in hidden}
    side_files = side_files | (folder.resume_files if contents.keep_optimizer else {})
    if contents.only is not None:
        others = {component.folder for component in folder.components.values()} - {root}
        side_files = {
            name: file
            for name, file in side_files.items()
            if posixpath.dirname(name) not in others and name.startswith(root and root + "/")
        }
    files: dict[str, Script] = {name: _side_file(folder, name, contents) for name in side_files}
    entries: dict[str, Script] = {}
    for component in components.values():
        weights = _weights(component, contents)
        if component.index:
            files |= weights
            entries[component.index[0]] = _index(component, weights)
        else:
            entries |= weights
    if left_out := folder.left_out + hidden:
        contents.notices.append(f"Neither averaged nor copied from {folder.path}: {listing(left_out, 20)}.")
    files |= entries
    return {name[len(root) :].lstrip("/"): s for name, s in files.items()}


def _hides_weights(name: str, file: File) -> bool:
    return not name.endswith(("training_args.bin", ".json")) and singlefile.is_checkpoint(file)


def _side_file(folder: Folder, name: str, contents: Contents) -> Script:
    config = folder.configs.get(name)
    if (
        contents.dtype
        and isinstance(config, dict)
        and config != (cast := _with_dtype(config, contents.dtype))
    ):
        return [json.dumps(cast, indent=2).encode() + b"\n"]
    return [folder.side_files.get(name) or folder.resume_files[name]]


def _with_dtype(config: Any, dtype: str) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: dtype if key in ("dtype", "torch_dtype") and value else _with_dtype(value, dtype)
        for key, value in config.items()
    }


def _shard_trees(component: Component) -> dict[str, Any]:
    if not component.index:
        return dict.fromkeys(component.files, component.tree)
    homes = {key: name for name, shard in component.files.items() for key in shard.tree}
    trees: dict[str, Any] = {name: {} for name in component.files}
    for key, value in component.tree.items():
        trees[homes.get(key) or next(reversed(trees))][key] = value
    return trees


def _weights(component: Component, contents: Contents) -> dict[str, Script]:
    return {
        name: safetensors.script(tree, contents, component.files[name].metadata, None)
        if component.files[name].format == "safetensors"
        else torchfile.script(tree, contents.slot, None, contents.pickles)
        for name, tree in _shard_trees(component).items()
    }


def _index(component: Component, weights: dict[str, Script]) -> Script:
    assert component.index
    index = component.index[1]
    homes = {key: posixpath.basename(name) for name, tree in _shard_trees(component).items() for key in tree}
    total = sum(item.size for script in weights.values() for item in script if isinstance(item, Hole))
    index = index | {"metadata": (index.get("metadata") or {}) | {"total_size": total}, "weight_map": homes}
    return [json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"]
