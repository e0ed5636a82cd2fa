"""DeepSpeed's PipelineModule with a stage on each rank: a file for each layer, in bfloat16 without ZeRO."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule

from trainers import STEPS, record, seed
from trainers.deepspeed_engine import config


def start(resuming):
    seed(resuming)
    deepspeed.init_distributed("gloo")
    layers = [LayerSpec(torch.nn.Linear, 4, 4) for _ in range(4)]
    model = PipelineModule(layers, num_stages=dist.get_world_size(), loss_fn=torch.nn.MSELoss())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config(stage=0))[0]


def whole_weights(engine):
    stages = [None] * dist.get_world_size()
    dist.all_gather_object(stages, engine.module.state_dict())
    return {name: weight for stage in stages for name, weight in stage.items()}


def write(run, truth):
    engine = start(resuming=False)
    for step in range(1, STEPS[-1] + 1):
        engine.train_batch(iter([torch.randn(2, 2, 4).bfloat16().unbind()]))
        if step in STEPS:
            engine.save_checkpoint(run)
            record(whole_weights(engine), truth / f"{step}.safetensors")


def resume(run, result):
    """It only loads the model: DeepSpeed cannot resume from its own checkpoints of this kind."""
    engine = start(resuming=True)
    engine.load_checkpoint(run, load_module_only=True)
    record(whole_weights(engine), result)
