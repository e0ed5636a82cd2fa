"""Memory stays bounded, whatever a header or a side file holds."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import load, peak_megabytes, save, t

import distavg


@pytest.mark.parametrize(
    "history",
    [
        pytest.param(lambda: [float(k) for k in range(3_000_000)], id="3M floats"),
        pytest.param(lambda: [float(k) for k in range(19_000_000)], id="19M floats", marks=pytest.mark.slow),
        pytest.param(lambda: [f"token {k}" for k in range(3_000_000)], id="strings", marks=pytest.mark.slow),
        pytest.param(
            lambda: [{"step": k, "loss": k / 2} for k in range(10**6)], id="rows", marks=pytest.mark.slow
        ),
        pytest.param(lambda: [[] for _ in range(4_000_000)], id="lists", marks=pytest.mark.slow),
        pytest.param(lambda: list(np.arange(500_000.0)), id="NumPy numbers", marks=pytest.mark.slow),
    ],
)
def test_an_envelope_takes_memory_in_proportion_to_its_size(history):
    path = save({"model": {"w": t(1)}, "history": (values := history())}, "a.pt")
    assert peak_megabytes(path) < 450 + 8 * os.path.getsize(path) / 1e6
    assert load("averaged.pt", weights_only=False)["history"] == values


def test_an_array_in_the_envelope_is_not_copied_about():
    path = save({"model": {"w": t(1)}, "buffer": np.zeros(200_000_000, np.uint8)}, "a.pt")
    assert peak_megabytes(path, "--only", "model") < 300


def test_long_values_and_what_they_share_come_out_as_they_went_in():
    shared = argparse.Namespace(name="\u00e9" * 600_000)
    rows = [[k, [f"text {k}"]] for k in range(70_000)]
    envelope = {
        "first": shared,
        "rows": rows,
        "best": rows[3][1],
        "last": shared,
        "mixed": [1.5, None, "a"] * 667,
    }
    distavg.average([save({"model": {"w": t(1)}} | envelope, "a.pt")], "out.pt")
    result = load("out.pt", weights_only=False)
    assert {key: result[key] for key in envelope} == envelope
    assert result["first"] is result["last"]
    assert result["best"] is result["rows"][3][1]


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (lambda: [None] * 21_000_000, "limit of 20,000,000 values"),
        (lambda: [{} for _ in range(3_000_000)], "so many small values"),
    ],
    ids=["values", "memory"],
)
def test_an_envelope_over_a_limit_is_refused_before_it_is_built(history, message):
    path = save({"model": {"w": t(1)}, "history": history()}, "a.pt")
    assert peak_megabytes(path, status=1) < 120
    with pytest.raises(distavg.FormatError, match=message):
        distavg.plan([path])


def test_a_long_yaml_file_beside_a_checkpoint(save_run):
    (path,) = save_run([{"w": t(1)}], "model.pt")
    Path("model.yaml").write_text(
        f"a: &seven 7\nlog: [{'[1],' * 600_000}]\nstep: *seven\nloss: {{ctc: 0.5}}\n"
    )
    assert peak_megabytes(path, "--dry-run") < 100
    (found,) = distavg.inspect([path]).checkpoints
    assert (found.step, found.scores["loss.ctc"]) == (7, 0.5)
