"""torch.distributed.checkpoint folders, saved and loaded by real ranks."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_is_average, assert_is_sum, load, notices, save, t
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import distavg

pytestmark = pytest.mark.filterwarnings("ignore")


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"layers.0.weight": (301, 77), "layers.0.bias": (2,), "experts.w": (3, 50, 41)}
    state = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return state | {"half.w": torch.randn(9, 9, generator=generator).bfloat16(), "count": torch.tensor(seed)}


def _spread(state, axis, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    return {
        name: distribute_tensor(v, mesh, [Shard(min(axis, v.ndim - 1))]) if v.ndim else v
        for name, v in state.items()
    }


def _save(folder, seed, axis, *, group):
    """As torchtitan does: the model's keys at the top."""
    state = _spread(weights(seed), axis, group)
    optimizer = {
        "state": {"layers.0.weight": {"exp_avg": state["layers.0.weight"] * 2}},
        "param_groups": [{"lr": 1}],
    }
    envelope = {
        "train_state": {"step": torch.tensor(seed)},
        "dataloader": {"at": (seed, "x")},
        "optimizer": optimizer,
    }
    dcp.save(state | envelope, checkpoint_id=folder, process_group=group)


def _load(folder, *, group):
    state = _spread(weights(0), 0, group) | {
        "train_state": {"step": torch.tensor(0)},
        "dataloader": {"at": None},
    }
    dcp.load(state, checkpoint_id=folder, process_group=group)
    return {
        k: (v.full_tensor() if isinstance(v, DTensor) else v).tolist() if torch.is_tensor(v) else repr(v)
        for k, v in state.items()
    }


@pytest.fixture
def run(ranks):
    for step, size, axis in ((10, 2, 0), (20, 8, 1), (30, 2, 2), (40, 8, 0)):
        assert ranks.call(size, _save, f"run/step-{step}", step, axis) == [None] * size
    return [weights(step) for step in (10, 20, 30, 40)]


def test_two_world_sizes_average_and_a_third_loads(ranks, run, small_pieces, monkeypatch):
    monkeypatch.setattr("distavg.formats.dcp.writing._CHUNK_BYTES", 20_000)
    monkeypatch.setattr("distavg.formats.dcp.writing._FILE_BYTES", 50_000)
    report = distavg.average("run", "out")
    assert [each.step for each in report.outputs[0].checkpoints] == [10, 20, 30, 40]
    assert (
        report.ranks[0].bytes_verified
        == report.ranks[0].bytes_read
        < 4.01 * sum(v.nbytes for v in run[0].values())
    )
    result = ranks.call(3, _load, "out")[0]
    assert (result.pop("train_state"), result.pop("dataloader")) == (
        "{'step': tensor(40)}",
        "{'at': (40, 'x')}",
    )
    assert_is_average({name: torch.tensor(v, dtype=run[0][name].dtype) for name, v in result.items()}, run)
    assert not any(
        "optimizer" in name for name in dcp.FileSystemReader("out").read_metadata().state_dict_metadata
    )
    assert distavg.average("run", "out").outputs[0].already_done


def test_a_folder_becomes_one_file_on_several_ranks(ranks, run):
    distavg.average("run", "model.safetensors")
    assert_is_average(load("model.safetensors"), run)
    assert ranks.call(3, distavg.average, "run", "model.pt", keep_optimizer=True)[0].backend == "gloo"
    result = load("model.pt")
    assert (result.pop("train_state"), result.pop("dataloader")) == ({"step": 40}, {"at": (40, "x")})
    assert torch.equal(
        result.pop("optimizer")["state"]["layers.0.weight"]["exp_avg"], run[-1]["layers.0.weight"] * 2
    )
    assert_is_average(result, run)


def test_sections_empty_tensors_and_chunks_that_are_not_contiguous():
    states = [{"w": torch.randn(5, 7).T, "none": torch.empty(0, 2)} for _ in range(2)]
    for step, state in enumerate(states):
        dcp.save(
            {"app": {"model": state, "optim": {"state": {"w": t(1)}}}, "step": step},
            checkpoint_id=f"run/{step}",
        )
    assert "--keep-optimizer" in notices(distavg.average("run", "out"))
    distavg.average("run", "bare", only="app.model")
    nested, bare = ({"w": torch.empty(7, 5), "none": torch.empty(0, 2)} for _ in range(2))
    dcp.load({"app": {"model": nested}}, checkpoint_id="out")
    dcp.load(bare, checkpoint_id="bare")
    assert_is_average(nested, states)
    assert_is_sum(bare["w"], [state["w"] for state in states])


def test_a_half_written_folder_matters_only_if_chosen(run):
    os.remove("run/step-40/.metadata")
    os.remove(next(Path("run/step-10").glob("*.distcp")))
    assert len(distavg.plan("run", min_step=20, max_step=30).outputs[0].checkpoints) == 2
    for options, message in (({"last": 1}, "still being written"), ({"max_step": 10}, "lacks __")):
        with pytest.raises(distavg.FormatError, match=message):
            distavg.plan("run", **options)


def _save_own_shard(*, group):
    save({"model": _spread(weights(0), 0, group)}, f"rank{group.rank()}.pt")


def test_a_pickled_dtensor_is_one_ranks_shard(ranks):
    assert ranks.call(2, _save_own_shard) == [None, None]
    with pytest.raises(distavg.InputError, match="one rank's shard"):
        distavg.plan(["rank0.pt", "rank1.pt"])
