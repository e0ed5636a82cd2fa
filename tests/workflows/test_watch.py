"""A watch counts each checkpoint once, when it is whole, whatever is deleted or killed."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    INDEX,
    SHARDS,
    assert_is_average,
    averaged,
    command,
    corrupt,
    files_under,
    load,
    notices,
    save,
    save_folders,
    stepped,
    t,
    train,
    values_in,
    write,
)

import distavg
from distavg.workflows.watch import steps
from distavg.workflows.work_folder import WorkFolder


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(steps, "_RETRY_SECONDS", (0,))


def put(step, value=None, name="run/step_{}.pt"):
    return save(stepped(step if value is None else value, step), name.format(step))


def updated(**options):
    distavg.update("run", "out.pt", **options)
    return load("out.pt")["model"]["w"].item()


def truncate(path):
    os.truncate(path, os.path.getsize(path) // 2)


def unrolled(decays):
    coefficients = [1.0]
    for decay in decays:
        coefficients = [c * decay for c in coefficients] + [1 - decay]
    return coefficients


STEPS = [10, 20, 40, 50, 90]
GAPS = [10, 20, 10, 40]
POWER = 7.94  # gamma + 1, for a sigma_rel of 0.1 (Karras et al., appendix C).


@pytest.mark.parametrize(
    ("options", "coefficients"),
    [
        ({}, [1 / 5] * 5),
        ({"method": "wma"}, [k / 15 for k in range(1, 6)]),
        ({"method": "ema", "decay": 0.6}, unrolled([0.6] * 4)),
        ({"method": "ema", "decay": 0}, [0, 0, 0, 0, 1]),
        ({"method": "ema", "decay": 1}, [1, 0, 0, 0, 0]),
        (
            {"method": "ema", "decay": 0.85, "warmup": True},
            unrolled(min(0.85, (1 + step) / (10 + step)) for step in STEPS[1:]),
        ),
        ({"method": "step-ema", "decay": 0.98}, unrolled(0.98**gap for gap in GAPS)),
        ({"min_step": 20, "max_step": 50}, [0, 1 / 3, 1 / 3, 1 / 3, 0]),
    ],
)
def test_each_method_over_checkpoints_that_are_deleted(options, coefficients):
    run = list(train(5, torch.bfloat16))
    for step, checkpoint in zip(STEPS, run, strict=True):
        save(checkpoint, f"run/step_{step}.pt")
        if step != 40:
            distavg.update("run", "out.pt", dtype="float32", **options)
            for path in set(Path("run").iterdir()) - {Path(f"run/step_{step}.pt")}:
                path.unlink()
    found, used = load("out.pt"), 4 if "max_step" in options else 5
    for section in ("model", "model_ema"):
        assert_is_average(found[section], [each[section] for each in run[:used]], coefficients[:used])
    assert torch.equal(found["model"]["frozen"], run[0]["model"]["frozen"].float())
    assert (found["epoch"], "optimizer" in found) == (used, False)


def test_a_sweep_of_power_emas_reads_each_checkpoint_once():
    for step in STEPS:
        path = put(step)
        report = distavg.update("run", "{sigma_rel}.pt", method="power-ema", sigma_rel=[0.1, 0.28867])
        assert [name for name in report.ranks[0].checkpoints if name.startswith("run")] == [path]
    for name, power in (("0.1.pt", POWER), ("0.28867.pt", 1)):
        edges = [(step / 90) ** power for step in (0, *STEPS)]
        expected = sum(step * (edges[k + 1] - edges[k]) for k, step in enumerate(STEPS))
        assert load(name)["model"]["w"].item() == pytest.approx(expected, rel=1e-4)


def test_a_slow_decay_does_not_scale_the_sum():
    for step in range(1, 41):
        save({"w": t(3.3, step)}, f"run/step_{step}.pt")
        distavg.update("run", "out.pt", method="ema", decay=0.9999)
    assert torch.equal(load("out.pt")["w"][0], torch.tensor(3.3))


@pytest.mark.parametrize("kind", ["files", "folders"])
def test_an_update_opens_no_checkpoint_that_is_counted(kind, monkeypatch):
    def add(count):
        return save_folders(range(count), "all") if kind == "folders" else [put(k) for k in range(count)]

    add(4)
    if kind == "folders":
        os.rename("all", "run")
    distavg.update("run", "out")
    newest = "run/checkpoint-5" if kind == "folders" else put(4)
    if kind == "folders":
        os.rename(f"{add(5)}/checkpoint-5", newest)
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *a, **k: opened.append(path) or real_open(path, *a, **k))
    report = distavg.update("run", "out")
    assert len(report.outputs[0].checkpoints) == 5
    assert {"/".join(path.split("/")[:2]) for path in opened if path.startswith("run/")} == {newest}
    opened.clear()
    assert distavg.update("run", "out").outputs[0].already_done
    assert not [path for path in opened if path.startswith("run/")]


@pytest.mark.parametrize("name", ["run/{}.pt", "run/net_{}.pth", "run/epoch={}.ckpt", "run/ckpt-{}/model.pt"])
def test_a_run_that_keeps_one_checkpoint_without_a_step_in_it(name):
    for number in range(1, 4):
        shutil.rmtree("run", ignore_errors=True)
        save({"w": t(number)}, name.format(5 * number))
        distavg.update("run", "out.pt", method="wma")
    assert load("out.pt")["w"].item() == pytest.approx((1 + 4 + 9) / 6)


def test_one_file_that_is_overwritten():
    for step in (1, 2, 6):
        put(step, name="run/ckpt.pt")
        updated()
    os.utime("run/ckpt.pt")
    assert updated() == 3
    put(5, name="run/ckpt.pt")
    with pytest.raises(distavg.InputError, match="restart"):
        updated()


def test_one_file_without_a_step_needs_an_order():
    save(stepped(1), "run/model.pt")
    updated()
    save(stepped(5), "run/model.pt")
    with pytest.raises(distavg.InputError, match="--order mtime"):
        updated()
    assert updated(order="mtime") == updated(order="mtime") == 3


def test_copies_and_new_names_count_once_and_strays_not_at_all():
    save(stepped(100), "run/pretrained.pt")
    updated()
    put(1)
    assert updated() == 1
    put(2, name="run/last.pt")
    assert updated() == 1.5
    put(2)
    put(1, name="run/best.pt")
    assert updated() == 1.5
    put(6, name="run/step_6.pt.tmp")
    updated()
    os.rename("run/step_6.pt.tmp", "run/step_6.pt")
    assert updated() == 3
    for step in (1, 2, 6):
        os.remove(f"run/step_{step}.pt")
    assert updated() == 3


def test_the_output_takes_the_form_of_the_twin_that_is_named_for_its_step():
    for step in (1, 3):
        save(stepped(step, step, ema={"a.weight": t(0)} if step == 1 else None), "run/last.pt")
        distavg.update("run", "out.pt")
        save(stepped(step, step, name="numbered"), f"run/step_{step}.pt")
        distavg.update("run", "out.pt")
    assert load("out.pt") == stepped(2, 3, name="numbered")


def test_a_folder_that_gets_its_name_when_it_is_whole_is_not_reported_as_lost():
    save_folders([1, 3])
    os.rename("run/checkpoint-2", "run/tmp-checkpoint-2")
    os.rename(f"run/tmp-checkpoint-2/{INDEX}", INDEX)
    distavg.update("run", "out")
    os.rename(INDEX, f"run/tmp-checkpoint-2/{INDEX}")
    os.rename("run/tmp-checkpoint-2", "run/checkpoint-2")
    assert distavg.update("run", "out").notices == []
    assert values_in(files_under("out")) == {2}


def test_a_copy_without_a_step_does_not_take_the_place_of_a_deleted_one():
    for number in (1, 2):
        save(stepped(number), f"run/{number}.pt")
    updated()
    os.rename("run/2.pt", "run/best.pt")
    os.remove("run/1.pt")
    updated()
    save(stepped(6), "run/3.pt")
    assert updated() == 3


def test_without_steps_a_new_name_is_not_new_and_one_changed_number_is():
    weights = torch.zeros(999)
    for value in (1, 2, 6):
        weights[0] = value
        if os.path.exists("run/model.pt"):
            os.rename("run/model.pt", "run/model_prev.pt")
        save({"w": weights}, "run/model.pt")
        distavg.update("run", "out.pt", order="mtime")
    assert load("out.pt")["w"][0] == 3


@pytest.mark.parametrize("names", [("epoch_{}.pt", "last.pt"), ("last.pt", "epoch_{}.pt")])
@pytest.mark.parametrize("is_stated", [False, True])
def test_a_last_file_that_states_the_epoch_to_go_on_with_is_a_twin(names, is_stated):
    for epoch, value in enumerate((1, 2, 6)):
        for name in names:
            envelope = {"epoch": epoch + 1} if name == "last.pt" else {"epoch": epoch} if is_stated else {}
            save(stepped(value, **envelope), "run/" + name.format(epoch))
            updated()
    assert updated() == averaged("run", "plain.pt")["model"]["w"].item() == 3


@pytest.mark.parametrize("lead", [-1, 1])
@pytest.mark.parametrize("best_is_as_last", [False, True])
@pytest.mark.parametrize("last_comes_first", [False, True])
@pytest.mark.parametrize("has_steps", [False, True])
def test_files_that_count_their_epochs_differently(lead, best_is_as_last, last_comes_first, has_steps):
    for epoch in range(1, 7):
        saves = [("last.pt", epoch + lead)]
        saves += [(f"epoch_{epoch}.pt", epoch)] * (epoch in (3, 6))
        saves += [("best.pt", epoch + lead * best_is_as_last)] * (epoch in (2, 5))
        for name, stated in saves if last_comes_first else reversed(saves):
            save(stepped(2**epoch, 50 * epoch if has_steps else None, epoch=stated), f"run/{name}")
            updated()
    assert updated() == pytest.approx(126 / 6)


@pytest.mark.parametrize("name", ["last.pt", "epoch_{}.pt"])
def test_a_change_in_one_row_is_a_new_checkpoint(name):
    weights = torch.zeros(999)
    for epoch, value in enumerate((1, 2, 6)):
        weights[0] = value
        for each in ("last.pt", name.format(epoch)):
            save({"model": {"w": weights}, "epoch": epoch}, f"run/{each}")
            distavg.update("run", "out.pt")
    assert load("out.pt")["model"]["w"][0] == 3


def test_without_steps_a_change_in_any_section_is_a_new_checkpoint():
    for value in (1, 2, 6):
        save(stepped(0, model_ema={"w": t(value)}), "run/model.pt")
        updated(order="mtime")
    assert load("out.pt")["model_ema"] == {"w": t(3)}


def test_checkpoints_before_the_bounds_are_no_restart():
    put(1), put(2), put(4)
    assert updated(min_step=2) == updated(min_step=2) == 3


def test_the_last_of_a_run_that_goes_on_in_another_folder():
    put(1), put(5, name="resumed/step_{}.pt")
    updated(last=1)
    with pytest.raises(distavg.OutputError, match="is not this watch's"):
        distavg.update("resumed", "out.pt", last=1)
    distavg.update("resumed", "out.pt", last=1, resumed=True)
    assert load("out.pt")["model"] == {"w": t(5)}


def test_a_section_that_appears_later_has_a_way_on():
    put(1)
    updated()
    save(stepped(3, 3, model_ema={"w": t(9)}), "run/step_3.pt")
    with pytest.raises(distavg.MismatchError, match=r"the average so far lacks.*--only model") as refusal:
        updated()
    distavg.update("run", "out.pt", **refusal.value.advice[0].options)
    assert load("out.pt") == {"w": t(2)}


def test_an_older_checkpoint_gives_the_form_if_the_newest_is_gone():
    put(1), put(3)
    updated()
    os.remove("run/step_3.pt")
    assert distavg.update("run", "out.pt").outputs[0].already_done
    os.remove("out.pt")
    assert updated() == 2


@pytest.mark.parametrize("options", [{}, {"last": 2}])
def test_an_output_that_the_trainer_would_take_for_its_own_is_refused(real_runs, options):
    shutil.copytree(real_runs / "speechbrain" / "run", "run")
    folder = next(Path("run").rglob("CKPT+*")).parent
    with pytest.raises(distavg.OutputError, match="one of its checkpoints"):
        distavg.update("run", folder / "CKPT+average", **options)
    assert distavg.update("run", "CKPT+average", **options).outputs


def test_the_run_and_its_state_can_be_moved_together():
    put(1), put(2)
    distavg.update("run", "run/mean.pt")
    shutil.copytree("run", "moved", copy_function=shutil.copy)
    put(6, name="moved/step_{}.pt")
    distavg.update("moved", "moved/mean.pt")
    assert load("moved/mean.pt")["model"] == {"w": t(3)}
    assert len(distavg.plan("moved").outputs[0].checkpoints) == 3


@pytest.mark.parametrize("spoil", [truncate, corrupt])
@pytest.mark.parametrize(("method", "meanwhile", "final"), [("mean", 2, 2), ("wma", 1, 14 / 6)])
def test_one_that_is_still_being_written_waits(spoil, method, meanwhile, final):
    def put_large(step):
        return save({"model": {"w": t(step), "pad": torch.ones(9999)}}, f"run/step_{step}.pt")

    spoil(put_large(1))
    assert distavg.update("run", "out.pt", method=method).outputs == []
    put_large(1)
    spoil(put_large(2))
    put_large(3)
    assert "Waiting for run/step_2.pt" in notices(distavg.update("run", "out.pt", method=method))
    assert updated(method=method) == meanwhile
    put_large(2)
    assert updated(method=method) == pytest.approx(final)
    assert [each["step"] for each in distavg.inspect("out.pt").record["checkpoints"]] == [1, 2, 3]


def test_one_that_a_crash_left_half_written_holds_nothing_up_for_long():
    put(1), truncate(put(2)), put(4)
    os.utime("run/step_2.pt", (0, 0))
    assert "run/step_2.pt is not counted" in notices(distavg.update("run", "out.pt", method="wma"))
    assert updated(method="wma") == 3


def test_a_file_that_has_its_size_but_not_its_bytes_waits():
    save({"w": torch.ones(99_999)}, "run/step_1.safetensors")
    whole = Path(save({"w": torch.full((99_999,), 3.0)}, "run/step_2.safetensors"))
    data = whole.read_bytes()
    whole.write_bytes(data[:1000])
    os.truncate(whole, len(data))
    assert len(distavg.update("run", "out.pt").outputs[0].checkpoints) == 1
    whole.write_bytes(data)
    distavg.update("run", "out.pt")
    assert load("out.pt")["w"].unique().tolist() == [2]


@pytest.mark.parametrize("options", [{}, {"last": 3, "allow_fewer": True}])
def test_folders_that_grow_file_by_file(options):
    save_folders([1, 2, 6], "all")
    for step, mean in ((1, 1), (2, 1.5), (3, 3)):
        before = values_in(files_under("out")) if step > 1 else None
        os.makedirs(f"run/checkpoint-{step}")
        for name in (*SHARDS.values(), INDEX, "tokenizer.json"):
            distavg.update("run", "out", **options)
            if step > 1:
                assert values_in(files_under("out")) == before
            else:  # Nothing says that it is to have a tokenizer.
                assert os.path.exists("out") == (name == "tokenizer.json")
            shutil.copy(f"all/checkpoint-{step}/{name}", f"run/checkpoint-{step}")
        distavg.update("run", "out", **options)
        assert values_in(files_under("out")) == {mean}


def test_folders_that_are_half_deleted_change_nothing():
    for step in (1, 3):
        for name in ("encoder", "decoder"):
            save({"a.weight": t(step, ord(name[0]))}, f"run/step_{step}/{name}.pt")
        write(f"run/step_{step}/notes.txt", "kept")
    distavg.update("run", "out")
    before = files_under("out")
    for path in ("step_1/decoder.pt", "step_3/notes.txt", "step_3/encoder.pt"):
        os.remove(f"run/{path}")
        distavg.update("run", "out")
        assert files_under("out") == before


def test_those_that_were_deleted_before_they_could_be_read_are_named():
    put(10), put(20), truncate(put(30))
    updated()
    os.remove("run/step_30.pt")
    put(50)
    said = notices(distavg.update("run", "out.pt"))
    assert "run/step_30.pt was deleted" in said
    assert "no checkpoint of step 40." in said
    assert "deleted" not in notices(distavg.update("run", "out.pt"))


def test_one_that_is_deleted_while_it_is_read_is_named():
    put(1), put(2), put(4)
    report = distavg.update(
        "run", "out.pt", progress=lambda *_: Path("run/step_1.pt").unlink(missing_ok=True)
    )
    assert "run/step_1.pt was deleted" in notices(report)
    assert updated() == 3


@pytest.mark.parametrize("again", ["run/step_20.pt", "run/step_25.pt", "run/step_30.pt", "run/step_30-v1.pt"])
def test_a_restart_from_an_earlier_step_is_an_error_whose_advice_works(again):
    put(10), put(20), put(30)
    updated()
    put(20)  # The same weights again are no restart.
    assert updated() == 20
    before = files_under("out.pt.state"), files_under("out.pt")
    put(int(again[9:11]), -1, again)
    with pytest.raises(distavg.InputError, match=r"restart.*--resumed") as refusal:
        updated()
    assert (files_under("out.pt.state"), files_under("out.pt")) == before
    put(40)
    assert updated(**refusal.value.advice[0].options) == 25


@pytest.mark.parametrize(
    "change", [{"decay": 0.6}, {"method": "mean", "decay": None}, {"min_step": 0}, {"exclude": "w"}]
)
def test_changed_options_do_not_mix_with_an_old_state(change):
    put(1), put(3)
    options = {"method": "ema", "decay": 0.5}
    updated(**options)
    os.remove("run/step_1.pt")
    with pytest.raises(distavg.UsageError, match=r"out\.pt\.state holds an average with"):
        updated(**options | change)
    assert updated(**options | {"decay": "0.50", "dtype": "float16"}) == 2
    assert load("out.pt")["model"]["w"].dtype == torch.float16
    assert updated(**options | change, force=True) == 3


def test_another_run_is_refused_unless_it_continues_the_first():
    put(1), put(5, name="resumed/step_{}.pt")
    updated()
    with pytest.raises(distavg.UsageError, match=r"holds an average of /.*/run"):
        distavg.update("resumed", "out.pt")
    shutil.rmtree("run")
    distavg.update("resumed", "out.pt", resumed=True)
    assert load("out.pt")["model"] == {"w": t(3)}


@pytest.mark.parametrize(
    "options",
    [
        {"method": "wsm"},
        {"every": 2},
        {"weights": [1, 2]},
        {"missing": "average"},
        {"last": 2, "weights_for": "w=1,2"},
        {"exclude": "nothing"},
    ],
)
def test_what_has_no_running_form_leaves_no_state(options):
    put(1), put(2)
    with pytest.raises(distavg.DistavgError, match=r"running form|a watch|matches no tensor"):
        updated(**options)
    assert os.listdir() == ["run"]


def test_adapters_need_factors():
    for step in (1, 3):
        factors = {"a.lora_A.weight": torch.full((1, 4), 1.0 * step), "a.lora_B.weight": torch.ones(4, 1)}
        save(factors, f"run/checkpoint-{step}/adapter_model.safetensors")
        write(f"run/checkpoint-{step}/adapter_config.json", '{"peft_type": "LORA", "r": 1}')
        if step == 1:
            with pytest.raises(distavg.UsageError, match="--factors"):
                distavg.update("run", "out")
        distavg.update("run", "out", factors=True)
    assert load("out/adapter_model.safetensors")["a.lora_A.weight"].unique().tolist() == [2]


@pytest.mark.parametrize("options", [{}, {"last": 2}])
def test_a_watch_replaces_its_own_output_and_nothing_else(options):
    first, _ = put(1), put(3)
    distavg.average("run", "plain.pt")
    distavg.update("run", "other.pt", method="wma", **options)
    shutil.copy("other.pt", "copy.pt")
    before = files_under(".")
    for output, force in (("plain.pt", False), ("copy.pt", False), (first, True)):
        with pytest.raises(distavg.OutputError):
            distavg.update("run", output, force=force, **options)
    assert files_under(".") == before
    assert updated(**options) == 2
    os.remove("out.pt")
    assert updated(**options) == 2


def test_an_output_whose_state_is_lost_is_kept():
    put(1), put(3)
    updated()
    shutil.rmtree("out.pt.state")
    with pytest.raises(distavg.OutputError, match="is not this watch's"):
        updated()


def test_the_state_goes_on_while_a_folder_output_has_other_files():
    save_folders([1, 2, 6], "all")
    os.mkdir("run")
    for step in (1, 2, 3):
        shutil.rmtree(f"run/checkpoint-{step - 1}", ignore_errors=True)
        os.rename(f"all/checkpoint-{step}", f"run/checkpoint-{step}")
        report = distavg.update("run", "out")
        write("out/results.txt", "mine")
    assert "out has gained results.txt" in notices(report)
    assert values_in(files_under("out")) == {1}
    os.remove("out/results.txt")
    distavg.update("run", "out")
    assert values_in(files_under("out")) == {3}


def test_with_last_or_best_the_output_follows_and_there_is_no_state():
    for step, (loss, last, best) in enumerate([(1, None, 1), (3, 1.5, 1), (0, 2.5, 3)], 1):
        save(stepped(step, step, loss=loss), f"run/step_{step}.pt")
        report = distavg.update("run", "last.pt", last=2)
        assert (load("last.pt")["model"]["w"].item() if report.outputs else None) == last
        distavg.update("run", "best.pt", best=1, metric="loss")
        assert load("best.pt")["model"]["w"].item() == best
    assert distavg.update("run", "last.pt", last=2).outputs[0].already_done
    assert sorted(os.listdir()) == ["best.pt", "last.pt", "run"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_damaged_or_newer_state_is_refused(dtype):
    save({"w": torch.ones(9999, dtype=dtype)}, "run/step_1.pt")
    distavg.update("run", "out.pt")
    save({"w": torch.zeros(9999, dtype=dtype)}, "run/step_2.pt")
    (sums,), index = Path("out.pt.state").glob("sum-*"), Path("out.pt.state/state.json")
    corrupt(sums)
    with pytest.raises(distavg.FormatError, match="CRC"):
        distavg.update("run", "out.pt")
    text = index.read_text()
    for change, words in (({"version": 2}, "newer distavg"), ({"counted": []}, "damaged")):
        index.write_text(json.dumps(json.loads(text) | change))
        with pytest.raises(distavg.InputError, match=words):
            distavg.update("run", "out.pt")


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_end_at_the_states_commit_counts_nothing_twice(when, monkeypatch):
    def dying(folder, fields, write=WorkFolder.write):
        if when == "after":
            write(folder, fields)
        raise KeyboardInterrupt

    put(1)
    updated()
    put(5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WorkFolder, "write", dying)
        updated()
    assert updated() == 3
    assert len(os.listdir("out.pt.state")) == 2


def test_a_run_and_an_output_at_urls(s3):
    for step in (1, 5):
        s3.put(put(step))
        distavg.update(f"{s3.url}/run", f"{s3.url}/out.pt")
        s3.direct.rm(f"{s3.bucket}/run/step_{step}.pt")
    s3.direct.get_file(f"{s3.bucket}/out.pt", "out.pt")
    assert load("out.pt")["model"] == {"w": t(3)}


def test_once_prints_the_output_and_exits_with_0_while_it_waits():
    os.mkdir("run")
    done = command("watch", "run", "-o", "out.pt", "--once", check=True)
    assert (done.stdout, os.listdir()) == ("", ["run"])
    put(1)
    done = command("watch", "run", "-o", "out.pt", "--once", check=True)
    assert (done.stdout, done.stderr) == ("out.pt\n", "out.pt now has 1 checkpoint, up to step_1.pt.\n")


def counted():
    record = distavg.inspect("out.pt").record if os.path.exists("out.pt") else {}
    return len(record.get("checkpoints", ()))


@pytest.mark.parametrize("kills", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_a_watcher_that_is_killed_at_random_beside_a_run_that_keeps_two(kills):
    chance, run = random.Random(0), []
    launch = [sys.executable, "-m", "distavg", "watch", "run", "-o", "out.pt", "--interval", "0.01"]
    for step, checkpoint in enumerate(train(kills, width=4000), 1):
        with subprocess.Popen(launch, stdout=subprocess.DEVNULL) as watcher:
            try:
                while counted() < step - 2:  # So that none is deleted before it is read.
                    assert watcher.poll() is None
                    time.sleep(0.01)
                Path(f"run/step_{step - 2}.pt").unlink(missing_ok=True)
                run.append(load(save(checkpoint, f"run/step_{step}.pt"))["model"])
                time.sleep(chance.uniform(0, 0.35))
                assert watcher.poll() is None
            finally:
                watcher.kill()
    distavg.update("run", "out.pt")
    assert_is_average(load("out.pt")["model"], run)
    assert torch.equal(load("out.pt")["model"]["frozen"], run[0]["frozen"])
    assert (sorted(os.listdir()), len(os.listdir("out.pt.state"))) == (["out.pt", "out.pt.state", "run"], 2)
