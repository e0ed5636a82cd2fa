"""The Python calls that end in memory, and the helpers for live models."""

import argparse
import gc
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Net, assert_is_average, corrupt, load, t, train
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
    with pytest.raises(distavg.InputError, match=r"add_safe_globals\(\[test_in_memory.Config\]\)"):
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


def test_a_failure_in_mid_load_keeps_its_kind_and_its_file(save_run, small_pieces):
    run = save_run(nn.Linear(500, 500, bias=False).state_dict() for _ in range(2))
    corrupt(run[0])
    with pytest.raises(distavg.FormatError, match="fail their CRC") as caught:
        distavg.load_average(nn.Linear(500, 500, bias=False), run)
    assert caught.value.path == run[0]
