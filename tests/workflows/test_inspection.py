"""What `inspect` says of a checkpoint and of a run."""

import json
import os
import sys
from pathlib import Path

import torch
from helpers import command, notices, t, train

import distavg


def test_two_seeds_get_a_notice_and_two_epochs_do_not(digits):
    one, other = (digits["train"](Path(f"seed{seed}"), seed, 10) for seed in (1, 2))
    for pair, fires in (([one[-1], other[-1]], True), ([one[0], one[-1]], False)):
        assert ("initialisations" in notices(distavg.average(pair, "out.pt", force=True))) == fires
        assert ("initialisations" in notices(distavg.inspect(pair))) == fires


def test_inspect_one_checkpoint_and_an_average(save_run):
    run = save_run(each | {"val_loss": 0.25} for each in train(2))
    found = json.loads(command("inspect", run[1], "--json").stdout)
    assert (found["format"], found["optimizers"], found["record"]) == ("torch", ["optimizer"], None)
    assert found["sections"][0] == {
        "name": "model",
        "tensors": 9,
        "parameters": 50 * 24 + 4 * 24 + 50 + 999,
        "dtypes": {"float32": 8, "int64": 1},
        "ties": [["embed.weight", "head.weight"]],
    }
    assert (found["checkpoints"][0]["epoch"], found["checkpoints"][0]["scores"]) == (2, {"val_loss": 0.25})
    distavg.average(run, "out.pt", weights=[1, 3])
    assert ["step_2.pt", "2", "0.75"] in [
        line.split() for line in command("inspect", "out.pt").stdout.splitlines()
    ]


def test_inspect_a_run(save_run):
    w = torch.randn(30, 30)
    states = [
        {"w": 1.1 * w, "b": t(1)},
        {"w": 6 * w, "b": t(1)},
        {"w": w},
        {"w": w[:5], "b": t(1)},
        {"w": w, "b": t(1)},
    ]
    run = save_run({"model": state, "val_loss": k} for k, state in enumerate([states[0], *states]))
    os.truncate(run[0], 10)
    rows = distavg.inspect("run").checkpoints
    assert [row.distance and round(row.distance, 4) for row in rows] == [None, 0.1, 5, 0, None, 0]
    assert [row.differences for row in rows[1:]] == [
        [],
        [],
        ["lacks model.b"],
        ["shape of model.w is [5, 30], not [30, 30]"],
        [],
    ]
    assert "truncated" in rows[0].differences[0]
    assert command("inspect", "run", "--plot", "run.svg").returncode == 0
    assert all(label in Path("run.svg").read_text() for label in ("val_loss", "coefficient", "distance"))


def test_the_sample_of_large_float16_tensors_needs_no_torch(save_run, monkeypatch):
    w = torch.randn(2500, 2500).half()
    run = save_run({"w": each} for each in (2 * w, w))
    monkeypatch.setitem(sys.modules, "distavg.engine.arrays.torch_arrays", None)
    assert [row.distance for row in distavg.inspect(run).checkpoints] == [1, 0]
