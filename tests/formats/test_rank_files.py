"""Files that each rank saves: DTensors from real ranks, and shards that only their own kind can meet."""

import itertools
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_is_average, files_under, load, save, t
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import distavg
from distavg.engine.sample import Sampler
from distavg.formats import boxes
from distavg.formats.blocks import Block, row_major
from distavg.options import resolve
from distavg.run import Run

pytestmark = pytest.mark.filterwarnings("ignore")
LAYOUTS = {
    "rows": ((3,), [Shard(0)]),
    "columns": ((2,), [Shard(1)]),
    "more ranks than rows": ((8,), [Shard(0)]),
    "replicas": ((2, 4), [Replicate(), Shard(0)]),
    "two axes": ((4, 2), [Shard(0), Shard(1)]),
    "FSDP over TP": ((2, 4), [_StridedShard(0, split_factor=4), Shard(0)]),
}


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "a.weight": torch.randn(16, 7, generator=generator),
        "b.weight": torch.randn(8, 5, generator=generator),
    }


def _save(folder, seed, layout, *, group):
    shape, placements = LAYOUTS[layout]
    mesh = (
        DeviceMesh.from_group(group, "cpu")
        if len(shape) == 1
        else DeviceMesh("cpu", torch.arange(8).view(shape))
    )
    for model, offset in (("actor", 0), ("critic", 100)):
        state = {
            k: distribute_tensor(v, mesh, placements, src_data_rank=None)
            for k, v in weights(seed + offset).items()
        }
        state["steps"] = torch.tensor(seed)
        optimizer = {"state": {0: {"exp_avg": state["a.weight"] * 2}}, "param_groups": []}
        rng = torch.tensor([group.rank()], dtype=torch.uint8)
        save({"model": state, "optimizer": optimizer, "rng": rng}, f"{folder}/{model}/rank_{group.rank()}.pt")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtensors_of_any_world_size_join_and_take_the_references_shards(ranks, layout, small_pieces):
    world = math.prod(LAYOUTS[layout][0])
    for step, name in enumerate(("columns", "rows", layout), 1):
        size = math.prod(LAYOUTS[name][0])
        assert ranks.call(size, _save, f"run/step_{step}", step, name) == [None] * size
    distavg.average("run", "critic.safetensors", only="critic.model")
    truth = [weights(100 + step) | {"steps": torch.tensor(step)} for step in (1, 2, 3)]
    assert_is_average(load("critic.safetensors"), truth)
    distavg.average("run", "out")
    distavg.average("run", "resume", keep_optimizer=True)
    assert files_under("out").keys() == {*files_under("run/step_3"), "distavg.json"}
    whole = load("critic.safetensors")
    for rank in range(world):
        before, after, resumed = (
            load(f"{at}/critic/rank_{rank}.pt", weights_only=False) for at in ("run/step_3", "out", "resume")
        )
        assert (after.keys(), after["rng"]) == ({"model", "rng"}, rank)
        moments = [file["optimizer"]["state"][0]["exp_avg"]._local_tensor for file in (before, resumed)]
        assert torch.equal(*moments)
        # The shard that this rank had of the last checkpoint shows where its values lie.
        for name in ("a.weight", "b.weight"):
            is_own = torch.isin(truth[-1][name], before["model"][name]._local_tensor)
            assert torch.equal(after["model"][name]._local_tensor.flatten(), whole[name][is_own])


def test_what_cannot_be_done_to_dtensors_is_refused(ranks):
    assert ranks.call(2, _save, "run/step_1", 1, "columns") == [None] * 2
    with pytest.raises(distavg.OutputError, match="--dtype cannot"):
        distavg.plan("run", dtype="bfloat16")
    Path("run/step_1/actor/rank_1.pt").unlink()
    with pytest.raises(distavg.FormatError, match=r"lacks actor/rank_1.pt"):
        distavg.plan("run")


def test_the_advice_names_the_model_that_all_steps_have(ranks):
    for step in (1, 2):
        assert ranks.call(2, _save, f"run/step_{step}", step, "columns") == [None] * 2
    shutil.rmtree("run/step_2/critic")
    with pytest.raises(distavg.MismatchError) as refusal:
        distavg.plan("run")
    distavg.average("run", "out.pt", **refusal.value.advice[0].options)
    assert_is_average(load("out.pt"), [weights(step) | {"steps": torch.tensor(step)} for step in (1, 2)])


def _save_uneven(folder, seed, *, group):
    weight = torch.randn(32, 10, generator=torch.Generator().manual_seed(seed))
    shard = distribute_tensor(weight, DeviceMesh.from_group(group, "cpu"), [Shard(0)], src_data_rank=None)
    save({"a.weight": shard}, f"{folder}/rank_{group.rank()}.pt")


