"""Which files of a run are its series, in which order, and what counts once."""

import glob
import os
import shutil

import pytest
import torch
from helpers import averaged, chosen, load, notices, save, stepped, t, write

import distavg
from distavg import InputError

WAYS = ["run", "run/*.pt", "shell"]


def given(way):
    return sorted(glob.glob("run/*.pt")) if way == "shell" else way


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("copy", [shutil.copy, os.link])
def test_a_copy_of_the_last_counts_once(way, is_bare, copy):
    for step in range(200, 1201, 200):
        save({"w": t(step)} if is_bare else stepped(step, step), f"run/step_{step}.pt")
    copy("run/step_1200.pt", "run/last.pt")
    assert chosen(given(way), last=3) == ["step_800.pt", "step_1000.pt", "step_1200.pt"]
    assert len(chosen(given(way))) == 6


@pytest.mark.parametrize("way", WAYS)
def test_best_counts_no_twin_twice_and_a_twin_lends_its_score(way):
    for step, loss in ((1, 3.0), (2, None), (3, 2.0), (4, 4.0)):
        save(stepped(step, step, val_loss=loss), f"run/step_{step}.pt")
    save(stepped(2, 2, val_loss=1.0), "run/best.pt")
    assert chosen(given(way), best=2, metric="val_loss") == ["step_2.pt", "step_3.pt"]


def test_twins_without_checksums_are_compared_to_the_last_byte():
    weights = torch.zeros(3_000_000)
    run = [save({"w": weights + step}, f"run/step_{step}.safetensors") for step in (1, 2)]
    assert chosen([*run, shutil.copy(run[1], "run/last.safetensors")]) == chosen(run)
    weights[-1] = 1
    assert len(chosen([*run, save({"w": weights + 2}, "run/last.safetensors")])) == 3


def test_equal_weights_are_no_twins_at_other_steps_or_with_coefficients(save_run):
    run = save_run(stepped(value) for value in (1, 1, 4))
    assert averaged(run)["model"]["w"] == 2
    assert averaged([*run[1:], shutil.copy(run[2], "run/last.pt")], weights=[1, 1, 1])["model"]["w"] == 3


@pytest.mark.parametrize(
    ("name", "checkpoint", "joins"),
    [
        ("model_final.pt", stepped(9, 250), True),
        ("interrupted.pt", stepped(9, 250), True),
        ("best/model.pt", stepped(9, 250), True),
        ("last.pt", stepped(9, 150), False),
        ("last.pt", stepped(9, 200), False),
        ("last.pt", stepped(9), False),
        ("ema.pt", stepped(9, 250), False),
        ("critic.pt", {"model": {"w": t(1, 2)}, "step": 250}, False),
        ("pretrained/final.pt", stepped(9, 250), False),
        ("pretrained.pt", stepped(9, 9000), False),
        ("init.pt", stepped(9, 250), False),
        ("bad-model-0.pt", stepped(9, 250), False),
        ("final.pt", {"ema": {"a.w": t(9)}, "step": 250}, False),
    ],
)
def test_an_unnumbered_file_joins_only_if_its_own_step_shows_it_to_be_the_newest(name, checkpoint, joins):
    for step in (100, 200):
        save(stepped(step, step), f"run/step_{step}.pt")
    save(checkpoint, f"run/{name}")
    plan = distavg.plan("run", last=2)
    assert [each.step for each in plan.outputs[0].checkpoints] == ([200, 250] if joins else [100, 200])
    assert joins or f"run/{name}" in [each.path for each in plan.passed_over]


def test_with_best_any_file_that_has_a_score_joins():
    for name, step, loss in (("step_100", 100, 3), ("step_200", 200, 2), ("best", 150, 1)):
        save(stepped(step, step, val_loss=loss), f"run/{name}.pt")
    assert chosen("run", best=2, metric="val_loss") == ["best.pt", "step_200.pt"]


