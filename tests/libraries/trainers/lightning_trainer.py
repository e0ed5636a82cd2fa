"""Lightning on FSDP2, or with a ZeRO `stage` on DeepSpeed. Each .ckpt is a folder."""

import deepspeed
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from trainers import STEPS, assert_state_was_restored, record, seed, stop_learning, tokens
from trainers.deepspeed_engine import config, whole_weights
from trainers.models import Net, two_groups


class DeepSpeedOnCpus(DeepSpeedStrategy):
    """It skips the check for a GPU, and saves and loads as ever."""

    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")

    @property
    def root_device(self):
        return torch.device("cpu", 0)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def weights(self):
        return self.state_dict() if self.device_mesh else whole_weights(self)

    def configure_optimizers(self):
        return torch.optim.AdamW(two_groups(self), lr=0.05)

    def training_step(self, batch):
        return self.net(batch)


def fit(module, steps, stage, checkpoint=None, saver=None):
    ranks = dist.get_world_size()
    fsdp = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=DeepSpeedOnCpus(config=config(stage)) if stage else fsdp,
        precision="bf16-true" if stage else None,
        max_steps=steps,
        callbacks=saver,
        enable_checkpointing=saver is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(module, torch.stack([tokens() for _ in range(10)]), ckpt_path=checkpoint)
    return trainer


def write(run, truth, stage=None):
    class Recorded(Module):
        def on_train_batch_start(self, *_):
            self.net.offset += 0.25

        def on_save_checkpoint(self, _):
            record(self.weights(), truth / f"{self.global_step}.safetensors")

    seed(resuming=False)
    fit(Recorded(), STEPS[-1], stage, saver=ModelCheckpoint(run, every_n_train_steps=STEPS[0], save_top_k=-1))


def resume(run, result, stage=None):
    class Stopped(Module):
        def on_train_batch_start(self, *_):
            stop_learning(self.trainer.optimizers[0])

    seed(resuming=True)
    trainer = fit(Stopped(), STEPS[-1] + 1, stage, checkpoint=max(run.glob("*.ckpt")))
    (optimizer,) = trainer.optimizers
    assert_state_was_restored(optimizer.optimizer if stage else optimizer)
    record(trainer.lightning_module.weights(), result)
