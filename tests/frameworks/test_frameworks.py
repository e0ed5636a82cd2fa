"""Each framework's layout: what is averaged, what is left out, and where the step and the score are."""

import argparse
import os
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_is_average, averaged, load, save, t

import distavg

ADAM = {"state": {0: {"exp_avg": t(9)}}, "param_groups": [{"lr": 0.1}]}


def layouts(k):
    """By framework: the checkpoint, its sections with the main one first, its optimizer, and a metric."""

    def w():
        return {"fc.weight": t(k)}

    args, step, score = argparse.Namespace(lr=1), 100 * k, k / 10
    fairseq = {"model": w() | {"embed._float_tensor": t(float("nan") if k == 1 else 0)}, "cfg": {}}
    fairseq |= {
        "optimizer_history": [{"num_updates": step, "optimizer_name": "Adam"}],
        "last_optimizer_state": ADAM,
    }
    fairseq |= {"extra_state": {"ema": w(), "val_loss": score, "best": 0}}
    return {
        "torchvision": (
            {"model_ema": w(), "model": w(), "optimizer": ADAM, "args": args, "epoch": k},
            "model model_ema",
            "optimizer",
            None,
        ),
        "timm": (
            {"state_dict": w(), "state_dict_ema": w(), "optimizer": ADAM, "epoch": k, "metric": score},
            "state_dict state_dict_ema",
            "optimizer",
            "metric",
        ),
        "fairseq": (fairseq, "model extra_state.ema", "last_optimizer_state", "val_loss"),
        "icefall": (
            {
                "model": w(),
                "model_avg": w(),
                "optimizer": ADAM,
                "sampler": None,
                "exp_dir": Path("e"),
                "batch_idx_train": step,
            },
            "model model_avg",
            "optimizer",
            None,
        ),
        "OpenNMT": (
            {"model": w(), "generator": w(), "opt": args, "optim": {"training_step": k, "optimizer": ADAM}},
            "model generator",
            "optim",
            None,
        ),
        "mmengine": (
            {
                "state_dict": w(),
                "ema_state_dict": w(),
                "optimizer": ADAM,
                "meta": {"iter": step, "epoch": k},
                "message_hub": {"a.weight": t(k)},
            },
            "state_dict ema_state_dict",
            "optimizer",
            None,
        ),
        "nanoGPT": (
            {"model": w(), "optimizer": ADAM, "iter_num": step, "best_val_loss": torch.tensor(score)},
            "model",
            "optimizer",
            None,
        ),
        "ultralytics": (
            {"model": None, "ema": w(), "optimizer": ADAM, "epoch": k, "train_metrics": {"fitness": score}},
            "ema",
            "optimizer",
            "fitness",
        ),
        "DeepSpeed": (
            {"module": w(), "optimizer": None, "global_steps": step, "mp_world_size": 1},
            "module",
            None,
            None,
        ),
        "unknown": ({"net_g": w(), "opt_g": ADAM, "lr_scheduler": {"a.b": t(k)}}, "net_g", "opt_g", None),
    }


def at(tree, path):
    for key in path.split("."):
        tree = tree[key]
    return tree


@pytest.mark.parametrize("framework", layouts(1))
def test_layouts(framework):
    reference, sections, optimizer, metric = layouts(3)[framework]
    run = [save(layouts(k)[framework][0], name) for k, name in ((1, "a.pt"), (3, "b.pt"))]
    output = distavg.average(
        run, "out.pt", **{"metric": metric, "best": 2, "mode": "max"} if metric else {}
    ).outputs[0]
    result = load("out.pt", weights_only=False)
    assert [at(result, name)["fc.weight"].item() for name in sections.split()] == [2] * len(sections.split())
    assert list(result) == [key for key in reference if key != optimizer]
    envelope = [key for key in result if not any(name.startswith(key) for name in sections.split())]
    assert all(result[key] == reference[key] for key in envelope)
    has_step = framework in ("fairseq", "icefall", "mmengine", "nanoGPT", "DeepSpeed")
    assert [each.step for each in output.checkpoints] == ([100, 300] if has_step else [None, None])
    assert [each.score for each in output.checkpoints] == ([0.1, 0.3] if metric else [None, None])


def test_the_main_section(save_run):
    def read_weights(run):
        return distavg.greedy_soup(run, len).state_dict

    assert read_weights(save_run([{"model_ema": {"w": t(1)}, "model": {"w": t(2)}}])) == {"w": t(2)}
    with pytest.raises(distavg.InputError, match="G, D, and none is the main one"):
        read_weights(save_run([{"G": {"a.b": t(1)}, "D": {"a.b": t(2)}}]))


