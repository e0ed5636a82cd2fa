"""What the command prints, and how it ends."""

import fcntl
import os
import pty
import shutil
import struct
import termios

import pytest
import torch
from helpers import command, save, t, train

import distavg


def test_a_terminal_gets_a_bar_with_a_time_estimate(big_run, slowly):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 20, 100, 0, 0))
    process = slowly("run", rate=20, stderr=theirs)
    assert process.wait() == 0
    shown = os.read(ours, 1 << 16).decode()
    assert "/32.0M [00:00<" in shown
    assert "Averaged 2 checkpoints" in shown


def test_a_log_gets_plain_lines(monkeypatch, capsys):
    from distavg.cli import terminal

    clock = iter([0, 1, 20, 21])
    monkeypatch.setattr(terminal.time, "monotonic", lambda: next(clock))
    progress = terminal.Progress()
    for done in (1, 1e9, 2e9):
        progress(done, 4e9)
    assert capsys.readouterr().err == "Read 1 GB of 4 GB (25%), about 60 s left\n"


def test_the_summary_and_the_exit_statuses(save_run):
    save_run(train(3))
    done = command("run")
    assert (done.returncode, done.stdout) == (0, "averaged.pt\n")
    for words in ("Averaged 3 checkpoints", "averaged: model (", "left out: optimizer", "CRCs verified all"):
        assert words in done.stderr
    assert "CRC" not in command(save({"w": t(1)}, "a.safetensors")).stderr
    for arguments in (
        [],
        ["run", "--lats", "2"],
        ["run", "--last", "x"],
        ["run", "--decay", "0.9"],
        ["run", "--dtype", "half"],
    ):
        done = command(*arguments)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--dry-run"], ["run"], ["inspect", "run"]])
def test_these_never_import_torch(save_run, arguments):
    save_run(train(3, torch.bfloat16))
    done = command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "click" in imported
    assert "torch" not in imported


def test_every_option_is_typed_for_editors(repository):
    import inspect
    import typing

    from distavg.cli.commands import average

    flags = {parameter.name for parameter in average.params} - {
        "inputs",
        "output",
        "dry_run",
        "as_json",
        "version",
    }
    assert flags == typing.get_type_hints(distavg.Options).keys()
    assert inspect.signature(distavg.average).parameters["options"].annotation == "Unpack[Options]"
    assert (repository / "src" / "distavg" / "py.typed").exists()


def test_the_work_of_a_dry_run_is_linear_in_the_checkpoints(save_run, monkeypatch):
    from distavg.cli import render, terminal

    first = save_run([{"w": t(1)}])[0]
    for step in range(2, 201):
        shutil.copy(first, f"run/step_{step}.pt")
    measured = []
    monkeypatch.setattr(terminal, "len", lambda text: measured.append(text) or len(text), raising=False)
    assert len(list(render.plan(distavg.plan("run")))) > 200
    assert len(measured) < 10 * 200
