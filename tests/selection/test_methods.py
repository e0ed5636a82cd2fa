"""Selection, coefficients and sweeps."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import Net, assert_is_average, averaged, command, load, notices, save, t, train
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distavg
from distavg import InputError, UsageError


def at_steps(steps, name="run/checkpoint-{}.safetensors"):
    return [save({"w": t(step)}, name.format(step)) for step in steps]


def members(inputs, field, **options):
    return [getattr(each, field) for each in distavg.plan(inputs, **options).outputs[0].checkpoints]


def test_a_detection_run_equals_torchs_averaged_model(save_run):
    models = [Net() for _ in range(12)]
    save_run(({"model": model.state_dict()} for model in models), "run/train_epoch_{}_of_12.pt")
    ema = AveragedModel(Net(), multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for model in models:
        ema.update_parameters(model)
    assert command("run", "--method", "ema", "--decay", "0.9").returncode == 0
    for name, parameter in ema.module.named_parameters():
        torch.testing.assert_close(load("averaged.pt")["model"][name], parameter.data)


def test_an_ema_with_warm_up_shows_that_the_oldest_dominates():
    at_steps([1000, 2000, 3000, 4000])
    done = command("run", "--method", "ema", "--decay", "0.9999", "--warmup", "--json")
    expected = [0.9903180843, 0.0044542043, 0.0029833224, 0.0022443890]
    found = [each["coefficient"] for each in json.loads(done.stdout)["outputs"][0]["checkpoints"]]
    assert found == pytest.approx(expected, abs=1e-10)
    assert "0.9903\n" in done.stderr
    assert "step-ema" in done.stderr
    assert load("averaged.safetensors")["w"].item() == pytest.approx(1017.154016)


def test_a_speech_run():
    losses = [0.1, 0.2, 0.3, 0.4, 0.5, 2.5, 1.1, 1.9, 1.2, 1.3, 2.0, 1.0, 1.4]
    for epoch, loss in enumerate(losses):
        os.utime(save({"w": t(epoch)}, f"exp/{epoch}.pt"), (0, 100 + (epoch + 2) % 13))
        Path(f"exp/{epoch}.yaml").write_text(f"cv_loss: {loss}\nepoch: {epoch}\nlr: 1e-05\n")
    for name in ("init.pt", "avg_5.pt"):
        save({"w": t(99)}, f"exp/{name}")
    Path("exp/config.yaml").write_text("model: {size: 3}")
    os.symlink("99.pt", "exp/final.pt")
    assert (
        command("exp", "--best", 5, "--metric", "cv_loss", "--min-epoch", 5, "-o", "best.pt").returncode == 0
    )
    assert load("best.pt")["w"].item() == pytest.approx((6 + 8 + 9 + 11 + 12) / 5)
    assert command("exp", "--last", 5, "--order", "mtime", "-o", "last.pt").returncode == 0
    assert load("last.pt")["w"].item() == (6 + 7 + 8 + 9 + 10) / 5
    with pytest.raises(InputError, match="They have: cv_loss, lr"):
        distavg.plan("exp", best=1, metric="val_loss")
    with pytest.raises(InputError, match="only an epoch"):
        distavg.plan("exp", method="step-ema", decay=0.9)


def test_step_ema_equals_an_ema_on_every_step():
    steps, values = [10, 25, 27, 100], torch.randn(4, 5, dtype=torch.float64)
    ema = values[0]
    for step in range(11, 101):
        ema = 0.97 * ema + 0.03 * values[sum(step > each for each in steps)]
    run = [save({"w": value.clone()}, f"step_{step}.pt") for step, value in zip(steps, values, strict=True)]
    torch.testing.assert_close(averaged(run, method="step-ema", decay=0.97)["w"], ema, rtol=1e-12, atol=0)


@pytest.mark.parametrize("sigma_rel", [0.05, 0.1, 0.25])
def test_power_ema_agrees_with_ema_pytorch(sigma_rel):
    from ema_pytorch import KarrasEMA

    model, states = torch.nn.Linear(3, 3), []
    ema = KarrasEMA(model, sigma_rel=sigma_rel, update_every=1)
    for _ in range(40):
        with torch.no_grad():
            model.weight += torch.randn(3, 3)
        ema.update()
        states.append({"weight": model.weight.detach().clone()})
    # The package advances its counter before it uses it, so its first update is at step 2.
    run = [save(state, f"step_{step}.pt") for step, state in enumerate(states, 2)]
    found = averaged(run, method="power-ema", sigma_rel=sigma_rel)["weight"]
    torch.testing.assert_close(found, ema.ema_model.weight)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "wma"}, [0.1, 0.2, 0.3, 0.4]),
        ({"method": "ema", "decay": 0.5}, [0.125, 0.125, 0.25, 0.5]),
        ({"method": "ema", "decay": 0}, [1]),
        ({"method": "wsm"}, [0.25] * 4),
        ({"method": "wsm", "curve": "sqrt"}, [0.5, 0.2071068, 0.1589186, 0.1339746]),
        ({"method": "wsm", "curve": "cosine"}, [0.1464466, 0.3535534, 0.3535534, 0.1464466]),
        ({"method": "power-ema", "sigma_rel": (2 / 36) ** 0.5}, [1 / 16, 3 / 16, 5 / 16, 7 / 16]),  # g = 1
        ({"weights": "1,0,-1,2"}, [0.5, -0.5, 1]),
        ({"weights": [1, 2, 3, 4], "no_normalize": True, "last": 2}, [3, 4]),
    ],
)
def test_coefficients(options, expected):
    assert members(at_steps([1, 2, 3, 4]), "coefficient", **options) == pytest.approx(expected, abs=1e-7)


def test_weights_stay_with_the_inputs_as_listed():
    run = at_steps([30, 10])
    report = distavg.average(run, "out.pt", weights=[3, 1])
    assert load("out.pt")["w"].item() == 25
    assert report.outputs[0].reference == run[0]
    assert "order of their steps" in notices(report)


def test_a_sum_that_is_not_normalised_scales_frozen_tensors_too(save_run):
    assert averaged(save_run([{"w": t(2)}] * 2), weights=[1, 2], no_normalize=True)["w"].item() == 6


def test_an_interval_mean_with_a_negative_coefficient(save_run):
    run = save_run({"model_avg": {"w": t(mean)}, "batch_idx_train": n} for mean, n in ((1, 100), (2, 300)))
    assert averaged(run, weights=[-100, 300], only="model_avg")["w"].item() == 2.5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"last": 2}, [60, 70]),
        ({"every": 3}, [10, 40, 70]),
        ({"min_step": 20, "max_step": 60, "every": 2, "last": 2}, [40, 60]),
        ({"last": 9, "allow_fewer": True, "max_epoch": 20}, [10, 20]),
    ],
)
def test_filters_apply_in_order(options, expected):
    at_steps(range(10, 80, 10))
    assert members("run", "step", **options) == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"last": 3}, InputError, "--last 3 found only 2"),
        ({"min_step": 3}, InputError, "from 1 to 2"),
        ({"weights": [1, -1]}, UsageError, "sum to 0"),
        ({"weights": [1]}, UsageError, "1 values, for 2"),
        ({"method": "ema"}, UsageError, "needs --decay"),
        ({"method": "ema", "decay": 9}, UsageError, "between 0 and 1"),
        ({"best": 1}, UsageError, "needs --metric"),
        ({"last": [1, 2]}, UsageError, "avg-{last}.pt"),
        ({"last": list(range(1, 34))}, UsageError, "limit of 32"),
        ({"lats": 1}, UsageError, "no option 'lats'"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        distavg.plan(at_steps([1, 2]), **options)


def test_scores_that_are_missing_or_nan_are_left_out_with_a_notice(save_run):
    run = save_run(
        {"model": {"w": t(1)}, "score": score, "best_score": 9} for score in (None, float("nan"), 0.0, 0.8)
    )
    assert members(run, "score", best=2, metric="score", mode="max") == [0.0, 0.8]
    assert "step_1.pt, run/step_2.pt" in notices(distavg.plan(run, best=2, metric="score", mode="max"))
    with pytest.raises(UsageError, match="--mode"):
        distavg.plan(run, best=2, metric="score")
    with pytest.raises(InputError, match="no metric named 'best_score'"):
        distavg.plan(run, best=2, metric="best_score", mode="max")


def test_the_envelope_outranks_the_name(save_run):
    save_run({"model": {"w": t(step)}, "global_step": step} for step in (300, 100, 200))
    assert averaged("run", last=2)["model"]["w"].item() == 250


def test_a_half_written_checkpoint_matters_only_if_chosen(save_run):
    run = save_run(({"model": {"w": t(k)}, "step": 1000 * k} for k in (1, 2, 3, 4)), "run/ckpt_{}.pt")
    os.truncate(run[1], 100)
    assert averaged("run", last=2)["model"]["w"].item() == 3.5
    assert averaged("run", max_step=1000)["model"]["w"].item() == 1
    assert averaged("run", min_step=3000)["model"]["w"].item() == 3.5
    with pytest.raises(InputError, match=r"ckpt_2.pt is truncated"):
        distavg.plan("run", last=3)


def test_choosing_and_a_dry_run_read_no_weights(save_run, monkeypatch):
    save_run({"model": {"w": torch.randn(250_000)}, "loss": torch.tensor(float(k))} for k in range(6))
    read, counts = os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *a: counts.append(read(*a)) or counts[-1])
    distavg.plan("run", best=2, metric="loss")
    assert sum(counts) < 50_000
    distavg.average("run", best=2, metric="loss")
    assert sum(counts) < 2_100_000


def test_a_sweep_reads_each_byte_once_and_agrees_with_separate_runs(save_run, small_pieces):
    run = save_run(train(16, width=100))
    decays = ["0.5", "0.60", "0.7", "0.8", "0.85", "0.9", "0.95", "1e-1"]
    report = distavg.average(run, "ema-{decay}.pt", method="ema", decay=",".join(decays))
    assert report.ranks[0].bytes_read == distavg.plan(run).bytes_to_read
    for decay in decays:
        shares = torch.eye(16, dtype=torch.float64)  # The recursion, run on each checkpoint's share.
        for newer in shares[1:]:
            shares[0] = float(decay) * shares[0] + (1 - float(decay)) * newer
        for section in ("model", "model_ema"):
            states = [load(path)[section] for path in run]
            assert_is_average(load(f"ema-{decay}.pt")[section], states, shares[0].tolist())
        torch.testing.assert_close(load(f"ema-{decay}.pt"), averaged(run, method="ema", decay=decay))


def test_each_output_of_a_sweep_has_its_own_reference(save_run):
    losses = [1, 2, 9, 3]
    run = save_run(
        each | {"loss": loss, "history": [t(k) for k in range(each["epoch"])]}
        for each, loss in zip(train(4), losses, strict=True)
    )
    distavg.average(run, "{best}.pt", best=2, metric="loss")
    report = distavg.average(run, "{best}.pt", best=[1, 2, 3], metric="loss")
    assert [output.already_done for output in report.outputs] == [False, True, False]
    for count, chosen in ((1, [0]), (2, [0, 1]), (3, [0, 1, 3])):
        assert_is_average(load(f"{count}.pt")["model"], [load(run[k])["model"] for k in chosen])
        assert load(f"{count}.pt")["history"] == load(run[chosen[-1]])["history"]


def test_a_dry_run_shows_the_plan_and_writes_nothing(save_run):
    save_run(each | {"val_loss": 1 / each["epoch"]} for each in train(4))
    lines = command("run", "--best", 2, "--metric", "val_loss", "--dry-run").stdout.splitlines()
    assert lines[1].split() == ["checkpoint", "step", "epoch", "val_loss", "coefficient"]
    assert lines[3].split() == ["step_4.pt", "4", "4", "0.25", "0.5"]
    assert "Passed over (not chosen): run/step_1.pt, run/step_2.pt" in lines
    assert lines[-1].startswith("To read: 37.5 kB.")
    assert os.listdir() == ["run"]