def test_each_shard_of_a_tensor_has_a_sample_of_its_own(ranks):
    """Under one name, the last thread would decide which shard of each checkpoint is compared."""
    for step in (1, 2):
        assert ranks.call(3, _save_uneven, f"run/step_{step}", step) == [None] * 3
    run = Run.for_headers(resolve({}))
    plan = run.plan(run.find_and_select("run", "out"))
    task_list = run.lay_out(plan).task_list
    sampler = Sampler(task_list.tasks)
    sampler.read_alone(run.readers(plan.selection, task_list, plan.extents))
    assert [list(map(len, taken.values())) for taken in sampler.samples.values()] == [[110, 110, 100]] * 2


def pipeline(step, width=2):
    """As Megatron-DeepSpeed saves two layers on two ranks."""
    folder = f"run/global_step{step}"
    for rank in range(2):
        for layer in range(2):
            weight = torch.full((width,), step + 10.0 * layer + 100 * rank)
            save({"fc.weight": weight}, f"{folder}/layer_0{layer}-model_0{rank}-model_states.pt")
        optimizer = {"state": {0: {"exp_avg": t(step, step)}}, "param_groups": []}
        own = {"module": None, "global_steps": step, "optimizer": optimizer}
        save(own, f"{folder}/mp_rank_0{rank}_model_states.pt")
        state = {
            "single_partition_of_fp32_groups": [t(step + rank)],
            "base_optimizer_state": {"exp_avg": t(step)},
        }
        save({"optimizer_state_dict": state}, f"{folder}/bf16_zero_pp_rank_0_mp_rank_0{rank}_optim_states.pt")


def test_pipeline_layers_are_mirrored_with_their_masters_and_never_joined():
    for step in (1, 3):
        pipeline(step)
    distavg.average("run", "out")
    assert not [name for name in files_under("out") if "optim" in name]
    assert load("out/mp_rank_01_model_states.pt") == {"module": None, "global_steps": 3}
    distavg.average("run", "resume", keep_optimizer=True)
    assert files_under("resume").keys() == {*files_under("run/global_step3"), "distavg.json"}
    for output in ("out", "resume"):
        assert load(f"{output}/layer_01-model_01-model_states.pt")["fc.weight"].tolist() == [112, 112]
    state = load("resume/bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt")["optimizer_state_dict"]
    assert state == {"single_partition_of_fp32_groups": [t(3)], "base_optimizer_state": {"exp_avg": t(3)}}
    with pytest.raises(distavg.OutputError, match=r"ds_to_universal\.py"):
        distavg.plan("run", "out.pt")
    with pytest.raises(distavg.InputError, match="which of the master weights"):
        distavg.plan("run", keep_optimizer=True, exclude="fc.*")
    pipeline(5, width=3)
    with pytest.raises(distavg.MismatchError, match="not cut into the same shards") as refusal:
        distavg.plan("run", missing="average")
    assert not refusal.value.advice


@pytest.mark.parametrize("is_diverged", [False, True])
def test_the_padding_of_megatrons_buckets_may_hold_anything(is_diverged):
    bucket = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.param"
    for step, garbage in ((1, math.nan), (3, 5.0)):
        weight = garbage if is_diverged else step
        state = {"fc.weight": t(weight), bucket: t(weight, garbage)}
        dcp.save(
            state, checkpoint_id=f"run/iter_{step}", planner=dcp.DefaultSavePlanner(flatten_state_dict=False)
        )
    if is_diverged:
        with pytest.raises(distavg.InputError, match=r"'fc.weight' holds a NaN"):
            distavg.average("run", "out", keep_optimizer=True)
    else:
        distavg.average("run", "out", keep_optimizer=True)
        dcp.load(state, checkpoint_id="out")
        assert state[bucket].tolist() == [2, 0]


@settings(deadline=None, database=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple), st.data())
def test_any_box_of_a_tensor_in_flat_pieces(shape, data):
    size, whole = math.prod(shape), torch.arange(math.prod(shape), dtype=torch.uint8)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, size), max_size=4))), size]
    pieces = [
        box for start, end in itertools.pairwise(cuts) for box in boxes.boxes_of_range(shape, start, end)
    ]
    starts = [int(whole.view(shape)[box.origin]) for box in pieces]
    blocks = [Block(0, start, *box, row_major(box.shape)) for start, box in zip(starts, pieces, strict=True)]
    assert len(blocks) == 1 or boxes.joined("uint8", shape, blocks[1:]) is None
    origin = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
    box = boxes.Box(
        origin, tuple(data.draw(st.integers(1, n - at)) for n, at in zip(shape, origin, strict=True))
    )
    found = torch.full(box.shape, 255, dtype=torch.uint8)
    for block in boxes.cropped(boxes.joined("uint8", shape, blocks), box).blocks:
        at = tuple(
            slice(a, a + n) for a, n in zip(block.origin or (0,) * len(shape), block.shape, strict=True)
        )
        found[at] = whole.as_strided(block.shape, block.strides, block.offset)
    assert torch.equal(found, whole.view(shape)[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))])
