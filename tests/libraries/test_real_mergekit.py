"""Task arithmetic agrees with mergekit's."""

import pytest
import torch
import transformers
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge

import distavg


@pytest.mark.parametrize("weights", [[0.7, 0.7], [1.2, -0.4]])
def test_task_arithmetic(weights):
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    for name in ("base", "math", "code"):
        model.save_pretrained(name)
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
    models = [
        {"model": name, "parameters": {"weight": w}}
        for name, w in zip(("math", "code"), weights, strict=True)
    ]
    config = MergeConfiguration(
        merge_method="task_arithmetic", base_model="base", models=models, dtype="float32"
    )
    run_merge(config, "theirs", MergeOptions(copy_tokenizer=False, quiet=True, write_model_card=False))
    distavg.average(["math", "code"], "ours", method="task-arithmetic", base="base", weights=weights)
    ours, theirs = (type(model).from_pretrained(folder).state_dict() for folder in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)
