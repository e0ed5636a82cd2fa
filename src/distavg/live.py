"""Averages that end in memory: as a dict, or in a live module."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch

from distavg.api import execute, make_job
from distavg.engine.memory import CheckpointSink, MemorySink, ModuleSink
from distavg.engine.run import Job
from distavg.errors import DistavgError, UsageError
from distavg.formats.script import Contents
from distavg.options import SWEEPS, Inputs, ModelOptions, Options, PathLike, resolve, values
from distavg.planning.targets import Target, to_files

if TYPE_CHECKING:
    from typing_extensions import Unpack

Module = TypeVar("Module", bound=torch.nn.Module)


def average_checkpoints(
    checkpoint_paths: Inputs, output_path: PathLike | None = None, **options: "Unpack[Options]"
) -> Any:
    """Return the averaged checkpoint, with the reference's structure, and save it if a path is given."""
    job = _single_job(checkpoint_paths, options)
    if not output_path:
        return to_memory(job)
    saved = []

    def destination(contents: Contents, *rest: Any) -> Target:
        target = to_files(contents, *rest)
        if target.has_envelope:
            CheckpointSink(contents)  # What cannot be returned is refused before anything is saved.
        saved.append(target.path)
        return target

    execute(make_job(checkpoint_paths, output_path, job.options)._replace(destination=destination))
    # Reading it back costs one more input, and the caller gets exactly what was saved.
    sections = [] if job.options["only"] else job.options["section"]
    return to_memory(_single_job(saved, {"keep_optimizer": True, "section": sections}))


def load_average(
    model: Module, inputs: Inputs, *, only: str | None = None, **options: "Unpack[ModelOptions]"
) -> Module:
    """Average one section, by default the main one, straight into `model`'s own tensors."""
    sinks: list[MemorySink] = []

    def destination(contents: Contents, *_: Any) -> Target:
        sinks.append(ModuleSink(contents, model))
        return Target("the model", sinks[0])

    try:
        execute(
            _single_job(inputs, {**options, "only": only})._replace(destination=destination, main_only=True)
        )
    except DistavgError as error:
        if sinks and sinks[0].has_written:
            raise type(error)(
                f"{error} The model is partly overwritten: load other weights before you use it."
            ) from None
        raise
    return model


def to_memory(job: Job) -> Any:
    sinks: list[CheckpointSink] = []

    def destination(contents: Contents, *_: Any) -> Target:
        sinks.append(CheckpointSink(contents))
        return Target("memory", sinks[0])

    execute(job._replace(destination=destination))
    return sinks[0].value


def read_weights(inputs: Inputs, only: str | None = None) -> dict[str, Any]:
    """The mean of one section, by default the main one, as a state dict for the plain model."""
    state: dict[str, Any] = to_memory(_single_job(inputs, {"only": only})._replace(main_only=True))
    return state


def _single_job(inputs: Inputs, given: Options) -> Job:
    options = resolve(given)
    if any(len(values(options, name)) > 1 for name in SWEEPS):
        raise UsageError(
            "A sweep has several results. Use distavg.average for it, or call this once for each."
        )
    return make_job(inputs, None, options)
