"""Post-hoc EMA snapshots: a series for each profile. In bfloat16, the step 303 is stored as 304."""

import pytest
import torch
from ema_pytorch import KarrasEMA, PostHocEMA
from saves import Save, check_average, train_step

import distavg


def linear():
    """No batch norm: a snapshot stores even its integer counter as a float."""
    return torch.nn.Linear(4, 3)


def in_bfloat16(model):
    return {name: tensor.to(torch.bfloat16, copy=True) for name, tensor in model.state_dict().items()}


def write(run):
    """Return the saves of the middle profile."""
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    ema = PostHocEMA(
        model,
        sigma_rels=(0.05, 0.1, 0.2),
        update_every=1,
        checkpoint_every_num_steps=101,
        checkpoint_folder=str(run / "snapshots"),
        checkpoint_dtype=torch.bfloat16,
    )
    saves = []
    for step in range(1, 405):
        train_step(model, optimizer)
        ema.update()
        if step % 101 == 0:
            weights = in_bfloat16(ema.ema_models[1].ema_model)
            saves.append(Save(run / "snapshots" / f"1.{step}.pt", weights, step))
    return saves


def load(path):
    ema = KarrasEMA(linear(), sigma_rel=0.1)
    ema.load_state_dict(torch.load(path))
    return in_bfloat16(ema.ema_model)


def test_the_folder_is_refused_with_a_glob_for_each_profile(tmp_path):
    write(tmp_path / "run")
    with pytest.raises(distavg.DistavgError, match=r"(?s)/0\..*/1\..*/2\."):
        distavg.average("run", "out.pt", last=2)


def test_the_last_two_of_one_profile_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run/snapshots/1.*.pt", "out.pt", load, saves[-2:], last=2)
