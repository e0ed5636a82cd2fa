"""Whatever a checkpoint's pickle holds reaches the output intact, and none of it runs."""

import argparse
import collections
import enum
import os
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Net, assert_is_average, averaged, command, load, save, t
from omegaconf import OmegaConf

import distavg
from distavg import FormatError, InputError


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Inner:
        def __init__(self):
            self.me = self


class Slotted:
    __slots__ = ("value",)


class Keyword:
    def __new__(cls, *, size):
        instance = super().__new__(cls)
        instance.size = size
        return instance

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


class Tagged(torch.Tensor):
    pass


class Bomb:
    def __reduce__(self):
        return open, ("created", "w")


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize("how", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_the_envelope_is_intact(how):
    slotted = Slotted()
    slotted.value = 7
    plain = {
        "args": argparse.Namespace(lr=0.1, path=Path("/data"), layers=[1, 2]),
        "cfg": OmegaConf.create({"a": {"b": [1, "${c}"]}, "c": 2}),
        "things": [
            Colour.RED,
            Point(1, 2),
            {1, 2},
            frozenset("a"),
            b"\xff\0",
            bytearray(b"a"),
            2**80,
            1j,
            range(3),
        ],
        "containers": [
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 3),
            collections.Counter("aa"),
        ],
        "score": np.float32(0.5),
        "torch": [torch.float16, torch.Size([2]), torch.device("cpu")],
    }
    others = {
        "array": np.arange(6).reshape(2, 3),
        "inner": Outer.Inner(),
        "slotted": slotted,
        "new": Keyword(size=3),
    }
    run = [save({"model": {"w": t(v)}} | plain | others, f"{v}.pt", **how) for v in (1, 3)]
    distavg.average(run, "out.pt")
    result = load("out.pt", weights_only=False)
    assert result["model"] == {"w": t(2)}
    assert {key: result[key] for key in plain} == plain
    assert result["array"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (result["inner"].me, result["slotted"].value, result["new"].size) == (result["inner"], 7, 3)


def test_parameters_and_subclasses_stay_what_they_are(save_run):
    def state(value):
        noted, parameter = t(value), torch.nn.Parameter(t(value))
        noted.note = parameter.note = "kept"
        return {
            "p": torch.nn.Parameter(t(value)),
            "q": parameter,
            "n": noted,
            "s": t(value).as_subclass(Tagged),
        }

    distavg.average(save_run(state(v) for v in (1, 3)), "out.pt")
    result = load("out.pt", weights_only=False)
    assert [value.item() for value in result.values()] == [2] * 4
    assert [type(value) for value in result.values()] == [
        torch.nn.Parameter,
        torch.nn.Parameter,
        torch.Tensor,
        Tagged,
    ]
    assert (result["q"].note, result["n"].note, result["p"].requires_grad) == ("kept", "kept", True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", [{}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"model": None, "ema": m, "epoch": 1}])
def test_a_pickled_module_comes_out_a_module(wrap, how):
    models = [torch.nn.Sequential(Net(), torch.nn.LSTM(50, 3)) for _ in range(2)]
    run = [save(wrap(model), f"{k}.pt", **how) for k, model in enumerate(models)]
    distavg.average(run, "out.pt")
    result = load("out.pt", weights_only=False)
    model = result["ema"] if isinstance(result, dict) else result
    assert_is_average(model.state_dict(), [each.state_dict() for each in models])
    assert model[0].head.weight is model[0].embed.weight
    models[0].load_state_dict(averaged(run, "out.safetensors"))
    assert torch.equal(model(torch.arange(4))[0], models[0](torch.arange(4))[0])


def test_an_object_of_a_package_that_is_not_installed(monkeypatch):
    package = types.ModuleType("not_installed")
    package.Config = type("Config", (dict,), {"__module__": "not_installed"})
    monkeypatch.setitem(sys.modules, "not_installed", package)
    config = package.Config(depth=3)
    config.name = "large"
    assert command(*(save({"model": {"w": t(v)}, "conf": config}, f"{v}.pt") for v in (1, 3))).returncode == 0
    found = load("averaged.pt", weights_only=False)["conf"]
    assert (type(found), found, found.name) == (package.Config, {"depth": 3}, "large")


@pytest.mark.parametrize("how", [{}, {"_use_new_zipfile_serialization": False}])
def test_no_command_and_no_call_runs_a_pickle(how):
    run = [save({"model": {"w": t(v)}, "loss": Bomb(), "step": Bomb()}, f"run/{v}.pt", **how) for v in (1, 3)]
    Path("dcp").mkdir()
    Path("dcp/.metadata").write_bytes(pickle.dumps(Bomb()))
    steps = [run, ["run", "--dry-run"], ["inspect", "run"], ["split", "run", "--parts=1", "-o", "p.pt"]]
    steps += [["part", "p.pt.parts", 0], ["merge", "p.pt.parts"]]
    assert [command(*step).returncode for step in steps] == [0] * 6
    assert command("dcp").returncode == command("run", "--best=1", "--metric=loss").returncode == 1
    with pytest.raises(InputError, match="add_safe_globals"):
        distavg.average_checkpoints(run)
    assert not os.path.exists("created")


def test_weights_hidden_in_a_nested_pickle_are_refused():
    class Hidden:
        def __reduce__(self):
            storage = type("S", (), {"__reduce__": lambda _: (torch.storage._load_from_bytes, (b"",))})()
            return torch._utils._rebuild_tensor_v2, (storage, 0, (1,), (1,), False, {})

    with pytest.raises(InputError, match=r"'model.hidden' is hidden in a pickle"):
        distavg.plan([save({"model": {"w": t(1), "hidden": Hidden()}}, "a.pt")])


def rezip(path, compression=zipfile.ZIP_STORED, **replaced):
    with zipfile.ZipFile(path) as source:
        records = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w", compression) as target:
        for name, data in reversed(records.items()):
            target.writestr(name, replaced.get(name.partition("/")[2], data))
    return path


def test_a_file_that_was_zipped_again_is_read_right_or_refused(save_run):
    run = save_run({"w": t(v, 2 * v), "b": t(v)} for v in (1, 3))
    rezip(run[0])
    assert averaged(run)["w"].tolist() == [2, 4]
    with pytest.raises(FormatError, match="zipped again with compression"):
        distavg.plan([rezip(run[0], zipfile.ZIP_DEFLATED)])
    with pytest.raises(FormatError, match="truncated"):
        distavg.plan([rezip(run[1], **{"data/0": b"\0\0\0\0"})])


def test_a_file_without_crcs_is_not_called_verified(save_run):
    torch.serialization.set_crc32_options(False)
    try:
        run = save_run({"w": t(v)} for v in (1, 3))
    finally:
        torch.serialization.set_crc32_options(True)
    assert distavg.average(run, "out.pt").ranks[0].bytes_verified == 0
    assert load("out.pt") == {"w": t(2)}


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".", "nested deeper than the limit of 128"),
        (b"\x80\x02Nr\xff\xff\xff\x3f.", "damaged"),  # A memo of gigabytes.
        (b"\x80\x04\x8e\xff\xff\xff\xff\x01\0\0\0.", "damaged"),  # Bytes likewise.
    ],
    ids=["deep", "memo", "bytes"],
)
def test_hostile_pickles_are_refused_quickly(pickled, message):
    with pytest.raises(FormatError, match=message):
        distavg.plan([rezip(save({"w": t(1)}, "a.pt"), **{"data.pkl": pickled})])


@pytest.mark.parametrize(
    ("limit", "message"),
    [("TENSORS", "limit of 50 tensors"), ("HEADER_BYTES", "header of"), ("VALUES", "unfolds")],
)
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_the_stated_limits(monkeypatch, limit, message, suffix):
    monkeypatch.setattr(f"distavg.limits.{limit}", 50)
    with pytest.raises(FormatError, match=message):
        distavg.plan([save({f"w{k}": t(1) for k in range(51)}, "a" + suffix)])


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused_with_the_way_out():
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), t(1)), "a.pt")
    with pytest.raises(FormatError, match="TorchScript"):
        distavg.plan(["a.pt"])
