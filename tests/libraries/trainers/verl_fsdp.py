"""verl's checkpoint manager on FSDP2: a file of DTensors for each rank."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from trainers import STEPS, assert_state_was_restored, record, seed, stop_learning, tokens
from trainers.models import llama, two_groups


def start(resuming):
    seed(resuming)
    model = llama()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(two_groups(model), lr=0.05)
    return FSDPCheckpointManager(model, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0))


def train_step(manager):
    batch = tokens()
    manager.model(batch, labels=batch).loss.backward()
    manager.optimizer.step()
    manager.optimizer.zero_grad()


def write(run, truth):
    manager = start(resuming=False)
    for step in range(1, STEPS[-1] + 1):
        train_step(manager)
        if step in STEPS:
            manager.save_checkpoint(str(run / f"global_step_{step}" / "actor"), global_step=step)
            if dist.get_rank() == 0:
                (run / "latest_checkpointed_iteration.txt").write_text(str(step))
            record(manager.model.state_dict(), truth / f"{step}.safetensors")


def resume(run, result):
    manager = start(resuming=True)
    manager.load_checkpoint(f"{find_latest_ckpt_path(str(run))}/actor")
    stop_learning(manager.optimizer)
    train_step(manager)
    assert_state_was_restored(manager.optimizer)
    record(manager.model.state_dict(), result)
