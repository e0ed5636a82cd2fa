"""LoRAs are averaged by their updates. Expected values are products in float64."""

import json
import os
from pathlib import Path

import pytest
import safetensors
import torch
from helpers import averaged, command, files_under, load, notices, save, t, write
from torch import nn

import distavg
from distavg.workflows import parts

SHAPES = {"blocks.0.query": (24, 16), "blocks.0.out": (16, 16), "blocks.1.conv": (20, 6, 3, 3)}


def kohya(rank, alpha, shapes=SHAPES, dtype=torch.float32):
    state = {}
    for module, (rows, *rest) in shapes.items():
        name = "lora_unet_" + module.replace(".", "_")
        state[f"{name}.lora_down.weight"] = torch.randn(rank, *rest).to(dtype)
        state[f"{name}.lora_up.weight"] = torch.randn(rows, rank, *[1] * (len(rest) - 1)).to(dtype)
        state[f"{name}.alpha"] = torch.tensor(alpha).to(dtype)
    return state


def updates(state, down="lora_down", up="lora_up"):
    """By module, as kohya's and diffusers' loaders compute them."""
    found = {}
    for name in filter(lambda name: f".{down}." in name, state):
        module, a, b = (
            name.partition(f".{down}.")[0],
            state[name].double(),
            state[name.replace(down, up)].double(),
        )
        scale = state.get(f"{module}.alpha", torch.tensor(len(a))).item() / len(a)
        found[module] = scale * torch.tensordot(b.flatten(1), a, 1)
    return found


def weighted(states, weights=None, **names):
    total = {}
    for state, weight in zip(states, weights or [1 / len(states)] * len(states), strict=True):
        for module, update in updates(state, **names).items():
            total[module] = total.get(module, 0) + weight * update
    return total


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def files(states, suffix=".safetensors"):
    return [save(state, f"in/{letter}{suffix}") for letter, state in zip("abcdefgh", states, strict=False)]


def one(down, up, alpha=None, names=("lora_down", "lora_up")):
    state = {f"m.{names[0]}.weight": torch.tensor(down), f"m.{names[1]}.weight": torch.tensor(up)}
    return state | ({} if alpha is None else {"m.alpha": torch.tensor(alpha)})


def test_one_update_under_two_alphas_stays_that_update():
    inputs = files([one([[1.0]], [[1.0]], 4.0), one([[1.0]], [[4.0]], 1.0)])
    assert updates(averaged(inputs, "out.safetensors"))["m"].item() == 4


def test_ranks_may_differ():
    inputs = files([one([[1.0]], [[1.0]], 1.0), one([[1.0], [1.0]], [[2.0, 4.0]], 2.0)])
    assert updates(averaged(inputs, "out.safetensors"))["m"].item() == 3.5


def test_a_negative_coefficient_negates_the_update():
    inputs = files([one([[2.0]], [[3.0]], names=("lora.down", "lora.up"))])
    result = averaged(inputs, "out.safetensors", weights=[-1], no_normalize=True)
    assert updates(result, "lora.down", "lora.up")["m"].item() == -6


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize("weights", [None, [-0.5, 2, 0.25]])
def test_kohya_files_with_other_ranks_alphas_and_layers(suffix, weights, small_pieces):
    fewer = dict(list(SHAPES.items())[:2])
    states = [kohya(9, 1), kohya(4, 8, {"blocks.0.out": (16, 16), "extra": (300, 70)}), kohya(5, 2.5, fewer)]
    report = distavg.average(
        files(states, suffix), f"out{suffix}", weights=weights, no_normalize=bool(weights)
    )
    result = load(f"out{suffix}")
    assert_close(updates(result), weighted(states, weights))
    ranks = {name.split(".")[0]: len(value) for name, value in result.items() if "lora_down" in name}
    assert sorted(ranks.values()) == [4, 9, 14, 16]  # The sum, or that of the 16 x 16 matrix.
    assert all(f"{module}.alpha" in result for module in ranks)
    assert "ranks up to 16" in notices(report)
    assert "--rank" in notices(report)
    assert distavg.inspect(f"out{suffix}").record["adapter"] == {"update": "exact", "rank": 16}


