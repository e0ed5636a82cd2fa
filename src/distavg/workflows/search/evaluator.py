"""Hand a candidate to the user's evaluation as a path, and write the winner."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distavg.planning.output_plan import RunPlan
from distavg.report import Report
from distavg.run import Run, schedule, start
from distavg.selection.choices import Selection
from distavg.sinks import targets
from distavg.sinks.base import Action, Target
from distavg.storage import paths
from distavg.workflows.search.candidates import Averages
from distavg.workflows.search.ranking import as_score

_CANDIDATE = ".candidate-"  # Hidden, so that it is never taken for a checkpoint.


class Evaluator:
    """Each candidate is written as the output would be, under its name, and lies in `scratch` till scored."""

    def __init__(
        self, evaluate: Callable[[Any], float], averages: Averages, output: str | None, scratch: str | None
    ) -> None:
        self._evaluate, self._averages, self._output, self._scratch = evaluate, averages, output, scratch
        self._checked_place = output is None

    def check(self, selection: Selection) -> None:
        """Refuse now what would be refused after hours."""
        self._plan(Run.for_headers(self._averages.options, self._averages.catalog), selection, False)

    def check_place(self, selection: Selection) -> None:
        """Likewise, an output that is in the way."""
        if self._checked_place:
            return
        run = Run.for_headers(self._averages.options, self._averages.catalog)
        (target,) = targets.file_targets(self._plan(run, selection, reads_weights=False))
        if target.action is not Action.WRITE:
            raise targets.in_the_way(target.path, "is not this search's winner")
        self._checked_place = True

    def score(self, selection: Selection) -> float:
        folder = os.path.abspath(tempfile.mkdtemp(prefix=_CANDIDATE, dir=self._scratch))
        try:
            return as_score(self._evaluate(self._write_candidate(selection, folder)))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def on_winner(self) -> None:
        """The candidate that was scored last is the best so far."""

    def finish(self, selection: Selection, record: dict[str, Any]) -> Report | None:
        """Write the winner, whose record gains these fields."""
        if self._output is None:
            return None
        with start(self._averages.options, catalog=self._averages.catalog) as run:
            plan = self._plan(run, selection)
            plan = plan.with_records([plan.outputs[0].record | record])
            return run.fill(plan.selection, schedule(plan, [self._target(plan)]))

    def _target(self, plan: RunPlan) -> Target:
        return targets.file_targets(plan)[0]

    def _write_candidate(self, selection: Selection, folder: str) -> str:
        with start(self._averages.options, catalog=self._averages.catalog) as run:
            plan = self._plan(run, selection)
            (output,) = plan.outputs
            path = os.path.join(folder, paths.name(targets.path_of(output)))
            target = targets.lay_out(replace(output, choice=replace(output.choice, path=path)))
            run.fill(plan.selection, schedule(plan, [target]))
        return path

    def _plan(self, run: Run, selection: Selection, reads_weights: bool = True) -> RunPlan:
        at_output = replace(selection, choices=[replace(selection.choices[0], path=self._output)])
        return run.plan_alone(at_output, reads_weights=reads_weights)


def remove_candidates(scratch: str) -> None:
    """Those that a killed search has left."""
    for name in os.listdir(scratch):
        if name.startswith(_CANDIDATE):
            shutil.rmtree(os.path.join(scratch, name), ignore_errors=True)
