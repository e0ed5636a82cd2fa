"""What a library saved, as noted during training, and the checks of an average against it."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from helpers import assert_is_average
from torch import nn

import distavg


@dataclass
class Save:
    """One moment of a run. Its step and epoch are counted as the library counts them, if it states them."""

    path: Path
    weights: dict[str, torch.Tensor]
    step: int | None = None
    epoch: int | None = None
    score: float | None = None
    twins: list[Path] = field(default_factory=list)


def small_net():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()


def weights_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def still_there(saves):
    """Without those that the library has deleted since."""
    return [save for save in saves if save.path.exists()]


def best_two(saves, mode):
    """In the order in which they were saved."""
    scored = [save for save in saves if save.score is not None]
    scores = sorted((save.score for save in scored), reverse=mode == "max")
    return [save for save in scored if save.score in scores[:2]]


def check_average(inputs, output, load, expected, **options):
    """distavg chooses the `expected` saves, and `load` finds their mean in the output."""
    report = distavg.average(inputs, output, **options)
    chosen = report.outputs[0].checkpoints
    for checkpoint, save in zip(chosen, expected, strict=True):
        assert Path(checkpoint.path).resolve() in [path.resolve() for path in (save.path, *save.twins)]
        if save.step is not None:
            assert checkpoint.step == save.step
        if save.epoch is not None:
            assert checkpoint.epoch == save.epoch
        if "metric" in options:
            assert checkpoint.score == pytest.approx(save.score, rel=1e-4)
    assert_is_average(load(output), [save.weights for save in expected])
