"""Make the benchmark's checkpoints, and compare outputs. Runs in a process of its own, as it needs torch.

inputs.py make FOLDER MODEL DTYPE FORMAT COUNT
inputs.py agree OUTPUT OTHER...
"""

import json
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import peers
import torch
from safetensors.torch import save_file

Shapes = dict[str, tuple[int, ...]]


def transformer(layers: int, width: int = 1024, vocabulary: int = 16000) -> Shapes:
    """Llama's names and proportions."""
    inner = width * 11 // 4
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, width)}
    for layer in range(layers):
        own = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
        own |= {
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        own |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return shapes | {"model.norm.weight": (width,), "lm_head.weight": (vocabulary, width)}


def resnet18() -> Shapes:
    convolutions, before = {"conv1": (64, 3, 7, 7)}, 64
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block in range(2):
            convolutions[f"layer{stage}.{block}.conv1"] = (width, before, 3, 3)
            convolutions[f"layer{stage}.{block}.conv2"] = (width, width, 3, 3)
            if before != width:
                convolutions[f"layer{stage}.{block}.downsample"] = (width, before, 1, 1)
            before = width
    shapes: Shapes = {}
    for name, shape in convolutions.items():
        shapes[f"{name}.weight"] = shape
        shapes |= {
            f"{name}.bn.{part}": shape[:1] for part in ("weight", "bias", "running_mean", "running_var")
        }
        shapes[f"{name}.bn.num_batches_tracked"] = ()
    return shapes | {"fc.weight": (1000, 512), "fc.bias": (1000,)}


MODELS = {
    "55M": lambda: transformer(3, vocabulary=7700),
    "200M": lambda: transformer(13, vocabulary=16000),
    "218M": lambda: transformer(14, vocabulary=18400),
    "435M": lambda: transformer(31, vocabulary=17900),
    "2.6B": lambda: transformer(12, 4096, 22000),
    "resnet18": resnet18,
    "one-tensor": lambda: {"weight": (32768, 16384)},
    "tiny-tensors": lambda: {f"experts.{k // 2}.w{k % 2}.weight": (16, 16) for k in range(50_000)},
}


def _state(shapes: Shapes, dtype: torch.dtype, step: int) -> dict[str, torch.Tensor]:
    """One start plus noise of the step's own. Both repeat after a prime count, which is quick to make."""
    start, noise = (
        torch.randn(1_000_003, generator=torch.Generator().manual_seed(seed)) for seed in (0, step)
    )
    pool, state = (0.02 * start + 0.002 * noise).to(dtype), {}
    for number, (name, shape) in enumerate(shapes.items()):
        count, skip = torch.Size(shape).numel(), number * 257 % len(pool)
        values = pool if skip + count <= len(pool) else pool.repeat((skip + count) // len(pool) + 1)
        state[name] = values[skip : skip + count].clone().view(shape) if shape else torch.tensor(step)
    return state


def _save_folder(state: dict[str, torch.Tensor], shapes: Shapes, folder: Path) -> None:
    folder.mkdir()
    names = list(state)
    homes = {
        name: f"model-0000{1 + 2 * k // len(names)}-of-00002.safetensors" for k, name in enumerate(names)
    }
    for shard in set(homes.values()):
        save_file(
            {name: state[name] for name in names if homes[name] == shard}, folder / shard, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    vocabulary, width = shapes["lm_head.weight"]
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocabulary}
    config |= {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": 16}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": len(names) // 9}))


def _save_lora(shapes: Shapes, step: int, folder: Path) -> None:
    """Of rank 16, on every projection."""
    factors: Shapes = {}
    for name, shape in shapes.items():
        if "_proj" in name:
            module = "base_model.model." + name.removesuffix(".weight")
            factors |= {f"{module}.lora_A.weight": (16, shape[1]), f"{module}.lora_B.weight": (shape[0], 16)}
    folder.mkdir()
    torch.manual_seed(step)
    save_file(
        {name: 0.02 * torch.randn(shape) for name, shape in factors.items()},
        folder / "adapter_model.safetensors",
    )
    modules = sorted({name.split(".")[-3] for name in factors})
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _make_one(folder: str, model: str, dtype: str, kind: str, step: int) -> None:
    torch.set_num_threads(1)
    shapes = MODELS[model]()
    state, path = _state(shapes, getattr(torch, dtype), step), Path(folder, f"step_{step}")
    if kind == "safetensors":
        save_file(state, f"{path}.safetensors")
    elif kind == "lora":
        _save_lora(shapes, step, path)
        if step == 1:
            _save_folder(state, shapes, Path(folder).with_name("base"))
    elif kind == "folder":
        _save_folder(state, shapes, path)
    elif kind == "dcp":
        import torch.distributed.checkpoint as dcp

        dcp.save({"model": state}, checkpoint_id=path, no_dist=True)
    elif kind == "training":
        moments = {k: {"exp_avg": v * 0.1, "exp_avg_sq": v * v} for k, v in enumerate(state.values())}
        optimizer = {"state": moments, "param_groups": [{"lr": 1e-3}]}
        ema = {name: value * 0.99 for name, value in state.items()}
        torch.save({"model": state, "model_ema": ema, "optimizer": optimizer, "step": step}, f"{path}.pt")
    else:
        if kind == "strided" and step % 2:  # Every other checkpoint has its matrices column by column.
            state = {name: v.T.contiguous().T if v.ndim == 2 else v for name, v in state.items()}
        if kind == "scored":
            state = {"model": state, "step": step, "val_loss": (step - 60) ** 2 / 1000}
        torch.save(state, f"{path}.pt", _use_new_zipfile_serialization=kind != "legacy")


def make(folder: str, model: str, dtype: str, kind: str, count: str) -> None:
    with ProcessPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(partial(_make_one, folder, model, dtype, kind), range(1, int(count) + 1)))


def agree(output: str, *others: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours = peers.flat(peers.load(output, device, mmap=True))
    for other in others:
        theirs = peers.flat(peers.load(other, device, mmap=True))
        for name, found in ours.items():
            expected = theirs[name] if name in theirs else theirs[f"model/{name}"]
            if found.is_floating_point():
                tolerance = 2 * torch.finfo(found.dtype).eps
                torch.testing.assert_close(found, expected, rtol=tolerance, atol=0.05 * tolerance + 1e-7)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"make": make, "agree": agree}[sys.argv[1]](*sys.argv[2:])
