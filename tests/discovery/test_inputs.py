"""List files, run folders and globs."""

import os
from pathlib import Path

import pytest
from helpers import averaged, chosen, command, load, save, t

import distavg
from distavg import InputError


def make(*names, folder="run"):
    return [save({"w": t(number)}, f"{folder}/{name}") for number, name in enumerate(names)]


@pytest.mark.parametrize(
    "text",
    [
        "run/a b.pt\nrun/é[1].pt",
        "\ufeff# the run\r\n\r\n  run/a b.pt \t\r\nrun/é[1].pt\r\n",
        "run/a b.pt\rrun/é[1].pt\r",
        "\"run/a b.pt\"\n'run/é[1].pt'\n",
        "~/run/a b.pt\n./run/é[1].pt\n",
        "run/a b.pt;1;\n;;\nrun/é[1].pt;1;\n",
        "run/a b.pt 1\nrun/é[1].pt\t1.0\n",
        '"run/a b.pt",0.5\nrun/é[1].pt, 5e-1\n',
    ],
)
def test_a_list_as_people_write_it(monkeypatch, tmp_path, text):
    monkeypatch.setenv("HOME", str(tmp_path))
    make("a b.pt", "é[1].pt", "é1.pt")
    Path("paths.txt").write_bytes(text.encode())
    assert averaged("paths.txt") == {"w": t(0.5)}


def test_coefficients_in_a_list_and_names_that_end_in_numbers():
    make("x 1", "x 3")
    Path("names.txt").write_text("run/x 1\nrun/x 3\n")
    Path("weighted.txt").write_text("run/x 1 1\nrun/x 3 3\n")
    Path("half.txt").write_text("run/x 1\nrun/x 3 3\n")
    assert (averaged("names.txt")["w"].item(), averaged("weighted.txt")["w"].item()) == (0.5, 0.75)
    with pytest.raises(InputError, match="'run/x 1' has no coefficient"):
        distavg.plan("half.txt")


def test_relative_paths_are_looked_for_here_and_beside_the_list():
    make("a.pt", "b.pt")
    Path("run/paths.txt").write_text("a.pt\nrun/b.pt\n")
    assert chosen("run/paths.txt") == ["a.pt", "b.pt"]
    make("a.pt", folder=".")
    with pytest.raises(InputError, match="both in the current folder and beside the list"):
        distavg.plan("run/paths.txt")


def test_all_missing_files_are_named_at_once():
    Path("paths.txt").write_text("\n".join([*make("3.pt"), "run/1.pt", "run/2.pt"]))
    with pytest.raises(distavg.MissingFileError, match=r"run/1.pt\n  run/2.pt"):
        distavg.plan("paths.txt")


def test_a_file_that_is_listed_twice_points_to_coefficients():
    make("a.pt")
    with pytest.raises(InputError, match=r"listed twice.*--weights"):
        distavg.plan(["run/a.pt", "./run/a.pt"])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("paths.txt", b"\n# nothing\n", "lists no checkpoints"),
        ("paths.txt", "a.pt".encode("utf-16"), "save it as UTF-8"),
        ("paths.txt", "a.pt".encode("utf-16-le"), "save it as UTF-8"),
        ("paths.txt", b"a\n" * 100_001, "over the limit of 100,000"),
        ("a.pt", b"", "is empty"),
        ("a.pt", b"<html>Not found</html>", "is not a checkpoint"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.safetensors", (300 << 20).to_bytes(8, "little") + b"{}", "truncated"),
    ],
    ids=range(8),
)
def test_bad_input_gets_one_line_and_no_output(name, data, message):
    Path(name).write_bytes(data)
    done = command(name)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
    assert os.listdir() == [name]


def test_the_format_is_told_by_content():
    os.rename(save({"w": t(1)}, "a.safetensors"), "a.pt")
    os.rename(save({"w": t(3)}, "b.pt"), "b")
    assert averaged(["a.pt", "b"]) == {"w": t(2)}


