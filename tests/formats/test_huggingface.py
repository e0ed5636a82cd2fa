"""Hugging Face folders, written and loaded by the real libraries."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import INDEX, SHARDS, assert_is_average, load, notices, save, save_folders, t

import distavg

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.arange(24).view(3, 8)
Auto = transformers.AutoModelForCausalLM


def tiny():
    config = transformers.GPT2Config(vocab_size=40, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def fit(model):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(40, (8, 8))]
    scores = iter([5, 1, 4, 2, 3])
    arguments = transformers.TrainingArguments(
        "run", max_steps=10, save_steps=2, eval_steps=2, eval_strategy="steps", learning_rate=0.01,
        use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"wer": next(scores)},
    )
    trainer.train()
    trainer.save_model()


def assert_logits_match(found, models):
    expected = copy.deepcopy(models[-1])
    states = [model.state_dict() for model in models]
    expected.load_state_dict(
        {name: sum(s[name].double() for s in states) / len(states) for name in states[0]}
    )
    logits = found.eval()(TOKENS).logits
    torch.testing.assert_close(logits, expected.eval()(TOKENS).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits, models[-1].eval()(TOKENS).logits, rtol=1e-4, atol=1e-4)


def test_a_trainer_run():
    fit(tiny())
    for output, options, steps in (
        ("last", {"last": 3}, (6, 8, 10)),
        ("best", {"best": 2, "metric": "eval_wer"}, (4, 8)),
    ):
        distavg.average("run", output, **options)
        assert_logits_match(
            Auto.from_pretrained(output), [Auto.from_pretrained(f"run/checkpoint-{k}") for k in steps]
        )
    kept = {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "trainer_state.json",
        "training_args.bin",
    }
    assert set(os.listdir("last")) == kept | {"distavg.json"}
    distavg.average("run", "last", last=2, keep_optimizer=True, dtype="bfloat16", force=True)
    assert set(os.listdir("last")) == {*os.listdir("run/checkpoint-10"), "distavg.json"}
    assert Auto.from_pretrained("last", dtype="auto").dtype == torch.bfloat16
    assert json.loads(Path("last/config.json").read_text())["dtype"] == "bfloat16"


def test_a_peft_run():
    import peft

    base = tiny()
    fit(
        peft.get_peft_model(
            copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn", "c_fc"])
        )
    )

    def adapted(folder):
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)

    path = Path("run/checkpoint-8/adapter_config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"target_modules": config["target_modules"][::-1]}))
    for output, options, steps in (
        ("last", {"last": 3}, (6, 8, 10)),
        ("best", {"best": 2, "metric": "eval_wer"}, (4, 8)),
    ):
        report = distavg.average("run", output, factors=True, **options)
        assert "not the mean of the products" in notices(report)
        assert_logits_match(adapted(output), [adapted(f"run/checkpoint-{k}") for k in steps])
        distavg.average("run", f"exact-{output}", **options)
        merged = [adapted(f"run/checkpoint-{k}").merge_and_unload() for k in steps]
        assert_logits_match(adapted(f"exact-{output}").merge_and_unload(), merged)
    path.write_text(json.dumps(config | {"lora_alpha": 99}))
    with pytest.raises(distavg.MismatchError, match="lora_alpha is 99"):
        distavg.plan("run", factors=True)


@pytest.mark.slow
def test_a_public_model_with_perturbed_copies():
    import huggingface_hub

    cached = huggingface_hub.snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "*.safetensors"]
    )
    tensors, folders = load(f"{cached}/model.safetensors"), ["a", "b", cached]
    for folder in folders[:2]:
        shutil.copytree(cached, folder)
        noisy = {
            name: v + 0.01 * torch.randn_like(v) * name.endswith("weight") for name, v in tensors.items()
        }
        save(noisy, f"{folder}/model.safetensors", metadata={"format": "pt"})
    assert "unrelated" not in notices(distavg.average(folders, "out", order="listed"))
    assert_logits_match(Auto.from_pretrained("out"), [Auto.from_pretrained(folder) for folder in folders])
    assert transformers.AutoTokenizer.from_pretrained("out")("Hello")["input_ids"] == [15496]


def save_as_bin_shards(model, folder):
    model.config.save_pretrained(folder)
    state = model.state_dict()
    homes = {name: f"pytorch_model-0000{1 + k % 2}-of-00002.bin" for k, name in enumerate(state)}
    for shard in set(homes.values()):
        save({name: state[name] for name in state if homes[name] == shard}, f"{folder}/{shard}")
    Path(folder, "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


@pytest.fixture
def sharded():
    models = [tiny() for _ in range(4)]
    models[0].config.resid_pdrop = 0.5
    models[0].save_pretrained("run/checkpoint-1")
    models[1].save_pretrained("run/checkpoint-2", max_shard_size="20KB")
    save_as_bin_shards(models[2], "run/checkpoint-3")
    models[3].save_pretrained("run/checkpoint-4", max_shard_size="6KB")
    return models


@pytest.mark.parametrize("step", [3, 4])
def test_shards_that_differ_and_the_output_has_the_references(sharded, step):
    report = distavg.average("run", max_step=step)
    assert "resid_pdrop is 0.5, not 0.1" in notices(report)
    assert set(os.listdir("averaged")) == {*os.listdir(f"run/checkpoint-{step}"), "distavg.json"}
    assert_logits_match(Auto.from_pretrained("averaged"), sharded[:step])
    assert distavg.average("run", max_step=step).outputs[0].already_done


@pytest.mark.parametrize("output", ["model.safetensors", "model.pt"])
def test_a_folder_becomes_one_file(sharded, output):
    distavg.average("run", output)
    states = [model.state_dict() for model in sharded]
    assert_is_average(
        load(output), [{k: v for k, v in state.items() if k != "lm_head.weight"} for state in states]
    )


def test_broken_folders(sharded):
    shutil.copy("run/checkpoint-1/model.safetensors", "run/checkpoint-2")
    with pytest.raises(distavg.FormatError, match="one may be stale"):
        distavg.plan("run")
    os.remove(next(Path("run/checkpoint-4").glob("model-00001*")))
    with pytest.raises(distavg.FormatError, match="lacks model-00001"):
        distavg.plan("run", last=2)
    os.mkdir("run/checkpoint-5")
    with pytest.raises(distavg.FormatError, match="checkpoint-5 holds no model weights"):
        distavg.plan("run", last=1)
    assert distavg.plan("run", min_step=3, max_step=3).outputs[0].reference == "run/checkpoint-3"


def test_a_failed_folder_leaves_the_old_one_and_other_weights_are_never_copied(sharded):
    Path("run/checkpoint-4/model.onnx").write_bytes(b"stale")
    assert "model.onnx" in notices(distavg.average("run", "out"))
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert "model.onnx" not in before
    sharded[0].transformer.ln_f.bias.data[0] = torch.nan
    sharded[0].save_pretrained("run/checkpoint-1")
    with pytest.raises(distavg.InputError, match="NaN"):
        distavg.average("run", "out", force=True)
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == before
    assert sorted(os.listdir()) == ["out", "run"]
    with pytest.raises(distavg.OutputError, match="lies inside the input"):
        distavg.average("run", "run/checkpoint-1/model.safetensors", last=1, force=True)


def test_accelerate_with_two_models_and_a_registered_ema():
    import accelerate
    from diffusers.training_utils import EMAModel

    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True)
    first, second = accelerator.prepare(torch.nn.Linear(2, 2), torch.nn.Linear(3, 3))
    accelerator.prepare(torch.optim.Adam(first.parameters()))
    ema = EMAModel(first.parameters())
    accelerator.register_for_checkpointing(ema)
    for number, value in enumerate((1.0, 3.0)):
        for tensor in (*first.parameters(), *second.parameters(), *ema.shadow_params):
            tensor.data.fill_(value)
        accelerator.save_state(f"run/checkpoint_{number}")
    distavg.average("run", "out", keep_optimizer=True)
    accelerator.load_state("out")
    assert all(
        (tensor == 2).all() for tensor in (*first.parameters(), *second.parameters(), *ema.shadow_params)
    )
    with pytest.raises(distavg.InputError, match="needs training steps"):
        distavg.plan("run", method="step-ema", decay=0.9)


def test_diffusers_components():
    from diffusers import UNet2DModel
    from diffusers.training_utils import EMAModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    models = {
        name: [UNet2DModel(norm_num_groups=2, **blocks) for _ in range(2)] for name in ("unet", "unet_ema")
    }
    for k, step in enumerate((500, 1000)):
        models["unet"][k].save_pretrained(f"run/checkpoint-{step}/unet")
        copy.deepcopy(models["unet"][k]).half().save_pretrained(f"run/checkpoint-{step}/unet", variant="fp16")
        ema = EMAModel(
            models["unet_ema"][k].parameters(), model_cls=UNet2DModel, model_config=models["unet"][k].config
        )
        ema.optimization_step = step
        ema.save_pretrained(f"run/checkpoint-{step}/unet_ema")
        save({"state": {}, "param_groups": []}, f"run/checkpoint-{step}/optimizer.bin")
    assert "config.json" not in notices(distavg.average("run", "out"))
    distavg.average("run", "ema", only="unet_ema")
    for folder, name in (("out/unet", "unet"), ("out/unet_ema", "unet_ema"), ("ema", "unet_ema")):
        assert_is_average(
            UNet2DModel.from_pretrained(folder).state_dict(), [m.state_dict() for m in models[name]]
        )
    assert load("out/unet/diffusion_pytorch_model.fp16.safetensors")["conv_in.bias"].dtype == torch.float16


def test_one_component_in_a_subfolder_and_a_soup_of_folders():
    for name, value in (
        ("run/checkpoint-5/unwrapped_model", 1),
        ("run/checkpoint-10/unwrapped_model", 3),
        ("soup/a", 1),
        ("soup/b", 5),
    ):
        save({"w": t(value)}, f"{name}/pytorch_model.bin")
    distavg.average("run", "out")
    distavg.average("soup", "souped")
    assert load("out/unwrapped_model/pytorch_model.bin") == {"w": t(2)}
    assert load("souped/pytorch_model.bin") == {"w": t(3)}


def test_every_weight_file_of_a_folder_is_averaged_or_left_out():
    for step in (1, 3):
        for name in ("model.safetensors", "ema.pth.tar", "backup.old", "optimizer.safetensors"):
            save({"w": t(step)}, f"run/checkpoint-{step}/{name}")
        save({"state": {0: {"exp_avg": t(1)}}, "param_groups": []}, f"run/checkpoint-{step}/adam.pt")
    assert "backup.old" in notices(distavg.average("run", "out"))
    assert sorted(os.listdir("out")) == ["distavg.json", "ema.pth.tar", "model.safetensors"]
    assert load("out/ema.pth.tar") == {"w": t(2)}


def test_an_index_whose_metadata_is_no_object():
    for path in Path(save_folders([1, 3])).rglob(INDEX):
        path.write_text(json.dumps({"metadata": "none", "weight_map": SHARDS}))
    distavg.average("run", "out")
    assert json.loads(Path("out", INDEX).read_text())["metadata"] == {"total_size": 8}


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_to_keep_a_folders_optimizer_takes_a_folder(output):
    with pytest.raises(distavg.OutputError, match="needs a folder output"):
        distavg.plan(save_folders([1, 3]), output, keep_optimizer=True)
