"""PEFT and diffusers write the adapters, and load what comes out. It must be the mean of their own merges."""

import copy
import json
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.loaders import StableDiffusionLoraLoaderMixin as Loras
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from helpers import load, notices, save

import distavg

pytestmark = pytest.mark.filterwarnings("ignore")
WEIGHTS = [[0.2, 0.3, 0.5], [1.5, -0.7, 0.4]]


def llama(**settings):
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes, **settings)
    )


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=16, tie_word_embeddings=False
    )
    return transformers.GPT2LMHeadModel(config)


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=6, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config)


def disturb(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)


def combination(base, merged, weights):
    """B + Σ w (x - B), in float64."""
    return {
        name: (
            value + sum(w * (each[name].double() - value) for w, each in zip(weights, merged, strict=True))
        ).float()
        for name, value in base.items()
        if value.is_floating_point()
    }


def assert_has(model, expected):
    state = model.state_dict()
    torch.testing.assert_close({name: state[name] for name in expected}, expected, rtol=1e-5, atol=2e-6)


CASES = {
    "ranks, rsLoRA, patterns, dropout and coverage": (
        llama,
        [
            {"r": 2, "target_modules": "all-linear", "lora_dropout": 0.1, "use_rslora": True},
            {
                "r": 3,
                "target_modules": ["q_proj", "up_proj"],
                "rank_pattern": {"up_proj": 7},
                "alpha_pattern": {r"0\.self_attn\.q_proj": 3},
            },
            {
                "r": 4,
                "target_modules": ["k_proj", "q_proj"],
                "layers_to_transform": [1],
                "alpha_pattern": {"k_proj": 5},
                "use_rslora": True,
            },
        ],
    ),
    "Conv1D beside a Linear": (
        gpt2,
        [{"r": r, "target_modules": ["c_attn", "c_proj", "lm_head"]} for r in (2, 3, 2)],
    ),
    "embeddings": (llama, [{"r": r, "target_modules": ["embed_tokens", "o_proj"]} for r in (2, 3, 2)]),
    "modules_to_save": (
        llama,
        [{"r": r, "target_modules": ["v_proj"], "modules_to_save": ["lm_head"]} for r in (2, 3, 2)],
    ),
    "biases": (gpt2, [{"r": r, "target_modules": ["c_fc"], "bias": "lora_only"} for r in (2, 3, 2)]),
    "lora_bias": (
        lambda: llama(attention_bias=True),
        [{"r": r, "target_modules": ["q_proj"], "lora_bias": True} for r in (2, 3, 2)],
    ),
    "convolutions": (resnet, [{"r": r, "target_modules": ["convolution"]} for r in (2, 3, 2)]),
}


def peft_adapters(base, settings, **saving):
    base.save_pretrained("base")
    merged = []
    for name, own in zip("abc", settings, strict=True):
        adapted = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**own))
        adapted.peft_config["default"].base_model_name_or_path = f"/models/of/{name}"
        disturb(adapted)
        adapted.save_pretrained(name, **{"save_embedding_layers": False} | saving)
        merged.append(adapted.merge_and_unload().state_dict())
    return merged


@pytest.mark.parametrize("weights", WEIGHTS, ids=["mean", "negative"])
@pytest.mark.parametrize("case", CASES)
def test_peft(case, weights):
    make, settings = CASES[case]
    base = make()
    expected = combination(base.state_dict(), peft_adapters(base, settings), weights)
    options = {"weights": weights, "no_normalize": True}
    distavg.average(list("abc"), "merged", base="base", **options)
    model, info = type(base).from_pretrained("merged", output_loading_info=True)
    assert not any(info.values())
    assert_has(model, expected)
    if case in ("modules_to_save", "biases") and sum(weights) != 1:
        with pytest.raises(distavg.UsageError, match=r"whole tensors.*--base"):
            distavg.plan(list("abc"), **options)
        return
    distavg.average(list("abc"), "adapter", **options)
    assert_has(peft.PeftModel.from_pretrained(copy.deepcopy(base), "adapter").merge_and_unload(), expected)


def test_whole_tensors_that_some_adapters_lack_need_the_base():
    base, settings = (
        llama(),
        [
            {"target_modules": ["embed_tokens"], "modules_to_save": saved}
            for saved in (["norm"], None, ["lm_head"])
        ],
    )
    merged = peft_adapters(base, settings, save_embedding_layers=True)
    with pytest.raises(distavg.MismatchError, match="--base"):
        distavg.plan(list("abc"))
    distavg.average(list("abc"), "merged", base="base")
    assert_has(type(base).from_pretrained("merged"), combination(base.state_dict(), merged, [1 / 3] * 3))


def test_a_base_without_its_outer_module_and_one_that_ties_its_head():
    base = llama(tie_word_embeddings=True)
    merged = peft_adapters(base, [{"target_modules": ["embed_tokens", "q_proj"]}] * 3)
    expected = combination(base.state_dict(), merged, [1 / 3] * 3)
    base.model.save_pretrained("body")
    for folder in ("base", "body"):
        assert "ties another tensor" in notices(
            distavg.average(list("abc"), "merged", base=folder, force=True)
        )
        assert_has(type(base).from_pretrained("merged"), expected)
    with pytest.warns(distavg.Notice):
        assert_has(
            distavg.load_average(
                llama(tie_word_embeddings=True), list("abc"), base=save(base.state_dict(), "base.pt")
            ),
            expected,
        )


