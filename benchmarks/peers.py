"""The ways to average checkpoints that a careful user would write. None syncs its output or checks a CRC.

peers.py PEER OUTPUT INPUT...
"""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SECTIONS = ("model", "model_ema")
Tensors = dict[str, torch.Tensor]


def _shards(path: str) -> list[str]:
    return sorted(map(str, Path(path).glob("*.safetensors"))) if os.path.isdir(path) else [path]


def load(path: str, device: str = "cpu", mmap: bool = False) -> dict[str, Any]:
    if os.path.exists(f"{path}/.metadata"):
        import torch.distributed.checkpoint as dcp

        entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        state = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()
        }
        dcp.load(state, checkpoint_id=path, no_dist=True)
        return state
    if path.endswith(".pt"):
        return torch.load(path, map_location=device, weights_only=True, mmap=mmap)
    return {name: value for shard in _shards(path) for name, value in load_file(shard, device).items()}


def flat(checkpoint: dict[str, Any]) -> Tensors:
    sections = [name for name in SECTIONS if name in checkpoint]
    return (
        {f"{s}/{name}": v for s in sections for name, v in checkpoint[s].items()} if sections else checkpoint
    )


def _nested(tensors: Tensors) -> dict[str, Any]:
    checkpoint: dict[str, Any] = {}
    for key, value in tensors.items():
        section, _, name = key.rpartition("/")
        (checkpoint.setdefault(section, {}) if section else checkpoint)[name] = value
    return checkpoint


def _save(tensors: Tensors, path: str) -> None:
    if path.endswith(".pt"):
        torch.save(_nested(tensors), path)
    elif path.endswith(".safetensors"):
        save_file(
            {k.removeprefix("model/"): v.contiguous() for k, v in tensors.items() if "model_ema/" not in k},
            path,
        )
    elif next(iter(tensors)).startswith("model.model."):
        import torch.distributed.checkpoint as dcp

        dcp.save(tensors, checkpoint_id=path, no_dist=True)
    else:
        os.mkdir(path)
        save_file(tensors, f"{path}/model.safetensors")


def _sum(paths: list[str], device: str = "cpu") -> tuple[Tensors, dict[str, torch.dtype]]:
    total: Tensors = {}
    dtypes = {}
    for path in paths:
        for name, value in flat(load(path, device)).items():
            dtypes[name] = value.dtype
            if name in total and value.is_floating_point():
                total[name] += value
            else:
                total[name] = value.float() if value.is_floating_point() else value
    return total, dtypes


def _divided(total: Tensors, dtypes: dict[str, torch.dtype], count: int) -> Tensors:
    return {n: v.div_(count).to(dtypes[n]) if v.is_floating_point() else v for n, v in total.items()}


def load_all_mean(paths: list[str]) -> Tensors:
    return _divided(*_sum(paths), len(paths))


def load_all(output: str, *paths: str) -> None:
    """Load each checkpoint whole, and add it to a float32 sum."""
    _save(load_all_mean(list(paths)), output)


def _getters(path: str, only_model: bool) -> dict[str, Callable[[str], torch.Tensor]]:
    if path.endswith(".pt"):
        tensors = flat(load(path, mmap=True))
        return {name: tensors.get for name in tensors if not (only_model and "model_ema/" in name)}
    files = [safe_open(shard, "pt") for shard in _shards(path)]
    return {name: file.get_tensor for file in files for name in file.keys()}  # noqa: SIM118


def lazy(output: str, *paths: str) -> None:
    """Map every file, and average tensor by tensor."""
    *others, last = (_getters(path, output.endswith(".safetensors")) for path in paths)
    result = {}
    for name, get in last.items():
        result[name] = value = get(name)
        if value.is_floating_point():
            total = value.to(torch.float32, copy=True)
            for getters in others:
                total += getters[name](name)
            result[name] = total.div_(len(paths)).to(value.dtype)
    _save(result, output)


def distributed(output: str, *paths: str) -> None:
    """Under torchrun: load a slice onto the rank's device, add, all-reduce, save."""
    import torch.distributed as dist

    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    total, dtypes = _sum(list(paths[dist.get_rank() :: dist.get_world_size()]), device)
    for value in total.values():
        if value.is_floating_point():
            dist.all_reduce(value)
    if dist.get_rank() == 0:
        _save({name: value.cpu() for name, value in _divided(total, dtypes, len(paths)).items()}, output)
    dist.destroy_process_group()


def download(output: str, *urls: str) -> None:
    """Download all files at once, and then run the lazy loop."""
    import fsspec

    with tempfile.TemporaryDirectory(dir=os.path.dirname(output)) as folder:
        paths = [os.path.join(folder, os.path.basename(url)) for url in urls]
        fsspec.filesystem("http").get(list(urls), paths)
        lazy(output, *paths)


def best_five(output: str, *paths: str) -> None:
    """Read each score from the mapped file, and run the lazy loop on the best five."""
    lazy(output, *sorted(paths, key=lambda path: load(path, mmap=True)["val_loss"])[:5])


def search(output: str, *paths: str) -> None:
    """Write the lazy means of the last 1, 2, 4 and so on, as for an evaluation, and keep the last."""
    for power in range((len(paths) - 1).bit_length() + 1):
        lazy(output, *paths[-(2**power) :])


def running_mean(output: str, path: str) -> None:
    """Add a checkpoint to a float32 mean in a mapped file, replace that file, and write the mean."""
    new, state = flat(load(path, mmap=True)), f"{output}.state.pt"
    old = torch.load(state, mmap=True) if os.path.exists(state) else {"count": 0, "mean": new}
    count = old["count"] + 1
    mean = {name: old["mean"][name].float().lerp(value.float(), 1 / count) for name, value in new.items()}
    torch.save({"count": count, "mean": mean}, f"{state}.new")
    os.replace(f"{state}.new", state)
    _save({name: mean[name].to(value.dtype) for name, value in new.items()}, output)


def describe(_: str, *paths: str) -> None:
    """Each checkpoint's step, score and size, from the mapped file."""
    for path in paths:
        checkpoint = load(path, mmap=True)
        print(
            path,
            checkpoint["step"],
            checkpoint["val_loss"],
            sum(v.numel() for v in flat(checkpoint).values()),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]](*sys.argv[2:])
