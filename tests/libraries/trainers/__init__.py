"""Sharded trainers, as run on each rank. Each module has two functions, which take the same options.

`write(run, truth)` trains, saves at STEPS, and records the whole weights as truth/STEP.safetensors.
`resume(run, result)` loads the run's newest checkpoint into a model with other weights, takes one step at
learning rate 0, and records the whole weights as `result`. Master weights count, where there are any.
"""

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

STEPS = (2, 4, 6)
VOCABULARY = 23


def record(weights, path):
    whole = {name: w.full_tensor() if isinstance(w, DTensor) else w for name, w in weights.items()}
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.detach().contiguous().clone() for name, tensor in whole.items()}, path)
    dist.barrier()


def seed(resuming):
    """Alike on all ranks, and unlike that of any other run of the same model."""
    torch.manual_seed(dist.get_world_size() + 100 * resuming)


def tokens():
    return torch.randint(VOCABULARY, (2, 5))


def stop_learning(optimizer):
    for group in optimizer.param_groups:
        group["lr"] = group["weight_decay"] = 0.0


def assert_state_was_restored(optimizer):
    """A new Adam would have counted fewer steps."""
    assert min(state["step"] for state in optimizer.state.values() if state) > STEPS[-1]
