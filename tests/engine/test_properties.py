"""Random checkpoints against a float64 oracle, and random damage against a clean error."""

import os
import random
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_is_sum, load, save, train
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import distavg

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
MUTATIONS = int(os.environ.get("DISTAVG_TEST_MUTATIONS", 150))

tensor_specs = st.fixed_dictionaries(
    {
        "shape": st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 19, 40]), max_size=3),
        "dtype": st.sampled_from([*FLOATS, torch.complex64, torch.int64, torch.bool]),
        "kind": st.sampled_from(["moving", "moving", "frozen", "tied", "sometimes tied", "mixed dtypes"]),
    }
)


def stored_somehow(values, rng):
    order = rng.sample(range(values.ndim), values.ndim)
    permuted = values.permute(order).contiguous()
    how = rng.choice(["plain", "permuted", "offset", "spaced"])
    if how == "offset":
        permuted = torch.cat([permuted.flatten()] * 2)[permuted.numel() :].view(permuted.shape)
    elif how == "spaced":
        permuted = torch.stack([permuted] * 2, -1)[..., 1]
    return (
        values.clone()
        if how == "plain"
        else permuted.permute([order.index(axis) for axis in range(values.ndim)])
    )


def random_state(specs, rng):
    state = {}
    for number, spec in enumerate(specs):
        if state and (spec["kind"] == "tied" or (spec["kind"] == "sometimes tied" and rng.random() < 0.5)):
            state[f"t{number}.weight_"] = state["t0.weight_"]
            continue
        spec = specs[0] if "tied" in spec["kind"] else spec
        seed = number if spec["kind"] == "frozen" else rng.getrandbits(32)
        values = 9 * torch.randn([*spec["shape"], 2], generator=torch.Generator().manual_seed(seed))
        values = torch.view_as_complex(values) if spec["dtype"].is_complex else values[..., 0]
        is_mixed = spec["kind"] == "mixed dtypes" and spec["dtype"] in FLOATS
        state[f"t{number}.weight_"] = stored_somehow(
            values.to(rng.choice(FLOATS) if is_mixed else spec["dtype"]), rng
        )
    return state


@settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    specs=st.lists(tensor_specs, min_size=1, max_size=6),
    weights=st.lists(st.sampled_from([1, 1, 2, 7]), min_size=1, max_size=4),
    path=st.sampled_from([(), ("model",), ("a", "b", "state_dict")]),
    output=st.sampled_from(["out.pt", "out.safetensors"]),
    seed=st.integers(0, 2**32),
)
def test_random_trees_dtypes_strides_and_ties(small_pieces, specs, weights, path, output, seed):
    rng, folder = random.Random(seed), tempfile.mkdtemp(dir=".")
    states = [random_state(specs, rng) | {"x.bias": torch.randn(2)} for _ in weights]
    run = []
    for number, tree in enumerate(states):
        for key in reversed(path):
            tree = {"epoch": number, key: tree}
        run.append(save(tree, f"{folder}/{number}.pt", _use_new_zipfile_serialization=rng.random() < 0.8))
    distavg.average(run, output, weights=weights, force=True)
    result = load(output)
    for key in path if output == "out.pt" else ():
        result = result[key]
    for name, reference in states[-1].items():
        tensors = [state[name] for state in states]
        assert result[name].dtype == reference.dtype
        if not (reference.is_floating_point() or reference.is_complex()) or all(
            torch.equal(reference, x) for x in tensors
        ):
            assert torch.equal(result[name], reference)
        else:
            assert_is_sum(result[name], tensors, [weight / sum(weights) for weight in weights])
    shutil.rmtree(folder)


def mutated(data, rng, hot):
    data = bytearray(data)
    if rng.random() < 0.1:
        return data[: rng.randrange(len(data))]
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.choice(hot) % len(data)
        width = rng.choice([1, 1, 1, 4])
        data[at : at + width] = rng.choice(
            [rng.randbytes(width), b"\xff" * width, b"\0" * width, data[at - 9 :][:width]]
        )
    return data


def original(kind):
    """The input to average, and the file in it to damage."""
    checkpoint = next(train(1, width=2))
    state = {name: value.clone() for name, value in checkpoint["model"].items() if name != "frozen"}
    if kind == "dcp":
        import torch.distributed.checkpoint as dcp

        dcp.save({"model": state, "step": 3}, checkpoint_id="in")
        return "in", Path("in/.metadata")
    if kind == "safetensors":
        return save(state, "in.safetensors"), Path("in.safetensors")
    checkpoint |= {"model": state, "model_ema": torch.nn.Linear(2, 2) if kind != "zip" else None}
    if kind == "pickle":  # Without CRCs, so that the damage reaches the unpickler.
        torch.serialization.set_crc32_options(False)
    save(checkpoint, "in.pt", _use_new_zipfile_serialization=kind != "legacy")
    torch.serialization.set_crc32_options(True)
    return "in.pt", Path("in.pt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.timeout(300 + MUTATIONS // 10)
@pytest.mark.parametrize("kind", ["zip", "pickle", "legacy", "safetensors", "dcp"])
def test_damage_gives_a_result_or_a_clean_error(kind):
    """Where CRCs cover the file, a result must be the right one."""
    source, file = original(kind)
    good, rng, refused = file.read_bytes(), random.Random(MUTATIONS), 0
    hot = range(len(good))
    if kind == "pickle":
        hot = range(zipfile.ZipFile(file).infolist()[1].header_offset)
    expected = load(source)["model"] if kind == "zip" else None
    for number in range(MUTATIONS):
        file.write_bytes(mutated(good, rng, hot))
        try:
            if number % 5 == 0:
                distavg.inspect([source])
            distavg.average([source], "out" if kind == "dcp" else "out.pt", force=True)
        except distavg.DistavgError:
            refused += 1
        else:
            if expected:
                torch.testing.assert_close(load("out.pt")["model"], expected, rtol=0, atol=0)
    assert 0 < refused < MUTATIONS