def test_the_factors_of_a_plain_mean_go_out_as_they_came_in():
    states = [kohya(2, 1, dtype=torch.bfloat16) for _ in range(3)]
    inputs = [
        save(s, f"run/step_{k}.safetensors", metadata={"ss_network_dim": "2"}) for k, s in enumerate(states)
    ]
    result = averaged(inputs, "out.safetensors")
    for name, tensor in result.items():
        stacked = (
            states[-1][name] if "alpha" in name else torch.cat([s[name] for s in states], int("_up" in name))
        )
        assert torch.equal(tensor, stacked)
    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert file.metadata()["ss_network_dim"] == "6"


def test_one_layer_under_two_libraries_names():
    theirs = {
        "unet.blocks.0.out.lora_A.weight": torch.randn(3, 16),
        "unet.blocks.0.out.lora_B.weight": torch.randn(16, 3),
    }
    ours = kohya(2, 1)
    expected = {module: update / 2 for module, update in updates(ours).items()}
    expected["lora_unet_blocks_0_out"] += updates(theirs, "lora_A", "lora_B")["unet.blocks.0.out"] / 2
    assert_close(updates(averaged(files([theirs, ours]), "out.safetensors")), expected)
    with pytest.raises(distavg.MismatchError, match="another library's way"):
        distavg.plan(files([ours, theirs]))


@pytest.mark.parametrize("rank", [1, 5])
def test_a_lower_rank_is_as_close_as_a_truncated_svd(rank):
    states = [kohya(4, alpha) for alpha in (1, 2, 8)]
    report = distavg.average(files(states), "out.safetensors", rank=rank)
    found, lost, total = updates(load("out.safetensors")), 0, 0
    for module, exact in weighted(states).items():
        values = torch.linalg.svdvals(exact.flatten(1))
        assert (found[module] - exact).norm().item() == pytest.approx(values[rank:].norm().item(), rel=1e-5)
        assert len(load("out.safetensors")[f"{module}.lora_down.weight"]) == rank
        lost, total = lost + values[rank:].square().sum(), total + values.square().sum()
    assert f"relative error of {100 * (lost / total).sqrt():.3g}%" in notices(report)


def test_a_lower_rank_of_checkpoints_that_are_nearly_or_partly_equal():
    start = kohya(3, 1)
    for noise, weights in ((1e-4, None), (0, [0.5, 0.25, 0.25]), (1e-2, [1, -1, 0.001])):
        states = [
            {k: v + noise * torch.randn_like(v) * bool(v.ndim) for k, v in start.items()} for _ in range(3)
        ]
        states[2] = {k: -v if v.ndim else v for k, v in states[2].items()}
        result = averaged(files(states), rank=8, weights=weights, no_normalize=bool(weights))
        exact = weighted(states, weights)
        best = {name: truncated(update.flatten(1), 8).view_as(update) for name, update in exact.items()}
        torch.testing.assert_close(updates(result), best, rtol=0, atol=1e-6)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base_layer, self.lora_A, self.lora_B = (
            nn.Linear(12, 10),
            nn.Linear(12, 2, False),
            nn.Linear(2, 10, False),
        )

    def update(self):
        return (self.lora_B.weight.double() @ self.lora_A.weight.double()).detach()


def trained(noise, frozen=("base_layer",)):
    start, models = Adapted().state_dict(), [Adapted() for _ in range(3)]
    for model in models:
        model.load_state_dict(
            {k: v + noise * torch.randn_like(v) * (not k.startswith(frozen)) for k, v in start.items()}
        )
    return models


def truncated(matrix, rank):
    u, values, vt = torch.linalg.svd(matrix)
    return u[:, :rank] * values[:rank] @ vt[:rank]


def test_inside_a_training_checkpoint_and_in_a_live_module_the_rank_is_kept(save_run):
    models = trained(0.02)
    run = save_run({"model": model.state_dict(), "step": k} for k, model in enumerate(models, 1))
    expected, loaded = truncated(sum(model.update() for model in models) / 3, 2), Adapted()
    assert "keeps the reference's rank" in notices(distavg.average(run, "out.pt"))
    loaded.load_state_dict(load("out.pt")["model"])
    assert_close(loaded.update(), expected)
    assert torch.equal(loaded.base_layer.weight, models[0].base_layer.weight)
    with pytest.warns(distavg.Notice, match="relative error"):
        assert_close(distavg.load_average(Adapted(), run).update(), expected)
    loaded.load_state_dict(averaged(run, rank=1)["model"])
    assert_close(loaded.update(), truncated(expected, 1))
    with pytest.raises(distavg.UsageError, match="Pass --rank 2"):
        distavg.plan(run, rank=3)


