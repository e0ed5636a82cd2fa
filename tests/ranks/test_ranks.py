"""Several ranks: the same result, each checkpoint read once, and failure everywhere at once."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_is_average, corrupt, free_port, leftovers, load, nodes, t, torchrun, train

import distavg


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [1, 5, 11])
@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_agrees_with_a_float64_mean(ranks, save_run, size, count, dtype):
    run = save_run(train(count, dtype))
    reports = ranks.call(size, distavg.average, run, "out.pt")
    assert all(report == reports[0] for report in reports), reports
    for section in ("model", "model_ema"):
        assert_is_average(load("out.pt")[section], [load(path)[section] for path in run])
    assert torch.equal(load("out.pt")["model"]["frozen"], load(run[0])["model"]["frozen"])
    slices = [rank.checkpoints for rank in reports[0].ranks]
    assert sorted(path for own in slices for path in own) == sorted(run)
    assert len(slices) == size
    assert max(map(len, slices)) - min(map(len, slices)) <= 1
    assert sum(rank.bytes_read for rank in reports[0].ranks) == reports[0].bytes_to_read


def _files_opened(*arguments, group, **options):
    opened = set()
    sys.addaudithook(lambda event, details: opened.add(details[0]) if event == "open" else None)
    report = distavg.average(*arguments, group=group, **options)
    return {path for path in opened if str(path).startswith("run/")}, report.ranks[group.rank()].checkpoints


def test_other_ranks_open_their_own_slice_alone(ranks, save_run):
    for opened, own in ranks.call(3, _files_opened, save_run(train(7)), "out.pt")[1:]:
        assert opened == set(own)


def test_many_buckets_and_a_sweep_with_several_references(ranks, save_run):
    losses = [5, 1, 2, 4, 3]
    states = [
        {"w": torch.randn(1500, 2000), "d": torch.randn(9).double(), "n": torch.tensor(k)} for k in range(5)
    ]
    run = save_run({"model": state, "loss": loss} for state, loss in zip(states, losses, strict=True))
    report, *_ = ranks.call(3, distavg.average, run, "best-{best}.pt", best=[2, 3, 5], metric="loss")
    for count, chosen in ((2, [1, 2]), (3, [1, 2, 4]), (5, range(5))):
        assert_is_average(load(f"best-{count}.pt")["model"], [states[k] for k in chosen])
    assert sum(rank.bytes_read for rank in report.ranks) == 5 * (12_000_000 + 72) + 2 * 8


def test_under_inference_mode(save_run):
    with torch.inference_mode():
        distavg.average(save_run({"w": t(v)} for v in (1, 3)), "out.pt", backend="gloo")
    assert load("out.pt") == {"w": t(2)}


def _world_still_works(*, group):
    total = torch.ones(1)
    torch.distributed.all_reduce(total, group=group)
    return total.item()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.remove, "No such file"),
        (corrupt, "fail their CRC"),
        (lambda path: Path(path).write_text("hello"), "not a checkpoint"),
        (lambda path: torch.save({"w": torch.ones(3)}, path), "has shape [3]"),
        (lambda path: torch.save({"v": torch.ones(9000)}, path), "lacks 'w'"),
        (lambda path: torch.save({"w": torch.full((9000,), torch.nan)}, path), "holds a NaN"),
    ],
)
def test_one_ranks_error_is_every_ranks(ranks, save_run, spoil, message):
    run = save_run({"w": torch.randn(9000)} for _ in range(3))
    spoil(run[0])
    for error in ranks.call(3, distavg.average, run, "out.pt"):
        assert isinstance(error, distavg.InputError)
        assert message in str(error)
        assert run[0] in str(error)
    assert os.listdir() == ["run"]
    assert ranks.call(3, _world_still_works) == [3, 3, 3]


def _with_slow_reads(*arguments, group, delay, **options):
    read = os.preadv
    if group.rank() == 1:
        os.preadv = lambda *a: time.sleep(delay if len(a[1][0]) > 100_000 else 0) or read(*a)
    try:
        return distavg.average(*arguments, group=group, **options)
    finally:
        os.preadv = read


@pytest.mark.faults
def test_a_slow_rank_is_waited_for_and_a_stuck_one_is_named(ranks, save_run):
    run = save_run({"w": torch.full((3_000_000,), v)} for v in (1.0, 3.0))
    report, _ = ranks.call(2, _with_slow_reads, run, "out.pt", delay=0.4, timeout=1)
    assert (load(report.outputs[0].path)["w"] == 2).all()
    for error in ranks.call(2, _with_slow_reads, run, "stuck.pt", delay=5, timeout=1):
        assert "Rank 1 made no progress" in str(error)
    assert sorted(os.listdir()) == ["out.pt", "run"]


def test_the_headline_command_works_as_typed(save_run):
    run = save_run(train(5))
    Path("paths.txt").write_text("\n".join(run))
    done = torchrun(8, "paths.txt", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert sorted(path for rank in report["ranks"] for path in rank["checkpoints"]) == run
    assert (report["backend"], len(report["ranks"])) == ("gloo", 8)
    assert done.stderr.count("8 CPU ranks over gloo") == 1
    assert_is_average(load("averaged.pt")["model"], [load(path)["model"] for path in run])


def test_an_error_is_said_once_and_is_torchruns_root_cause(save_run):
    run = save_run({"w": torch.randn(9000)} for _ in range(3))
    corrupt(run[0])
    done = torchrun(
        3, "-", "--min-step=0", "--max-step=9", "--mode=min", "--no-normalize", "--last=0", input=""
    )
    assert (done.returncode, done.stderr.count("distavg: error: --last takes")) == (1, 1)
    done = torchrun(3, "-", input="\n".join(run))
    assert (done.returncode, done.stderr.count("distavg: error:")) == (1, 1)
    assert "step_1.pt is damaged" in done.stderr.partition("Root Cause")[2]
    assert "src/distavg" not in done.stderr
    assert os.listdir() == ["run"]


@pytest.mark.faults
@pytest.mark.parametrize(
    ("victim", "how", "words"),
    [
        (2, signal.SIGKILL, "Rank 2 was killed or stopped"),
        (1, signal.SIGSTOP, "Rank 1 was killed or stopped"),
        (1, signal.SIGTERM, "Rank 1 was ended by SIGTERM"),
        (0, signal.SIGSTOP, "Rank 0 or its node is gone"),
    ],
)
@pytest.mark.parametrize(
    ("numbers", "rate", "delay", "timeout"),  # NCCL takes seconds to start, and is to be hit after that.
    [
        pytest.param(5_000_000, 3, 0, 3, id="gloo"),
        pytest.param(10**8, 30, 6, 6, id="nccl", marks=pytest.mark.gpu),
    ],
)
def test_the_others_end_and_say_which_rank_was_lost(
    save_run, repository, victim, how, words, numbers, rate, delay, timeout
):
    run = save_run({"w": torch.full((numbers,), value)} for value in (1.0, 2.0, 4.0))
    with nodes(3, repository / "benchmarks" / "capped.py", rate, *run, "--timeout", timeout) as processes:
        while not leftovers():
            assert processes[0].poll() is None, processes[0].stderr.read()
            time.sleep(0.05)
        time.sleep(delay)
        processes[victim].send_signal(how)
        others = [process for rank, process in enumerate(processes) if rank != victim]
        said = "".join(process.communicate(timeout=30)[1] for process in others)
    assert all(process.returncode == 1 for process in others)
    assert said.count("distavg: error:") == 1
    assert words in said
    assert not os.path.exists("averaged.pt")
    assert victim == 0 or not leftovers()


def test_the_launch_scripts(save_run, repository):
    run = save_run(({"w": t(v)} for v in (1, 2, 6)), "my run/$(x) $$ $local_rank {}.pt")
    environment = os.environ | {"DISTAVG_PYTHON": sys.executable}
    subprocess.run([repository / "launch" / "local.sh", *run, "-o", "local.pt"], env=environment, check=True)
    launch = [repository / "launch" / "nodes.sh", f"127.0.0.1:{free_port()}", "2"]
    started = [subprocess.Popen([*launch, index, *run, "-o", "nodes.pt"], env=environment) for index in "01"]
    assert [node.wait(120) for node in started] == [0, 0]
    assert load("local.pt") == load("nodes.pt") == {"w": t(3)}
