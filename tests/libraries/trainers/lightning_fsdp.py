"""Lightning's ModelParallelStrategy on FSDP2: each .ckpt is a DCP folder."""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from trainers import STEPS, assert_state_was_restored, record, seed, stop_learning, tokens
from trainers.models import Net, two_groups


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(two_groups(self), lr=0.05)

    def training_step(self, batch):
        return self.net(batch)


def fit(module, steps, checkpoint=None, saver=None):
    ranks = dist.get_world_size()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        max_steps=steps,
        callbacks=saver,
        enable_checkpointing=saver is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(module, torch.stack([tokens() for _ in range(10)]), ckpt_path=checkpoint)
    return trainer


def write(run, truth):
    class Recorded(Module):
        def on_train_batch_start(self, *_):
            self.net.offset += 0.25

        def on_save_checkpoint(self, _):
            record(self.state_dict(), truth / f"{self.global_step}.safetensors")

    seed(resuming=False)
    fit(Recorded(), STEPS[-1], saver=ModelCheckpoint(run, every_n_train_steps=STEPS[0], save_top_k=-1))


def resume(run, result):
    class Stopped(Module):
        def on_before_optimizer_step(self, optimizer):
            stop_learning(optimizer)

    seed(resuming=True)
    trainer = fit(Stopped(), STEPS[-1] + 1, checkpoint=max(run.glob("*.ckpt")))
    assert_state_was_restored(trainer.optimizers[0])
    record(trainer.lightning_module.state_dict(), result)
