"""Where a score comes from, whose it is, and which end is best."""

import argparse
import json
import os

import pytest
import torch
from helpers import chosen, command, notices, save, stepped, t, write

import distavg
from distavg import InputError, UsageError


def lightning(epoch, saves=(), batches=None, optimizers=1, **callback):
    """As Lightning saves it, with ten batches an epoch."""
    state = {"monitor": "val_loss", "best_model_path": "", "best_k_models": dict(saves), **callback}
    return {
        "state_dict": {"w": t(epoch)},
        "epoch": epoch,
        "global_step": 10 * (epoch + 1) * optimizers,
        "pytorch-lightning_version": "2.6.6",
        "loops": {
            "fit_loop": {"epoch_loop.state_dict": {"_batches_that_stepped": batches or 10 * epoch + 9}}
        },
        "callbacks": {"ModelCheckpoint{'monitor': 'val_loss', 'mode': 'min'}": state},
    }


def lightning_log(path, losses):
    rows = (f"{epoch},{10 * epoch + 9},{loss}\n" for epoch, loss in enumerate(losses))
    write(path, "epoch,step,val_loss\n" + "".join(rows))


@pytest.mark.parametrize("given", ["run", "run/checkpoints", "run/checkpoints/*.ckpt"])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_manual_saves_are_ranked_by_the_log_and_not_by_another_epochs_score(given, optimizers):
    for epoch in range(4):
        stale = {"saves": {"/x/epoch=0-step=1.ckpt": t(0.1)[0]}, "current_score": t(0.1 + epoch)[0]}
        save(lightning(epoch, optimizers=optimizers, **stale), f"run/checkpoints/manual_{epoch}.ckpt")
    with pytest.raises(InputError, match="no metric named 'val_loss'"):
        distavg.plan(given, best=2, metric="val_loss")
    lightning_log("run/metrics.csv", [4, 1, 3, 2])
    assert chosen(given, best=2, metric="val_loss") == ["manual_1.ckpt", "manual_3.ckpt"]


def test_windows_paths_in_best_k_models():
    losses = [3, 1, 2]
    for epoch in range(3):
        saves = {f"C:\\exp\\ckpt\\epoch={k}.ckpt": t(losses[k])[0] for k in range(epoch + 1)}
        save(lightning(epoch, saves, dirpath="C:\\exp\\ckpt"), f"run/epoch={epoch}.ckpt")
    assert chosen("run", best=2, metric="val_loss") == ["epoch=1.ckpt", "epoch=2.ckpt"]


def test_a_log_counts_only_if_it_is_known_to_be_this_runs():
    for epoch in range(2):
        save(lightning(epoch), f"a/version_1/epoch={epoch}.ckpt")
        save(lightning(epoch), f"b/checkpoints/epoch={epoch}.ckpt")
    lightning_log("a/version_0/metrics.csv", [1, 2])
    with pytest.raises(InputError, match="no metric named"):
        distavg.plan("a", best=1, metric="val_loss")
    lightning_log("b/logs/version_0/metrics.csv", [1, 2])
    assert chosen("b", best=1, metric="val_loss") == ["epoch=0.ckpt"]
    lightning_log("b/logs/version_1/metrics.csv", [3, 2])
    with pytest.raises(InputError, match=r"version_0/metrics.csv has 1, and .*version_1/metrics.csv has 3"):
        distavg.plan("b", best=1, metric="val_loss")


def test_a_log_that_is_being_written_or_was_appended_to_after_a_restart():
    for step in (9, 19, 29):
        save({"model": {"w": t(step)}, "iteration": step}, f"run/model_{step}.pth")
    rows = [{"iteration": step, "bbox/AP": ap} for step, ap in ((9, 5), (19, 9), (19, 1), (29, 3))]
    write("run/metrics.json", "".join(json.dumps(row) + "\n" for row in rows) + '{"iteration": 39, "bb')
    assert chosen("run", best=2, metric="bbox/AP") == ["model_9.pth", "model_29.pth"]


