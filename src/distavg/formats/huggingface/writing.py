"""Lay an output out as the reference's folder. What a loader looks for comes last, as a store needs."""

import json
import posixpath
from typing import Any

from distavg import frameworks
from distavg.errors import listing
from distavg.formats import base, safetensors, torch_save
from distavg.formats.checkpoint import Form
from distavg.formats.contents import Contents
from distavg.formats.huggingface.form import WEIGHT_FORMATS, Component, FolderForm, ShardIndex
from distavg.formats.layout import FileLayout, Hole, Layout, RecordText
from distavg.storage import File


def lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    form = contents.form
    assert isinstance(form, FolderForm)
    hidden_weights = [name for name, file in form.side_files.items() if _hides_weights(name, file)]
    copied = {name: file for name, file in form.side_files.items() if name not in hidden_weights}
    if contents.keep_optimizer:
        copied |= form.optimizer_files
    if contents.only is None:
        root, models = "", [(component, contents.trees[name]) for name, component in form.components.items()]
    else:
        component = _component_of(contents.only, form)
        root, models = component.folder, [(component, contents.tree)]
        copied = _belonging_to(root, copied, form)

    layout = Layout({name: _side_file(name, file, form, contents.dtype) for name, file in copied.items()})
    entry_files: dict[str, FileLayout] = {}
    for component, tree in models:
        trees = _by_file(tree, component)
        weights = {
            name: _weight_file(trees[name], like, contents, layout) for name, like in component.files.items()
        }
        if component.index:
            layout.files |= weights
            entry_files[component.index.name] = _index_file(component.index, trees, weights)
        else:
            entry_files |= weights
    layout.files = {
        name[len(root) :].lstrip("/"): items for name, items in (layout.files | entry_files).items()
    }
    if left_out := form.left_out + hidden_weights:
        layout.notices.append(f"Neither averaged nor copied from {form.path}: {listing(left_out, 20)}.")
    return layout


def _hides_weights(name: str, file: File) -> bool:
    if name.endswith(".json") or frameworks.SETTINGS_FILE.fullmatch(posixpath.basename(name)):
        return False
    return base.detect_file(file, WEIGHT_FORMATS) is not None


def _component_of(section: str, form: FolderForm) -> Component:
    names = [name for name in form.components if name in ("", section) or section.startswith(name + ".")]
    return form.components[max(names, key=len)]


def _belonging_to(root: str, files: dict[str, File], form: FolderForm) -> dict[str, File]:
    """The files under one component's folder, but for those of other components inside it."""
    others = {component.folder for component in form.components.values()} - {root}
    prefix = f"{root}/" if root else ""
    return {
        name: file
        for name, file in files.items()
        if name.startswith(prefix) and posixpath.dirname(name) not in others
    }


def _side_file(name: str, file: File, form: FolderForm, dtype: str | None) -> FileLayout:
    config = form.configs.get(name)
    if dtype and config != (cast := _with_dtype(config, dtype)):
        return [json.dumps(cast, indent=2).encode() + b"\n"]
    return [file]


def _with_dtype(config: Any, dtype: str) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: dtype if key in frameworks.DTYPE_SETTINGS and value else _with_dtype(value, dtype)
        for key, value in config.items()
    }


def _by_file(tree: Any, component: Component) -> dict[str, Any]:
    """A tensor that the reference does not have goes into the last shard."""
    if not component.index:
        return dict.fromkeys(component.files, tree)
    trees: dict[str, Any] = {name: {} for name in component.files}
    last = next(reversed(trees))
    for name, value in tree.items():
        trees[component.index.shard_of.get(name, last)][name] = value
    return trees


def _weight_file(tree: Any, like: Form, contents: Contents, layout: Layout) -> FileLayout:
    if like.format != safetensors.FORMAT.name:
        return torch_save.file_layout(tree, contents.slot)
    layout.notices += safetensors.notices_for(tree)
    return safetensors.file_layout(tree, contents, like.metadata)


def _index_file(index: ShardIndex, trees: dict[str, Any], weights: dict[str, FileLayout]) -> FileLayout:
    weight_map = {name: posixpath.basename(shard) for shard, tree in trees.items() for name in tree}
    total = sum(item.size for items in weights.values() for item in items if isinstance(item, Hole))
    stated = index.fields.get("metadata")
    metadata = (stated if isinstance(stated, dict) else {}) | {"total_size": total}
    fields = index.fields | {"metadata": metadata, "weight_map": weight_map}
    return [json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"]