def test_a_kept_rank_that_loses_much_is_refused_before_anything_is_overwritten(save_run):
    models = trained(1.0)
    run, model = save_run(model.state_dict() for model in models), Adapted()
    before = model.update()
    with pytest.raises(distavg.UsageError, match=r"loses \d+% of the update") as caught:
        distavg.load_average(model, run)
    assert torch.equal(model.update(), before)
    model.load_state_dict(averaged(run, **caught.value.advice[0].options))
    assert_close(model.update(), truncated(sum(each.update() for each in models) / 3, 2))


def test_frozen_factors_stay_bit_identical(save_run):
    models = trained(1.0, frozen=("base_layer", "lora_A"))
    result = averaged(save_run(model.state_dict() for model in models))
    assert torch.equal(result["lora_A.weight"], models[0].lora_A.weight)
    assert_close(result["lora_B.weight"], sum(model.lora_B.weight for model in models) / 3)


@pytest.mark.parametrize("options", [{"factors": True}, {"keep_optimizer": True}])
def test_each_factor_by_itself(save_run, options):
    models = trained(1.0)
    optimizer = {"state": {}, "param_groups": [{"lr": 1}]}
    run = save_run({"model": model.state_dict(), "optimizer": optimizer} for model in models)
    report = distavg.average(run, "out.pt", **options)
    assert_close(load("out.pt")["model"]["lora_A.weight"], sum(model.lora_A.weight for model in models) / 3)
    assert ("implies --factors" in notices(report)) == ("keep_optimizer" in options)
    assert distavg.inspect("out.pt").record["adapter"] == {"update": "factors"}


