"""The CUDA path. Run with `make test-gpu`."""

import json

import pytest
import torch
from helpers import Net, assert_is_average, averaged, load, nodes, t, torchrun, train

import distavg

pytestmark = pytest.mark.gpu
ON_GPU = [{"device": "cuda"}, {"backend": "nccl"}]


@pytest.mark.parametrize("options", ON_GPU)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_agrees_with_a_float64_mean_and_with_the_cpu(save_run, dtype, options):
    run = save_run(train(11, dtype))
    report = distavg.average(run, "gpu.pt", **options)
    assert (report.ranks[0].device, report.backend) == ("cuda:0", options.get("backend", "none"))
    assert_is_average(load("gpu.pt")["model"], [load(path)["model"] for path in run])
    assert torch.equal(load("gpu.pt")["model"]["frozen"], load(run[0])["model"]["frozen"])
    torch.testing.assert_close(load("gpu.pt"), averaged(run), rtol=0, atol=0)
    weighted = averaged(run, method="wma", **options)
    torch.testing.assert_close(weighted, averaged(run, method="wma"), rtol=0, atol=0)


@pytest.mark.parametrize("options", ON_GPU)
def test_a_large_sweep_in_little_memory(save_run, options):
    states = [
        {"w": torch.randn(9000, 9000, device="cuda").bfloat16().cpu(), "b": torch.randn(7)} for _ in range(3)
    ]
    torch.cuda.reset_peak_memory_stats()
    distavg.average(save_run(states), "{last}.pt", last=[2, 3], method="wma", **options)
    assert torch.cuda.max_memory_allocated() < 2**30
    assert_is_average(load("2.pt"), states[1:], [1 / 3, 2 / 3])
    assert_is_average(load("3.pt"), states, [1 / 6, 2 / 6, 3 / 6])


@pytest.mark.parametrize("options", ON_GPU)
def test_the_slow_paths(save_run, options):
    matrix = torch.randn(1500, 1700)
    states = [
        {"m": matrix.T.contiguous().T.half(), "mask": t(-torch.inf, 1)},
        {"m": matrix * 2, "mask": t(-torch.inf, 3)},
    ]
    result = averaged(save_run(states), **options)
    assert result["mask"].tolist() == [-torch.inf, 2]
    torch.testing.assert_close(result["m"], (matrix.half().float() + matrix * 2) / 2)
    with pytest.raises(distavg.InputError, match=r"step_1.pt: 'w' holds a NaN"):
        averaged(save_run({"w": t(v)} for v in (torch.nan, 1)), **options)
    with pytest.raises(distavg.InputError, match="overflows float16"):
        averaged(save_run({"w": t(v)} for v in (1e5, 2e5)), dtype="float16", **options)


def test_torchrun_takes_gpus_only_if_each_rank_has_one(save_run):
    run, gpus = save_run(train(5)), torch.cuda.device_count()
    for ranks, backend in ((gpus, "nccl"), (gpus + 1, "gloo")):
        done = torchrun(ranks, *run, "--json", "--force")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["backend"] == backend
        assert_is_average(load("averaged.pt")["model"], [load(path)["model"] for path in run])


def _report(processes):
    printed = [process.communicate(timeout=100) for process in processes]
    assert not any(process.returncode for process in processes), printed
    return json.loads(printed[0][0])


def test_nccl_between_ranks(save_run):
    """Over many buckets, and with ranks that have nothing to add to one output."""
    large = [{"w": torch.randn(7000, 7000, device="cuda").bfloat16().cpu()} for _ in range(5)]
    states = [each["model"] | more for each, more in zip(train(5), large, strict=True)]
    options = ["--last=2,5", "--method=wma", "--json", "--output={last}.pt"]
    with nodes(3, "-m", "distavg", *save_run(states), *options) as processes:
        report = _report(processes)
    assert (report["backend"], [rank["device"] for rank in report["ranks"]]) == ("nccl", ["cuda:0"] * 3)
    assert_is_average(load("2.pt"), states[3:], [1 / 3, 2 / 3])
    assert_is_average(load("5.pt"), states, [k / 15 for k in range(1, 6)])
    assert torch.equal(load("5.pt")["frozen"], states[0]["frozen"])


def test_ranks_that_share_a_gpu_take_their_cpus(save_run):
    run = save_run({"w": t(v)} for v in (1, 2, 6))
    with nodes(2, "-m", "distavg", *run, "--json", hosts=["same", "same"]) as processes:
        assert _report(processes)["backend"] == "gloo"
    assert load("averaged.pt") == {"w": t(3)}


def test_a_training_jobs_nccl_group(save_run):
    run = save_run(train(3))
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert distavg.average(run, "out.pt", group=torch.distributed.group.WORLD).backend == "nccl"
    finally:
        torch.distributed.destroy_process_group()
    assert_is_average(load("out.pt")["model"], [load(path)["model"] for path in run])


def test_load_average_into_a_model_on_the_gpu(save_run):
    run = save_run(train(3))
    state = distavg.load_average(Net().cuda(), run).cpu().state_dict()
    assert_is_average(state, [load(path)["model"] for path in run])


def test_a_rank_that_divides_the_tensors_gives_the_cpus_bytes(save_run):
    table = torch.randn(3000, 1000)
    run = save_run({"w": torch.cat([table[:700], table[700:] + step])} for step in range(3))
    report = distavg.average(run, "gpu.pt", backend="nccl", parallel="tensors")
    assert report.ranks[0].device == "cuda:0"
    assert torch.equal(load("gpu.pt")["w"], averaged(run)["w"])
