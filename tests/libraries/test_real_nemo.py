"""A speech recogniser: archives saved by step, and `exp_manager`'s pairs of X.ckpt and X-EMA.ckpt."""

import json
from pathlib import Path

import lightning
import pytest
import soundfile
import torch
from lightning.pytorch.loggers import CSVLogger
from nemo.collections.asr.models import EncDecCTCModel
from nemo.utils.exp_manager import exp_manager
from omegaconf import OmegaConf
from saves import Save, best_two, check_average, still_there, weights_of

import distavg

CER = [0.62, 0.18, 0.45, 0.27, 0.39]
CONFIG = """
sample_rate: 16000
labels: [a, b]
preprocessor: {_target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor, features: 8}
encoder:
  _target_: nemo.collections.asr.modules.ConvASREncoder
  feat_in: 8
  activation: relu
  jasper: [{filters: 6, repeat: 1, kernel: [3], stride: [1], dilation: [1], dropout: 0.0, residual: false}]
decoder:
  _target_: nemo.collections.asr.modules.ConvASRDecoder
  feat_in: 6
  num_classes: 2
  vocabulary: [a, b]
train_ds: &data
  {manifest_filepath: noise.json, sample_rate: 16000, labels: [a, b], batch_size: 2, shuffle: false}
validation_ds: *data
optim: {name: adam, lr: 0.05}
"""


@pytest.fixture(autouse=True)
def _full_unpickling(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


class Scores(lightning.Callback):
    def on_validation_epoch_end(self, trainer, model):
        model.log("val_cer", CER[trainer.current_epoch])


def trainer_with(recorder, logger):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=len(CER),
        num_sanity_val_steps=0,
        log_every_n_steps=2,
        logger=logger,
        enable_checkpointing=False,
        callbacks=[Scores(), recorder],
    )


def fit(trainer):
    soundfile.write("noise.wav", torch.rand(3200).numpy() - 0.5, 16000)
    utterance = {"audio_filepath": "noise.wav", "duration": 0.2, "text": "ab"}
    Path("noise.json").write_text(6 * f"{json.dumps(utterance)}\n")
    trainer.fit(EncDecCTCModel(OmegaConf.create(CONFIG), trainer))


def write(run):
    saves = []

    class Archiver(lightning.Callback):
        def on_validation_end(self, trainer, model):
            step = trainer.global_step
            path = Path(trainer.log_dir, "archives", f"quartznet5x3_step{step}.nemo")
            path.parent.mkdir(parents=True, exist_ok=True)
            model.save_to(str(path))
            saves.append(Save(path, weights_of(model), step, score=CER[trainer.current_epoch]))

    fit(trainer_with(Archiver(), CSVLogger(run, name="quartznet")))
    return saves


def load(path):
    return EncDecCTCModel.restore_from(path, map_location="cpu").state_dict()


def write_with_ema(run):
    """Return the saves of the EMA."""
    saves = []

    class Recorder(lightning.Callback):
        def on_validation_epoch_end(self, trainer, model):
            """The EMA's weights are in the model while it is validated."""
            epoch = trainer.current_epoch
            name = f"quartznet--val_cer={CER[epoch]:.4f}-epoch={epoch}-EMA.ckpt"
            path = run / "quartznet" / "first" / "checkpoints" / name
            saves.append(Save(path, weights_of(model), trainer.global_step, epoch, CER[epoch]))

    trainer = trainer_with(Recorder(), logger=False)
    settings = {
        "exp_dir": str(run),
        "name": "quartznet",
        "version": "first",
        "ema": {"enable": True, "decay": 0.7},
        "checkpoint_callback_params": {"monitor": "val_cer", "save_top_k": 4},
    }
    exp_manager(trainer, settings)
    fit(trainer)
    # The closing pair counts one epoch too many.
    saves[-1].twins.append(saves[-1].path.with_name("quartznet--val_cer=0.3900-epoch=5-last-EMA.ckpt"))
    return still_there(saves)


def load_ckpt(path):
    return EncDecCTCModel.load_from_checkpoint(path, map_location="cpu").state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.nemo", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.nemo", load, best_two(saves, "min"), best=2, metric="val_cer")


def test_raw_and_ema_checkpoints_are_not_mixed(tmp_path):
    write_with_ema(tmp_path / "run")
    with pytest.raises(distavg.DistavgError, match="EMA"):
        distavg.average("run", "out.ckpt", last=2)


def test_the_ema_checkpoints_load_as_their_mean(tmp_path):
    saves = write_with_ema(tmp_path / "run")
    glob = "run/quartznet/first/checkpoints/*-EMA.ckpt"
    check_average(glob, "last.ckpt", load_ckpt, saves[-2:], last=2)
    check_average(glob, "best.ckpt", load_ckpt, best_two(saves, "min"), best=2, metric="val_cer")