OTHER_KINDS = {
    "LoHa": ["x.hada_w1_a", "x.hada_w1_b", "x.hada_w2_a", "x.hada_w2_b"],
    "LoKr": ["x.lokr_w1", "x.lokr_w2"],
    "DoRA": ["x.lora_down.weight", "x.lora_up.weight", "x.dora_scale"],
    "Tucker": ["x.lora_down.weight", "x.lora_up.weight", "x.lora_mid.weight"],
    "one factor": ["x.lora_down.weight"],
    "unknown": ["x.left", "x.middle", "x.right"],
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_kinds_that_are_not_one_product_need_factors(kind):
    inputs = files(
        [
            {name: torch.full((2, 2), v) for name in OTHER_KINDS[kind]} | {"x.alpha": t(1)[0]}
            for v in (1.0, 3.0)
        ]
    )
    for given, options in ((inputs, {}), (inputs[:1], {"weights": [-1], "no_normalize": True})):
        with pytest.raises(distavg.InputError, match=r"not one product.*--factors"):
            distavg.plan(given, **options)
    assert (averaged(inputs, factors=True)[OTHER_KINDS[kind][0]] == 2).all()
    with pytest.raises(distavg.UsageError, match="product of factors"):
        distavg.plan(inputs[:1], weights=[-1], no_normalize=True, factors=True)


def test_a_model_with_such_words_in_its_names_is_no_adapter():
    names = ["lora_head.weight", "down.weight", "up.weight", "explorer.alpha", "flora.up_proj.weight"]
    result = averaged(files([{name: torch.full((2, 2), v) for name in names} for v in (1.0, 3.0)]))
    assert all((tensor == 2).all() for tensor in result.values())
    with pytest.raises(distavg.UsageError, match="--rank is for LoRAs"):
        distavg.plan("in", rank=2)


def base_model(dtype=torch.float32):
    weights = {f"{module}.weight": torch.randn(shape) for module, shape in SHAPES.items()}
    return {name: value.to(dtype) for name, value in (weights | {"norm.bias": torch.randn(5)}).items()}


def merged(base, total):
    added = {
        name: total.get("lora_unet_" + name.removesuffix(".weight").replace(".", "_"), 0) for name in base
    }
    return {name: (value.double() + added[name]).to(value.dtype) for name, value in base.items()}


@pytest.mark.parametrize("weights", [None, [-1, 0.3]])
def test_merging_into_a_base(weights, small_pieces):
    base, states = base_model(), [kohya(3, 1), kohya(2, 4, {"blocks.0.out": (16, 16)})]
    base["blocks.0.query.weight"] = base["blocks.0.query.weight"].T.contiguous().T
    save({"model": base, "step": 7}, "base.pt")
    result = averaged(files(states), base="base.pt", weights=weights, no_normalize=bool(weights))
    assert_close(result, {"model": merged(base, weighted(states, weights)), "step": 7})
    assert distavg.inspect("out.pt").record["adapter"] == {"update": "merged"}


def test_merging_with_other_options():
    base, states = base_model(torch.bfloat16), [kohya(3, 1), kohya(3, 1)]
    inputs, options = files(states), {"base": save(base, "base.safetensors"), "dtype": "float32"}
    wide = {name: value.float() for name, value in base.items()}
    low = {name: truncated(update.flatten(1), 2).view_as(update) for name, update in weighted(states).items()}
    assert_close(averaged(inputs, rank=2, **options), merged(wide, low))
    mean = {name: (states[0][name] + states[1][name]) / 2 for name in states[0]}
    assert_close(averaged(inputs, factors=True, **options), merged(wide, updates(mean)))
    summed = merged(wide, weighted(states, [0.7, 0.7]))
    assert_close(averaged(inputs, method="task-arithmetic", weights=0.7, **options), summed)
    result = averaged(inputs, exclude="*.out.*", **options)
    assert torch.equal(result["blocks.0.out.weight"], wide["blocks.0.out.weight"])
    like = save({f"module.{name}": value.double() for name, value in base.items()}, "like.pt")
    result = averaged(inputs, base="base.safetensors", like=like)
    assert_close(
        result["module.blocks.0.out.weight"].float(), merged(wide, weighted(states))["blocks.0.out.weight"]
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda base: base.pop("blocks.0.out.weight"), "nothing that.*lora_unet_blocks_0_out"),
        (lambda base: base.update({"blocks.0.out.weight": torch.ones(3, 3)}), r"shape \[3, 3\]"),
        (lambda base: base.update({"blocks.0.out.weight": torch.ones(16, 16).char()}), "is quantized"),
        (lambda base: base.update({"other.qweight": torch.ones(4, 4).int()}), "is quantized"),
    ],
)
def test_a_base_that_does_not_fit_is_refused(change, words):
    change(base := base_model())
    with pytest.raises(distavg.InputError, match=words):
        distavg.plan(files([kohya(2, 1)]), base=save(base, "base.pt"))


def test_a_lora_that_does_not_state_its_scale_is_not_merged():
    state = {f"base_model.model.blocks.0.out.lora_{side}.weight": torch.ones(16, 16) for side in "AB"}
    with pytest.raises(distavg.InputError, match="does not say by how much"):
        distavg.plan(files([state]), base=save(base_model(), "base.pt"))


def test_bad_factors_are_named():
    states = [kohya(40, 1), kohya(40, 1)]
    inputs = files(states, ".pt")
    factor = states[0]["lora_unet_blocks_0_out.lora_down.weight"].numpy()
    Path(inputs[0]).write_bytes(Path(inputs[0]).read_bytes().replace(factor.tobytes(), (-factor).tobytes()))
    with pytest.raises(distavg.InputError, match=r"a\.pt is damaged"):
        distavg.average(inputs, "out.pt")
    states[0]["lora_unet_blocks_0_out.lora_up.weight"][0, 0] = torch.nan
    with pytest.raises(distavg.InputError, match=r"a\.pt: the LoRA of 'lora_unet_blocks_0_out' holds a NaN"):
        distavg.average(files(states, ".pt"), "out.pt")
    assert not os.path.exists("out.pt")


