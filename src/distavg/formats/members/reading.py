"""Read the headers of a checkpoint's members."""

import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from distavg import frameworks, storage
from distavg.errors import FormatError, listing
from distavg.formats import base, dcp
from distavg.formats.blocks import Tensor
from distavg.formats.checkpoint import Checkpoint, Extents, Need
from distavg.formats.dcp.reading import read as read_dcp
from distavg.formats.headers import parsing, read_json
from distavg.formats.members import shards, sorting
from distavg.formats.members.form import (
    DCP_FOLDER,
    FOLDER,
    HUGGING_FACE,
    SHARD,
    WEIGHT_FORMATS,
    Component,
    MembersForm,
    ShardIndex,
    is_entry_file,
)
from distavg.formats.members.listing import CONFIGS, Members
from distavg.formats.sharded import zero
from distavg.formats.sharded.joined import Joined
from distavg.storage import File, manifest, paths


@dataclass(eq=False)
class MembersCheckpoint(Checkpoint):
    form: MembersForm
    lazy: list[Checkpoint] = field(default_factory=list)  # Its DCP folders, which read more on demand.

    def locate(self, tensors: Iterable[Tensor]) -> None:
        wanted = list(tensors) if self.lazy else []
        for member in self.lazy:
            member.locate(wanted)

    def unpack(self, value: Any) -> Any:
        for member in self.lazy:
            value = member.unpack(value)
        return value

    def set_aside(self, trees: dict[str, bool]) -> None:
        for name, is_optimizers in trees.items():
            tree = self.trees.pop(name)
            if not is_optimizers:
                self.envelopes.append(tree)
            if name in frameworks.ENVELOPE_MEMBERS and self.lazy and isinstance(tree, dict):
                self.form.envelope = tree
            place = self.form.optimizer_files if is_optimizers else self.form.side_files
            place |= {
                member: self.files[member] for member in self.form.components.pop(name).members(self.files)
            }
        self.name_trees()

    def name_trees(self) -> None:
        """A lone model needs no name, so its checkpoint matches a plain file of that model."""
        self.models = tuple(self.trees)
        if len(self.models) != 1:
            return
        (component,) = self.form.components.values()
        if self.models == ("model",) or not component.is_hugging_face:
            self.form.components, self.trees = {"": component}, {"": self.tree}
            self.form.metadata = next((form.metadata for form in component.files.values()), None)


def read_folder(path: str, top: dict[str, File], need: Need, may_be_empty: bool = False) -> Checkpoint:
    members = Members(top)
    _refuse_dangling_components(members.files)
    is_hugging_face = any(is_entry_file(posixpath.basename(name)) for name in members.files)
    kind = DCP_FOLDER if any(map(dcp.is_metadata, top)) else HUGGING_FACE if is_hugging_face else FOLDER
    form = MembersForm(path, kind, skipped=members.skipped)
    checkpoint = read(form, members.files, Extents(), need, members.linked)
    if not form.components and may_be_empty and "config.json" in form.configs:
        form.format, form.components, checkpoint.trees = HUGGING_FACE, {"": Component({})}, {"": {}}
    if not form.components and not checkpoint.is_partial:
        raise base.no_weights(path)
    form.left_out |= members.not_followed(
        {name for component in form.components.values() for name in component.files}
    )
    return checkpoint


def read(
    form: MembersForm,
    files: dict[str, File],
    extents: Extents,
    need: Need,
    linked: dict[str, File] | None = None,
) -> Checkpoint:
    """`linked` files are read only if an index lists them."""
    checkpoint = MembersCheckpoint(form, {}, extents, configs=form.configs, files=files)
    if record := files.pop(manifest.NAME, None):
        checkpoint.record = storage.read_text(record)
    form.needs_every_member |= not frameworks.NEEDS_EVERY_MEMBER.isdisjoint(files)
    if need is Need.EVIDENCE:
        checkpoint.is_partial = any("rank" in name or SHARD.fullmatch(name) for name in files)
        partitioned = {}
        rest = {name: file for name, file in files.items() if not shards.is_of_a_later_rank(name)}
    else:
        partitioned = _join_zero(checkpoint)
        taken = {name for joined in partitioned.values() for name in joined.files}
        rest = {name: file for name, file in files.items() if name not in taken}
    singles = {}
    for component, entry in sorting.sort_members(rest, form, need).items():
        if isinstance(entry, ShardIndex):
            _add_shards(checkpoint, component, entry, files | (linked or {}))
        elif dcp.is_metadata(posixpath.basename(entry)):
            _add_dcp_folder(checkpoint, component, posixpath.dirname(entry))
        elif single := _add_single_file(checkpoint, component, entry):
            singles[component] = single
    if need is not Need.EVIDENCE:
        shards.join_files(checkpoint, form, singles)
    shards.add_zero(checkpoint, form, partitioned, need is Need.RESUMING)
    checkpoint.is_joined = bool(checkpoint.lazy) or any(model.joined for model in form.components.values())
    checkpoint.name_trees()
    for name, file in form.side_files.items():
        if posixpath.basename(name) in CONFIGS:
            form.configs[name] = read_json(file)
            checkpoint.extents.add_file(file)
    return checkpoint


