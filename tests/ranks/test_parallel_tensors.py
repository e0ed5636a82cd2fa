"""`--parallel tensors`, in a group and in parts: one process's bytes, with every check."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    assert_is_average,
    command,
    corrupt,
    files_under,
    leftovers,
    load,
    nodes,
    notices,
    pack,
    save,
    save_folders,
    t,
    torchrun,
    torchrun_prefix,
    train,
)

import distavg
from distavg.workflows import parts
from distavg.workflows.parts import ranges


def model(step):
    """Large and small tensors, a tie, and a table of which only some rows are trained."""
    table = torch.randn(1100, 700, generator=torch.Generator().manual_seed(0))
    table[500:520] += step
    small = {f"norm{k}.weight": torch.randn(k * 37) for k in range(120)}
    return {
        "embed.weight": table,
        "head.weight": table,
        "half": torch.randn(1300, 999).bfloat16(),
        "transposed": torch.randn(800, 900).T if step % 2 else torch.randn(900, 800),
        **small,
        "count": torch.tensor(step),
    }


def save_kind(kind):
    for step in (1, 2, 3):
        state, path = model(step), f"run/step_{step}"
        if kind == "torch":
            save({"model": state, "step": step, "seen": {"a", "b", "c", "d"}}, f"{path}.pt")
        elif kind == "dcp":
            dcp.save({"model": state}, checkpoint_id=path, no_dist=True)
        elif kind == "folder":
            save(state, f"{path}/pytorch_model.bin")
            Path(path, "tokenizer.model").write_bytes(os.urandom(17_000_000))
            Path(path, "empty.txt").touch()
        else:
            pack(f"{path}.{kind}", {"notes.txt": os.urandom(70_000), "policy.pth": state})


def said(report):
    return notices(report).replace(os.getcwd() + "/", "")


def in_parts(count, inputs, output, **options):
    split = parts.split([inputs], output, count, options | {"parallel": "tensors"})
    for index in reversed(split.pending):
        parts.run_part(split.folder, index)
    return parts.merge(split.folder)


@pytest.fixture(params=["ranks", "parts"])
def divided(request, ranks):
    def in_group(count, inputs, output, **options):
        first, *others = ranks.call(count, distavg.average, inputs, output, parallel="tensors", **options)
        if isinstance(first, Exception):
            assert all(str(other) == str(first) for other in others)
            raise first
        assert all(other == first for other in others)
        return first

    return in_group if request.param == "ranks" else in_parts


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [
        ("torch", ".pt"),
        ("torch", ".safetensors"),
        ("dcp", ""),
        ("folder", ""),
        ("zip", ".zip"),
        ("nemo", ".nemo"),
    ],
)
def test_every_format_comes_out_as_from_one_process(divided, kind, suffix):
    save_kind(kind)
    alone = distavg.average("run", f"one{suffix}")
    counts = (1, 3, 8) if suffix == ".pt" else (3,)
    for count in counts:
        report = divided(count, "run", f"{count}{suffix}")
        assert files_under(f"{count}{suffix}") == files_under(f"one{suffix}")
        assert (said(report), report.outputs[0].entries) == (said(alone), alone.outputs[0].entries)
        written = [rank.bytes_written for rank in report.ranks]
        assert sum(written) == alone.bytes_to_write
        assert len(written) == count
        assert count != 3 or max(written) < 0.55 * alone.bytes_to_write
        if suffix == ".pt":
            assert all(rank.bytes_verified == rank.bytes_read for rank in report.ranks)
    assert sorted(os.listdir()) == sorted(["run", *(f"{name}{suffix}" for name in ("one", *counts))])


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ({"method": "ema", "decay": "0.5,0.9", "last": "2,3"}, "{last}-{decay}.pt"),
        ({"weights": "-1,0.5,2", "dtype": "float16", "exclude": "half"}, "out.pt"),
        ({"missing": "average", "only": "model"}, "out.safetensors"),
        ({"base": "base.pt"}, "out.pt"),
    ],
)
def test_sweeps_negative_coefficients_and_missing_tensors(divided, options, output):
    for step in (1, 2, 3):
        state = model(step)
        if step == 2 and "missing" in options:
            del state["half"]
        save({"model": state}, f"run/step_{step}.pt")
    save({"model": model(0) | {"frozen": torch.randn(600_000)}}, "base.pt")
    distavg.average("run", f"one/{output}", **options)
    divided(3, "run", f"many/{output}", **options)
    assert files_under("many") == files_under("one")


def test_the_result_is_the_float64_mean(divided, save_run):
    run = save_run(train(5, width=6000))
    divided(3, "run", "out.pt")
    for section in ("model", "model_ema"):
        assert_is_average(load("out.pt")[section], [load(path)[section] for path in run])


def test_a_model_too_small_to_divide(divided, save_run):
    save_run({"w": t(v), "none": t()} for v in (1, 3))
    divided(8, "run", "out.pt")
    torch.testing.assert_close(load("out.pt"), {"w": t(2), "none": t()})


def test_damage_in_a_tensor_that_no_rank_reads_whole_is_found(divided, save_run):
    run = save_run({"w": torch.randn(2_000_000) * 1e-3 + 1.5} for _ in range(2))
    corrupt(run[0])
    with pytest.raises(distavg.InputError, match=f"{run[0]} is damaged.* fail their CRC"):
        divided(3, "run", "out.pt")
    assert not os.path.exists("out.pt")
    assert not leftovers()


def test_what_the_weights_show_is_said_once(divided, save_run):
    save_run({"ids": torch.randint(9, (900_000,)), "w": torch.randn(900, 900)} for _ in range(2))
    report = divided(3, "run", "out.pt")
    assert said(report) == said(distavg.average("run", "one.pt"))
    assert "unrelated" in notices(report)
    assert "'ids'" in notices(report)


def test_a_failure_in_one_range_leaves_the_old_output(divided, save_run):
    run = save_run({"w": torch.full((2_000_000,), v)} for v in (1.0, 3.0))
    distavg.average("run", "out.pt")
    save({"w": torch.cat([torch.ones(1_999_999), t(torch.nan)])}, run[0])
    with pytest.raises(distavg.InputError, match="holds a NaN"):
        divided(3, "run", "out.pt", force=True)
    assert (load("out.pt")["w"] == 2).all()
    assert not leftovers()


def test_a_folder_is_replaced_whole(divided):
    save_folders([1, 3, 8], size=600_000)
    divided(3, "run", "run/averaged", last=2)
    divided(3, "run", "run/averaged", force=True)
    assert load("run/averaged/model-00002-of-00002.safetensors")["b"].unique().tolist() == [4]
    assert distavg.average("run", "run/averaged").outputs[0].already_done


def test_an_output_at_a_url_is_refused_with_the_way_out(divided, save_run):
    save_run({"w": t(v)} for v in (1, 3))
    with pytest.raises(distavg.OutputError, match=r"is a URL.* --parallel checkpoints"):
        divided(2, "run", "memory://out.pt")


def test_inputs_at_urls(divided, save_run):
    save_run(model(step) for step in (1, 2, 3))
    pack("run.tar", files_under("run"))
    distavg.average("run", "one.safetensors")
    divided(3, f"tar://step_*.pt::{Path('run.tar').absolute()}", "out.safetensors")
    torch.testing.assert_close(load("out.safetensors"), load("one.safetensors"), rtol=0, atol=0)


def test_a_group_knows_an_output_that_is_already_done(ranks, save_run):
    run = save_run(model(step) for step in (1, 2, 3, 4))
    distavg.average("run", "last-4.pt", last=4)
    for is_touched in (False, True):  # Then only the sum can tell.
        if is_touched:
            os.utime(run[0])
            os.remove("last-2.pt")
        report, *_ = ranks.call(3, distavg.average, "run", "last-{last}.pt", last="2,4", parallel="tensors")
        assert [output.already_done for output in report.outputs] == [False, True]
        assert_is_average(load("last-2.pt"), [load(path) for path in run[2:]])


def test_parts_go_on_where_they_stopped_and_the_merge_needs_only_the_reference(save_run):
    run = save_run(model(step) for step in (1, 2, 3))
    distavg.average("run", "one.pt")
    given = ["run", "--parts", 3, "--parallel", "tensors", "-o", "run/out.pt"]
    assert command("split", *given).stdout.split()[1] == "0,1,2"
    assert not parts.run_part("run/out.pt.parts", 1).outputs[0].already_done
    assert parts.run_part("run/out.pt.parts", 1).outputs[0].already_done
    with pytest.raises(distavg.InputError, match="part 0 is missing or incomplete, part 2 is"):
        parts.merge("run/out.pt.parts")
    assert command("split", *given).stdout.split()[1] == "0,2"
    for index in (0, 2):
        parts.run_part("run/out.pt.parts", index)
    os.remove(run[0])
    Path("run/out.pt").write_text("mine")
    with pytest.raises(distavg.OutputError, match="--force"):
        parts.merge("run/out.pt.parts")
    parts.merge("run/out.pt.parts", force=True)
    assert files_under("run/out.pt") == files_under("one.pt")
    assert sorted(os.listdir("run")) == ["out.pt", "step_2.pt", "step_3.pt"]


@pytest.mark.parametrize("spoil", ["zeroed", "removed", "receipt", "swapped"])
def test_parts_whose_work_is_gone_are_not_merged_but_redone(save_run, spoil):
    save_run(model(step) for step in (1, 2))
    folder = Path(parts.split(["run"], "out.pt", 2, {"parallel": "tensors"}).folder)
    for index in (0, 1):
        parts.run_part(folder, index)
    (draft,) = folder.glob(".draft-*-0")
    if spoil == "zeroed":
        draft.write_bytes(bytes(draft.stat().st_size))
    elif spoil == "removed":
        draft.unlink()
    elif spoil == "receipt":
        corrupt(folder / "part-1.json")
    else:
        (folder / "part-1.json").write_bytes((folder / "part-0.json").read_bytes())
    with pytest.raises(
        distavg.DistavgError, match="Split again" if spoil == "removed" else "part 1 is missing"
    ):
        parts.merge(folder)
    in_parts(2, "run", "out.pt")
    distavg.average("run", "one.pt")
    assert files_under("out.pt") == files_under("one.pt")


def test_a_merge_that_ended_between_two_outputs_goes_on(save_run, monkeypatch):
    save_run(model(step) for step in (1, 2, 3))
    distavg.average("run", "one/{last}.pt", last="2,3")
    publish = ranges._publish
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            ranges, "_publish", lambda *given: 1 / 0 if os.path.exists("many/2.pt") else publish(*given)
        )
        in_parts(2, "run", "many/{last}.pt", last="2,3")
    parts.merge("many/2.pt.parts")
    assert files_under("many") == files_under("one")


def test_an_output_that_was_done_at_the_split_and_is_gone_is_an_error(save_run):
    save_run({"w": t(v)} for v in (1, 2, 3))
    distavg.average("run", "2.pt", last=2)
    folder = parts.split(["run"], "{last}.pt", 1, {"parallel": "tensors", "last": "2,3"}).folder
    parts.run_part(folder, 0)
    os.remove("2.pt")
    with pytest.raises(distavg.OutputError, match="lost an output that was already done"):
        parts.merge(folder)


def test_no_merge_while_a_copy_of_a_part_runs_and_the_parts_of_a_private_output_are_private(big_run, slowly):
    Path("out.pt").touch(0o600)
    folder = Path(parts.split(["run"], "out.pt", 1, {"parallel": "tensors", "force": True}).folder)
    assert folder.stat().st_mode & 0o077 == 0
    late = slowly("part", folder, "0", rate=8)
    try:
        while not any(draft.stat().st_blocks for draft in folder.glob(".draft-*")):
            assert late.poll() is None
            time.sleep(0.05)
        parts.run_part(folder, 0)
        with pytest.raises(distavg.OutputError, match="still running"):
            parts.merge(folder)
    finally:
        late.kill()
        late.communicate()
    parts.merge(folder)
    assert (load("out.pt")["w"] == 2).all()


def test_a_folder_that_parts_are_filling_is_no_checkpoint_of_the_run():
    save_folders([1, 3])
    parts.split(["run"], "run/checkpoint-9", 2, {"parallel": "tensors"})
    assert [each.step for each in distavg.plan("run").outputs[0].checkpoints] == [1, 2]


def test_the_default_says_when_tensors_would_use_more_ranks(save_run):
    save_run({"w": t(v)} for v in (1, 3))
    done = torchrun(3, "run", "--json")
    assert "only 2 of the 3 ranks. With --parallel tensors" in done.stderr
    assert [rank["bytes_written"] for rank in json.loads(done.stdout)["ranks"]] == [
        os.path.getsize("averaged.pt"),
        0,
        0,
    ]
    assert "only 2 of the 3 parts" in command("split", "run", "--parts", 3, "-o", "parts.pt").stderr


@pytest.mark.slurm
def test_a_killed_rank_ends_all_and_leaves_nothing(repository, save_run):
    save_run({"w": torch.full((6_000_000,), v)} for v in (1.0, 3.0))
    with nodes(2, repository / "benchmarks" / "capped.py", 3, "run", "--parallel", "tensors") as processes:
        while not leftovers():
            assert processes[0].poll() is None
            time.sleep(0.05)
        processes[1].send_signal(signal.SIGKILL)
        assert processes[0].wait(30) == 1
        assert "Rank 1 was killed" in processes[0].stderr.read()
    assert os.listdir() == ["run"]


def on_nodes(count, prefix, *arguments):
    launch = [*torchrun_prefix(count), "--no-python", *prefix, sys.executable, "-m", "distavg", *arguments]
    return subprocess.run(launch, capture_output=True, text=True, timeout=200)


@pytest.mark.slurm
def test_nodes_with_caches_of_their_own(over_link):
    save_kind("torch")
    os.renames("run", "shared/run")
    distavg.average("shared/run", "shared/one/{last}.pt", last="2,3")
    node, given = [over_link, "shared", "0.2", "0"], ["shared/run", "--last=2,3", "--parallel=tensors", "-o"]
    done = on_nodes(3, node, *given, "shared/ranks/{last}.pt")
    assert done.returncode == 0, done.stderr
    assert files_under("shared/ranks") == files_under("shared/one")
    launch, folder = [*node, sys.executable, "-m", "distavg"], "shared/parts/2.pt.parts"
    subprocess.run([*launch, "split", "--parts=4", *given, "shared/parts/{last}.pt"], check=True)
    tasks = [subprocess.Popen([*launch, "part", folder, str(index)]) for index in range(4)]
    assert [task.wait() for task in tasks] == [0] * 4
    subprocess.run([*launch, "merge", folder], check=True)
    assert files_under("shared/parts") == files_under("shared/one")


@pytest.mark.slurm
def test_an_output_folder_that_a_rank_cannot_see_is_found_before_any_work(over_link, save_run):
    run = save_run({"w": torch.randn(900_000)} for _ in range(2))
    corrupt(run[0])  # Which any work would find.
    os.mkdir("scratch")
    own_disk = '[ "$RANK" = 0 ] || mount -t tmpfs none scratch; exec "$@"'
    node = ["unshare", "--mount", "sh", "-c", own_disk, "sh"]
    done = on_nodes(2, node, "run", "--parallel=tensors", "-o", "scratch/out.pt")
    assert "Rank 1 cannot see the folder of scratch/out.pt" in done.stderr
    assert os.listdir("scratch") == []
