"""An output is whole or absent, never replaces an input, and says where it came from."""

import json
import os
import resource
import signal
import time
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import command, leftovers, load, save, t

import distavg
from distavg import OutputError


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_a_rerun_is_already_done_until_something_changes(save_run, output):
    run = save_run({"w": t(v)} for v in (1, 3))
    assert command("run", "-o", output).returncode == 0
    written = os.stat(output)
    again = command("run", "-o", output)
    assert (again.returncode, again.stdout, os.stat(output).st_ino) == (0, output + "\n", written.st_ino)
    assert "already done" in again.stderr
    with pytest.raises(OutputError, match="--force"):
        distavg.average("run", output, method="wma")
    os.utime(save({"w": t(5)}, run[1]), (1, 1))
    with pytest.raises(OutputError, match="--force"):
        distavg.average("run", output)
    assert load(output) == {"w": t(2)}
    distavg.average("run", output, force=True)
    assert load(output) == {"w": t(3)}


@pytest.mark.parametrize(
    "output",
    [
        "run/step_1.pt",
        "run/step_3.pt",
        "run/last.pt",
        "run/best/model.pt",
        "link.pt",
        "run",
        ".",
        "other",
        "new/",
        "/dev/null",
    ],
)
def test_even_force_never_replaces_a_checkpoint_or_a_foreign_folder(save_run, output):
    save_run({"w": t(v)} for v in (1, 2, 3))
    save({"w": t(4)}, "run/last.pt")
    save({"w": t(4)}, "run/best/model.pt")
    save({"w": t(4)}, "other/a.pt")
    os.symlink("run/step_2.pt", "link.pt")
    before = {path: path.read_bytes() for path in Path().rglob("*.pt")}
    with pytest.raises(OutputError):
        distavg.average("run", output, last=2, force=True)
    assert {path: path.read_bytes() for path in Path().rglob("*.pt")} == before


def test_the_record_names_inputs_without_giving_away_their_folder(save_run, tmp_path):
    save_run({"w": t(v)} for v in (1, 3))
    distavg.average(
        tmp_path / "run",
        tmp_path / "new" / "out.pt",
        weights=[1, 3],
        base=tmp_path / save({"w": t(0), "frozen": t(0)}, "b.pt"),
    )
    record = json.loads(zipfile.ZipFile("new/out.pt").read("archive/distavg.json"))
    assert record["checkpoints"] == [
        {"path": "step_1.pt", "step": 1, "coefficient": 0.25},
        {"path": "step_2.pt", "step": 2, "coefficient": 0.75},
    ]
    assert (record["version"], record["options"]) == (1, {"weights": ["1", "3"], "base": "b.pt"})
    assert tmp_path.name.encode() not in Path("new/out.pt").read_bytes()


def until_writing(process):
    before = set(leftovers())
    while not set(leftovers()) - before and process.poll() is None:
        time.sleep(0.002)


@pytest.mark.faults
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_at_any_moment_leaves_the_old_file_or_the_new(big_run, slowly, how):
    inputs, seen = [Path(path).read_bytes() for path in big_run], set()
    for delay in [-1, *(0.035 * k for k in range(12)), None]:
        save({"w": t(-1)}, "out.pt")
        process = slowly("run", "-o", "out.pt", "--force")
        if delay is not None:
            if delay >= 0:
                until_writing(process)
            time.sleep(max(delay, 0))
            process.send_signal(how)
        assert b"Traceback" not in process.communicate()[1]
        seen.add((len(load("out.pt")["w"]), *load("out.pt")["w"].unique().tolist()))
        assert len(leftovers()) <= (how == signal.SIGKILL)
    assert seen == {(1, -1), (4_000_000, 2)}
    assert not leftovers()
    assert [Path(path).read_bytes() for path in big_run] == inputs


def test_a_full_disk_keeps_the_old_file(big_run):
    save({"w": t(-1)}, "out.pt")
    done = command(
        "run",
        "-o",
        "out.pt",
        "--force",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20,) * 2),
    )
    assert (done.returncode, done.stderr) == (
        1,
        "distavg: error: out.pt could not be written: File too large.\n",
    )
    assert load("out.pt") == {"w": t(-1)}
    assert not leftovers()


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_two_runs_that_race_leave_one_whole_output(big_run, slowly, force):
    racers = [
        slowly("run", "-o", "out.pt", "--weights", weights, *force, rate=40) for weights in ("1,1", "1,3")
    ]
    for racer in racers:
        racer.communicate()
    assert sorted(racer.returncode for racer in racers) == [0, 0 if force else 1]
    assert load("out.pt")["w"].unique().tolist() in ([2], [2.5])
    assert not leftovers()


def _overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-2_000_000, 2)
        file.write(b"\1" * 8)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize(
    ("spoil", "word"),
    [(os.remove, "vanished|No such"), (_overwrite, "changed"), (lambda p: os.truncate(p, 999), "changed")],
)
def test_an_input_that_changes_during_the_run_is_an_error(save_run, slowly, spoil, word, suffix):
    run = save_run(({"w": torch.full((4_000_000,), v)} for v in (1.0, 3.0)), "run/{}" + suffix)
    process = slowly("run", rate=60)
    until_writing(process)
    spoil(run[0])
    said = process.communicate()[1].decode()
    assert process.returncode == 1
    assert run[0] in said
    assert any(each in said for each in word.split("|"))
    assert os.listdir() == ["run"]
