"""The final file is a twin of the last numbered one. The log imitates detectron2's, which is not on PyPI."""

import json

import torch
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer
from saves import Save, best_two, check_average, small_net, still_there, train_step, weights_of

AP = {6: 12.5, 13: 38.25, 20: 24.5, 27: 31.75, 34: 41.5}
MAX_ITER = 35


def write(run):
    folder = run / "output"
    folder.mkdir(parents=True)
    model = small_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    checkpointer = Checkpointer(model, str(folder), optimizer=optimizer)
    periodic = PeriodicCheckpointer(checkpointer, 7, MAX_ITER, max_to_keep=4, file_prefix="mask_rcnn")
    saves, rows = [], []
    for step in range(MAX_ITER):
        train_step(model, optimizer)
        periodic.step(step)
        if step % 5 == 4:
            rows.append({"iteration": step, "total_loss": 1 / step})
        if step in AP:
            saves.append(Save(folder / f"mask_rcnn_{step:07}.pth", weights_of(model), step, score=AP[step]))
            logged_at = MAX_ITER if step == MAX_ITER - 1 else step
            rows.append({"iteration": logged_at, "bbox/AP": 50.0 - step, "segm/AP": AP[step]})
    (folder / "metrics.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    saves[-1].twins.append(folder / "mask_rcnn_final.pth")
    return still_there(saves)


def load(path):
    model = small_net()
    Checkpointer(model).load(path)
    return model.state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth", load, best_two(saves, "max"), best=2, metric="segm/AP")
