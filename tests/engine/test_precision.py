"""The error of a sum does not grow with the number of its terms."""

import os

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import assert_is_sum, averaged, load, t

import distavg


def near_equal(count, numbers):
    rng = np.random.default_rng(0)
    values = (rng.uniform(0.5, 2, numbers) + 1e-7 * rng.standard_normal((count, numbers))).astype(np.float32)
    os.mkdir("run")
    for step, row in enumerate(values):
        safetensors.numpy.save_file({"w": row}, f"run/step_{step}.safetensors")
    return values.astype(np.float64)


@pytest.mark.parametrize("count", [2_000, pytest.param(16_000, marks=pytest.mark.slow)])
def test_the_error_of_a_float32_sum_does_not_grow_with_the_number_of_checkpoints(count):
    values = near_equal(count, 2000)
    for method, weights in (("mean", None), ("wma", np.arange(1, count + 1))):
        found = averaged("run", "out.safetensors", method=method)["w"].numpy()
        assert np.abs(found / np.average(values, 0, weights) - 1).max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=["NumPy", "torch"])
def test_sums_of_many_terms_in_a_sweep_with_a_shared_mask(save_run, small_pieces, dtype):
    states = [{"w": torch.randn(3000).to(dtype), "mask": t(-torch.inf, k).to(dtype)} for k in range(100)]
    counts = [32, 33, 64, 65, 100]
    distavg.average(save_run(states), "{last}.pt", last=counts, dtype="float32")
    for count in counts:
        assert_is_sum(load(f"{count}.pt")["w"], [state["w"].float() for state in states[-count:]])
        assert load(f"{count}.pt")["mask"][0] == -torch.inf
