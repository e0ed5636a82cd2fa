"""Checkpoints of several files, in folders and in archives."""

import glob
import gzip
import io
import json
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    averaged,
    chosen,
    command,
    corrupt,
    files_under,
    load,
    notices,
    pack,
    peak_megabytes,
    save,
    stepped,
    t,
    torchrun,
    unpacked,
    write,
)

import distavg
from distavg import InputError

ADAM = {"state": {0: {"exp_avg": t(9)}}, "param_groups": []}


def two_modules(folder, members=("encoder.pt", "decoder.pt")):
    for step, value in ((8, 1), (10, 3)):
        for scale, member in zip((1, 100), members, strict=True):
            save({"w": t(scale * value)}, f"{folder}/{member}".format(step=step))


@pytest.mark.parametrize(
    ("folder", "members"),
    [
        ("step_{step}", ("encoder.pt", "decoder.pt")),
        ("step_{step}", ("model_rank_0.pt", "model_rank_1.pt")),
        ("iter_{step:07}", ("mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt")),
        ("checkpoint-{step}", ("global_step{step}/actor.pt", "global_step{step}/critic.pt")),
        ("epoch={step}", ("g_{step}.safetensors", "d_{step}.safetensors")),
        ("{step}", ("model_rank_0.pt", "model_rank_1.pt")),
        ("epoch_{step}", ("model.safetensors", "adapter_model.safetensors")),
        ("CKPT+2027-01-02+15-50-{step:02}+00", ("encoder.ckpt", "decoder.ckpt")),
    ],
)
@pytest.mark.parametrize("given", ["run", "run/*"])
def test_each_member_is_averaged_with_its_own_kind(folder, members, given):
    two_modules(f"run/{folder}", members)
    distavg.average(given, last=2)
    names = [member.format(step=10) for member in members]
    assert set(files_under("averaged")) == {*names, "distavg.json"}
    assert [load(f"averaged/{name}")["w"].item() for name in names] == [2, 200]


def test_members_that_carry_their_step_in_parts_and_under_torchrun():
    two_modules("run/step_{step}", ("g_{step}.pt", "d_{step}.pt"))
    for step in (
        ["split", "run", "--parts", 2, "-o", "a"],
        ["part", "a.parts", 0],
        ["part", "a.parts", 1],
        ["merge", "a.parts"],
    ):
        command(*step, check=True)
    assert torchrun(2, "run", "-o", "b").returncode == 0
    assert [load(f"{out}/{net}_10.pt")["w"].item() for out in "ab" for net in "gd"] == [2, 200, 2, 200]


def test_folders_of_any_name_are_steps_if_their_files_say_so():
    two_modules("run/policy-{step}")
    with pytest.raises(InputError, match="whose steps nothing gives"):
        distavg.plan("run")
    for step in (8, 10):
        write(f"run/policy-{step}/meta.json", json.dumps({"step": step, "val_loss": step}))
    assert chosen("run", last=1) == ["policy-10"]
    assert chosen("run", best=1, metric="val_loss") == ["policy-8"]


def test_a_last_folder_is_a_twin_too():
    two_modules("run/step_{step}")
    subprocess.run(["cp", "-r", "run/step_10", "run/last"], check=True)
    assert chosen("run") == chosen(sorted(glob.glob("run/*"))) == ["step_8", "step_10"]


def test_members_that_are_given_as_files_are_refused():
    two_modules("run/step_{step}")
    for given in ("run/*/*.pt", sorted(glob.glob("run/*/*.pt"))):
        with pytest.raises(InputError, match="saved at one step"):
            distavg.plan(given)
    assert averaged("run/*/encoder.pt") == averaged("run", only="encoder") == {"w": t(2)}


@pytest.mark.parametrize("lost", ["step_8/encoder.pt", "step_10/encoder.pt", "step_10/decoder.pt"])
def test_a_member_that_one_step_lacks_is_an_error(lost):
    two_modules("run/step_{step}")
    os.remove(f"run/{lost}")
    with pytest.raises(distavg.MismatchError, match="lacks the section"):
        distavg.plan("run")


def test_every_member_is_accounted_for():
    for step in (1, 3):
        folder = f"run/step_{step}"
        save(stepped(step, optimizer=ADAM), f"{folder}/net.pt")
        save(ADAM, f"{folder}/adam.pt")
        save({"seen": step}, f"{folder}/sampler_position.pt")
        for name in ("notes.txt", "net.onnx", ".lock", "wandb/log"):
            write(f"{folder}/{name}", f"of {step}")
    (output,) = distavg.average("run").outputs
    assert {(entry.entry, entry.action) for entry in output.entries} == {
        ("model", "averaged"),
        *((name, "copied") for name in ("notes.txt", "sampler_position.pt")),
        *((name, "left out") for name in ("optimizer", "adam.pt", "net.onnx", ".lock", "wandb")),
    }
    assert set(files_under("averaged")) == {"net.pt", "notes.txt", "sampler_position.pt", "distavg.json"}
    assert load("averaged/net.pt") == averaged("run") == stepped(2)
    distavg.average("run", "resume", keep_optimizer=True)
    assert load("resume/adam.pt") == load("resume/net.pt")["optimizer"] == ADAM
    assert load(distavg.average("run", only="model").outputs[0].path) == {"w": t(2)}


