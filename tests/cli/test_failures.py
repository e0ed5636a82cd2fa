"""A failure reaches the user with its cause and without a traceback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import command, load, save, t

import distavg


@pytest.mark.parametrize(
    "function",
    ["formats.pickles.pickler.dumps", "discovery.entries.is_optimizer", "discovery.training_info._from_tree"],
)
def test_a_bug_of_ours_is_not_blamed_on_the_file(save_run, monkeypatch, function):
    monkeypatch.setattr(f"distavg.{function}", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        distavg.average(save_run({"model": {"w": t(v)}} for v in (1, 3)))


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


@pytest.mark.parametrize("module", ["signal", "click", "distavg.planning.planner", "numpy"])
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
