"""Links to folders are followed for weights alone, and a link that leads nowhere is never ignored."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import INDEX, SHARDS, command, files_under, load, notices, save, save_folders, t

import distavg


def test_the_files_of_a_linked_folder_stay_out_of_the_output():
    save_folders([1, 3])
    save({"patients": t(1)}, "private/table.pt")
    Path("private/notes.txt").write_text("secret")
    Path("private/config.json").write_text("{}")
    for step in (1, 2):
        os.symlink("../../private", f"run/checkpoint-{step}/data")
    assert "data (a link to a folder)" in notices(distavg.average("run", "out"))
    assert set(files_under("out")) == {*SHARDS.values(), INDEX, "tokenizer.json", "distavg.json"}


def test_a_linked_component_gives_its_weights_and_config_alone():
    for step, value in ((1, 1), (2, 3)):
        save({"w": t(value)}, f"run/checkpoint-{step}/unet/diffusion_pytorch_model.safetensors")
        save({"w": t(10 * value)}, f"vaes/{step}/diffusion_pytorch_model.safetensors")
        Path(f"vaes/{step}/config.json").write_text("{}")
        Path(f"vaes/{step}/token.txt").write_text("secret")
        os.symlink(f"../../vaes/{step}", f"run/checkpoint-{step}/vae")
    assert "vae/token.txt" in notices(distavg.average("run", "out"))
    assert sorted(os.listdir("out/vae")) == ["config.json", "diffusion_pytorch_model.safetensors"]
    assert load("out/vae/diffusion_pytorch_model.safetensors") == {"w": t(20)}


def test_shards_in_a_linked_folder_are_read():
    save_folders([1, 3])
    os.mkdir("disk")
    for shard in SHARDS.values():
        os.rename(f"run/checkpoint-1/{shard}", f"disk/{shard}")
    os.symlink("../../disk", "run/checkpoint-1/shards")
    homes = {name: f"shards/{shard}" for name, shard in SHARDS.items()}
    Path("run/checkpoint-1", INDEX).write_text(json.dumps({"weight_map": homes}))
    distavg.average("run", "out.pt")
    assert load("out.pt") == {"a": t(2), "b": t(2)}


def dangle(path):
    shutil.rmtree(path) if os.path.isdir(path) else Path(path).unlink(missing_ok=True)
    os.symlink("nowhere", path)


@pytest.mark.parametrize("name", [SHARDS["b"], INDEX, "config.json", "ema.safetensors"])
def test_a_needed_member_that_dangles_is_an_error(name):
    dangle(f"{save_folders([1, 3])}/checkpoint-2/{name}")
    with pytest.raises(distavg.InputError, match=f"{name} is a dangling link"):
        distavg.plan("run")


def test_another_member_that_dangles_is_named():
    dangle(f"{save_folders([1, 3])}/checkpoint-2/logs")
    assert "logs (a dangling link)" in notices(distavg.average("run", "out"))


@pytest.mark.parametrize("name", ["run/step_{}.pt", "run/checkpoint-{}"])
@pytest.mark.parametrize("given", ["run", "run/*"])
def test_a_numbered_link_that_dangles_is_an_error_only_if_it_would_be_chosen(save_run, name, given):
    save_run({"w": t(v)} for v in (1, 2, 3)) if name.endswith(".pt") else save_folders([1, 2, 3])
    dangle(name.format(1))
    done = command(given, "--last", 2, "-o", "out.pt")
    assert f"Passed over (a dangling link): {name.format(1)}" in done.stderr
    assert set(map(float, load("out.pt").values())) == {2.5}
    dangle(name.format(4))
    with pytest.raises(distavg.InputError, match=f"{name.format(4)} is a dangling link"):
        distavg.plan(given, last=2)


@pytest.mark.parametrize("given", ["run", "run/step_*/weights.pt"])
def test_a_steps_folder_that_dangles_stands_for_the_file_in_it(save_run, given):
    save_run(({"w": t(v)} for v in (1, 2, 3)), "run/step_{}/weights.pt")
    dangle("run/step_4")
    with pytest.raises(distavg.InputError, match="run/step_4 is a dangling link"):
        distavg.plan(given, last=2)
    assert len(distavg.plan(given, max_step=3).outputs[0].checkpoints) == 3


def test_a_component_that_a_pipeline_lists_may_not_dangle():
    save({"w": t(1)}, "pipeline/unet/diffusion_pytorch_model.safetensors")
    Path("pipeline/model_index.json").write_text('{"unet": ["diffusers", "U"], "vae": ["diffusers", "V"]}')
    dangle("pipeline/vae")
    with pytest.raises(distavg.InputError, match=r"vae is a dangling link, and model_index.json lists it"):
        distavg.plan("pipeline")