@pytest.mark.filterwarnings("ignore")
def test_a_dcp_folder_can_be_a_member():
    for step in (1, 3):
        for name, scale in (("actor", 1), ("critic", 10)):
            dcp.save({"model": {"w": t(scale * step)}, "name": name}, checkpoint_id=f"run/step_{step}/{name}")
    distavg.average("run", "out")
    for name, value in (("actor", 2), ("critic", 20)):
        state = {"model": {"w": t(0)}, "name": ""}
        dcp.load(state, checkpoint_id=f"out/{name}")
        assert state == {"model": {"w": t(value)}, "name": name}


@pytest.mark.parametrize(
    ("shards", "index"),
    [
        (
            ["model-00001-of-000002.safetensors", "model-00002-of-000002.safetensors"],
            "model.safetensors.index.json",
        ),
        (["part_1.safetensors", "part_2.safetensors"], "model.safetensors.index.json"),
        (["m.ema-v2-1.safetensors", "m.ema-v2-2.safetensors"], "model.safetensors.index.ema-v2.json"),
    ],
)
def test_shards_are_what_the_index_says(shards, index):
    for model, value in (("a", 1), ("b", 3)):
        for name, shard in zip("xy", shards, strict=True):
            save({name: t(value)}, f"{model}/{shard}")
        write(
            f"{model}/{index}",
            json.dumps({"metadata": {}, "weight_map": dict(zip("xy", shards, strict=True))}),
        )
    distavg.average(["a", "b"], "out")
    assert [load(f"out/{shard}") for shard in shards] == [{"x": t(2)}, {"y": t(2)}]


@pytest.mark.parametrize(
    ("member", "hint"),
    [("CKPT.yaml", "starts with CKPT"), ("mp_rank_00/model_optim_rng.pt", "latest_checkpointed_iteration")],
)
def test_the_summary_says_how_a_framework_finds_the_output(member, hint):
    two_modules("run/step_{step}")
    for step in (8, 10):
        write(f"run/step_{step}/{member}", "a: 1")
    assert hint in notices(distavg.plan("run"))


def archives(suffix, **how):
    return [
        pack(
            f"run/model_{k}{suffix}",
            {"config": f"of {k}".encode(), "net.pth": {"w": t(k)}, "optimizer.pth": ADAM},
            **how,
        )
        for k in (1, 3)
    ]


@pytest.mark.parametrize("suffix", [".nemo", ".zip", ".tar"])
def test_an_archive_gives_an_archive(suffix):
    run = archives(suffix)
    found = unpacked(distavg.average(run).outputs[0].path)
    assert os.path.exists(f"averaged{suffix}")
    assert torch.load(io.BytesIO(found.pop("net.pth"))) == averaged(run) == {"w": t(2)}
    assert json.loads(found.pop("distavg.json"))["version"] == 1
    assert found == {name: data for name, data in unpacked(run[1]).items() if name != "net.pth"}


@pytest.mark.parametrize("suffix", [".nemo", ".zip"])
def test_archives_in_a_store(s3, suffix):
    for path in archives(suffix):
        s3.put(path)
    distavg.average(f"{s3.url}/run", f"{s3.url}/out{suffix}")
    write(f"out{suffix}", s3.direct.cat(f"{s3.bucket}/out{suffix}"))
    assert torch.load(io.BytesIO(unpacked(f"out{suffix}")["net.pth"])) == {"w": t(2)}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".nemo", ".zip"])
def test_archives_are_streamed(suffix):
    run = [pack(f"{k}{suffix}", {"net.pth": {"w": torch.full((150_000_000,), float(k))}}) for k in (1, 3)]
    assert peak_megabytes(*run) < 200
    assert torch.load(io.BytesIO(unpacked(f"averaged{suffix}")["net.pth"]))["w"].unique().tolist() == [2]


@pytest.mark.parametrize("output", ["x.nemo", "x.zip", "x.onnx", "x.GGUF"])
def test_a_suffix_of_another_format_is_refused(save_run, output):
    with pytest.raises(distavg.OutputError, match=r"would be no \.\w+ file"):
        distavg.average(save_run([stepped(1), stepped(3)]), output)
    assert os.listdir() == ["run"]


def test_the_command_that_a_gzipped_archive_is_refused_with_works():
    for path in archives(".nemo"):
        write(path, gzip.compress(Path(path).read_bytes()))
        with pytest.raises(distavg.FormatError, match="compressed with gzip") as refusal:
            distavg.plan(path)
        subprocess.run(re.search("`(.*)`", str(refusal.value))[1], shell=True, check=True)
    assert averaged("run/unpacked") == {"w": t(2)}


def test_damaged_and_compressed_archives_are_refused():
    with pytest.raises(distavg.FormatError, match="zip -0"):
        distavg.plan(archives(".zip", compression=zipfile.ZIP_DEFLATED))
    run = [pack(f"{k}.zip", {"net.pth": {"w": t(k)}, "notes": bytes(9000)}) for k in (1, 3)]
    corrupt(run[1])
    with pytest.raises(distavg.FormatError, match="fails its CRC"):
        distavg.average(run)
    whole = Path(archives(".nemo")[0]).read_bytes()
    for size in range(512, len(whole.rstrip(b"\0")), 512):
        with pytest.raises(distavg.FormatError, match="truncated"):
            distavg.plan(write("cut.nemo", whole[:size]))
    assert not glob.glob("averaged*")
