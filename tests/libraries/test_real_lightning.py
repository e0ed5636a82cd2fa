"""Manual saves beside a monitoring callback: the `current_score` in each is that of another epoch."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from saves import Save, best_two, check_average, small_net, weights_of
from torch.utils.data import DataLoader

F1 = [0.31, 0.74, 0.88, 0.42, 0.55, 0.61, 0.47, 0.52]


class Tagger(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = small_net()

    def training_step(self, batch):
        loss = self.backbone(batch).square().mean()
        self.log("train/loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val/f1", F1[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)


def write(run):
    saves = []
    monitor = ModelCheckpoint(filename="best", monitor="val/f1", mode="max")

    class Snapshots(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            epoch = trainer.current_epoch
            if epoch % 2:
                path = Path(monitor.dirpath, f"snapshot_{epoch // 2}.ckpt")
                trainer.save_checkpoint(path)
            elif F1[epoch] == max(F1):
                path = Path(monitor.dirpath, "best.ckpt")
            else:
                return
            saves.append(Save(path, weights_of(model), trainer.global_step, epoch, F1[epoch]))

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=len(F1),
        logger=CSVLogger(run / "logs", name="tagger", version="baseline"),
        log_every_n_steps=2,
        callbacks=[monitor, Snapshots()],
    )
    batches = DataLoader(torch.randn(24, 4), batch_size=8)
    trainer.fit(Tagger(rate=0.05), batches, batches)
    return saves


def load(path):
    return Tagger.load_from_checkpoint(path).state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.ckpt", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.ckpt", load, best_two(saves, "max"), best=2, metric="val/f1")