def _join_zero(checkpoint: Checkpoint) -> dict[str, Joined]:
    """By the folder of its files."""

    def tree_of(name: str) -> Any:
        return base.read_file(checkpoint.files[name], WEIGHT_FORMATS, checkpoint.extents).tree

    folders = zero.folders_in(checkpoint.files)
    found = {folder: zero.join(checkpoint.path, names, tree_of) for folder, names in folders.items()}
    return {folder: joined for folder, joined in found.items() if joined}


def _refuse_dangling_components(files: dict[str, File]) -> None:
    """A link that leads nowhere may have been a folder. It was a needed one if a marker file names it."""
    dangling = [name for name, file in files.items() if file.is_dangling]
    for marker in frameworks.MARKER_FILES & files.keys() if dangling else ():
        text = storage.read_text(files[marker])
        for name in dangling:
            if json.dumps(name) in text:
                raise FormatError(f"{files[name].path} is a dangling link, and {marker} lists it.")


def _add_single_file(checkpoint: MembersCheckpoint, component: str, name: str) -> Checkpoint | None:
    file = checkpoint.files[name]
    try:
        single = base.read_file(file, WEIGHT_FORMATS, checkpoint.extents)
    except FormatError:
        is_meant = is_entry_file(posixpath.basename(name)) or base.detect_file(file, WEIGHT_FORMATS)
        if is_meant or not _is_plain_data(checkpoint, name):
            raise
        return None
    checkpoint.form.components[component] = Component({name: single.form})
    checkpoint.trees[component] = single.tree
    return single


def _is_plain_data(checkpoint: MembersCheckpoint, name: str) -> bool:
    """Set a member aside that is named like weights and is none, unless it stands in their place."""
    file, form = checkpoint.files[name], checkpoint.form
    head = bytes(next(storage.chunks(file), b"")[:1024])
    if head.startswith(base.LFS_POINTER) or not (head or form.needs_every_member):
        return False
    if b"\0" in head and not form.needs_every_member:
        form.left_out[name] = sorting.OTHER_WEIGHTS
    else:
        form.side_files[name] = file
    return True


def _add_dcp_folder(checkpoint: MembersCheckpoint, component: str, folder: str) -> None:
    inside = {
        posixpath.basename(name): file
        for name, file in checkpoint.files.items()
        if posixpath.dirname(name) == folder
    }
    member = read_dcp(
        paths.join(checkpoint.path, folder) if folder else checkpoint.path, inside, checkpoint.extents
    )
    checkpoint.lazy.append(member)
    checkpoint.form.components[component] = Component({folder: member.form})
    checkpoint.trees[component] = member.tree


def _add_shards(
    checkpoint: MembersCheckpoint, component: str, index: ShardIndex, files: dict[str, File]
) -> None:
    checkpoint.extents.add_file(files[index.name])
    with parsing(files[index.name].path):
        names = paths.in_natural_order(set(index.shard_of.values()))
        if missing := [name for name in names if name not in files]:
            raise FormatError(f"{checkpoint.path} lacks {listing(missing)}, which {index.name} lists.")
        loaded = {name: base.read_file(files[name], WEIGHT_FORMATS, checkpoint.extents) for name in names}
        tree = {
            name: value
            for shard in names
            for name, value in loaded[shard].tree.items()
            if index.shard_of.get(name) == shard
        }
        if lost := index.shard_of.keys() - tree.keys():
            raise FormatError(f"{checkpoint.path}: {index.name} lists {min(lost)!r}, but its shard lacks it.")
    checkpoint.form.components[component] = Component({name: loaded[name].form for name in names}, index)
    checkpoint.trees[component] = tree
