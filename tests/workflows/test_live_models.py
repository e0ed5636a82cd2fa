"""The models that people really have take an average: `load_average`, `greedy_soup` and `model=`."""

import copy

import peft
import pytest
import torch
import transformers
from helpers import assert_is_average, load
from torch import nn
from torch.ao import quantization

import distavg

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"vocab_size": 30, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
TIED = {
    "GPT2LMHeadModel": {"vocab_size": 30, "n_embd": 8, "n_layer": 1, "n_head": 2},
    "LlamaForCausalLM": SIZES | {"tie_word_embeddings": True},
    "T5ForConditionalGeneration": {"vocab_size": 30, "d_model": 8, "d_ff": 8, "num_layers": 1},
}


def build(name, settings):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings))


def saved(models):
    for step, model in enumerate(models, 1):
        model.save_pretrained(f"run/checkpoint-{step}")
    return [model.state_dict() for model in models]


@pytest.mark.parametrize("name", TIED)
def test_a_head_that_the_folder_omits(name):
    states = saved([build(name, TIED[name]) for _ in range(2)])
    assert_is_average(distavg.load_average(build(name, TIED[name]), "run").state_dict(), states)
    model, random = build(name, TIED[name]), torch.get_rng_state()
    model.load_state_dict(distavg.greedy_soup("run", lambda s: len(model.load_state_dict(s))).state_dict)
    assert_is_average(model.state_dict(), states)
    assert torch.equal(random, torch.get_rng_state())


def test_a_model_that_is_renamed_on_loading_is_sent_to_search():
    models = [build("MixtralForCausalLM", SIZES | {"num_local_experts": 2}) for _ in range(2)]
    states = saved(models)
    with pytest.raises(distavg.MismatchError, match=r"distavg\.search without model="):
        distavg.load_average(models[0], "run")
    with pytest.raises(distavg.MismatchError, match=r"distavg\.search without model="):
        distavg.greedy_soup("run", len)
    loaded = []

    def evaluate(path):
        loaded.append(type(models[0]).from_pretrained(path).state_dict())
        return 0

    distavg.search("run", evaluate, goal="min")
    assert_is_average(loaded[-1], states)


def test_a_soup_of_a_model_whose_head_was_replaced():
    models = [build("LlamaForCausalLM", SIZES) for _ in range(2)]
    for model in models:
        model.lm_head = nn.Sequential(nn.Linear(8, 3))
    states = saved(models)
    assert_is_average(distavg.greedy_soup("run", len).state_dict, states)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], bias="all"),
    "embeddings": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens", "v_proj"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
}


def adapted(base, config, name="default"):
    """The down factors are the same in all, so the mean of the updates has their rank."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = peft.get_peft_model(copy.deepcopy(base), config, name).eval()
        for key, parameter in model.named_parameters():
            if "_A." in key:
                nn.init.normal_(parameter)
    for key, parameter in model.named_parameters():
        if parameter.requires_grad and "_A." not in key:
            nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_model_takes_its_adapters(kind):
    base, tokens = build("LlamaForCausalLM", SIZES), torch.arange(5)[None]
    models = [adapted(base, ADAPTERS[kind]()) for _ in range(2)]
    first, second = saved(models)
    expected = adapted(base, ADAPTERS[kind]())
    expected.load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    model = adapted(base, ADAPTERS[kind](), "mine")
    distavg.load_average(nn.DataParallel(model), "run")
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits)
    model = adapted(base, ADAPTERS[kind]())
    peft.set_peft_model_state_dict(model, distavg.greedy_soup("run", len).state_dict)
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits)


def test_a_model_with_an_adapter_put_into_it_and_one_of_another_scale():
    base = build("LlamaForCausalLM", SIZES)
    first, second = saved([adapted(base, peft.LoraConfig(r=2, target_modules=["q_proj"])) for _ in range(2)])
    with pytest.raises(distavg.MismatchError, match="another lora_alpha"):
        distavg.load_average(
            adapted(base, peft.LoraConfig(r=2, target_modules=["q_proj"], lora_alpha=1)), "run"
        )
    base.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for name, value in distavg.load_average(base, "run").state_dict().items():
        name = f"base_model.model.{name}"
        torch.testing.assert_close(value, (first[name] + second[name]) / 2)


def test_the_adapter_that_wins_in_a_model_is_the_one_that_is_written():
    base, tokens = build("LlamaForCausalLM", SIZES), torch.arange(5)[None]
    config = peft.LoraConfig(r=1, target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    models = [peft.get_peft_model(copy.deepcopy(base), config).eval() for _ in range(2)]
    saved(models)
    outputs = []

    def evaluate(model):
        outputs.append(model(tokens).logits)
        return len(outputs)

    distavg.search("run", evaluate, goal="max", output="best", model=models[0])
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, "best")(tokens).logits, outputs[-1])


def test_weight_norm_under_its_old_names(save_run):
    states = [nn.utils.weight_norm(nn.Linear(3, 2)).state_dict() for _ in range(2)]
    model = distavg.load_average(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), save_run(states))
    g, v = ((states[0][name] + states[1][name]) / 2 for name in ("weight_g", "weight_v"))
    torch.testing.assert_close(model.weight, g * v / v.norm(dim=1, keepdim=True))


def prepared():
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2", "3"]]))


def test_a_freshly_prepared_qat_model(save_run):
    models = [prepared() for _ in range(2)]
    for model in models:
        model(torch.randn(2, 3, 4, 4))
    run = save_run(model.state_dict() for model in models)
    assert_is_average(distavg.load_average(prepared(), run).state_dict(), list(map(load, run)))


def test_a_buffer_of_another_shape_is_refused_unless_its_layer_takes_it(save_run):
    run, model = save_run([nn.BatchNorm1d(3, affine=False).state_dict()]), nn.BatchNorm1d(4, affine=False)
    with pytest.raises(distavg.MismatchError, match=r"running_mean is \[3\]"):
        distavg.load_average(model, run)


@pytest.mark.parametrize("inputs", [[{"w": torch.ones(1)}] * 2, {"w": torch.ones(1)}, nn.Linear(1, 1)])
def test_state_dicts_in_place_of_paths_get_a_clear_error(inputs):
    with pytest.raises(distavg.UsageError, match=r"must be paths.*torch\.save"):
        distavg.average_checkpoints(inputs)
