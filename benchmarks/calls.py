"""Time a Python call inside a process that has torch already, and print the seconds.

calls.py CALL INPUT...
"""

import sys
import time

import peers
import torch

from distavg import average_checkpoints, load_average


def _model_like(path: str) -> torch.nn.Module:
    checkpoint, model = peers.load(path, mmap=True), torch.nn.Module()
    for name, value in checkpoint.get("model", checkpoint).items():
        *layers, leaf = name.split(".")
        module = model
        for layer in layers:
            module = module._modules.setdefault(layer, torch.nn.Module())
        module.register_buffer(leaf, torch.zeros(value.shape, dtype=value.dtype))
    return model


def main(call: str, *paths: str) -> None:
    model = _model_like(paths[0]) if call == "load_average" else None
    started = time.perf_counter()
    if call == "load_all":
        peers.load_all_mean(list(paths))
    elif model:
        load_average(model, paths)
    else:
        average_checkpoints(paths)
    print(f"seconds {time.perf_counter() - started}")


if __name__ == "__main__":
    main(*sys.argv[1:])
