"""What the user is told, and that nothing is lost on the way."""

import json
import os

import pytest
import torch
from helpers import command, save, stepped, t, train

import distavg


def test_the_summary_lists_the_ends_of_what_was_chosen(save_run):
    save_run((each | {"val_loss": 1 / each["epoch"]} for each in train(21)), "exp/run/step_{}.pt")
    lines = command("exp", "--best", 20, "--metric", "val_loss", "--method", "wma").stderr.splitlines()
    assert lines[0].startswith("Averaged 20 checkpoints in exp/run into averaged.pt")
    rows = [line.split() for line in lines[1:15]]
    assert rows[:2] == [
        ["checkpoint", "step", "epoch", "val_loss", "coefficient"],
        ["step_2.pt", "2", "2", "0.5", "0.004762"],
    ]
    assert (rows[7], rows[-1][0]) == (["(8", "more)"], "step_21.pt")
    assert "1 more copied as integers: norm.num_batches_tracked" in lines[15]
    assert lines[16].split() == ["copied:", "epoch,", "val_loss"]


@pytest.mark.parametrize("columns", [80, 120])
def test_inspect_fits_the_terminal_with_the_scores_that_matter_first(columns):
    for k in (1, 2):
        scores = {f"train/some_long_statistic_{n}": n * k for n in range(30)} | {"lr": 0.1, "val/wer": 1 / k}
        save(stepped(k) | scores, f"{'deep/' * 20}{'long_name_' * 8}step_{k}.pt")
    lines = command("inspect", "deep/" * 20, env=os.environ | {"COLUMNS": str(columns)}).stdout.splitlines()
    assert max(map(len, lines)) <= columns
    heading = next(line.split() for line in lines if line.startswith("  checkpoint"))
    assert heading[:3] == ["checkpoint", "step", "val/wer"]


def unrelated(save_run, count=2):
    return save_run({"fc.weight": torch.randn(40, 40), "ids": torch.tensor([k, k])} for k in range(count))


def test_no_notice_is_lost_through_a_base(save_run):
    base = save({f"frozen.{k}.weight": torch.randn(40, 40) for k in range(40)}, "base.pt")
    run = unrelated(save_run)
    expected = distavg.average(run, "a.pt").notices
    assert len(expected) == 2
    for dtype in (None, "bfloat16"):
        assert set(expected) <= set(distavg.average(run, "b.pt", base=base, dtype=dtype, force=True).notices)


def test_no_notice_is_lost_through_parts():
    for k, ids in enumerate(([1, 2], [3, 4], [3, 4], [3, 4], [3, 4]), 1):
        save(
            {"model": {"w": t(k), "ids": torch.tensor(ids)}, "loss": None if k == 3 else k},
            f"run/step_{k}.pt",
        )
    options = ["run", "--best", 4, "--metric", "loss", "--reference", "run/step_4.pt"]
    whole = json.loads(command(*options, "--json").stdout)
    for step in (
        ["split", *options, "--parts", 2, "-o", "p.pt"],
        ["part", "p.pt.parts", 0],
        ["part", "p.pt.parts", 1],
    ):
        command(*step, check=True)
    merged = json.loads(command("merge", "p.pt.parts", "--json").stdout)
    assert len(whole["notices"]) == 2
    assert (merged["notices"], merged["passed_over"]) == (whole["notices"], whole["passed_over"])
    assert merged["outputs"][0]["checkpoints"] == whole["outputs"][0]["checkpoints"]
    assert (torch.load("p.pt")["loss"], torch.load("p.pt")["model"]["w"].item()) == (4, 3)
    assert not os.path.exists("p.pt.parts")


@pytest.mark.parametrize("call", ["average_checkpoints", "with a path", "load_average", "greedy_soup"])
def test_calls_without_a_report_warn(save_run, call):
    run = save_run(torch.nn.Linear(40, 40).state_dict() for _ in range(2))
    calls = {
        "average_checkpoints": lambda: distavg.average_checkpoints(run),
        "with a path": lambda: distavg.average_checkpoints(run, "out.pt"),
        "load_average": lambda: distavg.load_average(torch.nn.Linear(40, 40), run),
        "greedy_soup": lambda: distavg.greedy_soup(run, lambda state: 1),
    }
    with pytest.warns(distavg.Notice) as caught:
        calls[call]()
    assert [(str(each.message), each.filename) for each in caught] == [
        (distavg.average(run).notices[0], __file__)
    ]
