"""The running sums: add new checkpoints to them, and make the outputs from them.

In each method that has a running form, a new checkpoint scales all earlier coefficients alike. So the old
sum is one more source, whose coefficient is the total of theirs.
"""

import math
import re
import secrets
from dataclasses import replace
from typing import NamedTuple

from distavg import storage
from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Catalog
from distavg.errors import InputError
from distavg.options import Options
from distavg.planning.template import Scope
from distavg.report import Report
from distavg.run import Progress, schedule, start
from distavg.selection.choices import Choice, Selection, Source
from distavg.selection.sweeps import Variant
from distavg.sinks.base import Target
from distavg.sinks.files import FileSink
from distavg.storage import File, paths
from distavg.workflows import partial_sums
from distavg.workflows.watch.state import SUM, State

Shares = dict[Candidate, float]  # Of all that are counted, oldest first.


class Added(NamedTuple):
    sums: list[str]
    sections: list[str]
    report: Report


def add(
    state: State,
    folder: str,
    new: list[Candidate],
    shares: list[Shares],
    options: Options,
    progress: Progress | None,
) -> Added:
    """Write new sums beside the old ones: one for each of the `shares`, from one read of the `new`."""
    old = [Source(file) for file in _files(state, folder)]
    numbers = {checkpoint: len(old) + number for number, checkpoint in enumerate(new)}
    newest, dtype = next(reversed(shares[0])), options["accumulate"]
    options = _with_sections(options, state) | partial_sums.WITHOUT_FORM
    if old:  # Coefficients that were rounded to float32 would scale the sum a little, at every update.
        options["accumulate"] = "float64"
    # A section may be named for its step, which must then be in the file's name too.
    stem = "-".join([*re.findall(r"\d+", paths.name(newest.file.path))[:8], secrets.token_hex(4)])
    names = [f"{SUM}{number}-{stem}" for number in range(len(shares))]
    choices = []
    for number, share in enumerate(shares):
        coefficients = {number: math.fsum(v for c, v in share.items() if c not in numbers)} if old else {}
        coefficients |= {source: share[checkpoint] for checkpoint, source in numbers.items()}
        used = {source: value for source, value in coefficients.items() if value}
        choices.append(Choice(paths.join(folder, names[number]), options, used, numbers.get(newest, number)))
    selection = Selection([*old, *(Source(checkpoint.file) for checkpoint in new)], choices)
    with start(options) as run:
        plan = run.plan_alone(selection, Scope.PART)
        targets = []
        for output in plan.outputs:
            path = str(output.choice.path)
            layout = partial_sums.lay_out(path, output.contents, dtype, {"version": 1, "sum_of": state.id})
            targets.append(Target(path, FileSink(layout, storage.draft(path, True, len(choices)))))
        job = schedule(plan, targets)
        report = run.fill(selection, job, progress)
    sections = [name for name in plan.outputs[0].contents.sections if name]
    return Added(names, sections, replace(report, notices=report.notices[len(job.summary.notices) :]))


def as_outputs(
    state: State, folder: str, variants: dict[int, Variant], reference: File
) -> tuple[Selection, Catalog]:
    """Each of these sums in the form of the newest checkpoint."""
    sums, choices = _files(state, folder), []
    for source, (path, options) in enumerate(variants.values()):
        choices.append(Choice(path, options, {source: 1.0}, reference=len(variants)))
    selection = Selection([*(Source(sums[number]) for number in variants), Source(reference)], choices)
    return selection, Catalog(_with_sections(choices[0].options, state))


def _with_sections(options: Options, state: State) -> Options:
    """In the file of a sum, each entry is a section, whatever it looks like."""
    return options | {"section": list(dict.fromkeys([*options["section"], *state.sections]))}


def _files(state: State, folder: str) -> list[File]:
    files = [storage.look(paths.join(folder, name)) for name in state.sums]
    if None in files:
        raise InputError(f"{folder} has lost its sums. To begin a new average, remove it and the output.")
    return list(filter(None, files))
