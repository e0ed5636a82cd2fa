"""Find the members that are shards of one model, and put whole models in their place."""

import posixpath
import re
from dataclasses import replace

from distavg import frameworks
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.headers import parsing
from distavg.formats.members.form import Component, MembersForm
from distavg.formats.sharded import dtensors, offsets
from distavg.formats.sharded.joined import Joined, lacks_ranks

_RANK = re.compile(r"(?<![a-z])rank[-_]?(\d+)")
_WORLD_SIZE = re.compile(r"world_size[-_]?(\d+)")
_RANK_AND_WORLD = re.compile(r"[-_./]*((?<![a-z])rank|world_size)[-_]?\d+")


def is_of_a_later_rank(name: str) -> bool:
    return "rank" in name and any(map(int, _RANK.findall(name)))


def add_zero(
    checkpoint: Checkpoint, form: MembersForm, by_folder: dict[str, Joined], is_resuming: bool
) -> None:
    """A folder that is only DeepSpeed's tag gives its model no name."""
    parents = list(map(posixpath.dirname, by_folder))
    for (folder, joined), parent in zip(by_folder.items(), parents, strict=True):
        is_tag = frameworks.TAG_FOLDER.fullmatch(posixpath.basename(folder)) or any(
            posixpath.join(parent, name) in checkpoint.files for name in frameworks.TAG_FILES
        )
        above = parent if is_tag and parents.count(parent) == 1 else folder
        _add_zero(checkpoint, form, folder, above, joined, is_resuming)


def _add_zero(
    checkpoint: Checkpoint, form: MembersForm, folder: str, above: str, joined: Joined, is_resuming: bool
) -> None:
    """A trainer may have saved the model once more, whole, beside the folder of DeepSpeed's files."""
    name = above or "model"
    if name not in form.components:
        form.components[name] = Component({}, joined=joined, new_folder=above)
        is_alone = not folder and not joined.is_only_for_resuming  # Then it is like its model's file.
        checkpoint.trees[name] = {"module": joined.tree} if is_alone else joined.tree
    elif checkpoint.trees[name].keys() <= joined.tree.keys():
        form.components[name] = replace(form.components[name], joined=joined, copy=checkpoint.trees[name])
        checkpoint.trees[name] = joined.tree
    elif is_resuming:  # As an adapter is, what lies beside it is another model.
        form.components[f"{name}.module"] = Component({}, joined=joined)
        checkpoint.trees[f"{name}.module"] = joined.tree
    else:
        form.optimizer_files |= {member: checkpoint.files[member] for member in joined.files}


def join_files(checkpoint: Checkpoint, form: MembersForm, singles: dict[str, Checkpoint]) -> None:
    """`singles` has the components that are one file each."""
    by_folder: dict[str, list[str]] = {}
    by_model: dict[str, list[str]] = {}
    for name, single in singles.items():
        if offsets.is_shard(single):
            by_folder.setdefault(posixpath.dirname(name), []).append(name)
        elif _RANK.search(name):
            by_model.setdefault(_RANK_AND_WORLD.sub("", name), []).append(name)
    for folder, names in by_folder.items():
        *lacking, checkpoint.may_lack = offsets.absent_ranks(names)
        if lacking:
            raise lacks_ranks(checkpoint.path, lacking)
        joined = offsets.join(checkpoint.path, [singles[name] for name in names])
        _replace(checkpoint, form, names, folder or "model", Component({}, joined=joined, new_folder=folder))
    for model, names in by_model.items():
        members = {next(iter(form.components[name].files)): singles[name].tree for name in names}
        with parsing(checkpoint.path):
            world = dtensors.world_size(singles[names[0]].tree)
            _check_ranks(checkpoint.path, list(members), world)
            if world:
                folder, stem = posixpath.split(model)
                component = Component({}, joined=dtensors.join(checkpoint.path, members), new_folder=folder)
                is_folders_own = stem in ("model", "")
                _replace(checkpoint, form, names, (folder or "model") if is_folders_own else model, component)


def check_optimizer_ranks(form: MembersForm) -> None:
    by_kind: dict[str, list[str]] = {}
    for name in filter(_RANK.search, form.optimizer_files):
        by_kind.setdefault(_RANK.sub("", name), []).append(name)
    for names in by_kind.values():
        _check_ranks(form.path, names, world=0)


def _replace(
    checkpoint: Checkpoint, form: MembersForm, shards: list[str], name: str, whole: Component
) -> None:
    assert whole.joined
    for shard in shards:
        del form.components[shard], checkpoint.trees[shard]
    name += ".shards" if name in form.components else ""
    form.components[name], checkpoint.trees[name] = whole, whole.joined.tree


def _check_ranks(path: str, names: list[str], world: int) -> None:
    """The ranks count from 0, as far as the files' tensors or their names say."""
    matches = [list(_RANK.finditer(name)) for name in names]
    if any(len(found) != 1 for found in matches) or len({_RANK.sub("", name) for name in names}) > 1:
        return
    ranks = {int(match[1]) for (match,) in matches}
    stated = _WORLD_SIZE.search(names[0])
    if not (world or stated or min(ranks) < 2 or frameworks.RANK_IN_PATH.search(names[0])):
        return  # Those may be the ranks of LoRAs.
    (example,) = matches[0]
    count = max(world, int(stated[1]) if stated else 0, max(ranks) + 1)
    lacking = [f"{rank:0{len(example[1])}}" for rank in range(min(count, 1 << 20)) if rank not in ranks]
    if lacking:
        raise lacks_ranks(
            path, [names[0][: example.start(1)] + rank + names[0][example.end(1) :] for rank in lacking]
        )