@pytest.mark.parametrize("options", [{}, {"rank": 3}, {"base": "base.safetensors"}], ids=str)
def test_sweeps_ranks_and_parts(ranks, save_run, options):
    shapes = SHAPES | {"wide": (900, 1100)}
    states, base = (
        [kohya(2 + k, 1, shapes) for k in range(4)],
        base_model() | {"wide.weight": torch.randn(900, 1100)},
    )
    save_run(states, "run/step_{}.safetensors")
    save(base, "base.safetensors")
    options = options | {"last": "2,4", "method": "wma"}
    distavg.average("run", "one/{last}.safetensors", **options)
    report, *_ = ranks.call(3, distavg.average, "run", "checkpoints/{last}.safetensors", **options)
    ranks.call(3, distavg.average, "run", "tensors/{last}.safetensors", parallel="tensors", **options)
    split = parts.split(["run"], "parts/{last}.safetensors", 3, options | {"parallel": "tensors"})
    for index in split.pending:
        parts.run_part(split.folder, index)
    assert ("relative error" in notices(parts.merge(split.folder))) == ("rank" in options)
    assert files_under("one") == files_under("tensors") == files_under("parts")
    for count in (2, 4):
        total = weighted(states[-count:], [2 * k / count / (count + 1) for k in range(1, count + 1)])
        result = load(f"one/{count}.safetensors")
        assert_close(load(f"checkpoints/{count}.safetensors"), result)
        if "base" in options:
            assert_close(result, merged(base, total))
        elif "rank" not in options:
            assert_close(updates(result), total)
            assert all(rank.bytes_read for rank in report.ranks)
    with pytest.raises(distavg.UsageError, match="--parallel tensors"):
        parts.split(["run"], "sums.safetensors", 2, {})


def test_a_sweep_that_takes_one_adapter_alone_too(save_run):
    states = [kohya(2, 1), kohya(3, 1)]
    distavg.average(save_run(states), "{last}.pt", last="1,2")
    torch.testing.assert_close(load("1.pt"), states[1], rtol=0, atol=0)
    assert_close(updates(load("2.pt")), weighted(states))


def peft_folder(name, state, **config):
    save(
        {f"base_model.model.{key}": value for key, value in state.items()},
        f"{name}/adapter_model.safetensors",
    )
    write(f"{name}/adapter_config.json", json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1} | config))
    return name


def test_a_peft_adapter_without_its_config_keeps_the_references_rank_and_scale():
    factors = {"m.lora_A.weight": t(1, 0)[None], "m.lora_B.weight": t(1, 1)[:, None]}
    inputs = [peft_folder("a", factors, lora_alpha=6), peft_folder("b", factors, lora_alpha=2)]
    expected = {"base_model.model.m": torch.tensor([[2, 0], [2, 0]]).double()}  # To be scaled by 2.
    for given in (inputs, [f"{folder}/adapter_model.safetensors" for folder in inputs]):
        assert_close(updates(averaged(given, "out.safetensors"), "lora_A", "lora_B"), expected)
    with pytest.warns(distavg.Notice):
        assert_close(updates(distavg.average_checkpoints(inputs), "lora_A", "lora_B"), expected)


@pytest.mark.parametrize(
    "config", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"peft_type": "ADALORA"}]
)
def test_peft_variants_are_told_by_their_config(config):
    factors = {"m.lora_A.weight": torch.ones(1, 2), "m.lora_B.weight": torch.ones(2, 1)}
    inputs = [peft_folder(name, factors, **config) for name in "ab"]
    with pytest.raises(distavg.InputError, match=f"not one product.*{next(iter(config))}"):
        distavg.plan(inputs)


def test_the_tensors_of_a_folders_lone_file_are_not_listed_as_left_out():
    for step in (1, 2):
        save(kohya(2, 1), f"run/checkpoint-{step}/pytorch_lora_weights.safetensors")
    assert "left out" not in {
        entry.action for entry in distavg.plan("run", "out.safetensors").outputs[0].entries
    }


def test_the_command_and_inspect():
    inputs = files([kohya(2, 1), kohya(3, 1)])
    assert "cannot be averaged" not in notices(distavg.inspect(inputs))
    assert "relative error" in command(*inputs, "--rank", 2, check=True).stderr
    assert "already done" in command(*inputs, "--rank", 2, check=True).stderr
    assert Path("averaged.safetensors").exists()
    with pytest.raises(distavg.UsageError, match="not for adapters"):
        distavg.plan(inputs, weights_for="*=1,2")
    with pytest.raises(distavg.MismatchError, match="give it as --base"):
        distavg.plan([save(base_model(), "base.safetensors"), inputs[0]])
