"""The helpers for live modules."""

from pathlib import Path

import pytest
import torch
from helpers import Net, Spotter, load, save, t

import distavg
from distavg import MismatchError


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
