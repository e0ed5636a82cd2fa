"""The main job in one process."""

import os
import zipfile

import pytest
import torch
from helpers import (
    Net,
    assert_is_average,
    assert_is_sum,
    averaged,
    command,
    load,
    notices,
    peak_megabytes,
    save,
    t,
    train,
)

import distavg
from distavg.engine import arrays
from distavg.engine.arrays.torch_arrays import TorchArrays

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("backend", [None, "gloo"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 5, 11])
def test_agrees_with_a_float64_mean(save_run, count, dtype, backend):
    run = save_run(train(count, dtype))
    report = distavg.average(run, "out.pt", backend=backend)
    result = load("out.pt")
    assert list(result) == ["model", "model_ema", "epoch"]
    assert result["epoch"] == count
    assert report.backend == (backend or "none")
    for section in ("model", "model_ema"):
        assert_is_average(result[section], [load(path)[section] for path in run])
        assert list(result[section]) == list(Net().state_dict())
        assert result[section]["head.weight"].dtype == dtype


def test_the_output_loads_in_every_way(save_run):
    run = save_run(train(3))
    distavg.average(run, "out.pt")
    distavg.average(run, "out.safetensors", only="model")
    assert zipfile.ZipFile("out.pt").testzip() is None
    for state in (load("out.pt")["model"], load("out.pt", mmap=True)["model"], load("out.safetensors")):
        Net().load_state_dict(state, strict=True)
        assert_is_average(state, [load(path)["model"] for path in run])
    assert load("out.pt")["model"]._metadata == Net().state_dict()._metadata


def test_optimizer_state_is_never_read(save_run):
    run = save_run(train(4))
    weights = {v.data_ptr(): v for v in Net().state_dict().values() if v.is_floating_point()}
    expected = 2 * (4 * sum(v.nbytes for v in weights.values()) + 8)  # And the reference's counter.
    report = distavg.average(run, "out.pt")
    assert report.ranks[0].bytes_read == report.ranks[0].bytes_verified == report.bytes_to_read == expected
    assert "--keep-optimizer" in notices(report)
    assert report.outputs[0].bytes == os.path.getsize("out.pt")


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("options", [{}, {"method": "wma"}, {"method": "ema", "decay": 0.7}])
def test_what_is_the_same_in_all_stays_bit_identical(save_run, small_pieces, dtype, options):
    frozen = torch.randn(9000).to(dtype)
    frozen[:3] = t(-0.0, float("nan"), float("-inf"))
    run = save_run(
        {"a": torch.randn(5).to(dtype), "frozen": frozen, "b": torch.randn(7).to(dtype)} for _ in range(11)
    )
    assert torch.equal(averaged(run, **options)["frozen"].view(torch.uint8), frozen.view(torch.uint8))


