"""The Python calls that end in memory, and the helpers for live models."""

import argparse
import gc
import json
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Net, Spotter, assert_is_average, command, load, notices, save, t, train
from torch import nn

import distavg
from distavg import MismatchError


def test_average_checkpoints_returns_and_saves_the_same(save_run):
    envelope = {"args": argparse.Namespace(data=Path("/d")), "score": np.float64(0.5), "counts": np.arange(3)}
    run = save_run(each | envelope for each in train(3))
    for output in (None, "", "out.pt"):
        result = distavg.average_checkpoints(run, output)
        assert os.path.exists("out.pt") == bool(output)
        assert list(result) == ["model", "model_ema", "epoch", *envelope]
        assert (result["args"], result["score"], result["counts"].tolist()) == (
            envelope["args"],
            0.5,
            [0, 1, 2],
        )
        assert_is_average(result["model_ema"], [load(path, weights_only=False)["model_ema"] for path in run])
        assert result["model"]["head.weight"].data_ptr() == result["model"]["embed.weight"].data_ptr()
    torch.testing.assert_close(load("out.pt", weights_only=False)["model"], result["model"], rtol=0, atol=0)
    with pytest.raises(distavg.OutputError):
        distavg.average_checkpoints(run[:2], "out.pt")


def test_an_empty_list_is_also_a_value_error():
    with pytest.raises(ValueError, match="empty") as error:
        distavg.average_checkpoints([])
    assert isinstance(error.value, distavg.DistavgError)


class Config:
    pass


def test_another_class_has_to_be_allowed(save_run):
    run = save_run({"model": {"w": t(v)}, "conf": Config()} for v in (1, 3))
    with pytest.raises(distavg.InputError, match=r"add_safe_globals\(\[test_api.Config\]\)"):
        distavg.average_checkpoints(run)
    assert distavg.average_checkpoints(run, only="model") == {"w": t(2)}
    with torch.serialization.safe_globals([Config, argparse.Namespace]):
        assert isinstance(distavg.average_checkpoints(run)["conf"], Config)
        assert argparse.Namespace in torch.serialization.get_safe_globals()


@pytest.mark.parametrize("only", [None, "model_ema"])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_load_average_writes_into_the_models_own_tensors(save_run, small_pieces, only, wrap):
    run, model = save_run(train(3, torch.bfloat16)), Net()
    address, wrapped = model.embed.weight.data_ptr(), wrap(model)
    assert distavg.load_average(wrapped, run, only=only) is wrapped
    assert_is_average(
        model.state_dict(), [load(path)[only or "model"] for path in run]
    )  # To float32's precision.
    assert model.embed.weight.data_ptr() == address
    assert os.listdir() == ["run"]


class Unusual(nn.Module):
    def __init__(self, note=None):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_load_average_with_other_strides_and_extra_state(save_run):
    models = [Unusual({"scale": t(k)}) for k in (1, 2)]
    model = distavg.load_average(Unusual(), save_run(each.state_dict() for each in models))
    assert_is_average(model.conv.state_dict(), [each.conv.state_dict() for each in models])
    assert model.note == {"scale": t(2)}


