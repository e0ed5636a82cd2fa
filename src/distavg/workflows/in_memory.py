"""Averages that end in memory: as a dict, or in a live module."""

import warnings
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from distavg.errors import DistavgError, Notice, UsageError
from distavg.options import SWEEPS, Inputs, ModelOptions, Options, PathLike, resolve, values
from distavg.planning.output_plan import RunPlan
from distavg.planning.template import Scope
from distavg.report import NO_OPTIMIZER
from distavg.run import Run, schedule, start
from distavg.selection.choices import Selection
from distavg.sinks.base import Target
from distavg.sinks.module import ModuleSink
from distavg.sinks.objects import check_buildable
from distavg.sinks.targets import file_targets
from distavg.sinks.tensors import CheckpointSink

if TYPE_CHECKING:
    from typing_extensions import Unpack

Module = TypeVar("Module", bound=torch.nn.Module)


def average_checkpoints(
    checkpoint_paths: Inputs, output_path: PathLike | None = None, **options: "Unpack[Options]"
) -> Any:
    """Return the averaged checkpoint, with the reference's structure, and save it if a path is given."""
    if not output_path:
        checkpoint, notices = _to_memory(checkpoint_paths, options)
        warn(notices)
        return checkpoint
    with start(_for_one_result(options)) as run:
        plan = run.plan_alone(run.find_and_select(checkpoint_paths, output_path))
        (target,) = file_targets(plan)
        if target.has_envelope:
            check_buildable(plan.outputs[0].contents)  # Before anything is saved.
        warn(run.fill(plan.selection, schedule(plan, [target])).notices)
    # Reading it back costs one more input, and the caller gets exactly what was saved.
    sections = [] if run.options["only"] else run.options["section"]
    return _to_memory([target.path], {"keep_optimizer": True, "section": sections})[0]


def load_average(
    model: Module, inputs: Inputs, *, only: str | None = None, **options: "Unpack[ModelOptions]"
) -> Module:
    """Average one section, by default the main one, straight into `model`'s own tensors."""
    warn(load_into(model, inputs, cast(Options, {**options, "only": only})))
    return model


def load_into(model: torch.nn.Module, inputs: Inputs, options: Options) -> list[str]:
    """Returns the notices."""
    with start(for_memory(options)) as run:
        plan = run.plan_alone(run.find_and_select(inputs, None), Scope.MAIN_SECTION)
        return fill_module(run, plan, ModuleSink(plan.outputs[0].contents, model))


def fill_module(run: Run, plan: RunPlan, sink: ModuleSink) -> list[str]:
    """Returns the notices."""
    try:
        return run.fill(plan.selection, schedule(plan, [Target("the model", sink)])).notices
    except DistavgError as error:
        if not sink.has_written:
            raise
        warning = "The model is partly overwritten: load other weights before you use it."
        raise error.reworded(lambda text: f"{text} {warning}") from None


def warn(notices: list[str]) -> None:
    """For a public call that returns no report. The warnings point to its caller."""
    for notice in notices:
        if notice != NO_OPTIMIZER:  # That is these calls' contract.
            warnings.warn(notice, Notice, stacklevel=3)


def _to_memory(inputs: Inputs, options: Options) -> tuple[Any, list[str]]:
    with start(for_memory(options)) as run:
        return to_objects(run, run.find_and_select(inputs, None), Scope.MEMORY)


def to_objects(run: Run, selection: Selection, scope: Scope) -> tuple[Any, list[str]]:
    """The average as `torch.load` would give it, and the notices."""
    plan = run.plan_alone(selection, scope)
    sink = CheckpointSink(plan.outputs[0].contents)
    return sink.value, run.fill(selection, schedule(plan, [Target("memory", sink)])).notices


def for_memory(given: Options) -> Options:
    if given.get("like"):
        raise UsageError("--like gives the form of a file or a folder, so it needs an output path.")
    return _for_one_result(given)


def _for_one_result(given: Options) -> Options:
    options = resolve(given)
    if any(len(values(options, name)) > 1 for name in SWEEPS):
        raise UsageError(
            "A sweep has several results. Use distavg.average for it, or call this once for each."
        )
    return options
