"""Sharded trainers, on 2 and 3 ranks, resume from the average. Their shards are joined into whole weights."""

import functools
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from helpers import assert_is_sum, load, write
from rank_processes import RankProcesses
from trainers import STEPS

import distavg


@dataclass
class Layout:
    trainer: str  # A module in trainers/.
    folder: str  # The name of a step's folder.
    options: dict = field(default_factory=dict)
    tracker: dict = field(default_factory=dict)  # The file beside the last step's folder, and its text.
    ranks: tuple = (2, 3)
    joins: bool = True


LATEST = {"latest": f"global_step{STEPS[-1]}"}
ITERATION = {"latest_checkpointed_iteration.txt": str(STEPS[-1])}
DISTRIBUTED_OPTIMIZER = {"layout": "torch_dist", "optimizer_sharding": "dp_reshardable"}
LAYOUTS = {
    "zero1": Layout("deepspeed_engine", "global_step{}", {"stage": 1}, LATEST, ranks=(3,)),
    "zero2": Layout("deepspeed_engine", "global_step{}", {"stage": 2}, LATEST),
    "zero3": Layout("deepspeed_engine", "global_step{}", {"stage": 3}, LATEST),
    "zero3-subgroups": Layout(
        "deepspeed_engine", "global_step{}", {"stage": 3, "sub_group_size": 20}, LATEST
    ),
    "trainer-zero2": Layout("transformers_trainer", "checkpoint-{}", {"stage": 2}),
    "trainer-zero3": Layout("transformers_trainer", "checkpoint-{}", {"stage": 3}),
    "trainer-fsdp": Layout("transformers_trainer", "checkpoint-{}"),
    "verl": Layout("verl_fsdp", "global_step_{}", tracker=ITERATION),
    "pipeline": Layout("deepspeed_pipeline", "global_step{}", tracker=LATEST, ranks=(2,), joins=False),
    "lightning": Layout("lightning_trainer", "epoch=0-step={}.ckpt"),
    "lightning-zero2": Layout("lightning_trainer", "epoch=0-step={}.ckpt", {"stage": 2}, ranks=(2,)),
    "lightning-zero3": Layout("lightning_trainer", "epoch=0-step={}.ckpt", {"stage": 3}, ranks=(3,)),
    "megatron-dist": Layout("megatron_core", "iter_{:07}", {"layout": "torch_dist"}, ITERATION),
    "megatron-distopt": Layout("megatron_core", "iter_{:07}", DISTRIBUTED_OPTIMIZER, ITERATION),
    "megatron-ranks": Layout("megatron_core", "iter_{:07}", {"layout": "torch"}, ITERATION, joins=False),
}
RUNS = [(name, count) for name, layout in LAYOUTS.items() for count in layout.ranks]
TIES = {"head.weight": "embed.weight", "lm_head.weight": "model.embed_tokens.weight"}


@dataclass
class Run:
    layout: Layout
    ranks: RankProcesses
    folder: Path

    def checkpoint(self, step):
        return self.folder / "run" / self.layout.folder.format(step)

    def truth(self, step):
        return load(self.folder / "truth" / f"{step}.safetensors")

    def resume(self, checkpoint):
        """The weights after one step at learning rate 0, from a run of only this checkpoint."""
        run, result = Path("resumed").absolute(), Path("resumed.safetensors").absolute()
        shutil.copytree(checkpoint, run / self.checkpoint(STEPS[-1]).name)
        for name, text in self.layout.tracker.items():
            write(run / name, text)
        self.ranks.call(self.layout.trainer, "resume", run, result, **self.layout.options)
        return load(result)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each run is written once. Megatron patches torch, and a pipeline changes DeepSpeed's global groups."""
    apart, ranks = ("megatron_core", "deepspeed_pipeline"), {}

    @functools.cache
    def train(name, count):
        layout, folder = LAYOUTS[name], tmp_path_factory.mktemp(name)
        key = count, layout.trainer if layout.trainer in apart else ""
        if key not in ranks:
            ranks[key] = RankProcesses(count)
        run = Run(layout, ranks[key], folder)
        run.ranks.call(layout.trainer, "write", folder / "run", folder / "truth", **layout.options)
        return run

    yield train
    for processes in ranks.values():
        processes.stop()


def assert_is_mean(found, truths):
    """A bfloat16 result may come from bfloat16 copies of the masters, and so be rounded twice."""
    assert found.keys() == truths[0].keys()
    for name, tensor in found.items():
        terms = [truth[name] for truth in truths]
        if torch.bfloat16 in {tensor.dtype, *(term.dtype for term in terms)}:
            stacked = torch.stack([term.double() for term in terms])
            bound = 1.01 * torch.finfo(torch.bfloat16).eps * stacked.abs().mean(0)
            assert tensor.shape == terms[0].shape, name
            assert ((tensor - stacked.mean(0)).abs() <= bound).all(), name
        else:
            assert_is_sum(tensor, terms)


def joined(inputs):
    """With both names of a tied weight, of which a safetensors file may hold either."""
    distavg.average(inputs, "joined.safetensors")
    weights = load("joined.safetensors")
    for names in TIES.items():
        for prefix in ("", "net."):
            tied = [prefix + name for name in names]
            for stored in weights.keys() & tied:
                weights = dict.fromkeys(tied, weights[stored]) | weights
    return weights


@pytest.mark.parametrize(("name", "count"), RUNS)
def test_a_run_resumes_from_its_own_checkpoint(trained, name, count):
    """The control, without distavg."""
    run = trained(name, count)
    torch.testing.assert_close(run.resume(run.checkpoint(STEPS[-1])), run.truth(STEPS[-1]), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "count"), RUNS)
def test_training_resumes_from_the_average(trained, name, count):
    run = trained(name, count)
    output = run.checkpoint(STEPS[-1]).name
    distavg.average(run.folder / "run", output, keep_optimizer=True)
    assert_is_mean(run.resume(output), [run.truth(step) for step in STEPS])


def test_a_pipeline_loads_the_average_without_an_optimizer(trained):
    run = trained("pipeline", 2)
    distavg.average(run.folder / "run", "out")
    assert_is_mean(run.resume("out"), [run.truth(step) for step in STEPS])


@pytest.mark.parametrize(("name", "count"), [run for run in RUNS if LAYOUTS[run[0]].joins])
def test_the_joined_shards_are_the_mean(trained, name, count):
    run = trained(name, count)
    assert_is_mean(joined(run.folder / "run"), [run.truth(step) for step in STEPS])


@pytest.mark.parametrize(
    ("on_two", "on_three"),
    [(name, name) for name, layout in LAYOUTS.items() if layout.joins and len(layout.ranks) > 1]
    + [("trainer-zero3", "verl")],
)
def test_checkpoints_of_different_world_sizes_are_joined(trained, on_two, on_three):
    runs = [trained(on_two, 2), trained(on_three, 3), trained(on_two, 2)]
    saves = list(zip(runs, STEPS, strict=True))
    found = joined([run.checkpoint(step) for run, step in saves])
    assert_is_mean(found, [run.truth(step) for run, step in saves])