def test_espnet_keeps_its_scores_in_another_file():
    for epoch in (1, 2, 3):
        save({"w": t(epoch)}, f"exp/{epoch}epoch.pth")
    stats = {
        epoch: {"valid": {"acc": acc}, "train": {"acc": 0}} for epoch, acc in ((1, 0.9), (2, 0.8), (3, 0.1))
    }
    save(
        {"model": {"w": t(3)}, "reporter": {"stats": stats, "epoch": 3}, "optimizers": [ADAM]},
        "exp/checkpoint.pth",
    )
    os.symlink("3epoch.pth", "exp/latest.pth")
    assert averaged("exp", best=2, metric="valid.acc") == {"w": t(1.5)}


def test_newer_wenet_nests_its_loss():
    for epoch, loss in enumerate([".nan", "2.5e-1", "3"]):
        save({"w": t(epoch)}, f"exp/epoch_{epoch}.pt")
        Path(f"exp/epoch_{epoch}.yaml").write_text(
            f"epoch: {epoch}\nloss_dict:\n  loss: {loss}\nx: !!python/tuple [1]\n"
        )
    assert averaged("exp", best=1, metric="loss") == {"w": t(1)}
    Path("exp/epoch_1.yaml").write_text("```yaml\nloss_dict: {")
    assert averaged("exp") == {"w": t(1)}
    with pytest.raises(distavg.InputError, match=r"epoch_1.yaml cannot be parsed"):
        distavg.plan("exp", best=1, metric="loss")


@pytest.fixture
def lightning_run():
    import lightning

    losses, accuracies = [5, 1, 4, 2, 6, 3], [0.1, 0.2, 0.9, 0.3, 0.8, 0.4]

    class Model(lightning.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))

        def training_step(self, batch, _):
            return self.layers(batch).sin().sum()

        def validation_step(self, *_):
            self.log("val_loss", float(losses[self.current_epoch]), batch_size=1)
            self.log("val/acc", accuracies[self.current_epoch], batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def fit(*callbacks):
        data = torch.utils.data.DataLoader(torch.randn(8, 2), 4)
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=6,
            callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(**each) for each in callbacks],
            logger=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
        ).fit(Model(4), data, data)
        return Model

    return fit


def epochs(inputs, **options):
    return [each.epoch for each in distavg.plan(inputs, **options).outputs[0].checkpoints]


@pytest.mark.filterwarnings("ignore")
def test_lightning_loads_the_average_of_its_run(lightning_run):
    model = lightning_run({"dirpath": "run", "monitor": "val_loss", "save_top_k": -1, "save_last": True})
    output = distavg.average("run", best=3, metric="val_loss").outputs[0]
    assert [each.epoch for each in output.checkpoints] == [1, 3, 5]
    states = [load(each.path)["state_dict"] for each in output.checkpoints]
    assert_is_average(model.load_from_checkpoint("averaged.ckpt").state_dict(), states)


@pytest.mark.filterwarnings("ignore")
def test_lightning_with_two_callbacks(lightning_run):
    lightning_run(
        {
            "dirpath": "acc",
            "monitor": "val/acc",
            "mode": "max",
            "save_top_k": 4,
            "filename": "{epoch}-{val/acc:.0f}",
        },
        {"dirpath": "loss", "monitor": "val_loss", "save_top_k": 4},
    )
    assert epochs("loss", best=2, metric="val_loss") == [1, 3]
    assert epochs("acc", best=3, metric="val/acc") == [2, 4, 5]


PUBLIC = Path(os.environ.get("DISTAVG_TEST_CHECKPOINTS", "/nonexistent")).absolute()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "path", sorted(p for p in PUBLIC.glob("*") if p.suffix != ".md"), ids=lambda p: p.name
)
def test_checkpoints_that_other_people_saved(path):
    """Each file in $DISTAVG_TEST_CHECKPOINTS, plus twice itself. Foreign classes are loaded as blanks."""
    Path("copy" + path.suffix).write_bytes(path.read_bytes())
    report = distavg.average([path, "copy" + path.suffix], weights=[1, 2], no_normalize=True)
    output = report.outputs[0]
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []

    def blank(name):
        if name.endswith("AttributeDict"):
            return dict, name
        methods = {"__init__": lambda *_: None, "__setstate__": lambda *_: None}
        return type("Blank", (), methods), name

    with torch.serialization.safe_globals([blank(name) for name in names]):
        before, after = (load(each, map_location="cpu") for each in (str(path), output.path))
    section = output.entries[0].entry
    before, after = (each.get(section, each) for each in (before, after))
    assert list(before) == list(after)
    assert_is_average(after, [before, before], [1, 2])
