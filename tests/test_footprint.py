"""Memory stays bounded, whatever an input holds and however often requests fail. So does rounding error."""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import assert_is_sum, averaged, load, peak_megabytes, save, t
from servers import serving

import distavg

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "history",
    [
        pytest.param(lambda: [float(k) for k in range(3_000_000)], id="3M floats"),
        pytest.param(lambda: [float(k) for k in range(19_000_000)], id="19M floats", marks=slow),
        pytest.param(lambda: [f"token {k}" for k in range(3_000_000)], id="strings", marks=slow),
        pytest.param(lambda: [{"step": k, "loss": k / 2} for k in range(10**6)], id="rows", marks=slow),
        pytest.param(lambda: [[] for _ in range(4_000_000)], id="lists", marks=slow),
        pytest.param(lambda: list(np.arange(500_000.0)), id="NumPy numbers", marks=slow),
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


def test_a_url_without_a_length_is_refused_before_its_end():
    sent = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for _ in range(1000):
                    self.wfile.write(b"#" * 10**6)
                    next(sent)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(distavg.InputError, match="over the limit of 64 MiB"):
                distavg.plan(f"http://127.0.0.1:{server.server_port}/paths.txt")
        finally:
            server.shutdown()
    assert next(sent) < 200


@pytest.mark.parametrize(
    ("count", "numbers", "share"), [(24, 8_000_000, 0.3), pytest.param(80, 25_000_000, 0.05, marks=slow)]
)
def test_requests_that_are_retried_leak_nothing(tmp_path, count, numbers, share):
    """One file under many URLs: 0.8 GB, and 8 GB."""
    save({"w": torch.full((numbers,), 3.0)}, "a.safetensors")
    rng, failed = random.Random(0), set()

    def fault(request):
        key = (request.path, request.headers.get("Range"))
        is_dropped = request.command == "GET" and key not in failed and rng.random() < share
        failed.add(key)
        return "drop" if is_dropped else None

    with serving(tmp_path) as server:
        server.fault = fault
        urls = [f"{server.url}/a.safetensors?copy={k}" for k in range(count)]
        assert peak_megabytes(*urls) < (300 if count < 80 else 450)
    assert load("averaged.safetensors")["w"].unique().tolist() == [3]


def near_equal(count, numbers):
    rng = np.random.default_rng(0)
    values = (rng.uniform(0.5, 2, numbers) + 1e-7 * rng.standard_normal((count, numbers))).astype(np.float32)
    os.mkdir("run")
    for step, row in enumerate(values):
        safetensors.numpy.save_file({"w": row}, f"run/step_{step}.safetensors")
    return values.astype(np.float64)


@pytest.mark.parametrize("count", [2_000, pytest.param(16_000, marks=slow)])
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


def test_the_work_of_a_dry_run_is_linear_in_the_checkpoints(save_run, monkeypatch):
    from distavg.cli import render, terminal

    first = save_run([{"w": t(1)}])[0]
    for step in range(2, 201):
        shutil.copy(first, f"run/step_{step}.pt")
    measured = []
    monkeypatch.setattr(terminal, "len", lambda text: measured.append(text) or len(text), raising=False)
    assert len(list(render.plan(distavg.plan("run")))) > 200
    assert len(measured) < 10 * 200
