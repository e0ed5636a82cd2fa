"""What earlier releases wrote still opens and merges. `released/make.py` had them write it."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import command, load, save, t
from released.make import MTIME_NS, SEARCH, WATCH

import distavg
from distavg.planning.template import TemplateBuilder
from distavg.workflows import parts

RELEASES = sorted(path for path in (Path(__file__).parent / "released").glob("[0-9]*"))
OUTPUTS = [("run", "out.pt"), ("run", "out.safetensors"), ("folders", "out")]


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def _unpacked(request, _own_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    for path in Path().rglob("*"):
        os.utime(path, ns=(MTIME_NS, MTIME_NS))


def weights(output):
    state = load(f"{output}/model.safetensors" if os.path.isdir(output) else output)
    return state.get("model", state)["w"].tolist()


@pytest.mark.parametrize(("inputs", "output"), OUTPUTS)
def test_an_output_shows_its_record_is_already_done_and_can_be_replaced(inputs, output):
    record = distavg.inspect(output).record
    assert [(each["step"], each["coefficient"]) for each in record["checkpoints"]] == [
        (step, 1 / 3) for step in (1, 2, 3)
    ]
    assert distavg.average(inputs, output).outputs[0].already_done
    assert weights(output) == [3, -3]
    distavg.average(inputs, output, last=2, force=True)
    assert weights(output) == [4, -4]


def test_a_plan_whose_base_adds_nothing_is_merged(monkeypatch):
    """Release 0.1.0 wrote such plans, and `split` now refuses to."""
    with monkeypatch.context() as patch:
        patch.setattr(TemplateBuilder, "_add_base", lambda *_: None)
        folder = parts.split(["run"], "based.pt", 1, {"base": "out.pt"}).folder
    parts.run_part(folder, 0)
    parts.merge(folder)
    assert weights("based.pt") == [3, -3]


def test_an_output_is_not_done_once_an_input_has_changed_unseen():
    save({"model": {"w": t(4, 4), "n": load("run/step_1.pt")["model"]["n"]}, "epoch": 1}, "run/step_1.pt")
    os.utime("run/step_1.pt", ns=(MTIME_NS, MTIME_NS))
    with pytest.raises(distavg.OutputError, match="is not this average"):
        distavg.average("run", "out.pt")


def require(path):
    if not os.path.exists(path):
        pytest.skip("This release wrote no such thing.")


@pytest.mark.parametrize("output", ["parted.pt", "parted", "shared.pt"])
def test_a_plan_with_one_part_done_is_finished_and_merged(output):
    require(f"{output}.parts")
    assert "already done" in command("part", f"{output}.parts", 0, check=True).stderr
    command("part", f"{output}.parts", 1, check=True)
    command("merge", f"{output}.parts", check=True)
    assert weights(output) == [3, -3]
    assert not os.path.exists(f"{output}.parts")


def test_a_search_with_two_of_three_scores_evaluates_only_the_third():
    require("best.pt.search")
    command(*SEARCH, check=True)
    assert Path("calls").read_text() == "\n"
    assert weights("best.pt") == [6, -6]


def test_a_watch_goes_on_from_checkpoints_that_are_gone():
    require("mean.pt.state")
    os.mkdir("live")
    shutil.copy("run/step_3.pt", "live")
    command(*WATCH, check=True)
    assert weights("mean.pt") == [3, -3]