def test_stdin_and_pipes():
    listed = "\n".join(make("a.pt", "b.pt"))
    assert command("-", "-o", "1.pt", input=listed).stdout == "1.pt\n"
    assert command("/dev/stdin", "-o", "2.pt", input=listed).stdout == "2.pt\n"
    assert load("1.pt") == load("2.pt") == {"w": t(0.5)}


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint-30.pt", "checkpoint-270.pt"],
        ["100000.pt", "0900000.pt"],
        ["model.pt.ep7", "model.pt.ep10"],
        ["2epoch.pth", "10epoch.pth"],
        ["checkpoint-9.pth.tar", "checkpoint-10.pth.tar"],
        ["val_loss=0.9-epoch=2.ckpt", "val_loss=0.41-epoch=10.ckpt"],
        ["train_epoch_7_of_300.pt", "train_epoch_12_of_300.pt"],
    ],
)
def test_folders_and_globs_come_in_training_order(names):
    make(*names)
    assert chosen("run") == chosen("run/*") == chosen([f"run/{name}" for name in names[::-1]]) == names


def test_a_run_folder_passes_over_what_is_not_of_its_series():
    make("1.pt", "2.pt", "last.pt", "init.pt", "avg_5.pt", "recovery-3-100.pt", "valid.acc.ave_10best.pth")
    save({"state": {0: {"exp_avg": t(1)}}, "param_groups": []}, "run/optimizer_2.pt")
    Path("run/config.yaml").write_text("a: 1")
    Path("run/notes").write_text("hello")
    os.symlink("gone.pt", "run/final.pt")
    distavg.average("run", "run/3.pt")
    plan = distavg.plan("run")
    assert chosen("run") == ["1.pt", "2.pt"]
    assert {os.path.basename(each.path): each.reason for each in plan.passed_over} == {
        "last.pt": "unnumbered, with no step",
        "init.pt": "unnumbered, with no step",
        "final.pt": "a dangling link",
        "avg_5.pt": "an earlier average",
        "3.pt": "an earlier average",
        "valid.acc.ave_10best.pth": "an earlier average",
        "recovery-3-100.pt": "a recovery file",
        "optimizer_2.pt": "no model tensors",
    }


@pytest.mark.parametrize("steps", [[100], [100, 200]])
def test_two_series_are_an_error_with_a_glob_for_each(steps):
    make(*(f"{net}_{step}.pth" for net in "GD" for step in steps))
    with pytest.raises(InputError, match=r"'run/D_\[0-9\]\*.pth', 'run/G_\[0-9\]\*.pth'"):
        distavg.plan("run")
    assert chosen("run/G_[0-9]*.pth") == [f"G_{step}.pth" for step in steps]


def test_with_no_series_all_are_taken():
    make("warm.pt", "cold.pt", "resnet50_long.pt")
    assert chosen("run") == ["cold.pt", "resnet50_long.pt", "warm.pt"]


def test_two_files_for_one_step_count_once_if_they_are_the_same():
    make("step=4.ckpt", "step=8.ckpt")
    save({"w": t(1)}, "run/step=8-v1.ckpt")
    assert chosen("run") == ["step=4.ckpt", "step=8.ckpt"]
    save({"w": t(5)}, "run/step=8-v1.ckpt")
    with pytest.raises(InputError, match="named for one step, but their weights differ"):
        distavg.plan("run")
    assert averaged(["run/step=8.ckpt", "run/step=8-v1.ckpt"]) == {"w": t(3)}


def test_a_folder_for_each_step():
    for step in (30, 270):
        save({"module": {"w": t(step)}}, f"run/global_step{step}/mp_rank_00_model_states.pt")
        save(
            {"optimizer_state_dict": {"w": t(0)}},
            f"run/global_step{step}/zero_pp_rank_0_mp_rank_00_optim_states.pt",
        )
    assert [each.step for each in distavg.plan("run").outputs[0].checkpoints] == [30, 270]
    assert averaged("run") == {"module": {"w": t(150)}}


