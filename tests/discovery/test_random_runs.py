"""Random run folders, given in each way, give the right average or a refusal, and never a wrong one."""

import glob
import json
import os
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import load, save, t, write

import distavg

SEEDS = int(os.environ.get("DISTAVG_TEST_RUNS", 120))
PLACES = ["", "checkpoints", "logs/version_0/checkpoints", "exp/seed_3/weights", "2026-11-05_10-30-00/out"]
PREFIXES = ["", "model_", "resnet50-", "v2_", "run 7 ", "größe_", "lr0.001_", "final_try_", "net[a]_"]
NAMES = ["step_{step}", "iter{step:07}", "epoch={epoch}-step={step}", "checkpoint-{step}", "{epoch}epoch"]
NAMES += ["ep{epoch}-val_loss={loss}", "{step}_steps", "global_step{step}", "{step}", "snap{epoch:02}"]
MEMBERS = [("model",), ("encoder", "decoder"), ("model_rank_0", "model_rank_1"), ("actor/net", "critic/net")]
MEMBERS += [("g_{step}", "d_{step}"), ("net_1", "net_2"), ("mp_rank_00/model", "mp_rank_01/model")]


class Run(NamedTuple):
    folder: str
    suffix: str
    members: int  # 0 for files.
    values: list[float]  # Of each checkpoint's first member, oldest first. The second has 1000 times that.
    losses: list[float]


def make_run(rng):
    folder = os.path.join("top", rng.choice(PLACES)).rstrip("/")
    members = rng.choice(MEMBERS) if rng.random() < 0.5 else ()
    suffix, name = (
        rng.choice([".pt", ".pth", ".ckpt", ".safetensors"]),
        rng.choice(PREFIXES) + rng.choice(NAMES),
    )
    if members == ("net_1", "net_2") and "step" not in name.format(step=0, epoch=0, loss=0):
        name = "step_{step}"  # Or nothing would tell it from several runs of two steps each.
    states_step = suffix != ".safetensors" and rng.random() < 0.6
    count, gap, first = rng.randint(3, 6), rng.choice([1, 5, 400]), rng.choice([1, 7, 97])
    values, losses = rng.sample(range(1, 500), count), [n / 100 for n in rng.sample(range(1, 99), count)]
    paths = []
    for epoch, (value, loss) in enumerate(zip(values, losses, strict=True), first):
        fields = {"epoch": epoch, "step": gap * epoch, "loss": loss}
        paths.append(f"{folder}/{name.format(**fields)}" + ("" if members else suffix))
        files = [f"{paths[-1]}/{member.format(**fields)}{suffix}" for member in members] or paths[-1:]
        for scale, file in zip((1, 1000), files, strict=False):
            weights = {"fc.weight": t(scale * value)}
            save({"model": weights, "step": gap * epoch, "val_loss": loss} if states_step else weights, file)
        if members and rng.random() < 0.5:
            write(f"{paths[-1]}/notes.txt", "hello")
    for alias, path in (("last", paths[-1]), ("best", paths[losses.index(min(losses))])):
        if rng.random() < 0.5:
            target = f"{folder}/{alias}" + ("" if members else suffix)
            how = rng.choice([os.symlink, shutil.copytree] if members else [os.symlink, os.link, shutil.copy])
            how(os.path.abspath(path), target)
    if rng.random() < 0.3:
        save({"state": {0: {"exp_avg": t(7)}}, "param_groups": []}, f"{folder}/optimizer.pt")
    for side_file in ("config.yaml", "train.log", "events.out.tfevents.1", "samples/1.png", "args.json"):
        if rng.random() < 0.3:
            write(f"{folder}/{side_file}", json.dumps({"steps": 5}))
    return Run(folder, suffix, len(members), values, losses)


def weights_under(output):
    files = [path for path in Path(output).rglob("*.*") if path.suffix not in (".json", ".txt")] or [output]
    return sorted(state.get("model", state)["fc.weight"].item() for state in map(load, files))


def outcomes(seed):
    """For each way to give the run and each selection, whether it was accepted."""
    run = make_run(random.Random(seed))
    best = [run.values[run.losses.index(loss)] for loss in sorted(run.losses)[:2]]
    selections = [({}, run.values), ({"last": 2}, run.values[-2:]), ({"best": 2, "metric": "val_loss"}, best)]
    patterns = [f"{run.folder}/*", f"{run.folder}/**/*{run.suffix}"]
    ways = {"folder": "top"} | {f"glob {k}": pattern for k, pattern in enumerate(patterns)}
    ways |= {f"shell {k}": sorted(glob.glob(pattern, recursive=True)) for k, pattern in enumerate(patterns)}
    for way, inputs in ways.items():
        for number, (options, values) in enumerate(selections):
            try:
                (output,) = distavg.average(
                    inputs, f"{way} {number}" + ("" if run.members else run.suffix), **options
                ).outputs
            except distavg.DistavgError:
                yield way, number, False
                continue
            mean = sum(values) / len(values)
            expected = [mean, 1000 * mean][: run.members or 1]
            if os.path.isfile(output.path) and run.members:
                os.rename(output.path, output.path + run.suffix)
            found = weights_under(output.path if os.path.exists(output.path) else output.path + run.suffix)
            assert found == pytest.approx(expected), (seed, inputs, options, output.checkpoints)
            yield way, number, True


@pytest.mark.parametrize("batch", range(4))
def test_right_or_refused(batch, monkeypatch, tmp_path):
    accepted = []
    for seed in range(batch, SEEDS, 4):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        accepted += [
            is_accepted for way, number, is_accepted in outcomes(seed) if (way, number) == ("folder", 1)
        ]
    assert sum(accepted) > 0.8 * len(accepted)  # To refuse everything would pass too.