@pytest.mark.parametrize(
    "checkpoints",
    [
        {  # FunASR
            "model.pt.ep1.900": {"step": 900, "batch_total": 900, "epoch": 1},
            "model.pt.ep1": {"step": 0, "batch_total": 1000, "epoch": 1},
            "model.pt.ep2.300": {"step": 300, "batch_total": 1300, "epoch": 2},
            "model.pt.ep2": {"step": 0, "batch_total": 2000, "epoch": 2},
        },
        {f"{name}.pt": {"trainer": {"iteration": k, "epoch_length": 2}} for k, name in enumerate("cab", 1)},
        {
            "model_0000099.pth": {"iteration": 99},
            "model_0000199.pth": {},
            "model_final.pth": {"iteration": 249},
        },
        {f"epoch{epoch}_step{step}.pt": {} for epoch, step in ((1, 500), (1, 1000), (2, 500), (2, 1000))},
        {f"checkpoint_{epoch}_{step}.pt": {} for epoch, step in ((1, 500), (1, 1000), (2, 1500))},
        {f"model_epoch{epoch}_batch{batch}.pt": {} for epoch in (1, 2) for batch in (100, 500)},
        {
            f"step_{step}.pt": {"step": step, "epoch": epoch}
            for step, epoch in ((1, 2), (2, 3), (3, 0), (4, 1))
        },
        {f"step_{step}.pt": {"steps": 1000} for step in (9, 10, 11)},
        {f"step_{step}.pt": {} for step in ("750k", "1M", "1.5M")},
        {f"epoch_{epoch}.pt": {} for epoch in ("0.5", "1.0", "1.5", "10.0")},
        {f"epoch_{epoch}.pt": {} for epoch in (-1, 0, 1)},
        {f"model.{epoch}.{loss}.pt": {} for epoch, loss in (("08", "0.50"), ("09", "0.70"), ("10", "0.20"))},
        {f"model_{accuracy}_{k}.pt": {} for k, accuracy in enumerate((71, 85, 83, 80))},
        {f"epoch_{name}.pt": {} for name in ("1", "2", "3_best", "4", "5_best")},
        {f"resnet_avg_{k}.pt": {} for k in (9, 10, 11)},
        {f"resnet_100epochs_{k}.pt": {} for k in (8, 9, 10)},
        {f"ckpt_{step}_{code}.pt": {} for step, code in ((9, "f3a91c"), (10, "0b77de"), (11, "9c1ea2"))},
        {f"2026-12-{day}_23-59.pt": {} for day in (29, 30, 31)},
        {
            "epoch-1.pt": {"step": 5},
            "checkpoint-8.pt": {"step": 8},
            "epoch-2.pt": {"step": 10},
            "checkpoint-16.pt": {"step": 16},
        },
    ],
    ids=lambda checkpoints: next(iter(checkpoints)),
)
def test_the_last_are_the_newest(checkpoints):
    run = [
        save(stepped(k) | envelope, f"run/{name}") for k, (name, envelope) in enumerate(checkpoints.items())
    ]
    assert chosen("run", last=2) == chosen(run[::-1], last=2) == list(checkpoints)[-2:]


def test_fairseq_counts_the_epoch_that_has_ended():
    for epoch in (1, 2, 3):
        iterator = {"epoch": epoch + 1, "iterations_in_epoch": 0}
        envelope = {
            "optimizer_history": [{"num_updates": 10 * epoch}],
            "extra_state": {"train_iterator": iterator},
        }
        save(stepped(epoch) | envelope, f"run/checkpoint{epoch}.pt")
    assert chosen("run", max_epoch=2) == ["checkpoint1.pt", "checkpoint2.pt"]


def test_numbers_in_unlike_names_are_no_steps():
    models = [save({"w": t(k)}, f"{name}.safetensors") for k, name in enumerate(("real_v51", "dream_8"))]
    (output,) = distavg.plan(models).outputs
    assert [(each.path, each.step) for each in output.checkpoints] == [(path, None) for path in models]


@pytest.mark.parametrize(
    "options", [{"last": 2}, {"every": 2}, {"method": "wma"}, {"method": "ema", "decay": 0.5}]
)
def test_where_the_order_matters_it_must_be_known(save_run, options):
    a, b = (
        save_run((stepped(k + offset) for k in (1, 2)), f"{run}/step_{{}}.pt")
        for run, offset in (("a", 0), ("b", 4))
    )
    with pytest.raises(InputError, match="differ, and have the same step"):
        distavg.plan(["a", "b"], **options)
    with pytest.raises(InputError, match=r"the step of other.pt is unknown"):
        distavg.plan([*a, save(stepped(9), "other.pt")], **options)
    assert distavg.plan(["a", "b"], order="listed", **options).outputs[0].reference == b[1]
    assert [each.path for each in distavg.plan(["b", "a"]).outputs[0].checkpoints] == [b[0], a[0], b[1], a[1]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model_val_loss=0.5", "model_val_loss=0.4"], "nothing gives the steps"),
        (["model_31-01-2024", "model_01-02-2024"], "nothing gives the steps"),
        (["bs32_step200", "bs32_step400", "bs64_step150", "bs64_step300"], "2 series"),
        (["vit_100ep/model", "vit_300ep/model"], "2 runs"),
    ],
)
def test_names_that_give_no_order(names, message):
    for k, name in enumerate(names):
        save({"w": t(k)}, f"run/{name}.pt")
    with pytest.raises(InputError, match=message):
        distavg.plan("run", last=2)


