"""DeepSpeed alone, in bfloat16 with float32 master weights."""

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param

from trainers import STEPS, assert_state_was_restored, record, seed, stop_learning, tokens
from trainers.models import Net, two_groups

# The shared-memory all-reduce is for inference, and would be compiled at the first start.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def config(stage, **zero):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 8, **buckets, **zero},
    }


def whole_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            master = safe_get_full_fp32_param(parameter)
            assert torch.equal(master.bfloat16(), weights[name]), name
            weights[name] = master
    return weights


def start(resuming, **zero):
    seed(resuming)
    model = Net()
    optimizer = torch.optim.AdamW(two_groups(model), lr=0.05)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config(**zero))[0]


def train_step(engine):
    engine.backward(engine(tokens()))
    engine.step()


def write(run, truth, **zero):
    engine = start(resuming=False, **zero)
    for step in range(1, STEPS[-1] + 1):
        train_step(engine)
        engine.module.offset += 0.25
        if step in STEPS:
            engine.save_checkpoint(run)
            record(whole_weights(engine.module), truth / f"{step}.safetensors")


def resume(run, result, **zero):
    engine = start(resuming=True, **zero)
    engine.load_checkpoint(run)
    stop_learning(engine.optimizer)
    train_step(engine)
    assert_state_was_restored(engine.optimizer.optimizer)
    record(whole_weights(engine.module), result)
