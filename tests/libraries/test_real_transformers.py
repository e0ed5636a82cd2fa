"""A Trainer that evaluates more often than it saves, and leaves the final model in the run's root."""

import torch
import transformers
from saves import Save, best_two, check_average, still_there, weights_of

F1 = {2: 0.2, 4: 0.5, 6: 0.95, 8: 0.9, 10: 0.3, 12: 0.6, 14: 0.99, 16: 0.8, 18: 0.4}


def write(run):
    saves = []

    class Recorder(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            step = state.global_step
            saves.append(Save(run / f"checkpoint-{step}", weights_of(model), step, score=F1[step]))

    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    arguments = transformers.TrainingArguments(
        run,
        use_cpu=True,
        report_to="none",
        max_steps=18,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        logging_steps=3,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=4,
        save_total_limit=4,
        metric_for_best_model="f1",
    )
    examples = [{"input_ids": torch.randint(20, (5,)), "labels": k % 2} for k in range(20)]
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        arguments,
        train_dataset=examples,
        eval_dataset=examples[:4],
        compute_metrics=lambda _: {"f1": F1[trainer.state.global_step]},
        callbacks=[Recorder()],
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return still_there(saves)


def load(path):
    return transformers.AutoModelForSequenceClassification.from_pretrained(path).state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out", load, best_two(saves, "max"), best=2, metric="f1")