@pytest.mark.parametrize(
    "config", [lambda: peft.LoHaConfig(target_modules=["q_proj"]), lambda: peft.LoraConfig(use_dora=True)]
)
def test_other_kinds_of_pefts(config):
    for name in "ab":
        adapted = peft.get_peft_model(llama(), config())
        disturb(adapted)
        adapted.save_pretrained(name)
    with pytest.raises(distavg.InputError, match="not one product"):
        distavg.plan(["a", "b"])
    llama().save_pretrained("base")
    with pytest.raises(distavg.InputError, match="cannot be merged"):
        distavg.plan(["a", "b"], base="base", factors=True)
    distavg.average(["a", "b"], "out", factors=True)
    found = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(llama(), "out"))
    a, b = (load(f"{name}/adapter_model.safetensors") for name in "ab")
    torch.testing.assert_close(found, {name: (a[name] + b[name]) / 2 for name in a})


def test_a_classifier_with_all_its_biases():
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=8, num_attention_heads=2, num_hidden_layers=1, intermediate_size=9
    )
    base = transformers.BertForSequenceClassification(config)
    merged = peft_adapters(base, [{"task_type": "SEQ_CLS", "bias": bias} for bias in ("all", "none", "all")])
    distavg.average(list("abc"), "merged", base="base")
    assert_has(type(base).from_pretrained("merged"), combination(base.state_dict(), merged, [1 / 3] * 3))


def test_a_head_that_the_base_omits_is_refused_with_the_cause():
    peft_adapters(
        llama(tie_word_embeddings=True), [{"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}] * 3
    )
    with pytest.raises(distavg.MismatchError, match="ties its head"):
        distavg.plan(list("abc"), base="base")


def test_the_real_run(real_runs):
    root, load_model = real_runs / "lora-peft", transformers.AutoModelForCausalLM.from_pretrained
    truths = [load(path) for path in sorted((root / "truth").iterdir())]
    expected = {name: sum(truth[name] for truth in truths) / 3 for name in truths[0]}
    distavg.average(root / "run", "adapter")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 8  # The model's width.
    assert_has(
        peft.PeftModel.from_pretrained(load_model(root / "base"), "adapter").merge_and_unload(), expected
    )
    distavg.average(root / "run", "merged", base=root / "base", like=root / "like", dtype="float32")
    assert_has(load_model("merged"), expected)
    assert len(json.loads(Path("merged/model.safetensors.index.json").read_text())["weight_map"]) == len(
        expected
    )


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=2,
    )


def pipeline():
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2, "num_hidden_layers": 1}
    parts = dict.fromkeys(("tokenizer", "safety_checker", "feature_extractor"))
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=30, **sizes)),
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        requires_safety_checker=False,
        **parts,
    )


def both(pipe):
    return torch.nn.ModuleDict({"unet": pipe.unet, "text_encoder": pipe.text_encoder})


def fused(base, path):
    pipe = copy.deepcopy(base)
    pipe.load_lora_weights(".", weight_name=path)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    return both(pipe)


def save_lora(base, style, path, rank, modules):
    pipe, states, configs = copy.deepcopy(base), {}, {}
    for name, targets in (("unet", modules), ("text_encoder", ["q_proj", "k_proj", "v_proj", "out_proj"])):
        configs[name] = peft.LoraConfig(r=rank, lora_alpha=5, target_modules=targets)
        model = peft.inject_adapter_in_model(configs[name], getattr(pipe, name))
        disturb(model)
        states[name] = peft.get_peft_model_state_dict(model)
    if style == "kohya":
        flat = {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}
        state = {k.replace("lora_te1_", "lora_te_"): v for k, v in convert_state_dict_to_kohya(flat).items()}
        return save(state | {name: torch.tensor(3.0) for name in state if name.endswith(".alpha")}, path)
    if style == "lora.down":
        states = {name: convert_state_dict_to_diffusers(state) for name, state in states.items()}
        states["unet"] = {
            name.replace("lora_A", "lora.down").replace("lora_B", "lora.up"): value
            for name, value in states["unet"].items()
        }
    given = {f"{name}_lora_layers": state for name, state in states.items()}
    if style == "metadata":
        given |= {f"{name}_lora_adapter_metadata": config.to_dict() for name, config in configs.items()}
    Loras.save_lora_weights(".", weight_name=path, **given)
    return path


@pytest.mark.parametrize("style", ["lora_A", "lora.down", "metadata", "kohya"])
def test_diffusers(style):
    base, weights = pipeline(), WEIGHTS[1]
    base.save_pretrained("base")
    targets = [["to_q", "to_out.0", "conv1"], ["to_q", "to_v", "proj_in"], ["to_q", "to_k"]]
    paths = [
        save_lora(base, style, f"{name}.safetensors", rank, own)
        for name, rank, own in zip("abc", (2, 5, 3), targets, strict=True)
    ]
    expected = combination(
        both(base).state_dict(), [fused(base, path).state_dict() for path in paths], weights
    )
    distavg.average(paths, "out.safetensors", weights=weights, no_normalize=True)
    assert_has(fused(base, "out.safetensors"), expected)
    distavg.average(paths, "merged", base="base", weights=weights, no_normalize=True)
    assert_has(both(type(base).from_pretrained("merged", tokenizer=None)), expected)
    if style == "metadata":  # A torch file has no place for it.
        distavg.average(paths, "out.bin", weights=weights, no_normalize=True)
        assert_has(fused(base, "out.bin"), expected)
        with pytest.raises(distavg.UsageError, match="scale is in its metadata"):
            distavg.plan(paths[:1], "factors.bin", factors=True)
    if style == "lora_A":  # Older versions of diffusers need that.
        assert {len(value) for name, value in load("out.safetensors").items() if "lora_A" in name} == {10}