def test_each_start_of_an_mmengine_run_has_its_own_log():
    for epoch, time in ((1, "20270101_100500"), (2, "20270101_120500")):
        save(
            {"state_dict": {"w": t(epoch)}, "meta": {"epoch": epoch, "iter": 2 * epoch, "time": time}},
            f"run/epoch_{epoch}.pth",
        )
    for start, scores in (
        ("20270101_100000", {1: 5, 2: 9}),
        ("20270101_120000", {2: 1}),
        ("20270102_000000", {1: 0}),
    ):
        rows = [
            row
            for e, top1 in scores.items()
            for row in ({"lr": 1, "epoch": e, "iter": 2 * e, "step": 2 * e}, {"top1": top1, "step": e})
        ]
        write(f"run/{start}/vis_data/scalars.json", "\n".join(map(json.dumps, rows)))
    plan = distavg.plan("run", best=2, metric="top1")
    assert [each.score for each in plan.outputs[0].checkpoints] == [5, 1]


@pytest.mark.parametrize("name", ["step_{}_reward_{}.pt", "step={}-reward={}.pt", "step{}_reward{}.pt"])
def test_negative_scores_in_names(name):
    names = [name.format(step, reward) for step, reward in enumerate((-52.3, -7.5, 4.5, -99.5), 1)]
    for k, each in enumerate(names):
        save({"w": t(k)}, f"run/{each}")
    assert chosen("run", best=2, metric="reward") == names[1:3]


def test_a_loss_with_negative_values_needs_a_mode():
    for step, digit in enumerate((7, 2, 4), 1):
        save({"w": t(step)}, f"run/model_{step}_val_loss=-0.{digit}.pt")
    with pytest.raises(UsageError, match=r"negative values.*--mode"):
        distavg.plan("run", best=1, metric="val_loss")
    assert chosen("run", best=1, metric="val_loss", mode="max") == ["model_2_val_loss=-0.2.pt"]


@pytest.mark.parametrize(
    ("name", "metric", "best"),
    [
        ("ep{k}_reward-{a}.5.pt", "reward", 2),
        ("ep-{k}-reward-{a}.5.pt", "reward", 1),
        ("ppo-ep{k}-reward-{a}.5.pt", "reward", "may or may not be a minus sign"),
        ("epoch{k}_0.{a}acc_0.{b}loss.pt", "acc", 1),
        ("ep{k}-val-loss0.{a}-train-loss0.{b}.pt", "val_loss", 2),
        ("model_{k}_loss_0_{a}.pt", "loss", "no metric named"),
    ],
)
def test_scores_in_names_are_read_right_or_not_at_all(name, metric, best):
    run = [
        save({"w": t(k)}, "run/" + name.format(k=k, a=a, b=b))
        for k, a, b in ((1, 7, 2), (2, 2, 3), (3, 4, 8))
    ]
    if isinstance(best, str):
        with pytest.raises(InputError, match=best):
            distavg.plan("run", best=1, metric=metric)
    else:
        assert distavg.plan("run", best=1, metric=metric).outputs[0].reference == run[best - 1]


def test_a_callback_that_saves_between_validations_notes_the_score_of_other_weights():
    for epoch in range(3):
        checkpoint = lightning(epoch, {f"{epoch}-val_loss=0.{epoch}.ckpt": t(epoch)[0]})
        (state,) = checkpoint["callbacks"].values()
        checkpoint["callbacks"] = {"ModelCheckpoint{'monitor': 'val_loss', 'every_n_train_steps': 10}": state}
        save(checkpoint, f"run/{epoch}-val_loss=0.{epoch}.ckpt")
    lightning_log("run/metrics.csv", [5, 4])
    assert chosen("run", best=1, metric="val_loss") == ["1-val_loss=0.1.ckpt"]


@pytest.mark.parametrize("metric", ["val_loss", "bleu"])
@pytest.mark.parametrize("style", ["dict", "args", "omegaconf"])
def test_fairseq_stores_a_bleu_as_its_val_loss(metric, style):
    import omegaconf

    settings = {"best_checkpoint_metric": "bleu", "maximize_best_checkpoint_metric": True}
    configs = {
        "dict": {"cfg": {"checkpoint": settings}},
        "args": {"args": argparse.Namespace(**settings)},
        "omegaconf": {"cfg": omegaconf.OmegaConf.create({"checkpoint": settings})},
    }
    for epoch, bleu in enumerate((20.0, 31.0, 25.0), 1):
        save(
            stepped(epoch) | configs[style] | {"extra_state": {"val_loss": bleu}}, f"run/checkpoint{epoch}.pt"
        )
    assert chosen("run", best=1, metric=metric) == ["checkpoint2.pt"]


