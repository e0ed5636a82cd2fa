"""Bare state dicts, so the step and the score are in the names alone."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, global_step_from_engine
from saves import Save, best_two, check_average, small_net, still_there, train_step, weights_of

ACCURACY = {35: 0.4125, 70: 0.9375, 105: 0.8625, 140: 0.25, 175: 0.7, 210: 0.6125}


def write(run):
    saves = []
    model = small_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trainer = Engine(lambda *_: train_step(model, optimizer))
    handler = Checkpoint(
        {"resnet18": model},
        str(run / "models"),
        filename_prefix="best",
        n_saved=4,
        score_name="accuracy",
        score_function=lambda engine: ACCURACY[engine.state.iteration],
        global_step_transform=global_step_from_engine(trainer, Events.ITERATION_COMPLETED),
    )

    @trainer.on(Events.ITERATION_COMPLETED(every=35))
    def save():
        handler(trainer)
        step = trainer.state.iteration
        path = run / "models" / f"best_resnet18_{step}_accuracy={ACCURACY[step]:.4f}.pt"
        saves.append(Save(path, weights_of(model), step, score=ACCURACY[step]))

    trainer.run(range(105), max_epochs=2)
    return still_there(saves)


def load(path):
    model = small_net()
    Checkpoint.load_objects({"resnet18": model}, path)
    return model.state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pt", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pt", load, best_two(saves, "max"), best=2, metric="accuracy")
