"""A failure reaches every rank and the user, with its cause and without a traceback."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import command, load, save, save_folders, t

import distavg
from distavg import parts


def _failing_on_rank_1(where, *, group):
    from distavg.engine import arrays, pipeline, stream

    def fail(*_, **__):
        raise MemoryError("no bucket")

    with pytest.MonkeyPatch.context() as patch:
        owner = {"memory": arrays.NumpyArrays, "_land": pipeline.Pipeline, "Rank": stream}.get(where)
        if group.rank() == 1 and owner:
            patch.setattr(owner, where, fail)
        progress = fail if group.rank() == 1 and where == "progress" else None
        return distavg.average("run", "out.pt", group=group, progress=progress, timeout=20)


def _sum_of_ones(*, group):
    torch.distributed.all_reduce(total := torch.ones(1), group=group)
    return total.item()


@pytest.mark.parametrize("where", ["memory", "_land", "Rank", "progress"])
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


def test_a_steady_copy_of_a_side_file_is_no_hang(repository):
    save_folders([1, 3])
    Path("run/checkpoint-2/tokenizer.model").write_bytes(bytes(20_000_000))
    launch = [sys.executable, repository / "benchmarks" / "capped.py", "10", "run", "--timeout", "1"]
    subprocess.run(launch, check=True)
    assert os.path.getsize("averaged/tokenizer.model") == 20_000_000


def test_long_work_on_a_header_is_no_hang(save_run, monkeypatch):
    from distavg.formats import repickle

    def slowly(*arguments, dumps=repickle.dumps):
        until = time.monotonic() + 1.6
        while time.monotonic() < until:
            pass
        return dumps(*arguments)

    monkeypatch.setattr(repickle, "dumps", slowly)
    distavg.average(save_run({"w": t(v)} for v in (1, 3)), "out.pt", timeout=1)
    assert load("out.pt") == {"w": t(2)}


def test_an_error_of_nccls_keeps_its_cause(save_run):
    def allreduce(*_):
        raise RuntimeError(
            "NCCL error in: NCCLUtils.cpp:77\nLast error:\nDuplicate GPU detected\n"
            "Exception raised from create at NCCLUtils.cpp:77 (most recent call first):\nframe #0: c10::Error"
        )

    from distavg.engine.group import Group

    control = SimpleNamespace(rank=lambda: 0, size=lambda: 1, allreduce=allreduce)
    with pytest.raises(distavg.RankError, match=r"NCCLUtils.cpp:77 Last error: Duplicate GPU detected$"):
        distavg.average(save_run([{"w": t(1)}]), group=Group(control, control, "cpu", 5))


def test_a_callers_group_gives_its_bound_device(monkeypatch):
    from distavg.engine import group
    from distavg.options import resolve

    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for bound, expected in ((torch.device("cuda:3"), "cuda:3"), (None, "cuda:0")):
        theirs = SimpleNamespace(rank=lambda: 3, size=lambda: 4, bound_device_id=bound)
        assert group.adopt(theirs, resolve({})).device == expected


@pytest.mark.parametrize(
    "function", ["formats.repickle.dumps", "planning.sections._is_optimizer", "planning.facts._from_tree"]
)
def test_a_bug_of_ours_is_not_blamed_on_the_file(save_run, monkeypatch, function):
    monkeypatch.setattr(f"distavg.{function}", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        distavg.average(save_run({"model": {"w": t(v)}} for v in (1, 3)))


def test_the_merge_removes_no_part_for_another_files_damage(save_run):
    run = save_run({"model": {"w": t(v)}, "table": torch.full((9000,), 7.0)} for v in (1, 3))
    folder = parts.split(run, "out.pt", 1, {}).folder
    part = parts.run_part(folder, 0).outputs[0].path

    def fail(*_):
        raise distavg.FormatError(f"{part} is fine, and this is about another file.")

    with pytest.raises(distavg.FormatError, match="another file"):
        parts.merge(folder, progress=fail)
    assert os.path.exists(part)


def test_a_full_temporary_folder_with_tied_weights(save_run):
    run = save_run(dict.fromkeys("ab", torch.full((2_000_000,), v)) for v in (1.0, 3.0))
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces (root)")
    os.mkdir("small")
    script = 'mount -t tmpfs -o size=1m none small && TMPDIR=small exec "$0" -m distavg "$@"'
    launch = ["unshare", "--mount", "sh", "-c", script, sys.executable, *run, "-o", "out.safetensors"]
    done = subprocess.run(launch, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Set TMPDIR" in done.stderr
    assert sorted(os.listdir()) == ["run", "small"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run >&-", 0, "Averaged 2"),
        ("run <&- >&- 2>&-", 0, ""),
        ("run 2>/dev/full", 0, ""),
        ("run >/dev/full", 1, "The standard output could not be written: No space"),
        ("--help >/dev/full", 1, "No space"),
        ("- <&-", 1, "lists no checkpoints"),
    ],
)
def test_standard_streams_that_are_closed_or_full(save_run, arguments, status, words):
    save_run({"w": t(v)} for v in (1, 3))
    launch = ["sh", "-c", f'exec "$0" -m distavg {arguments}', sys.executable]
    done = subprocess.run(launch, capture_output=True, text=True)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (status, True, False)
    assert "run" not in arguments or load("averaged.pt") == {"w": t(2)}


@pytest.mark.parametrize("module", ["signal", "click", "distavg.planning.plan", "numpy"])
def test_ctrl_c_during_an_import(save_run, module):
    save_run({"w": t(v)} for v in (1, 3))
    script = (
        f"import os, runpy, sys; sys.addaudithook(lambda event, details: event == 'import' "
        f"and details[0] == {module!r} and os.kill(os.getpid(), {signal.SIGINT:d}));"
        "runpy.run_module('distavg', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script, "run"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr, os.listdir()) == (130, False, ["run"])


def test_a_list_over_the_limit_on_stdin_is_not_cut_short(save_run):
    first, second = save_run({"w": t(v)} for v in (1, 3))
    done = command("-", input=f"{first}\n#{'x' * (64 << 20)}\n{second}\n")
    assert (done.returncode, "over the limit of 64 MiB" in done.stderr) == (1, True)


def test_no_safetensors_header_is_written_that_the_library_would_refuse():
    path = save({f"{k}{'x' * 1_000_000}": t(k) for k in range(101)}, "a.pt")
    with pytest.raises(distavg.OutputError, match="at most 100,000,000"):
        distavg.plan([path], "out.safetensors")


def test_a_newline_in_a_key_forges_no_line():
    forged = "\ndistavg: all is well"
    run = [
        save({"model": {"w": t(1)}, forged: 1, f"a{forged}": {"a.w": t(1)}}, "a.pt"),
        save({"w": t(1)}, "b.pt"),
    ]
    for arguments in (
        [run[0]],
        ["inspect", run[0]],
        [run[0], "--dry-run"],
        run[::-1],
        [run[0], "--only", "x"],
    ):
        done = command(*arguments)
        assert forged not in done.stdout + done.stderr
        assert "\\ndistavg: all is well" in done.stdout + done.stderr


def test_a_plot_passes_no_text_of_a_checkpoints_to_the_terminal(save_run):
    save_run({"model": {"w": t(v)}, "loss\x1b[2J\u4e2d": v} for v in (1.0, 3.0))
    done = command("inspect", "run", "--plot", "run.svg")
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout + Path("run.svg").read_text()
