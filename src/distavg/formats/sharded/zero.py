"""DeepSpeed ZeRO: the float32 master weights lie in flat buffers, cut among the ranks' optimizer files."""

import math
import posixpath
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from distavg.errors import FormatError
from distavg.formats import boxes, inert
from distavg.formats.blocks import Block, Shape, Tensor, checked_shape, row_major
from distavg.formats.dtypes import SIZES
from distavg.formats.headers import parsing
from distavg.formats.sharded.joined import Joined, RankFile, View, lacks_ranks

_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_00_model_states\.pt")
_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MOST_PADDING = 1024  # Elements for each rank, at the end of a group.


class _Run(NamedTuple):
    """Elements that follow each other in a parameter, and in a rank's flat buffer."""

    buffer: Tensor
    start: int  # In the buffer.
    count: int  # type: ignore[assignment]


def folders_in(names: Collection[str]) -> dict[str, list[str]]:
    """The folders whose files are all of one model without model parallelism, and those files."""
    states: dict[str, list[str]] = {}
    for name in names:
        if name.endswith(("_model_states.pt", "-model_states.pt", "_optim_states.pt")):
            states.setdefault(posixpath.dirname(name), []).append(name)
    return {
        folder: files
        for folder, files in states.items()
        if all(
            _rank(_MODEL_FILE, name) is not None or _rank(_OPTIMIZER_FILE, name) is not None for name in files
        )
    }


def _rank(pattern: re.Pattern[str], name: str) -> int | None:
    match = pattern.fullmatch(posixpath.basename(name))
    return int(match[1] or 0) if match else None


def join(path: str, names: list[str], read: Callable[[str], Any]) -> Joined | None:
    """None, if these files have no master weights to join: the model's file then has the weights."""
    model_names, optimizer_names = (
        {rank: name for name in names if (rank := _rank(pattern, name)) is not None}
        for pattern in (_MODEL_FILE, _OPTIMIZER_FILE)
    )
    if not optimizer_names:
        return None
    with parsing(path):
        trees = {name: read(name) for name in names}
        first = trees[optimizer_names[min(optimizer_names)]].get("optimizer_state_dict")
        if not isinstance(first, dict) or "partition_count" not in first:
            return None
        count, is_stage_3 = first["partition_count"], "fp32_flat_groups" in first
        world = max(count) if isinstance(count, list) else count
        optimizers = _of_each_rank(path, optimizer_names, world)
        if not model_names:
            own = "zero_pp_rank_0_" if is_stage_3 else ""
            raise lacks_ranks(
                path, [posixpath.join(posixpath.dirname(names[0]), f"{own}mp_rank_00_model_states.pt")]
            )
        models = _of_each_rank(path, model_names, world if is_stage_3 else 1)
        files = {
            name: RankFile(trees[name], is_optimizers=name in optimizers) for name in (*optimizers, *models)
        }
        joiner = _Joiner(path, [files[name] for name in models], [files[name] for name in optimizers])
        return Joined(joiner.state_dict(is_stage_3), files, is_only_for_resuming=is_stage_3)


def _of_each_rank(path: str, names: dict[int, str], world: int) -> list[str]:
    example = next(iter(names.values()))
    if max(names) >= world:
        raise FormatError(f"{path} has {names[max(names)]}, though its weights are cut among {world} ranks.")
    if lacking := [rank for rank in range(world) if rank not in names]:
        raise lacks_ranks(path, [re.sub(r"(?<=zero_pp_rank_)\d+", str(rank), example) for rank in lacking])
    return [names[rank] for rank in range(world)]


class _Cursor:
    """Hands out the elements of some flat buffers in turn."""

    def __init__(self, buffers: list[Any]) -> None:
        self._buffers = [tensor for tensor in map(inert.as_tensor, reversed(buffers)) if tensor]
        self._done = 0
        self.left = sum(math.prod(buffer.stored.shape) for buffer in self._buffers)

    def take(self, count: int) -> Iterator[_Run]:
        if count > self.left:
            raise ValueError("its optimizer files have fewer weights than its parameters' shapes need")
        self.left -= count
        while count:
            buffer = self._buffers[-1]
            taken = min(count, math.prod(buffer.stored.shape) - self._done)
            yield _Run(buffer, self._done, taken)
            count, self._done = count - taken, self._done + taken
            if self._done == math.prod(buffer.stored.shape):
                self._buffers.pop()
                self._done = 0


