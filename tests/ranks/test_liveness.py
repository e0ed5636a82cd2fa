"""A failure reaches every rank with its cause, and slow work is not taken for one."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import load, save_folders, t

import distavg


def _failing_on_rank_1(where, *, group):
    from distavg.engine import arrays, pipeline, stream

    def fail(*_, **__):
        raise MemoryError("no bucket")

    with pytest.MonkeyPatch.context() as patch:
        owner = {"memory": arrays.NumpyArrays, "_pass_on_oldest": pipeline.Pipeline, "Rank": stream}.get(
            where
        )
        if group.rank() == 1 and owner:
            patch.setattr(owner, where, fail)
        progress = fail if group.rank() == 1 and where == "progress" else None
        return distavg.average("run", "out.pt", group=group, progress=progress, timeout=20)


def _sum_of_ones(*, group):
    torch.distributed.all_reduce(total := torch.ones(1), group=group)
    return total.item()


@pytest.mark.parametrize("where", ["memory", "_pass_on_oldest", "Rank", "progress"])
def test_an_error_in_one_ranks_main_thread_is_every_ranks(ranks, save_run, where):
    save_run({"w": torch.full((6_000_000,), v)} for v in (1.0, 2.0, 3.0))
    first, second, third = ranks.call(3, _failing_on_rank_1, where)
    assert isinstance(second, MemoryError)
    assert str(first) == str(third) == "Rank 1 failed: MemoryError: no bucket"
    assert os.listdir() == ["run"]
    assert ranks.call(3, _sum_of_ones) == [3, 3, 3]


def test_more_crcs_than_travel_with_a_round(ranks, save_run):
    frozen = {f"frozen{k}": torch.randn(3) for k in range(1500)}
    run = save_run(frozen | {"last": t(v)} for v in (1, 2, 6))
    ranks.call(3, distavg.average, run, "out.pt")
    torch.testing.assert_close(load("out.pt"), frozen | {"last": t(3)}, rtol=0, atol=0)


@pytest.mark.faults
def test_a_steady_copy_of_a_side_file_is_no_hang(repository):
    save_folders([1, 3])
    Path("run/checkpoint-2/tokenizer.model").write_bytes(bytes(70_000_000))
    launch = [sys.executable, repository / "benchmarks" / "capped.py", "20", "run", "--timeout", "3"]
    subprocess.run(launch, check=True)
    assert os.path.getsize("averaged/tokenizer.model") == 70_000_000


def test_long_work_on_a_header_is_no_hang(save_run, monkeypatch):
    from distavg.formats.pickles import pickler

    def slowly(*arguments, dumps=pickler.dumps):
        until = time.monotonic() + 1.6
        while time.monotonic() < until:
            pass
        return dumps(*arguments)

    monkeypatch.setattr(pickler, "dumps", slowly)
    distavg.average(save_run({"w": t(v)} for v in (1, 3)), "out.pt", timeout=1)
    assert load("out.pt") == {"w": t(2)}


def test_an_error_of_nccls_keeps_its_cause(save_run):
    def allreduce(*_):
        raise RuntimeError(
            "NCCL error in: NCCLUtils.cpp:77\nLast error:\nDuplicate GPU detected\n"
            "Exception raised from create at NCCLUtils.cpp:77 (most recent call first):\nframe #0: c10::Error"
        )

    from distavg.ranks.process_group import GroupCommunicator

    control = SimpleNamespace(rank=lambda: 0, size=lambda: 1, allreduce=allreduce)
    with pytest.raises(distavg.RankError, match=r"NCCLUtils.cpp:77 Last error: Duplicate GPU detected$"):
        distavg.average(save_run([{"w": t(1)}]), group=GroupCommunicator(control, control, "cpu", 5))


def test_a_callers_group_gives_its_bound_device(monkeypatch):
    from distavg.options import resolve
    from distavg.ranks import rendezvous

    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for bound, expected in ((torch.device("cuda:3"), "cuda:3"), (None, "cuda:0")):
        theirs = SimpleNamespace(rank=lambda: 3, size=lambda: 4, bound_device_id=bound)
        assert rendezvous.adopt(theirs, resolve({})).device == expected