def test_small_contributions_survive_in_bfloat16(save_run):
    run = save_run({"w": t(v, dtype=torch.bfloat16)} for v in (256, 1, 1, 1, 1))
    assert averaged(run)["w"].item() == 52  # A bfloat16 sum would give 51.25.


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2"])
def test_a_cast_rounds_as_torch_does(dtype):
    ties = (torch.arange(0x3F00, 0x4000, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    values = torch.cat([torch.randn(50_000), ties, t(1e-40, -1e-7, 0.0)])
    found = averaged([save({"w": values}, "a.pt")], dtype=dtype)["w"]
    assert found.dtype == getattr(torch, dtype)
    assert torch.equal(found.double(), values.to(found.dtype).double())


def test_a_float64_sum_keeps_what_a_float32_sum_loses(save_run):
    run = save_run({"w": t(v)} for v in (2.0**25, 1, 1, -(2.0**25)))
    assert averaged(run)["w"].item() == 0
    assert averaged(run, accumulate="float64")["w"].item() == 0.5


@pytest.mark.parametrize("flush_subnormals", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_number_and_its_neighbours(dtype, flush_subnormals):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    finite = every[every.isfinite() & ((every.abs() > 1e-30) | (every == 0))]
    ordered = finite.double().sort().values
    ties = ((ordered[1:] + ordered[:-1]) / 2).float()
    near = torch.cat([finite.float(), ties, ties.nextafter(t(0)), ties.nextafter(ties * 2)])
    halves, wide = save({"w": finite}, "halves.pt"), save({"w": near}, "wide.pt")
    torch.set_flush_denormal(flush_subnormals)
    try:
        widened, narrowed = averaged([halves], dtype="float32"), averaged([wide], dtype=dtype)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(widened["w"].view(torch.int32), finite.float().view(torch.int32))
    assert torch.equal(narrowed["w"].view(torch.int16), near.to(dtype).view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_subnormals_infinities_and_nans_survive_casts_in_both_directions(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    tiny = torch.arange(-(2**23), 2**23, 97).float() * 2.0**-149
    wide = torch.cat([tiny, tiny.double().mul(2.0**112).float(), t(torch.inf, -torch.inf, torch.nan)])
    for values, target in ((every, torch.float32), (every, torch.float64), (wide, dtype)):
        found = averaged([save({"w": values}, "in.pt")], dtype=target, accumulate="float64")["w"]
        torch.testing.assert_close(found, values.to(target), rtol=0, atol=0, equal_nan=True)


def test_float8_without_a_scale_is_averaged(save_run, small_pieces):
    states = [
        {"w": torch.randn(70, 300).to(torch.float8_e4m3fn), "b": torch.randn(9).half()} for _ in range(3)
    ]
    assert_is_average(averaged(save_run(states)), states)


@pytest.mark.parametrize("method", ["mean", "wma"])
def test_numpy_and_torch_give_the_same_bytes(save_run, tmp_path, monkeypatch, method):
    """torch's operations are the GPU's."""
    states = [{"w": torch.randn(1500, 1500).half()} for _ in range(7)]
    run = save_run(states)
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = command(*run, "--method", method, "--dtype=float32", "-o", "a.pt", check=True, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("numpy" in imported, "torch" in imported) == (True, False)
    monkeypatch.setattr(arrays, "choose", lambda tasks, device, staging: TorchArrays(staging, device))
    distavg.average(run, "b.pt", method=method, dtype="float32")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    assert_is_average(load("b.pt"), states, [k / 28 for k in range(1, 8)] if method == "wma" else None)


def test_the_same_job_gives_the_same_bytes(save_run, small_pieces, tmp_path):
    run = save_run(train(5, width=300))
    distavg.average(run, "a.pt")
    distavg.average(run, "b.pt")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".pth.tar", ".ckpt"])
def test_the_default_output_has_the_references_suffix(save_run, suffix):
    run = save_run(({"w": t(v)} for v in (1, 3)), "run/{}" + suffix)
    assert distavg.average(run).outputs[0].path == "averaged" + suffix
    assert load("averaged" + suffix)["w"].item() == 2


def test_tensors_span_real_buckets(save_run):
    run = save_run({"big": torch.randn(3001, 3001), "small": torch.randn(3)} for _ in range(3))
    assert_is_average(averaged(run), [load(path) for path in run])


def test_two_thousand_checkpoints_need_few_descriptors(save_run):
    save_run({"w": t(k, 1)} for k in range(2000))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    done = command("run", "-o", "out.pt", preexec_fn=lambda: exec(limit))
    assert done.returncode == 0, done.stderr
    assert load("out.pt")["w"].tolist() == [999.5, 1]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_hundred_thousand_tensors(save_run, suffix):
    states = [{f"layer.{k}.w": t(k, v) for k in range(100_000)} for v in (1, 3)]
    result = averaged(save_run(states, "run/{}" + suffix), "out" + suffix)
    assert all(result[f"layer.{k}.w"].tolist() == [k, 2] for k in range(100_000))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_output_over_4_gib_loads_and_was_made_in_constant_memory(save_run, tmp_path):
    count = 2**30 + 12345
    run = save_run(
        {"w": torch.full((count,), v).index_fill_(0, torch.tensor([count - 1]), 5 * v), "z": t(v)}
        for v in (1.0, 3.0)
    )
    assert peak_megabytes(*run, "-o", "out.pt") < 450
    result = load("out.pt", mmap=True)
    assert (result["w"][:-1] == 2).all()
    assert (result["w"][-1].item(), result["z"].item()) == (10, 2)
    assert zipfile.ZipFile("out.pt").testzip() is None
    assert_is_sum(load("out.pt")["z"], [t(1), t(3)])
    assert distavg.average(["out.pt"], "again.pt").ranks[0].bytes_verified == 4 * count + 4
    for path in tmp_path.rglob("*.pt"):
        path.unlink()
