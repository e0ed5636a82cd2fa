"""A history ranked by loss, with a recovery file. The last epoch is too poor to get a numbered file."""

from argparse import Namespace

import torch
from saves import Save, best_two, check_average, small_net, still_there, train_step, weights_of
from timm.models import load_checkpoint
from timm.utils import CheckpointSaver, update_summary

LOSS = [2.31, 0.84, 1.42, 0.67, 1.15, 1.58, 1.73]


def write(run):
    folder = run / "output" / "train" / "20250314-091500-small_net-224"
    folder.mkdir(parents=True)
    model = small_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    saver = CheckpointSaver(
        model,
        optimizer,
        args=Namespace(model="small_net", eval_metric="loss"),
        checkpoint_dir=str(folder),
        recovery_dir=str(folder),
        decreasing=True,
        max_history=4,
    )
    saves = []
    for epoch, loss in enumerate(LOSS):
        train_step(model, optimizer)
        saver.save_recovery(epoch, batch_idx=0)
        train_step(model, optimizer)
        evaluation = {"loss": loss, "top1": 10.0 * epoch}
        update_summary(epoch, {"loss": 1 / (epoch + 1)}, evaluation, folder / "summary.csv", lr=0.05)
        saver.save_checkpoint(epoch, loss)
        saves.append(Save(folder / f"checkpoint-{epoch}.pth.tar", weights_of(model), epoch=epoch, score=loss))
    saves[saver.best_epoch].twins.append(folder / "model_best.pth.tar")
    saves[-1].path = folder / "last.pth.tar"
    return still_there(saves)


def load(path):
    model = small_net()
    load_checkpoint(model, path)
    return model.state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth.tar", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth.tar", load, best_two(saves, "min"), best=2, metric="loss")
