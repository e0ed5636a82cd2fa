"""Training by iterations with EMAHook. A new best score also writes a regular checkpoint."""

import uuid

import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner, load_checkpoint
from saves import Save, best_two, check_average, small_net, still_there, weights_of
from torch.utils.data import DataLoader

MIOU = {4: 21.5, 8: 64.25, 12: 71.5, 16: 40.75, 20: 55.5, 24: 58.25, 28: 66.5, 32: 49.75}


class Segmenter(BaseModel):
    def __init__(self):
        super().__init__()
        self.decode_head = small_net()

    def forward(self, inputs, mode):
        outputs = self.decode_head(inputs)
        return {"loss": outputs.square().mean()} if mode == "loss" else outputs


def write(run, raw=False):
    """The weights are the EMA's, or with `raw` those that the optimizer updates."""
    saves = []
    folder = run / "work_dirs" / "fcn"
    ema = EMAHook(momentum=0.3)
    scores = iter(MIOU.values())

    class MeanIoU(BaseMetric):
        def process(self, batch, outputs):
            self.results.append(len(outputs))

        def compute_metrics(self, results):
            return {"mIoU": next(scores)}

    class Recorder(Hook):
        priority = "LOW"

        def after_train_iter(self, runner, **_):
            step = runner.iter + 1
            if step in MIOU:
                weights = weights_of(runner.model if raw else ema.ema_model.module)
                saves.append(Save(folder / f"iter_{step}.pth", weights, step, score=MIOU[step]))

    batches = DataLoader([{"inputs": inputs} for inputs in torch.randn(128, 4)], batch_size=4)
    checkpoint = {"type": "CheckpointHook", "by_epoch": False, "interval": 8, "save_best": "mIoU"}
    Runner(
        Segmenter(),
        str(folder),
        train_dataloader=batches,
        train_cfg={"by_epoch": False, "max_iters": 32, "val_interval": 4},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.9}},
        val_dataloader=batches,
        val_cfg={},
        val_evaluator=[MeanIoU()],
        default_hooks={
            "checkpoint": checkpoint,
            "logger": {"type": "LoggerHook", "interval": 2, "log_metric_by_epoch": False},
        },
        custom_hooks=[ema, Recorder()],
        log_processor={"by_epoch": False},
        experiment_name=uuid.uuid4().hex,  # Two runners of one name and second would share a log.
    ).train()
    best = max(saves, key=lambda save: save.score)
    best.twins.append(folder / f"best_mIoU_iter_{best.step}.pth")
    return still_there(saves)


def load(path):
    model = Segmenter()
    load_checkpoint(model, path, map_location="cpu", strict=True)
    return model.state_dict()


@pytest.fixture(autouse=True)
def _full_unpickling(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth", load, best_two(saves, "max"), best=2, metric="mIoU")


def test_ema_state_dict_alone_loads_as_the_mean_of_the_raw_weights(tmp_path):
    saves = write(tmp_path / "run", raw=True)
    check_average("run", "out.pth", load, saves[-2:], last=2, only="ema_state_dict")
