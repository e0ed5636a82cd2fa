"""An output is "already done" only if it, and all that fed it, are as they were."""

import os
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from helpers import SHARDS, command, files_under, load, notices, save, save_folders, t, values_in
from servers import serving

import distavg
from distavg.workflows import parts


def assert_is_refused(inputs, output):
    before = files_under(output)
    assert not distavg.plan(inputs, output).outputs[0].already_done
    with pytest.raises(distavg.OutputError, match=r"is not this average.* Pass --force"):
        distavg.average(inputs, output)
    assert files_under(output) == before


def rewrite(path, data):
    """With the time that the file had."""
    was = os.stat(path)
    Path(path).write_bytes(data)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors", "out"])
def test_an_output_that_is_done_costs_no_weights_of_the_inputs(output):
    distavg.average(save_folders([1, 3]), output)
    os.rename("run", "moved")
    report = distavg.average("moved", output)
    assert (report.outputs[0].already_done, report.ranks[0].bytes_read) == (True, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: rewrite(folder / "tokenizer.json", b'{"of": 9}'),
        lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
        lambda folder: (folder / "tokenizer.json").unlink(),
    ],
    ids=["edited", "added", "removed"],
)
def test_a_side_file_of_the_reference_has_changed(change):
    distavg.average(save_folders([1, 3]), "out")
    change(Path("run/checkpoint-2"))
    assert_is_refused("run", "out")


def zeroed(data):
    return data[:5000] + bytes(100) + data[5100:]


@pytest.mark.parametrize(
    ("output", "name", "change"),
    [
        ("out.pt", "", zeroed),
        ("out.safetensors", "", zeroed),
        ("out", SHARDS["b"], zeroed),
        ("out", "tokenizer.json", lambda _: b""),
        ("out", "tokenizer.json", lambda _: b'{"of": 9}'),
    ],
)
def test_a_file_of_the_output_has_changed(output, name, change):
    distavg.average(save_folders([1, 3], size=9000), output)
    rewrite(Path(output, name), change(Path(output, name).read_bytes()))
    assert_is_refused("run", output)


def test_other_weights_were_saved_under_the_outputs_metadata():
    distavg.average(save_folders([1, 3]), "out.safetensors")
    with safetensors.safe_open("out.safetensors", "pt") as file:
        save({"a": t(5), "b": t(5)}, "out.safetensors", metadata=file.metadata())
    assert_is_refused("run", "out.safetensors")


def at_one_time(run):
    for path in Path(run).rglob("*"):
        os.utime(path, (1, 1))
    return run


@pytest.mark.parametrize("output", ["out.pt", "out"])
@pytest.mark.parametrize("other", ["other", "run"])
def test_another_run_with_equal_names_sizes_and_times(output, other):
    distavg.average(at_one_time(save_folders([1, 3])), output)
    assert_is_refused(at_one_time(save_folders([5, 7], other)), output)


def test_the_parts_of_another_run_with_equal_names_sizes_and_times_are_not_kept():
    split = parts.split([at_one_time(save_folders([1, 3]))], "out", 2, {})
    parts.run_part(split.folder, 0)
    assert parts.split([at_one_time(save_folders([5, 7]))], "out", 2, {}).pending == [0, 1]


def test_a_part_that_is_damaged_is_not_done():
    split = parts.split([save_folders([1, 3], size=9000)], "out", 1, {})
    part = parts.run_part(split.folder, 0).outputs[0].path
    rewrite(part, zeroed(Path(part).read_bytes()))
    assert not parts.run_part(split.folder, 0).outputs[0].already_done
    parts.merge(split.folder)
    assert values_in(files_under("out")) == {2}


def test_a_copy_of_the_run_is_found_to_give_the_same_output():
    distavg.average(save_folders([1, 3]), "out")
    shutil.copytree("run", "copy")
    written = os.stat("out").st_ino
    assert "may be this average" in notices(distavg.plan("copy", "out"))
    report = distavg.average("copy", "out")
    assert (report.outputs[0].already_done, report.bytes_to_write, os.stat("out").st_ino) == (
        True,
        0,
        written,
    )


def test_a_server_that_gives_only_sizes(tmp_path, save_run):
    with serving(tmp_path) as server:
        server.fault = lambda _: "no tag"
        urls = [f"{server.url}/{path}" for path in save_run({"w": t(v)} for v in (1, 3))]
        distavg.average(urls, "out.pt")
        assert distavg.average(urls, "out.pt").outputs[0].already_done
        save_run({"w": t(v)} for v in (5, 3))
        assert_is_refused(urls, "out.pt")


def test_an_upload_that_could_not_state_its_crc(s3):
    output = f"{s3.url}/out.safetensors"
    distavg.average(save_folders([1, 3], size=9000), output)
    s3.direct.pipe_file(output, zeroed(s3.direct.cat_file(output)))
    with pytest.raises(distavg.OutputError, match="is not this average"):
        distavg.average("run", output)


@pytest.mark.parametrize("output", ["out.pt", "mine"])
def test_a_dry_run_shows_the_plan_even_if_the_output_exists(output):
    save_folders([1, 3])
    path = save({"w": torch.ones(1)}, "mine/a.pt" if output == "mine" else output)
    done = command("run", "-o", output, "--dry-run")
    assert done.returncode == 0
    assert "checkpoint-2" in done.stdout
    assert "The run would be refused" in done.stdout
    assert load(path) == {"w": t(1)}


def test_two_components_of_an_input_have_swapped_their_names():
    for step in (1, 2):
        for name, value in (("unet", step), ("unet_ema", 10 * step)):
            save({"w": t(value)}, f"run/checkpoint-{step}/{name}/diffusion_pytorch_model.safetensors")
    distavg.average("run", "out")
    for old, new in (("unet", "spare"), ("unet_ema", "unet"), ("spare", "unet_ema")):
        os.rename(f"run/checkpoint-1/{old}", f"run/checkpoint-1/{new}")
    assert_is_refused("run", "out")


def test_a_folder_that_has_gained_files_is_done_unless_they_are_weights():
    distavg.average(save_folders([1, 3]), "out")
    Path("out/results.csv").write_text("0.9")
    assert "has gained results.csv" in command("run", "-o", "out", check=True).stderr
    save({"a": t(9), "b": t(9)}, "out/model.safetensors")
    with pytest.raises(distavg.OutputError, match=r"has gained model.safetensors"):
        distavg.average("run", "out")


def test_a_folder_whose_record_was_emptied_is_not_done_and_can_be_replaced():
    distavg.average(save_folders([1, 3]), "out")
    Path("out/distavg.json").write_text("")
    assert_is_refused("run", "out")
    distavg.average("run", "out", last=1, force=True)
    assert values_in(files_under("out")) == {3}


def test_a_part_refuses_another_run_with_equal_names_sizes_and_times_but_not_a_new_link():
    folder = parts.split([at_one_time(save_folders([1, 3]))], "out", 2, {}).folder
    os.link(f"run/checkpoint-1/{SHARDS['a']}", "link")
    parts.run_part(folder, 0)
    at_one_time(save_folders([5, 7]))
    with pytest.raises(distavg.InputError, match="changed after the split"):
        parts.run_part(folder, 1)
