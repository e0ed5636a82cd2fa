"""Two modules of one shape, a scheduler, and a save in the middle of an epoch, which has no score."""

from pathlib import Path

import speechbrain
import torch
from saves import Save, best_two, check_average, small_net, still_there, weights_of
from speechbrain.nnet.schedulers import NewBobScheduler
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter

ACCURACY = {1: 0.41, 2: 0.83, 3: 0.52, 4: 0.77, 5: 0.64}


def recoverables():
    return {
        "embedding_model": small_net(),
        "classifier": small_net(),
        "lr_annealing": NewBobScheduler(0.05),
        "epoch_counter": EpochCounter(len(ACCURACY)),
    }


class Classifier(speechbrain.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.embedding_model(batch) + self.modules.classifier(batch)

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()

    def on_stage_end(self, stage, stage_loss, epoch):
        if stage == speechbrain.Stage.VALID:
            meta = {"loss": stage_loss, "ACC": ACCURACY[epoch]}
            self.checkpointer.save_and_keep_only(meta=meta, max_keys=["ACC"], num_to_keep=3)


def brain_for(parts, checkpointer):
    return Classifier(
        modules={name: parts[name] for name in ("embedding_model", "classifier")},
        opt_class=lambda parameters: torch.optim.Adam(parameters, 0.05),
        run_opts={"device": "cpu", "ckpt_interval_steps": 3},
        checkpointer=checkpointer,
    )


def write(run):
    saves = []
    parts = recoverables()

    class Recorder(Checkpointer):
        def save_checkpoint(self, *args, **kwargs):
            saved = super().save_checkpoint(*args, **kwargs)
            step, epoch = brain.optimizer_step, parts["epoch_counter"].current
            # Within one second, the name of a deleted checkpoint is used again.
            saves[:] = [save for save in saves if save.path != saved.path]
            saves.append(Save(saved.path, weights_of(brain.modules), step, epoch, saved.meta.get("ACC")))
            return saved

    brain = brain_for(parts, Recorder(run / "results" / "xvector" / "1986" / "save", parts))
    examples = torch.utils.data.Subset(torch.randn(32, 4), range(32))
    batches = {"batch_size": 8}
    brain.fit(
        parts["epoch_counter"], examples, examples, train_loader_kwargs=batches, valid_loader_kwargs=batches
    )
    return still_there(saves)


def load(path):
    """As training resumes: from the folder above, and with the optimizer."""
    parts = recoverables()
    brain = brain_for(parts, Checkpointer(Path(path).parent, parts))
    brain.on_fit_start()
    return brain.modules.state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "save/CKPT+average", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "save/CKPT+average", load, best_two(saves, "max"), best=2, metric="ACC")
