"""`search` and `greedy_soup`: the candidates, the winner, and going on after a kill."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_is_average, command, load, save, save_folders, stepped, t, write
from torch import nn

import distavg

VALUES = [9, 1, 8, 2, 7, 3]


@pytest.fixture
def run(save_run):
    return save_run(stepped(value, step, loss=abs(value - 2)) for step, value in enumerate(VALUES, 1))


def weight(path):
    return load(path)["model"]["w"].item()


def steps(found):
    return [[each.step for each in trial.checkpoints] for trial in found.candidates]


def script(body):
    """A command that needs no torch. The weight is the one float32 in the candidate."""
    head = "import os, struct, sys, time, zipfile\npath = sys.argv[1]\n"
    head += "(w,) = struct.unpack('f', zipfile.ZipFile(path).read('archive/data/0'))\n"
    return shlex.join([sys.executable, write("eval.py", head + body)]) + " {}"


def test_the_winner_is_written_with_its_score_and_beats_the_newest(run):
    found = distavg.search("run", lambda path: abs(weight(path) - 5), goal="min", output="best.pt")
    assert steps(found) == [[6], [5, 6], [3, 4, 5, 6], [1, 2, 3, 4, 5, 6]]
    assert [trial.score for trial in found.candidates] == [2, 0, 0, 0]
    assert (found.winner, found.newest, found.margin, weight("best.pt")) == (1, 0, 2, 5)
    assert distavg.inspect("best.pt").record["score"] == 0
    assert sorted(os.listdir()) == ["best.pt", "run"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"last": [1, 3]}, [[6], [4, 5, 6]]),
        ({"last": 3}, [[6], [5, 6], [4, 5, 6]]),
        ({"max_step": 2}, [[2], [1, 2]]),
        ({"last": 2, "metric": "loss"}, [[6], [4], [5, 6]]),
        ({"best": 3, "metric": "loss"}, [[6], [4], [4, 6], [2, 4, 6]]),
        ({"last": 2, "method": "ema", "decay": [0.1, 0.2]}, [[6], [5, 6], [5, 6]]),
        ({"weights": [1, 0, 0, 0, 0, 3]}, [[6], [1, 6]]),
        ({"last": 3, "reference": "run/step_4.pt"}, [[6], [5, 6], [4, 5, 6]]),
    ],
)
def test_the_newest_and_the_best_always_take_part(run, options, expected):
    found = distavg.search("run", weight, goal="max", **options)
    assert steps(found) == expected
    for trial in found.candidates:
        mean = sum(each.coefficient * VALUES[each.step - 1] for each in trial.checkpoints)
        assert trial.score == pytest.approx(mean)
    assert os.listdir() == ["run"]


def test_a_best_file_beside_the_series_takes_part(save_run):
    save_run(stepped(v, 10 * v, loss=1) for v in (2, 3))
    save(stepped(7, 5, loss=0.1), "run/best.pt")
    found = distavg.search("run", weight, goal="max", output="out.pt", metric="loss")
    assert (steps(found), weight("out.pt")) == ([[30], [5], [20, 30]], 7)


def test_fine_tunes_without_an_order_are_each_tried():
    for name, value in zip("abc", (1, 8, 3), strict=True):
        save(stepped(value, 100), f"{name}/final.pt")
    found = distavg.search(["a", "b", "c"], weight, goal="max")
    assert ([trial.score for trial in found.candidates], found.newest) == ([1, 8, 3, 4], None)


def test_task_arithmetic_is_compared_with_the_newest_fine_tune(run):
    found = distavg.search(run[1:3], weight, goal="max", method="task-arithmetic", base=run[0], weights=0.25)
    assert [trial.score for trial in found.candidates] == [8, 9 + (1 - 9) / 4 + (8 - 9) / 4]


def test_a_greedy_search_keeps_what_helps(run):
    found = distavg.search("run", lambda p: abs(weight(p) - 4.4), goal="min", output="soup.pt", greedy=True)
    assert (steps(found)[found.winner], weight("soup.pt")) == ([5, 6], 5)
    assert len(found.candidates) == 2 * len(VALUES) - 1


def test_one_candidate_lies_on_disk_at_a_time_in_the_outputs_form():
    seen = []

    def evaluate(path):
        seen.append((Path(path).name, len(list(Path().rglob("tokenizer.json")))))
        return load(f"{path}/model-00001-of-00002.safetensors")["a"].item()

    distavg.search(save_folders([1, 2, 6]), evaluate, goal="min", output="run/best")
    assert seen == [("best", 4)] * 3
    assert load("run/best/model-00001-of-00002.safetensors") == {"a": t(3)}


def test_a_nan_loses_and_so_does_an_average_with_a_diverged_checkpoint(save_run):
    save_run(stepped(value, step) for step, value in enumerate((math.nan, 1, 3, 5), 1))
    found = distavg.search("run", lambda p: math.nan if weight(p) == 5 else 1, goal="max", output="out.pt")
    assert (found.winner, found.margin, weight("out.pt")) == (1, None, 4)
    assert "run/step_1.pt" in found.notices[0]
    with pytest.raises(distavg.InputError, match="Every candidate scored NaN"):
        distavg.search("run", lambda _: math.nan, goal="max", output="none.pt")
    assert not os.path.exists("none.pt")


class Interrupted:
    def __init__(self, after=math.inf):
        self.after, self.seen = after, []

    def __call__(self, path):
        if len(self.seen) == self.after:
            raise KeyboardInterrupt
        self.seen.append(weight(path))
        return -weight(path)


@pytest.mark.parametrize("greedy", [False, True])
def test_a_search_goes_on_where_it_stopped_and_is_not_done_twice(run, greedy):
    whole, first, second, third = Interrupted(), Interrupted(3), Interrupted(), Interrupted()
    distavg.search("run", whole, goal="min", output="whole.pt", greedy=greedy)
    with pytest.raises(KeyboardInterrupt):
        distavg.search("run", first, goal="min", output="out.pt", greedy=greedy)
    assert not os.path.exists("out.pt")
    for evaluate in (second, third):
        distavg.search("run", evaluate, goal="min", output="out.pt", greedy=greedy)
    assert (first.seen + second.seen, third.seen) == (whole.seen, [])
    assert weight("out.pt") == weight("whole.pt")


def test_stored_scores_are_not_used_for_other_weights_or_another_evaluation(run):
    with pytest.raises(KeyboardInterrupt):
        distavg.search("run", Interrupted(2), goal="min", output="out.pt")
    times = os.stat(run[4])
    save(stepped(11, 5, loss=5), run[4])
    os.utime(run[4], ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(KeyboardInterrupt):
        distavg.search("run", again := Interrupted(1), goal="min", output="out.pt")
    assert again.seen == [7]
    found = distavg.search("run", weight, goal="min", output="out.pt")
    assert [trial.score for trial in found.candidates[:2]] == [3, 7]


def hidden(function):
    return lambda path: function(path)


@pytest.mark.parametrize("decorate", [torch.no_grad(), hidden])
def test_a_decorator_does_not_make_two_evaluations_one(run, decorate):
    with pytest.raises(ZeroDivisionError):
        distavg.search("run", decorate(lambda p: 1 / (weight(p) - 5)), goal="min", output="out.pt")
    found = distavg.search("run", decorate(lambda p: weight(p)), goal="min", output="out.pt")
    assert found.candidates[0].score == 3


@pytest.mark.parametrize(
    "code",
    [
        "def evaluate(path): return 1 / (weight(path) - max(({}, 0)))",
        "def evaluate(path, *, pole={}): return 1 / (weight(path) - pole)",
        "def pole(): return {}\ndef evaluate(path): return 1 / (weight(path) - pole())",
    ],
)
def test_a_function_that_has_changed_scores_anew(run, code):
    names = {"weight": weight, "__name__": "user"}
    exec(code.format(5), names)
    with pytest.raises(ZeroDivisionError):
        distavg.search("run", names["evaluate"], goal="min", output="out.pt")
    exec(code.format(1), names)
    assert distavg.search("run", names["evaluate"], goal="min", output="out.pt").candidates[0].score == 0.5


def test_a_script_that_has_changed_scores_anew_and_leaves_no_child_behind(run):
    os.mkfifo("alive")
    alive = os.open("alive", os.O_RDONLY | os.O_NONBLOCK)
    lingering = "held = open('alive', 'w')\nif not os.fork(): time.sleep(200)\n"
    for body, status in ((lingering + "print(1 / (w - 5))", 1), ("print(w)", 0)):
        done = command("search", "run", "--eval", script(body), "--goal=min", "-o", "best.pt")
        assert done.returncode == status
    assert distavg.inspect("best.pt").record["score"] == 3
    assert os.read(alive, 1) == b""  # With a writer left, this would be an error.
    os.close(alive)


@pytest.mark.parametrize(
    ("evaluate", "model", "words"),
    [
        ("python eval.py {}", None, "a function"),
        (lambda _: {}, None, "one number"),
        (len, nn.Linear, "instance"),
    ],
)
def test_slips_in_python_get_a_clear_error(run, evaluate, model, words):
    with pytest.raises(distavg.DistavgError, match=words):
        distavg.search("run", evaluate, goal="min", model=model)


def test_what_would_be_refused_in_the_end_is_refused_before_any_evaluation(run):
    write("taken.pt", "mine")
    write("other.pt.search/notes.txt", "mine")
    save({"model": {"w": t(1, 2)}}, "run/step_0.pt")
    for output, options in {"taken.pt": {"last": 2}, run[0]: {}, "other.pt": {}, "new.pt": {}}.items():
        with pytest.raises((distavg.OutputError, distavg.MismatchError)):
            distavg.search("run", Interrupted(0), goal="min", output=output, **options)
    assert sorted(os.listdir()) == ["other.pt.search", "run", "taken.pt"]


def test_two_searches_do_not_share_an_output(run):
    def evaluate(_):
        return distavg.search("run", weight, goal="min", output="out.pt")

    with pytest.raises(distavg.OutputError, match="Another distavg"):
        distavg.search("run", evaluate, goal="min", output="out.pt")


def test_the_winner_goes_to_a_url_and_the_candidates_stay_local(run, s3):
    distavg.search("run", weight, goal="max", output=f"{s3.url}/best.pt")
    s3.direct.get_file(f"{s3.bucket}/best.pt", "best.pt")
    assert (weight("best.pt"), s3.direct.find(s3.bucket)) == (5, [f"{s3.bucket}/best.pt"])


def test_the_command_gets_paths_as_text_and_the_environment_as_it_was(run):
    body = "assert 'OPENBLAS_NUM_THREADS' not in os.environ\nprint('loading')\n"
    evaluate, output = (
        script(body + "print('nan' if w == 3 else w, end='\\r\\n\\n')"),
        "a b; $(touch x) {}.pt",
    )
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
    arguments = ["--eval", evaluate, "--goal", "max", "-o", output, "--json", "--plot", "scores.svg"]
    done = command("search", "run", *arguments, env=environment, check=True)
    found = json.loads(done.stdout, parse_constant=pytest.fail)
    assert ([trial["score"] for trial in found["candidates"]], found["winner"]) == ([None, 5, 5, 5], 1)
    assert sorted(os.listdir()) == [output, "eval.py", "run", "scores.svg"]


def test_the_command_shows_a_table_and_the_margin(run):
    done = command("search", "run", "--eval", script("print(w)"), "--goal=max", "-o", "best.pt", check=True)
    assert done.stdout == "best.pt\n"
    assert [line.split()[:2] for line in done.stderr.splitlines()[1:3]] == [["3", "1"], ["5", "2"]]
    assert "It beats the newest checkpoint, which has 3, by 2 (66.7%)." in done.stderr


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("print(1); sys.exit('no \\x1b[2Jdata')", "exited with 1. It ended with:\n  1\n  no \\x1b[2Jdata\n"),
        ("print('loss: 0.5')", "as its last line. It ended with:\n  loss: 0.5\n"),
        ("", "did not print a number"),
    ],
)
def test_a_command_without_a_score_ends_the_search_with_its_last_lines(run, body, words):
    done = command("search", "run", "--eval", script(body), "--goal=max", "-o", "best.pt")
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr
    assert sorted(os.listdir()) == ["eval.py", "run"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_on_a_signal_the_command_and_its_children_end_and_no_score_is_lost(run, how):
    os.mkfifo("alive")
    body = "print(w, file=open('seen', 'a'))\nif w == 5 and os.path.exists('alive'):\n"
    body += "    held = open('alive', 'w'); os.fork(); time.sleep(100)\nprint(w)"
    arguments = ["search", "run", "--last=2", "--eval", script(body), "--goal=max", "-o", "best.pt"]
    with subprocess.Popen([sys.executable, "-m", "distavg", *arguments]) as process, open("alive") as alive:
        time.sleep(0.2)
        process.send_signal(how)
        started = time.monotonic()
        assert alive.read() == ""  # Once no process has it open.
    assert time.monotonic() - started < 50
    os.remove("alive")
    command(*arguments, check=True)
    assert Path("seen").read_text().split() == ["3.0", "5.0", "5.0"]
    assert sorted(os.listdir()) == ["best.pt", "eval.py", "run", "seen"]


def network():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_output_is_the_calibrated_model_that_was_scored(save_run, small_pieces, output, dtype):
    states = [nn.DataParallel(network().to(dtype)).state_dict() for _ in range(3)]
    save_run({"model": state} for state in states)
    model, scored = network(), []

    def calibrate(model):
        torch.optim.swa_utils.update_bn([torch.randn(5, 2, 4, 4)], model)
        model[0].weight.data[0] = 0

    def evaluate(model):
        assert not list(Path().rglob(output))
        scored.append({name: value.clone() for name, value in model.state_dict().items()})
        return len(scored) == 2

    distavg.search("run", evaluate, goal="max", output=output, model=model, calibrate=calibrate)
    written = load(output)
    for name, value in written.get("model", written).items():
        expected = scored[1][name.removeprefix("module.")]
        assert torch.equal(value.to(expected.dtype), expected)
    assert scored[1]["1.running_mean"].any()
    torch.testing.assert_close(model.state_dict(), scored[1], rtol=0, atol=0)
    again = network()
    distavg.search("run", evaluate, goal="max", output=output, model=again, calibrate=calibrate)
    torch.testing.assert_close(again.state_dict(), scored[1], rtol=0, atol=0)


def test_a_calibration_that_the_output_cannot_hold_is_refused(save_run):
    save_run(nn.Linear(2, 2).state_dict() for _ in range(2))

    def calibrate(model):
        model.register_buffer("scale", t(2))

    with pytest.raises(distavg.MismatchError, match="calibrate has changed scale"):
        distavg.search("run", len, goal="max", output="out.pt", model=nn.Linear(2, 2), calibrate=calibrate)


def test_the_demos_network_gets_a_better_model_than_its_newest(digits):
    run, model = digits["train"](Path("run"), epochs=8), digits["network"]()
    loss, calibrate = digits["validation_loss"], digits["calibrate"]
    found = distavg.search("run", loss, goal="min", output="best.pt", model=model, calibrate=calibrate)
    losses = []
    for path in ("best.pt", run[-1]):
        model.load_state_dict(load(path)["model"])
        losses.append(loss(model))
    assert losses[0] == found.candidates[found.winner].score < losses[1]


def test_a_greedy_soup_is_no_worse_than_its_best_and_rejects_a_bad_checkpoint(digits):
    run, model = digits["train"](Path("run"), epochs=8), digits["network"]()
    bad = save({"model": digits["network"]().state_dict()}, "bad.pt")

    def score(state):
        model.load_state_dict(state)
        return -digits["validation_loss"](model)

    soup = distavg.greedy_soup([*run, bad], score)
    assert soup.score == score(soup.state_dict) > max(score(load(path)["model"]) for path in run)
    assert bad not in soup.checkpoints
    in_order = sorted(soup.checkpoints)
    assert_is_average(soup.state_dict, [load(path)["model"] for path in in_order])


def test_a_greedy_soup_takes_the_selection_options(run):
    soup = distavg.greedy_soup("run", lambda _: 1, best=2, metric="loss", min_step=3)
    assert (soup.checkpoints, soup.state_dict) == ([run[3], run[5]], {"w": t(2.5)})
