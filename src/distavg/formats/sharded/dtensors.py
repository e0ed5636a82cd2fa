"""State dicts of DTensors, as FSDP2 gives them, that each rank saved to a file of its own."""

import copy
import math
from typing import Any, NamedTuple

from distavg.errors import FormatError
from distavg.formats import boxes, inert
from distavg.formats.blocks import Shape, Tensor, checked_shape
from distavg.formats.boxes import Box
from distavg.formats.inert import FROM_TYPE, Node, Path
from distavg.formats.sharded.joined import Joined, RankFile, View


class _Shard(NamedTuple):
    local: Tensor
    shape: Shape  # Of the whole.
    places: tuple[tuple[int, ...], ...]  # For each axis, this rank's coordinates among those that divide it.


def _state(value: Any) -> dict[str, Any] | None:
    """The attributes, if it is a DTensor."""
    if type(value) is not Node or value.name != FROM_TYPE or getattr(value.args[1], "name", "") != "DTensor":
        return None
    state = value.args[2]
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)


def _mesh(state: dict[str, Any]) -> dict[str, Any]:
    return dict(state["_spec"].attributes["mesh"].attributes)


def world_size(tree: Any) -> int:
    """How many ranks its first DTensor is spread over. 0, if it has none."""
    for _, value in _leaves(tree, ()):
        if state := _state(value):
            mesh = _mesh(state)
            ranks = mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list")
            return len(ranks) if ranks else math.prod(mesh["mesh"].stored.shape)
    return 0


def _leaves(tree: Any, path: Path) -> list[tuple[Path, Any]]:
    if not isinstance(tree, dict | list):
        return [(path, tree)]
    if inert.is_flat(tree):
        return []
    return [leaf for key, child in inert.children(tree) for leaf in _leaves(child, (*path, key))]


def _shard(value: Node, state: dict[str, Any], what: str) -> _Shard:
    shape = value.args[0].args[2]
    shape = checked_shape(shape.args[0] if type(shape) is Node else shape)
    placements, coordinates = state["_spec"].attributes["placements"], _mesh(state)["_coordinate_on_dim"]
    places: list[list[int]] = [[] for _ in shape]
    # A strided shard divides what the mesh's later axes have divided, as FSDP's does with TP.
    for placement, coordinate in sorted(
        zip(placements, coordinates, strict=True), key=lambda pair: pair[0].name != "Shard"
    ):
        if placement.name in ("Shard", "_StridedShard"):
            places[placement.attributes["dim"]].append(coordinate)
        elif placement.name != "Replicate":
            raise FormatError(
                f"{what} is a {placement.name} DTensor, whose shards are no parts of the tensor."
            )
    is_strided = [placement.name == "_StridedShard" for placement in placements]
    if any(is_strided) and not any(len(place) > 1 for place in places):
        raise FormatError(f"{what} has shards that interleave. Save it with torch.distributed.checkpoint.")
    return _Shard(state["_local_tensor"], shape, tuple(map(tuple, places)))


def _boxes(shards: list[_Shard]) -> list[Box]:
    """Along each axis, the shards follow each other in the order of their coordinates."""
    starts: list[dict[tuple[int, ...], int]] = []
    for axis in range(len(shards[0].shape)):
        sizes = {shard.places[axis]: shard.local.stored.shape[axis] for shard in shards}
        starts.append({})
        position = 0
        for place in sorted(sizes):
            starts[axis][place], position = position, position + sizes[place]
    return [
        Box(tuple(starts[axis][place] for axis, place in enumerate(shard.places)), shard.local.stored.shape)
        for shard in shards
    ]


def join(path: str, trees: dict[str, Any]) -> Joined:
    """`trees` has each rank's, by its file's name. What is no DTensor is the first rank's."""
    files = {name: RankFile(tree, follows_tree=True) for name, tree in trees.items()}
    found: dict[Path, list[tuple[RankFile, Any]]] = {}
    for file in files.values():
        for at, value in _leaves(file.tree, ()):
            found.setdefault(at, []).append((file, value))
    wholes: dict[Path, Tensor] = {}
    for at, holders in found.items():
        if _state(holders[0][1]):
            wholes[at] = _whole(holders, f"{path}: {inert.dotted(at)!r}")
        elif first := inert.as_tensor(holders[0][1]):
            for file, value in holders:
                if (own := inert.as_tensor(value)) and own.stored[:2] == first.stored[:2]:
                    file.shards[own] = View(first)
    return Joined(_merged(list(trees.values()), (), wholes), files)


def _whole(holders: list[tuple[RankFile, Any]], what: str) -> Tensor:
    shards = [_shard(value, _state(value) or {}, what) for _, value in holders]
    placed = list(zip(shards, _boxes(shards), strict=True))
    blocks = (shard.local.stored.blocks[0]._replace(origin=box.origin) for shard, box in placed)
    stored = boxes.joined(shards[0].local.stored.dtype, shards[0].shape, blocks)
    if stored is None:
        raise FormatError(f"{what} is not made up by the ranks' shards. Is a rank's file missing?")
    whole = Tensor(stored)
    for (file, _), (shard, box) in zip(holders, placed, strict=True):
        file.shards[shard.local] = View(whole, box)
    return whole


def _merged(trees: list[Any], path: Path, wholes: dict[Path, Tensor]) -> Any:
    """The first tree with whole tensors, and with the keys that only later ranks have, as in a pipeline."""
    if path in wholes or not isinstance(trees[0], dict | list) or inert.is_flat(trees[0]):
        return wholes.get(path, trees[0])
    by_key: dict[Any, list[Any]] = {}
    for tree in trees:
        for key, child in inert.children(tree):
            by_key.setdefault(key, []).append(child)
    merged = copy.copy(trees[0])
    for key, children in by_key.items():
        if isinstance(merged, dict) or key < len(merged):
            merged[key] = _merged(children, (*path, key), wholes)
    return merged
