"""Task arithmetic, other coefficients for some tensors, and post-hoc EMA."""

import glob

import pytest
import torch
from helpers import Net, assert_is_sum, averaged, chosen, files_under, load, notices, save, t, train

import distavg
from distavg.workflows import parts

ARITHMETIC = {"method": "task-arithmetic", "base": "base.pt"}


def tuned():
    base, *states = train(3)
    save(
        {f"module.{name}": value for name, value in base["model"].items()} | {"module.pooler": t(1)},
        "base.pt",
    )
    return (
        base["model"],
        states,
        [save(state, f"{name}.pt") for state, name in zip(states, ("math", "code"), strict=True)],
    )


@pytest.mark.parametrize(
    ("weights", "each"), [("0.7,0.7", [0.7, 0.7]), ("0.3", [0.3, 0.3]), ("0.2,-0.1", [0.2, -0.1])]
)
def test_task_arithmetic(weights, each):
    base, states, inputs = tuned()
    result = averaged(inputs, weights=weights, exclude="*running_var", **ARITHMETIC)
    reference = states[1 if each[1] > 0 else 0]
    assert result["epoch"] == reference["epoch"]
    for section in ("model", "model_ema"):
        assert result[section].keys() == base.keys()
        for name in ("embed.weight", "head.bias", "norm.running_mean"):
            terms = [base[name], *(state[section][name] for state in states)]
            assert_is_sum(result[section][name], terms, [1 - sum(each), *each])
        assert torch.equal(result[section]["frozen"], base["frozen"])
        assert result[section]["norm.num_batches_tracked"] == reference["model"]["norm.num_batches_tracked"]
    assert distavg.inspect("out.pt").record["options"]["method"] == "task-arithmetic"


def test_a_base_that_would_add_nothing_is_an_error():
    inputs = [save({"w": t(v)}, f"{name}.pt") for name, v in (("math", 2), ("code", 4))]
    save({"w": t(1), "position_ids": torch.arange(3)}, "base.pt")
    with pytest.raises(distavg.UsageError, match=r"--method task-arithmetic.*--like base\.pt"):
        distavg.plan(inputs, base="base.pt", weights="0.7,0.7")
    with pytest.raises(distavg.UsageError, match="needs --weights"):
        distavg.plan(inputs, **ARITHMETIC)
    with pytest.raises(distavg.UsageError, match="needs --base"):
        distavg.plan(inputs, method="task-arithmetic", weights="1,1")
    assert averaged(inputs, weights="1,-1", **ARITHMETIC) == {"w": t(-1)}


def test_task_arithmetic_on_tensors_that_some_lack():
    save({"w": t(1), "v": t(10)}, "base.pt")
    inputs = [save({"w": t(2), "head": t(1)}, "a.pt"), save({"w": t(4), "v": t(20), "head": t(5)}, "b.pt")]
    with pytest.raises(distavg.MismatchError, match=r"The base, base\.pt, lacks 'head'"):
        distavg.plan(inputs[1:], weights=1, **ARITHMETIC)
    assert averaged(inputs, weights=2, missing="average", **ARITHMETIC) == {
        "w": t(9),
        "v": t(30),
        "head": t(3),
    }


def test_other_coefficients_for_some_tensors():
    names = ("encoder.0.w", "encoder.1.w", "head.w")
    inputs = [
        save(dict.fromkeys(names, v) | {n: t(v) for n in names}, f"step_{k}.pt") for k, v in ((2, 8), (1, 4))
    ]
    result = averaged(inputs, weights_for=["encoder.*=3,1", "*.1.*=0,1"])
    assert result == {"encoder.0.w": t(7), "encoder.1.w": t(4), "head.w": t(6)}
    assert distavg.inspect("out.pt").record["weights_for"][0] == {
        "glob": "encoder.*",
        "coefficients": [0.25, 0.75],
    }
    result = averaged(inputs, weights="1,0", weights_for="head.w = 1,2", no_normalize=True)
    assert result == {"encoder.0.w": t(8), "encoder.1.w": t(8), "head.w": t(16)}
    save({name: t(1) for name in names}, "base.pt")
    result = averaged(inputs, weights="1,1", weights_for="encoder.*=0", **ARITHMETIC)
    assert result == {"encoder.0.w": t(1), "encoder.1.w": t(1), "head.w": t(11)}


