"""Real trainers, with the docs' callbacks or a watcher beside them, and a search over a real fine-tune."""

import copy
import json
import os
import random
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from helpers import assert_is_average, command, examples, load, write

import distavg

pytestmark = pytest.mark.filterwarnings("ignore")
Classifier = transformers.AutoModelForSequenceClassification


@pytest.fixture
def callbacks(repository):
    names = {}
    for block in examples(repository / "docs" / "watch.md", "python"):
        exec(block, names)
    return names


def copy_of(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def fine_tune(model, data, callbacks=(), after_save=lambda: None, **settings):
    """Returns the weights at each save."""
    saved = []

    class Recorder(transformers.TrainerCallback):
        def on_save(self, *_, model, **__):
            saved.append(copy_of(model))
            after_save()

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("run", lr_scheduler_type="constant", **quiet, **settings)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Recorder(), *callbacks]).train()
    return saved


def tiny_bert(width=8):
    sizes = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = Classifier.from_config(transformers.BertConfig(vocab_size=20, **sizes))
    model.bert.embeddings.requires_grad_(False)
    return model, [{"input_ids": torch.randint(20, (5,)), "labels": k % 2} for k in range(16)]


def test_the_trainer_callback(callbacks):
    settings = {"max_steps": 4, "save_steps": 1, "save_total_limit": 1, "learning_rate": 0.02}
    saved = fine_tune(*tiny_bert(), [callbacks["TrainerAverage"]()], **settings)
    assert len(saved) == 4
    assert_is_average(Classifier.from_pretrained("averaged-model").state_dict(), saved)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    "saving",
    [
        {},
        {"filename": "inner/{epoch}"},
        {"filename": "model"},
        {"every_n_train_steps": 3, "save_last": True},
        {"save_weights_only": True},
    ],
)
def test_the_lightning_callback_also_when_the_run_is_resumed(callbacks, saving):
    saved = {}

    class Recorder(lightning.pytorch.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *arguments, **settings):
            saved[checkpoint["global_step"]] = copy.deepcopy(checkpoint["state_dict"])
            super().save_checkpoint(checkpoint, *arguments, **settings)

    latest, quiet = None, {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for epochs in (6,) if "save_weights_only" in saving else (3, 6):
        checkpoints = callbacks["AveragingCheckpoint"](f"version_{epochs}", **saving)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, callbacks=checkpoints, plugins=Recorder(), **quiet
        )
        trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(4, 2), 2), ckpt_path=latest)
        latest = checkpoints.best_model_path
    assert len(saved) >= 4
    assert_is_average(Regression.load_from_checkpoint("averaged.ckpt").state_dict(), list(saved.values()))


@pytest.mark.slow
def test_a_watcher_that_is_killed_50_times_beside_a_trainer_that_keeps_two():
    launch = [sys.executable, "-m", "distavg", "watch", "run", "-o", "out", "--interval", "0.01"]
    statuses, chance = [], random.Random(0)

    def kill_again_and_again():
        for _ in range(50):
            with subprocess.Popen(launch, stdout=subprocess.DEVNULL) as watcher:
                time.sleep(chance.uniform(0.1, 0.8))
                watcher.kill()
            statuses.append(watcher.returncode)

    def hold_back():
        """The next save deletes the older of the two, so that must be counted by then."""
        older = min(int(name.rpartition("-")[2]) for name in os.listdir("run"))
        while len(os.listdir("run")) > 1 and counted() < older:
            time.sleep(0.02) if killer.is_alive() else distavg.update("run", "out")

    def counted():
        return (
            len(json.loads(Path("out.state/state.json").read_text())["counted"])
            if Path("out").exists()
            else 0
        )

    (killer := threading.Thread(target=kill_again_and_again)).start()
    settings = {"max_steps": 70, "save_steps": 1, "save_total_limit": 2, "learning_rate": 0.002}
    saved = fine_tune(*tiny_bert(512), after_save=hold_back, **settings)
    killer.join()
    assert statuses == [-9] * 50
    distavg.update("run", "out")
    found = Classifier.from_pretrained("out").state_dict()
    assert_is_average(found, saved)
    for name, value in found.items():
        assert ".embeddings." not in name or torch.equal(value, saved[0][name])


EVALUATE = """
import sys, torch, transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
print(model(**torch.load("validation.pt")).loss.item())
"""


@pytest.mark.slow
def test_one_command_finds_a_winner_for_a_fine_tune_of_a_pretrained_model():
    name, chance = "sentence-transformers/all-MiniLM-L6-v2", random.Random(0)
    words = [
        ["dog", "horse", "owl", "trout", "ant", "seal"],
        ["bread", "soup", "plum", "rice", "cake", "tea"],
    ]
    labels = [chance.randrange(2) for _ in range(400)]
    texts = [
        " ".join(chance.choice(words[label ^ (chance.random() < 0.3)]) for _ in range(3)) for label in labels
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    data = {**tokens, "labels": torch.tensor(labels)}
    torch.save({key: value[:200] for key, value in data.items()}, "validation.pt")
    rows = [{key: value[row] for key, value in data.items()} for row in range(200, 400)]
    settings = {"max_steps": 80, "save_steps": 10, "save_only_model": True, "learning_rate": 2e-4}
    fine_tune(Classifier.from_pretrained(name), rows, **settings)
    evaluate = shlex.join([sys.executable, write("eval.py", EVALUATE)])
    print(command("search", "run", "--eval", evaluate + " {}", "--goal=min", "-o", "best", check=True).stderr)
    best, newest = (
        Classifier.from_pretrained(path)(**load("validation.pt")).loss.item()
        for path in ("best", "run/checkpoint-80")
    )
    assert best <= newest
    assert distavg.inspect("best").record["score"] == pytest.approx(best)