def test_the_final_file_of_another_model_stays_out():
    for name, step in (
        ("generator_1", 1),
        ("generator_2", 2),
        ("discriminator_final", 3),
        ("generator_final", 3),
    ):
        save(stepped(len(name) + step, step), f"run/{name}.pt")
    assert chosen("run", last=2) == ["generator_2.pt", "generator_final.pt"]


def test_several_series_from_a_shell_are_named(save_run):
    run = save_run([stepped(1), stepped(2)]) + save_run([stepped(3), stepped(4)], "run/step_{}-EMA.pt")
    assert "2 steps have several checkpoints each" in notices(distavg.plan(run))


@pytest.mark.parametrize("place", ["lightning_logs/version_0/checkpoints", "runs/train/weights", "a/b/c/d"])
def test_a_run_is_found_wherever_it_lies(save_run, place):
    save_run((stepped(k) for k in (1, 3)), f"top/{place}/step_{{}}.pt")
    save(stepped(9), "top/pretrained/backbone.pt")
    write("top/samples/1.png", b"")
    assert averaged("top")["model"]["w"] == 2


@pytest.mark.parametrize(
    "names",
    [
        ["version_0/checkpoints/epoch=3.ckpt", "version_1/checkpoints/epoch=5.ckpt"],
        ["seed_1/model.pt", "seed_2/model.pt"],
        ["seed_1/model.safetensors", "seed_2/model.safetensors"],
        ["fold_1/step_1.pt", "fold_1/step_2.pt", "fold_2/final.pt"],
        ["a/step_1.pt", "a/step_2.pt", "b/weights/step_3.pt", "b/weights/step_4.pt"],
        ["train/weights/last.pt", "train2/weights/last.pt"],
        ["4815162/model_1.pt", "4815162/model_2.pt", "4815163/model_3.pt", "4815163/model_4.pt"],
        ["lr=0.1/model.pt", "lr=0.2/model.pt"],
    ],
    ids=lambda names: names[-1],
)
def test_several_runs_are_an_error_that_names_each(names):
    for k, name in enumerate(names):
        save({"w": t(k)}, f"top/{name}")
    with pytest.raises(InputError, match="holds 2 runs") as refusal:
        distavg.plan("top")
    assert all(f"top/{os.path.dirname(name)}" in str(refusal.value) for name in names)


def test_runs_that_the_user_lists_are_pooled_and_a_glob_is_taken_as_meant():
    for version, steps in enumerate(((1, 2), (3, 4))):
        for step in steps:
            save(stepped(step), f"version_{version}/step_{step}.pt")
        save(stepped(10 * version), f"fold_{version}/final.pth")
    assert chosen(["version_1", "version_0"], last=3) == chosen("version_*", last=3)
    assert averaged("version_*", last=3)["model"]["w"] == 3
    assert averaged("fold_*/final.pth")["model"]["w"] == 5


def test_the_outermost_series_is_the_run(save_run):
    save_run(stepped(k) for k in (1, 3))
    inner = save_run((stepped(k) for k in (8, 9)), "run/finetune/step_{}.pt")
    assert [each.path for each in distavg.average("run", "out.pt").passed_over] == inner
    assert load("out.pt")["model"]["w"] == 2


@pytest.mark.parametrize("folder", ["checkpoint-5", "epochs_100", "step_3"])
@pytest.mark.parametrize("names", [("step_1.pt", "step_2.pt"), ("1.pt", "2.pt"), ("best.pt", "last.pt")])
def test_a_folder_whose_contents_state_different_steps_is_a_run(folder, names):
    for step, name in enumerate(names, 1):
        save(stepped(step, step), f"{folder}/{name}")
    assert chosen(folder) == list(names)


def test_the_reference_is_the_last_with_a_positive_coefficient_or_the_one_that_is_named(save_run):
    run = save_run({"model": {"w": t(k), "ids": torch.tensor([k, k])}, "note": k} for k in (1, 2, 3))
    for options, k in (({"weights": [1, 1, -1]}, 2), ({"reference": run[0]}, 1), ({}, 3)):
        result = averaged(run, **options)
        assert (result["note"], result["model"]["ids"].tolist()) == (k, [k, k])
    distavg.average(run, "named.pt", reference=os.path.abspath(run[0]))
    assert distavg.inspect("named.pt").record["options"] == {"reference": "step_1.pt"}