def test_a_tied_tensor_follows_a_glob_on_either_name(save_run):
    states = [Net().state_dict() for _ in range(2)]
    result = averaged(save_run(states), weights_for="head.weight=1,0")
    assert torch.equal(result["embed.weight"], states[0]["embed.weight"])
    assert result["embed.weight"].data_ptr() == result["head.weight"].data_ptr()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("w", "takes a glob and"),
        ("w=1,x", "takes a glob and"),
        ("w=1", "has 1 values"),
        ("v=1,1", "matches no"),
        ("w=1,-1", "sum to 0"),
    ],
)
def test_weights_for_that_make_no_sense(save_run, given, words):
    with pytest.raises(distavg.DistavgError, match=words):
        distavg.plan(save_run({"w": t(v)} for v in (1, 2)), weights_for=given)


@pytest.mark.parametrize(
    "options", [{"weights_for": ["a=1,1,0,0", "b=0,1,0,1"]}, ARITHMETIC | {"weights": "1,2,3,4"}]
)
def test_with_a_sweep_on_ranks_and_in_parts(ranks, save_run, options):
    frozen = torch.randn(300_000)
    base, *states = ({name: torch.randn(300_000) for name in "bc"} | {"a": frozen} for _ in range(5))
    save(base, "base.pt")
    save_run(states)
    options = options | {"last": "3,4"}
    distavg.average("run", "one/{last}.pt", **options)
    ranks.call(3, distavg.average, "run", "ranks/{last}.pt", **options)
    split = parts.split(["run"], "parts/{last}.pt", 2, options | {"parallel": "tensors"})
    for index in split.pending:
        parts.run_part(split.folder, index)
    parts.merge(split.folder)
    assert files_under("parts") == files_under("one")
    for folder in ("one", "ranks"):
        coefficients = [-8, 0, 2, 3, 4] if "base" in options else [0, 0, 0.5, 0, 0.5]
        assert_is_sum(load(f"{folder}/3.pt")["b"], [state["b"] for state in (base, *states)], coefficients)
        assert torch.equal(load(f"{folder}/4.pt")["a"], frozen)


POSTHOC = {"method": "posthoc-ema", "snapshot_sigma_rel": "0.05,0.28"}


def test_posthoc_ema_on_a_real_run(real_runs, ranks):
    run, truth = (
        real_runs / "posthoc-ema" / "run",
        load(real_runs / "posthoc-ema" / "truth" / "0.15.safetensors"),
    )
    report = distavg.average(run, "{sigma_rel}.pt", sigma_rel="0.1,0.15", dtype="float32", **POSTHOC)
    assert notices(report).count("relative residual") == 2
    assert len(report.outputs[1].checkpoints) == 16
    ranks.call(2, distavg.average, sorted(glob.glob(f"{run}/*"))[::-1], "ranks.pt", sigma_rel=0.15, **POSTHOC)
    for result in (load("0.15.pt"), load("ranks.pt")):
        for name, expected in truth.items():  # ema-pytorch rounds each term to float16.
            torch.testing.assert_close(
                result[f"ema_model.{name}"].float(), expected.float(), rtol=2e-3, atol=1e-3
            )
    assert chosen(run, sigma_rel=0.1, max_step=75, last=2, **POSTHOC) == [
        "0.50.pt",
        "1.50.pt",
        "0.75.pt",
        "1.75.pt",
    ]
    with pytest.raises(distavg.UsageError, match="is of profile 1"):
        distavg.plan(run, method="posthoc-ema", snapshot_sigma_rel=0.05, sigma_rel=0.1)


def test_posthoc_ema_agrees_with_ema_pytorch():
    from ema_pytorch import PostHocEMA

    model = torch.nn.Linear(9, 7)
    emas = PostHocEMA(
        model,
        sigma_rels=(0.05, 0.28),
        update_every=1,
        checkpoint_every_num_steps=10,
        checkpoint_folder="run",
        checkpoint_dtype=torch.float32,
    )
    for _ in range(60):
        model.weight.data += 0.1 * torch.randn(7, 9)
        emas.update()
    result = averaged("run", sigma_rel=0.12, **POSTHOC)
    expected = emas.synthesize_ema_model(sigma_rel=0.12).ema_model
    torch.testing.assert_close(result["ema_model.weight"], expected.weight.data, rtol=1e-5, atol=1e-5)
    assert torch.equal(
        result["ema_model.bias"], model.bias.data
    )  # Frozen, though the fit's sum is not quite 1.


def test_a_stored_profile_is_fitted_by_itself():
    for profile, step, value in ((0, 10, 1), (1, 10, 2), (0, 20, 3), (1, 20, 4)):
        save({"w": t(value)}, f"run/{profile}.{step}.pt")
    assert averaged("run", sigma_rel=0.28, **POSTHOC)["w"].item() == pytest.approx(4)