def test_names_cannot_command_the_terminal():
    run = [save({"\x1b[2Jw": t(1), "x": t(1)}, "\x1b]0;a\x07.pt"), save({"x": t(1)}, "b.pt")]
    for arguments in (run, ["inspect", *run], [run[0], "--dry-run"], [run[0]]):
        done = command(*arguments)
        assert "\x1b" not in done.stdout + done.stderr
        assert "\\x1b" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("run", "member"),
    [
        ("4815162", "checkpoint-{}/model.safetensors"),
        ("lr=0.001", "checkpoint-{}/model.safetensors"),
        ("run", "checkpoint-epoch-{}/model.safetensors"),
        ("run", "transformer_step_{}/model.safetensors"),
        ("run", "model.{}.safetensors"),
        ("run", "model_{}.safetensors"),
    ],
)
def test_a_run_with_weights_in_its_root_is_a_run(run, member):
    save({"w": t(9)}, f"{run}/model.safetensors")
    save({"state": {}, "param_groups": []}, f"{run}/optimizer.pt")
    for step in (100, 300):
        save({"w": t(step)}, f"{run}/{member.format(step)}")
    assert averaged(run) == {"w": t(200)}


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["ckpt_20240130_235000.pt", "ckpt_20240131_120000.pt", "ckpt_20240131_130000.pt"], [None] * 3),
        (["model_1_acc_93.pt", "model_2_acc_80.pt"], [1, 2]),
        (["model_1_of_300.pt", "model_2_of_300.pt"], [1, 2]),
        (["run_2_900.pt", "run_2_1000.pt"], [900, 1000]),
        (["step_1_reward_-2.5.pt", "step_2_reward_-0.5.pt", "step_3_reward_4.0.pt"], [1, 2, 3]),
        (["seed1_step100.pt", "seed2_step100.pt"], [100, 100]),
        (["model-v1.pt", "model-v2.pt"], [None, None]),
    ],
)
def test_the_number_that_varies_is_the_step(names, steps):
    run = make(*names)
    for given in ("run", "run/*"):
        members = distavg.plan(given).outputs[0].checkpoints
        assert [(each.path, each.step) for each in members] == list(zip(run, steps, strict=True))


@pytest.mark.parametrize(
    ("names", "given", "message"),
    [
        (["consolidated.00.pth", "consolidated.01.pth"], "run/consolidated.00.pth", "one rank's shard"),
        (["a_tp_rank0.pt", "a_tp_rank1.pt"], "run/a_tp_rank0.pt", "one rank's shard"),
        (
            ["iter_1/mp_rank_00/model.pt", "iter_1/mp_rank_01/model.pt"],
            "run/*/mp_rank_00/*",
            "one rank's shard",
        ),
        (
            ["step=8-loss=0.4.ckpt", "step=8-loss=0.7.ckpt", "step=9-loss=0.1.ckpt"],
            "run",
            "named for one step",
        ),
    ],
)
def test_files_that_are_no_series_of_whole_models_are_refused(names, given, message):
    make(*names)
    with pytest.raises(InputError, match=message):
        distavg.plan(given)


def test_rng_states_and_checksums_are_no_second_series():
    for number, path in enumerate(make("step_1.pt", "step_2.pt")):
        save({"cpu": t(1, 2).byte()}, f"run/rng_{number}.pt")
        Path(path + ".md5").write_text("0")
    assert chosen("run") == ["step_1.pt", "step_2.pt"]


def test_a_glob_of_folders_and_a_list_named_like_a_checkpoint():
    Path("best.ckpt.txt").write_text("\n".join(make("seed_1/model.pt", "seed_2/model.pt")))
    assert averaged("run/seed_*") == averaged("best.ckpt.txt") == {"w": t(0.5)}
