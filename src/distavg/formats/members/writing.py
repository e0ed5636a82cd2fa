"""Lay an output out as the reference's members. What a loader looks for comes last, as a store needs."""

import json
import posixpath
from typing import Any

from distavg import frameworks
from distavg.errors import listing
from distavg.formats import base, dcp, safetensors, torch_save
from distavg.formats.checkpoint import Form
from distavg.formats.contents import Contents
from distavg.formats.layout import FileLayout, Hole, Layout, RecordText
from distavg.formats.members.form import WEIGHT_FILE, WEIGHT_FORMATS, Component, MembersForm, ShardIndex
from distavg.formats.members.sorting import OTHER_WEIGHTS
from distavg.report import EntrySummary
from distavg.storage import File, paths


def lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    form = contents.form
    assert isinstance(form, MembersForm)
    hidden_weights = [name for name, file in form.side_files.items() if _hides_weights(name, file, form)]
    copied = {name: file for name, file in form.side_files.items() if name not in hidden_weights}
    if contents.keep_optimizer or form.needs_every_member:
        copied |= form.optimizer_files
    if contents.only is None:
        root, models = "", [(component, contents.trees[name]) for name, component in form.components.items()]
    else:
        component = form.component_of(contents.only)
        root, models = component.folder, [(component, contents.tree)]
        copied = _belonging_to(root, copied, form)

    layout = Layout({name: _side_file(name, file, form, contents.dtype) for name, file in copied.items()})
    entry_files: dict[str, FileLayout] = {}
    for component, tree in models:
        entry_files |= _add_component(layout, component, tree, contents)
    layout.files = {
        name[len(root) :].lstrip("/"): items for name, items in (layout.files | entry_files).items()
    }
    left_out = form.left_out | dict.fromkeys(hidden_weights, OTHER_WEIGHTS)
    if left_out:
        names = listing((f"{name} ({reason})" for name, reason in left_out.items()), 20)
        layout.notices.append(f"Neither averaged nor copied from {form.path}: {names}.")
    layout.notices += filter(
        None, (hint(layout.files, paths.name(path)) for hint in frameworks.LOADING_HINTS)
    )
    layout.members = account_for(form, copied, left_out)
    return layout


def account_for(form: MembersForm, copied: dict[str, File], left_out: dict[str, str]) -> list[EntrySummary]:
    """What happens to each member that holds no model."""
    reasons = dict.fromkeys(form.side_files, "") | dict.fromkeys(form.optimizer_files, "for resuming")
    return [EntrySummary(name, "copied", 0, file.size) for name, file in copied.items()] + [
        EntrySummary(name, "left out", 0, 0, reason)
        for name, reason in (reasons | form.skipped | left_out).items()
        if name not in copied
    ]


def _add_component(
    layout: Layout, component: Component, tree: Any, contents: Contents
) -> dict[str, FileLayout]:
    """Add its data to the layout, and return the file that a loader opens first."""
    first, like = next(iter(component.files.items()))
    if like.format == dcp.FORMAT.name:
        files = {
            posixpath.join(first, name): items
            for name, items in dcp.file_layouts(tree, like, contents).items()
        }
        entry_file = dict([files.popitem()])
        layout.files |= files
        return entry_file
    trees = _by_file(tree, component)
    weights = {
        name: _weight_file(trees[name], like, contents, layout) for name, like in component.files.items()
    }
    if not component.index:
        return weights
    layout.files |= weights
    return {component.index.name: _index_file(component.index, trees, weights)}


def _hides_weights(name: str, file: File, form: MembersForm) -> bool:
    """Whether it is a weight file under a name that none has. The others were read, and hold no model."""
    base_name = posixpath.basename(name)
    if form.needs_every_member or name.endswith(".json") or WEIGHT_FILE.fullmatch(base_name):
        return False
    return base.detect_file(file, WEIGHT_FORMATS) is not None


def _belonging_to(root: str, files: dict[str, File], form: MembersForm) -> dict[str, File]:
    """The files under one component's folder, but for those of other components inside it."""
    others = {component.folder for component in form.components.values()} - {root}
    prefix = f"{root}/" if root else ""
    return {
        name: file
        for name, file in files.items()
        if name.startswith(prefix) and posixpath.dirname(name) not in others
    }


def _side_file(name: str, file: File, form: MembersForm, dtype: str | None) -> FileLayout:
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
    folder = posixpath.dirname(index.name) or "."
    weight_map = {name: posixpath.relpath(shard, folder) for shard, tree in trees.items() for name in tree}
    total = sum(item.size for items in weights.values() for item in items if isinstance(item, Hole))
    stated = index.fields.get("metadata")
    metadata = (stated if isinstance(stated, dict) else {}) | {"total_size": total}
    fields = index.fields | {"metadata": metadata, "weight_map": weight_map}
    return [json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"]