@pytest.fixture
def run(save_run):
    """By its own scores, the first is best."""
    return save_run(stepped(k, 100 * k, epoch=k, val_loss=k) for k in (1, 2, 3))


@pytest.mark.parametrize(
    "text",
    [
        "checkpoint,val_loss\nstep_1.pt,0.5\nstep_2.pt,0.25\nstep_3.pt,0.75\n",
        "\ufeffCheckpoint;Val_Loss;note\r\nSTEP_1;0,5;a\r\n;;\r\nrun\\step_2.pt;0,25;b\r\n/x/run/step_3.pt;0,75;\r\n",
        "step\tval_loss\n100\t.5\n200.0\t2.5e-1\n300\t 0.75 \n400\t0\n",
        '"EPOCH", "val_loss"\n1, 0.5\n2, 0.25\n3, 0.75',
        '{"step": 100, "val_loss": 0.5}\n\n{"step": 200, "val_loss": 0.25}\n{"step": 300, "val_loss": 0.75}',
        '[{"epoch": 1, "val_loss": 0.5},\n{"epoch": 2, "val_loss": 0.25}, {"epoch": 3, "val_loss": 0.75}]',
        '{"epoch": [1, 2, 3], "val_loss": [0.5, 0.25, 0.75]}',
        '{"step_1.pt": 0.5, "step_2.pt": 0.25, "step_3.pt": 0.75}',
        '{"step_1.pt": {"val_loss": 0.5}, "step_2.pt": {"val_loss": 0.25}, "step_3.pt": {"val_loss": 0.75}}',
    ],
    ids=range(9),
)
def test_the_users_scores_win(run, text):
    plan = distavg.plan("run", best=2, metric="val_loss", scores=write("scores", text))
    assert [(each.path, each.score) for each in plan.outputs[0].checkpoints] == [
        (run[0], 0.5),
        (run[1], 0.25),
    ]
    assert not plan.notices


def test_scores_as_a_mapping_and_for_only_some(run):
    scores = {run[0]: torch.tensor(1.0), os.path.abspath(run[2]): 2}
    assert chosen(run, best=1, mode="max", scores=scores) == ["step_3.pt"]
    report = distavg.average(run, best=2, metric="val_loss", scores={run[0]: 9})
    assert [each.score for each in report.outputs[0].checkpoints] == [2, 3]
    assert "the run's own is used" in notices(report)
    assert distavg.inspect("averaged.pt").record["options"]["scores"] == "(a mapping)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My results\nstep,wer\n100,1", "heading"),
        ("file,wer\nstep_1.pt,1", "a column checkpoint, step or epoch"),
        ("step,wer\n100,1\n100,2\n", "has both 1 and 2"),
        ("step,wer\n100,good\n200,1", "'good', which is no number"),
        ('step,wer\n"1,000",1', "digits alone"),
        ("step,wer\n100,0,5", "line 2 has more cells"),
        ("step,wer\n99,1\n", "No row"),
        ("checkpoint,wer\nother_run/step_1.pt,1\n", "No row"),
        ('[{"step": [100], "wer": 1}]', "Give each one"),
        ("", "no rows"),
        ("[1, 2]", "must be objects"),
    ],
)
def test_scores_that_are_ambiguous_name_the_cause(run, text, message):
    with pytest.raises(InputError, match=message):
        distavg.plan("run", best=1, metric="wer", scores=write("scores.csv", text))


def test_a_row_may_fit_only_one_checkpoint(run):
    other = save(stepped(9, 100), "other/step_1.pt")
    for row in ("step,wer\n100,1", "checkpoint,wer\nstep_1.pt,1"):
        with pytest.raises(InputError, match=r"one row of scores.csv fits"):
            distavg.plan([*run, other], best=1, metric="wer", scores=write("scores.csv", row))
    plan = distavg.plan(
        [*run, other], best=1, metric="wer", scores=write("scores.csv", f"checkpoint,wer\n{other},1")
    )
    assert plan.outputs[0].reference == other


def test_an_average_has_no_score(run):
    distavg.average(run[:2], "run/mean.pt")
    assert distavg.inspect("run/mean.pt").checkpoints[0].scores == {}
    assert "val_loss" not in command("inspect", "run/mean.pt").stdout
    assert chosen(["run/mean.pt", run[2]], best=1, metric="val_loss") == ["step_3.pt"]
