"""transformers' Trainer: on DeepSpeed at a ZeRO stage, or else on accelerate's FSDP2."""

import os
from unittest import mock

import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from trainers import STEPS, assert_state_was_restored, deepspeed_engine, record, seed, stop_learning, tokens
from trainers.models import llama


def whole_weights(model, stage):
    return deepspeed_engine.whole_weights(model) if stage else model.state_dict()


def init_with_fsdp(state, *arguments, fsdp_plugin=None, real=AcceleratorState.__init__, **options):
    """accelerate ignores the plugin on a CPU, and trains with DDP."""
    real(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


def train(run, callback, stage, resuming):
    if stage:
        sharding = {"deepspeed": deepspeed_engine.config(stage), "bf16": True}
    else:
        sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    # Settings are kept in the environment and in globals, where the next run would find them.
    with mock.patch.dict(os.environ), mock.patch.object(AcceleratorState, "__init__", init_with_fsdp):
        arguments = transformers.TrainingArguments(
            str(run),
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            max_steps=STEPS[-1] + resuming,
            learning_rate=0.05,
            lr_scheduler_type="constant",
            weight_decay=0.1,
            per_device_train_batch_size=2,
            save_strategy="no" if resuming else "steps",
            save_steps=STEPS[0],
            **sharding,
        )
        seed(resuming)
        examples = [{"input_ids": row, "labels": row} for _ in range(30) for row in tokens()]
        trainer = transformers.Trainer(llama(), arguments, train_dataset=examples, callbacks=[callback])
        assert trainer.is_deepspeed_enabled if stage else trainer.is_fsdp_enabled
        trainer.train(resume_from_checkpoint=resuming)
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    return trainer


def write(run, truth, stage=None):
    class Recorder(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            record(whole_weights(model, stage), truth / f"{state.global_step}.safetensors")

    train(run, Recorder(), stage, resuming=False)


def resume(run, result, stage=None):
    class Stopper(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            stop_learning(optimizer)

    trainer = train(run, Stopper(), stage, resuming=True)
    assert_state_was_restored(trainer.optimizer)
    record(whole_weights(trainer.model, stage), result)