@pytest.mark.parametrize(
    ("model", "message"), [(lambda: Net(25), "shapes differ"), (lambda: nn.Linear(2, 2), "lacks")]
)
def test_a_mismatch_is_found_before_any_weight_changes(save_run, model, message):
    model = model()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(MismatchError, match=message):
        distavg.load_average(model, save_run(train(2)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_later_failure_says_that_the_model_is_partly_overwritten(save_run, small_pieces):
    states = [nn.Linear(1000, 1000).state_dict() for _ in range(2)]
    states[0]["bias"][5] = torch.nan
    with pytest.raises(distavg.InputError, match=r"NaN.*partly overwritten"):
        distavg.load_average(nn.Linear(1000, 1000), save_run(states))


def test_calls_print_nothing_and_leave_no_trace(save_run, capfd, recwarn):
    run, model = save_run(train(3)), Net()

    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
        of_torch = (
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
            torch.distributed.is_initialized(),
        )
        others = (
            gc.isenabled(),
            gc.get_freeze_count(),
            np.geterr(),
            dict(os.environ),
            len(os.listdir("/proc/self/fd")),
        )
        return handlers, of_torch, others, set(torch.serialization.get_safe_globals())

    before, threads = state(), threading.active_count()
    distavg.plan(run)
    distavg.inspect(run)
    distavg.average(run, "a.pt", dtype="float8_e5m2")
    distavg.average_checkpoints(run)
    distavg.load_average(model, run)
    distavg.greedy_soup(run, lambda _: 1)
    assert state() == before
    distavg.average(run, "b.pt", backend="gloo")
    assert not torch.distributed.is_initialized()
    assert threading.active_count() <= threads + 1
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


def test_every_option_is_typed_for_editors(repository):
    import inspect
    import typing

    from distavg.cli.commands import average

    flags = {parameter.name for parameter in average.params} - {
        "inputs",
        "output",
        "dry_run",
        "as_json",
        "version",
    }
    assert flags == typing.get_type_hints(distavg.Options).keys()
    assert inspect.signature(distavg.average).parameters["options"].annotation == "Unpack[Options]"
    assert (repository / "src" / "distavg" / "py.typed").exists()


@pytest.fixture
def digits(repository):
    return runpy.run_path(str(repository / "examples" / "digits.py"))


def test_a_greedy_soup_is_no_worse_than_its_best_and_rejects_a_bad_checkpoint(digits):
    run = digits["train"](Path("run"), epochs=8)
    bad = save({"model": digits["network"]().state_dict()}, "bad.pt")

    def score(state):
        return -digits["validation_loss"](state)

    soup = distavg.greedy_soup([*run, bad], score)
    assert soup.score == score(soup.state_dict) > max(score(load(path)["model"]) for path in run)
    assert bad not in soup.checkpoints
    assert_is_average(soup.state_dict, [load(path)["model"] for path in soup.checkpoints])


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
    monkeypatch.setitem(sys.modules, "distavg.engine.torch_arrays", None)
    assert [row.distance for row in distavg.inspect(run).checkpoints] == [1, 0]


def test_load_matching():
    model, offered = Net(), {f"old.{name}": value for name, value in Net().state_dict().items()}
    offered |= {"old.head.bias": t(1), "old.extra": t(1)}
    del offered["old.head.weight"]
    outcome = distavg.nn.load_matching(model, offered, lambda state: {k[4:]: v for k, v in state.items()})
    assert (outcome.skipped, outcome.missing) == (["head.bias", "extra"], ["head.bias"])
    assert "embed.weight" in outcome.loaded
    assert torch.equal(model.head.weight, offered["old.embed.weight"])


def test_trainable_tensors():
    source, model = Net(), Net()
    for each in (source, model):
        each.embed.requires_grad_(False)
    assert distavg.nn.count_parameters(source) == (1200 + 48 + 50, 48 + 50)
    state = distavg.nn.trainable_state_dict(source)
    assert source.state_dict().keys() - state.keys() == {"embed.weight", "head.weight"}
    bias = state.pop("head.bias")
    with pytest.raises(MismatchError, match=r"lacks 'head.bias'"):
        distavg.nn.load_trainable(model, state)
    assert distavg.nn.load_trainable(model, state, strict=False).missing == ["head.bias"]
    with pytest.raises(MismatchError, match="wrong shape"):
        distavg.nn.load_trainable(model, state | {"head.bias": t(1)}, strict=False)
    distavg.nn.load_trainable(model, state | {"head.bias": bias})
    assert torch.equal(model.head.bias, bias)


def test_the_kaldi_round_trip():
    state = Spotter().state_dict()
    text = distavg.kaldi.convert_to_kaldi(Spotter(), save(state, "avg.pt"), "there")
    assert text == "there/convert.kaldi.txt"
    assert Path("there/origin.torch.pt").read_bytes() == Path("avg.pt").read_bytes()
    assert distavg.kaldi.convert_to_pytorch(Spotter(), text, "back") == "back/convert.torch.pt"
    torch.testing.assert_close(load("back/convert.torch.pt"), state, rtol=0, atol=0)
    assert (
        Path("back/origin.kaldi.txt").read_text()
        == Path("back/convert.kaldi.txt").read_text()
        == Path(text).read_text()
    )


def test_load_average_into_the_wrapper_that_saved_the_checkpoints(save_run):
    from ema_pytorch import EMA

    states = [EMA(nn.Linear(2, 2)).state_dict() for _ in range(2)]
    assert_is_average(distavg.load_average(EMA(nn.Linear(2, 2)), save_run(states)).state_dict(), states)


def test_what_cannot_be_returned_is_refused_before_it_is_saved(save_run):
    run = save_run(nn.Sequential(nn.Linear(1, 1)) for _ in range(2))
    with pytest.raises(distavg.InputError, match=r"Sequential, .*Linear"):
        distavg.average_checkpoints(run, "out.pt")
    assert os.listdir() == ["run"]
    assert list(distavg.average_checkpoints(run, "{last}.pt", only="model", last=2)) == ["0.weight", "0.bias"]