class _Joiner:
    def __init__(self, path: str, models: list[RankFile], optimizers: list[RankFile]) -> None:
        self._path, self._models, self._optimizers = path, models, optimizers
        self._states = [file.tree["optimizer_state_dict"] for file in optimizers]
        self._wholes: dict[str, Tensor] = {}
        self._views: dict[Tensor, dict[int, View]] = {}  # By buffer, and by the element where each begins.

    def state_dict(self, is_stage_3: bool) -> dict[str, Any]:
        """Frozen parameters have no master. Buffers are whole in each rank's module."""
        model = self._models[0].tree
        groups = model["param_shapes"] if isinstance(model["param_shapes"], list) else [model["param_shapes"]]
        if is_stage_3:
            self._stage_3(groups)
        else:
            self._stage_2(groups)
        module, shared = model["module"], model.get("shared_params") or {}
        tied = {tensor.stored: name for name in self._wholes if (tensor := inert.as_tensor(module.get(name)))}
        state: dict[str, Any] = OrderedDict()
        for name, value in (module | self._wholes).items():
            own = inert.as_tensor(module.get(name))
            alias = tied.get(own.stored) if own and not is_stage_3 and 0 not in own.stored.shape else None
            whole = self._wholes.get(name) or self._wholes.get(shared.get(name) or alias or "")
            is_empty = is_stage_3 and own and own.stored.shape == (0,)
            if whole or not is_empty or name in model["buffer_names"]:  # Or it is frozen, and was not saved.
                state[name] = whole or own or value
        vars(state).update(getattr(module, "__dict__", {}))
        self._fill_files(state)
        return state

    def _stage_2(self, groups: list[dict[str, Any]]) -> None:
        """Each group is one buffer, cut into a part for each rank."""
        paddings = self._states[0].get("param_alignment_paddings") or [[]] * len(groups)
        for number, shapes in enumerate(groups):
            cursor = _Cursor([state["single_partition_of_fp32_groups"][number] for state in self._states])
            for index, (name, shape) in enumerate(shapes.items()):
                self._add(name, _shape(shape), list(cursor.take(math.prod(_shape(shape)))))
                list(cursor.take(min(cursor.left, paddings[number][index] if paddings[number] else 0)))
            self._check_used(cursor)

    def _stage_3(self, groups: list[dict[str, Any]]) -> None:
        """Each parameter is cut into a part for each rank."""
        cursors = [_Cursor(state["fp32_flat_groups"]) for state in self._states]
        for name, shape in (item for shapes in groups for item in shapes.items()):
            self._add_parts(name, _shape(shape), cursors)
        for cursor in cursors:
            self._check_used(cursor)
        for name, shape in (self._models[0].tree.get("frozen_param_shapes") or {}).items():
            fragments = [_Cursor([file.tree["frozen_param_fragments"][name]]) for file in self._models]
            self._add_parts(name, _shape(shape), fragments)

    def _check_used(self, cursor: _Cursor) -> None:
        if cursor.left > _MOST_PADDING * len(self._states):
            raise ValueError("its optimizer files have more weights than its parameters' shapes account for")

    def _add_parts(self, name: str, shape: Shape, cursors: list[_Cursor]) -> None:
        each = -(-math.prod(shape) // len(cursors))
        self._add(name, shape, [run for cursor in cursors for run in cursor.take(each)])

    def _add(self, name: str, shape: Shape, runs: list[_Run]) -> None:
        """What the runs have beyond the parameter's size is padding."""
        dtype = runs[0].buffer.stored.dtype if runs else "float32"
        pieces, position, size = [], 0, math.prod(shape)
        for buffer, start, count in runs:
            (flat,) = buffer.stored.blocks
            for box in boxes.boxes_of_range(shape, position, min(position + count, size)):
                offset = flat.offset + start * SIZES[dtype]
                pieces.append((buffer, start, box, Block(flat.extent, offset, *box, row_major(box.shape))))
                start += math.prod(box.shape)
            position += count
        stored = boxes.joined(dtype, shape, (block for *_, block in pieces))
        assert stored
        whole = self._wholes[name] = Tensor(stored)
        for buffer, start, box, _ in pieces:
            self._views.setdefault(buffer, {})[start] = View(whole, box)

    def _fill_files(self, state: dict[str, Any]) -> None:
        """Say which parts of the whole tensors each file holds."""
        for file in self._models:
            for name, value in (
                *file.tree["module"].items(),
                *(file.tree.get("frozen_param_fragments") or {}).items(),
            ):
                own, whole = inert.as_tensor(value), inert.as_tensor(state.get(name))
                if own and own in self._views:
                    file.flat[own] = self._in_order(own)
                elif own and whole and own.stored.shape == whole.stored.shape:
                    file.shards[own] = View(whole)
        for file, optimizer in zip(self._optimizers, self._states, strict=True):
            buffers = optimizer.get("fp32_flat_groups") or optimizer["single_partition_of_fp32_groups"]
            file.flat = {
                own: self._in_order(own)
                for own in map(inert.as_tensor, buffers)
                if own and own in self._views
            }

    def _in_order(self, buffer: Tensor) -> list[View | int]:
        parts: list[View | int] = []
        position, item_size = 0, SIZES[buffer.stored.dtype]
        for start, view in self._views[buffer].items():
            assert view.box
            parts += [(start - position) * item_size, view]
            position = start + math.prod(view.box.shape)
        parts.append((math.prod(buffer.stored.shape) - position) * item_size)
        return [part for part in parts if part]


def _shape(value: Any) -> Shape:
    return checked_shape(value.args[0] if type(value) is inert.Node else value)  # A Node is a torch.Size.
