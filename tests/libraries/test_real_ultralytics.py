"""A classifier saved every other epoch. Neither `best.pt` nor `last.pt` has a numbered twin."""

import numpy as np
import pytest
from PIL import Image
from saves import Save, best_two, check_average, still_there

TOP1 = [0.25, 0.375, 0.75, 0.875, 0.5, 0.625]


@pytest.fixture(autouse=True)
def _own_settings(tmp_path, monkeypatch):
    """Ultralytics writes its settings when it is imported, so the imports come after this."""
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))


def write_images(folder):
    for split in ("train", "val"):
        for label in ("cat", "dog"):
            (folder / split / label).mkdir(parents=True)
            for number in range(4):
                pixels = np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(folder / split / label / f"{number}.png")
    return str(folder)


def in_float16(model):
    """As it is stored. Ultralytics trains and loads in float32."""
    return {
        name: tensor.half() if tensor.is_floating_point() else tensor.clone()
        for name, tensor in model.state_dict().items()
    }


def write(run):
    from ultralytics import YOLO

    saves = []

    def set_score(validator):
        validator.metrics.process = lambda *_: None
        validator.metrics.top1 = TOP1[model.trainer.epoch]
        validator.metrics.top5 = 1.0

    def record(trainer):
        epoch = trainer.epoch
        names = {TOP1.index(max(TOP1)): "best.pt", len(TOP1) - 1: "last.pt"}
        path = trainer.wdir / names.get(epoch, f"epoch{epoch}.pt")
        saves.append(Save(path, in_float16(trainer.ema.ema), epoch=epoch, score=TOP1[epoch]))

    model = YOLO("yolo11n-cls.yaml")
    model.add_callback("on_val_start", set_score)
    model.add_callback("on_model_save", record)
    model.train(
        data=write_images(run.parent / "images"),
        project=run / "classify",
        name="pets",
        epochs=len(TOP1),
        save_period=2,
        imgsz=32,
        batch=4,
        nbs=4,
        device="cpu",
        workers=0,
        plots=False,
    )
    return still_there(saves)


def load(path):
    from ultralytics import YOLO

    return in_float16(YOLO(path).model)


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pt", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pt", load, best_two(saves, "max"), best=2, metric="metrics/accuracy_top1")
