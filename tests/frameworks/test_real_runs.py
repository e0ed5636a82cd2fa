"""Runs that the real libraries wrote, given as a folder and nothing else."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_is_sum, command, load, load_anything, notices, unpacked, watched

import distavg

TOOLKITS = [
    "espnet",
    "fvcore",
    "ignite",
    "lightning",
    "mmengine",
    "nemo",
    "speechbrain",
    "stable-baselines3",
    "timm",
    "ultralytics",
]


def weights_in(output, where):
    member, key, prefix = where
    files = unpacked(output)
    if member == "<module>.ckpt":
        modules = {
            name: load_anything(files[f"{name}.ckpt"]) for name in ("encoder", "decoder", "normalizer")
        }
        return {f"{module}/{name}": v for module, state in modules.items() for name, v in state.items()}
    state = load_anything(files[member or ""])
    state = state[key] if key else state
    state = state.state_dict() if isinstance(state, torch.nn.Module) else state
    return {name.removeprefix(prefix or ""): value for name, value in state.items()}


@pytest.mark.parametrize("given", ["folder", "shell"])
@pytest.mark.parametrize("choice", ["last", "best"])
@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_the_last_and_the_best_two(real_runs, toolkit, choice, given):
    run, truth = real_runs / toolkit / "run", json.loads((real_runs / toolkit / "truth.json").read_text())
    rows = truth["checkpoints"]
    by_score = sorted(range(len(rows)), key=lambda k: rows[k]["score"], reverse=truth["mode"] == "max")
    expected = sorted(by_score[:2]) if choice == "best" else [3, 4]
    options = {"best": 2, "metric": truth["metric"]} if choice == "best" else {"last": 2}
    (output,) = distavg.average(run if given == "folder" else sorted(run.iterdir()), **options).outputs
    assert [each.path for each in output.checkpoints] == [str(run / rows[k]["path"]) for k in expected]
    found = weights_in(output.path, truth["weights"])
    states = [load(real_runs / toolkit / "truth" / f"{k}.safetensors") for k in expected]
    floats = [name for name, tensor in states[0].items() if tensor.is_floating_point()]
    assert floats
    for name in floats:
        assert_is_sum(found[name], [state[name] for state in states])


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_a_watch_of_a_run_that_keeps_one(real_runs, toolkit):
    run, truth = real_runs / toolkit / "run", json.loads((real_runs / toolkit / "truth.json").read_text())
    paths = [str(run / row["path"]) for row in truth["checkpoints"]]
    (plan,) = distavg.plan(run).outputs
    numbers = [paths.index(each.path) for each in plan.checkpoints]
    states = [load(real_runs / toolkit / "truth" / f"{k}.safetensors") for k in numbers]
    watched(run, plan.path)
    found = weights_in(plan.path, truth["weights"])
    for name in (name for name, tensor in states[0].items() if tensor.is_floating_point()):
        assert_is_sum(found[name], [state[name] for state in states])


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_each_checkpoint_has_its_true_score_and_counts_once(real_runs, toolkit):
    truth = json.loads((real_runs / toolkit / "truth.json").read_text())
    plan = distavg.plan(real_runs / toolkit / "run", best=9, allow_fewer=True, metric=truth["metric"])
    scores = [abs(each.score) for each in plan.outputs[0].checkpoints]
    assert scores == pytest.approx([row["score"] for row in truth["checkpoints"]], abs=1e-4)


@pytest.mark.parametrize(
    ("toolkit", "typed", "full"),
    [
        ("ultralytics", "mAP50-95", "train_metrics.metrics/mAP50-95(B)"),
        ("ultralytics", "fitness", "train_metrics.fitness"),
        ("timm", "loss", "eval_loss"),
        ("speechbrain", "loss", "valid loss"),
        ("speechbrain", "wer", "WER"),
        ("stable-baselines3", "mean_reward", "eval/mean_reward"),
        ("mmengine", "top1", "accuracy/top1"),
        ("fvcore", "AP", "bbox/AP"),
        ("espnet", "valid/acc", "valid.acc"),
    ],
)
def test_metrics_go_by_the_names_that_users_type(real_runs, toolkit, typed, full):
    assert distavg.plan(real_runs / toolkit / "run", best=2, metric=typed).outputs[0].metric == full


@pytest.mark.parametrize(
    ("toolkit", "output", "averaged"),
    [
        ("nemo", "averaged.nemo", {"model_weights.ckpt"}),
        ("stable-baselines3", "averaged.zip", {"policy.pth"}),
        ("speechbrain", "averaged", {"encoder.ckpt", "decoder.ckpt", "normalizer.ckpt"}),
    ],
)
def test_every_other_member_is_the_references(real_runs, toolkit, output, averaged):
    reference = unpacked(distavg.average(real_runs / toolkit / "run", last=2).outputs[0].reference)
    found = unpacked(output)
    assert found.keys() == {*reference, "distavg.json"}
    assert {name for name in reference if found[name] != reference[name]} == averaged
    assert distavg.average(real_runs / toolkit / "run", last=2).outputs[0].already_done
    assert len(distavg.inspect(output).record["checkpoints"]) == 2


@pytest.mark.parametrize("toolkit", ["nemo", "stable-baselines3", "speechbrain"])
def test_members_in_parts(real_runs, toolkit):
    whole = distavg.average(real_runs / toolkit / "run").outputs[0].path
    command(
        "split", real_runs / toolkit / "run", "--parts", 2, "-o", "parted" + Path(whole).suffix, check=True
    )
    (folder,) = Path().glob("*.parts")
    for step in (["part", folder, 0], ["part", folder, 1], ["merge", folder]):
        command(*step, check=True)
    where = json.loads((real_runs / toolkit / "truth.json").read_text())["weights"]
    torch.testing.assert_close(weights_in(folder.with_suffix(""), where), weights_in(whole, where))


def test_a_finished_diffusers_run_is_its_checkpoints(real_runs):
    folder = real_runs / "diffusers-finished"
    (output,) = distavg.average(folder / "run", "out").outputs
    assert [each.step for each in output.checkpoints] == [8, 10, 12]
    for component in ("unet", "unet_ema"):
        name = f"{component}/diffusion_pytorch_model.safetensors"
        states = [load(folder / "run" / f"checkpoint-{step}" / name) for step in (8, 10, 12)]
        for key, tensor in load(f"out/{name}").items():
            assert_is_sum(tensor, [state[key] for state in states])


def test_post_hoc_snapshots_are_two_series_with_steps(real_runs):
    run = real_runs / "posthoc-ema" / "run"
    with pytest.raises(distavg.InputError, match="2 series") as refusal:
        distavg.plan(run)
    for profile, advice in enumerate(refusal.value.advice):
        chosen = distavg.plan(advice.inputs, last=2).outputs[0].checkpoints
        assert [(each.path, each.step) for each in chosen] == [
            (f"{run}/{profile}.{s}.pt", s) for s in (175, 200)
        ]


def test_mmengines_second_section_is_the_plain_models_raw_weights(real_runs):
    run = real_runs / "mmengine" / "run"
    assert "raw weights" in notices(distavg.average(run, "raw.pt", last=2, only="ema_state_dict"))
    assert load("raw.pt").keys() == load_anything((run / "epoch_8.pth").read_bytes())["state_dict"].keys()


def test_a_finished_yolo_file_matches_one_of_an_epoch(real_runs):
    weights = real_runs / "ultralytics" / "run" / "weights"
    distavg.average([weights / "epoch10.pt", weights / "best.pt"], "out.pt")
    states = [load(real_runs / "ultralytics" / "truth" / f"{k}.safetensors") for k in (2, 3)]
    for name, tensor in weights_in("out.pt", (None, "model", None)).items():
        if tensor.is_floating_point():
            assert_is_sum(tensor, [state[name] for state in states])
