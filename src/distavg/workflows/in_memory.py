"""Averages that end in memory: as a dict, or in a live module."""

import warnings
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from distavg.errors import DistavgError, Notice, UsageError
from distavg.options import SWEEPS, Inputs, ModelOptions, Options, PathLike, resolve, values
from distavg.planning.template import Scope
from distavg.report import NO_OPTIMIZER
from distavg.run import schedule, start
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
    warn(fill_module(model, inputs, cast(Options, {**options, "only": only})))
    return model


def fill_module(model: torch.nn.Module, inputs: Inputs, options: Options) -> list[str]:
    """Returns the notices."""
    with start(_for_memory(options)) as run:
        plan = run.plan_alone(run.find_and_select(inputs, None), Scope.MAIN_SECTION)
        sink = ModuleSink(plan.outputs[0].contents, model)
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


def read_weights(inputs: Inputs, only: str | None = None) -> tuple[dict[str, Any], list[str]]:
    """The mean of one section, by default the main one, for the plain model. And the notices."""
    return _to_memory(inputs, {"only": only}, Scope.MAIN_SECTION)


def _to_memory(inputs: Inputs, options: Options, scope: Scope = Scope.MEMORY) -> tuple[Any, list[str]]:
    with start(_for_memory(options)) as run:
        plan = run.plan_alone(run.find_and_select(inputs, None), scope)
        sink = CheckpointSink(plan.outputs[0].contents)
        report = run.fill(plan.selection, schedule(plan, [Target("memory", sink)]))
    return sink.value, report.notices


def _for_memory(given: Options) -> Options:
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
