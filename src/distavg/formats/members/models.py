"""Lay one model of a folder out: as the reference's files, as its ranks' shards, or as new safetensors."""

import copy
import json
import posixpath
from dataclasses import replace
from typing import Any

from distavg.errors import OutputError
from distavg.formats import dcp, inert, safetensors, torch_save
from distavg.formats.blocks import Tensor
from distavg.formats.checkpoint import Form
from distavg.formats.contents import Contents, Slot
from distavg.formats.dcp.writing import file_layouts
from distavg.formats.layout import FileLayout, Hole, Layout
from distavg.formats.members.form import Component, ShardIndex
from distavg.formats.sharded.joined import Joined, RankFile, View

Files = dict[str, FileLayout]


def add_model(layout: Layout, component: Component, tree: Any, contents: Contents) -> Files:
    """Add its data to the layout, and return the files that a loader opens first."""
    joined = component.joined
    is_mirrored = bool(joined and joined.files and contents.only is None)
    if joined and joined.is_only_for_resuming and not contents.keep_optimizer:
        is_mirrored = False
    if joined and is_mirrored:
        layout.files |= _rank_files(joined, tree, contents)
    if component.copy is not None:
        slots = {own: _slot(own, View(tree[name]), "", contents) for name, own in component.copy.items()}
        return _like_reference(
            layout, component, component.copy, replace(contents, slots=contents.slots | slots)
        )
    if component.files:
        return _like_reference(layout, component, tree, contents)
    return {} if is_mirrored else _new_files(layout, component.folder, tree, contents)


def _slot(own: Tensor, view: View, file: str, contents: Contents) -> Slot:
    return contents.slot(view.whole).part(view.box, file).cast(contents.dtype or own.stored.dtype)


def _rank_files(joined: Joined, tree: Any, contents: Contents) -> Files:
    files = {
        name: file for name, file in joined.files.items() if contents.keep_optimizer or not file.is_optimizers
    }
    whole_model = "Write the whole model, with --like or to a .safetensors file."
    if contents.dtype and any(file.follows_tree for file in files.values()):
        raise OutputError(f"--dtype cannot cast the ranks' DTensors. {whole_model}")
    if contents.has_base:
        raise OutputError(f"The ranks' files have no place for the tensors of --base. {whole_model}")
    averaged = {inert.as_tensor(value) for values in contents.sections.values() for value in values.values()}
    return {name: _rank_file(name, file, tree, averaged, contents) for name, file in files.items()}


def _rank_file(
    name: str, file: RankFile, tree: Any, averaged: set[Tensor | None], contents: Contents
) -> FileLayout:
    """Its own tensors that are no part of a section, such as moments, stay as they are."""
    slots = {
        own: _slot(own, view, name, contents) for own, view in file.shards.items() if view.whole in averaged
    }
    uncast = replace(contents, dtype=None)
    composites: dict[Tensor, list[Slot | bytes]] = {
        own: [bytes(part) if isinstance(part, int) else _slot(own, part, name, uncast) for part in parts]
        for own, parts in file.flat.items()
    }
    own_tree = _pruned(file.tree, tree) if file.follows_tree else file.tree
    return torch_save.file_layout(own_tree, replace(contents, slots=slots, composites=composites))


def _pruned(own: Any, whole: Any) -> Any:
    """A rank's tree without what planning has taken out of the whole model's, as an optimizer."""
    if isinstance(own, list) and isinstance(whole, list) and len(own) == len(whole):
        return [
            None if kept is None else _pruned(value, kept) for value, kept in zip(own, whole, strict=True)
        ]
    if not (isinstance(own, dict) and isinstance(whole, dict)) or inert.is_flat(own):
        return own
    result = copy.copy(own)
    for key, value in own.items():
        if key in whole:
            result[key] = _pruned(value, whole[key])
        else:
            del result[key]
    return result


def _like_reference(layout: Layout, component: Component, tree: Any, contents: Contents) -> Files:
    first, like = next(iter(component.files.items()))
    if like.format == dcp.NAME:
        files = {
            posixpath.join(first, name): items for name, items in file_layouts(tree, like, contents).items()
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


def _new_files(layout: Layout, folder: str, tree: dict[str, Any], contents: Contents) -> Files:
    """As transformers saves a model: shards are filled in turn, and a larger tensor has one of its own."""
    shards: list[list[str]] = [[]]
    used = 0
    for name, value in tree.items():
        size = contents.slot(tensor).size if (tensor := inert.as_tensor(value)) else 0
        if shards[-1] and used + size > contents.max_shard_size:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    stem, like = posixpath.join(folder, "model"), Form("", safetensors.FORMAT.name)
    if len(shards) == 1:
        return _like_reference(layout, Component({f"{stem}.safetensors": like}), tree, contents)
    files = [f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    shard_of = {name: file for file, names in zip(files, shards, strict=True) for name in names}
    index = ShardIndex(f"{stem}.safetensors.index.json", {}, shard_of)
    return _like_reference(layout, Component(dict.fromkeys(files, like), index), tree, contents)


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
        return torch_save.file_layout(tree, contents)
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
