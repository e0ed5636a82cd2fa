"""Hand a candidate to the user's evaluation in a live module, and keep what calibration changes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from distavg.errors import MismatchError, listing
from distavg.formats import inert
from distavg.options import resolve
from distavg.planning.output_plan import RunPlan
from distavg.planning.template import Scope
from distavg.report import Report
from distavg.run import start
from distavg.selection.choices import Selection
from distavg.sinks.base import Target
from distavg.sinks.module import ModuleSink
from distavg.sinks.replacing import ReplacingSink
from distavg.workflows import in_memory
from distavg.workflows.search.candidates import Averages
from distavg.workflows.search.evaluator import Evaluator
from distavg.workflows.search.ranking import as_score

Changes = dict[str, torch.Tensor]  # By the full name in the checkpoint.


class _Loaded(NamedTuple):
    tensor: torch.Tensor  # The model's own.
    dtype: torch.dtype  # In the output.


class ModelEvaluator(Evaluator):
    """Nothing is written but the winner, which the model holds in the end."""

    def __init__(
        self,
        evaluate: Callable[[Any], float],
        averages: Averages,
        output: str | None,
        model: torch.nn.Module,
        calibrate: Callable[[Any], object] | None,
    ) -> None:
        super().__init__(evaluate, averages, output, None)
        self._model, self._calibrate = model, calibrate
        # Calibration may be random, so the winner keeps the very changes that it was scored with.
        self._latest: tuple[Selection, Changes] | None = None
        self._best: tuple[Selection, Changes] | None = None

    def score(self, selection: Selection) -> float:
        self._latest = selection, self._calibrated(self._load(selection))
        return as_score(self._evaluate(self._model))

    def on_winner(self) -> None:
        self._best = self._latest

    def finish(self, selection: Selection, record: dict[str, Any]) -> Report | None:
        loaded = self._load(selection)
        if self._best and self._best[0] is selection:
            with torch.inference_mode():
                for name, value in self._best[1].items():
                    loaded[name].tensor.copy_(value)
        else:  # Its score is from an earlier search.
            self._best = selection, self._calibrated(loaded)
        report = super().finish(selection, record)
        if self._calibrate and self._output and report and report.outputs[0].already_done:
            in_memory.load_into(self._model, self._output, resolve({}))  # With the earlier calibration.
        return report

    def _target(self, plan: RunPlan) -> Target:
        assert self._best
        target, changes, template = super()._target(plan), self._best[1], plan.outputs[0].template
        names = {slot: template.plan_of(slot).name for slot in target.sink.slots}
        _refuse_unsaved(list(changes.keys() - names.values()))
        values = {slot: changes[name] for slot, name in names.items() if name in changes}
        return replace(target, sink=ReplacingSink(target.sink, values)) if values else target

    def _load(self, selection: Selection) -> dict[str, _Loaded]:
        """Returns what was loaded, by the full names in the checkpoint."""
        choice = replace(selection.choices[0], options=selection.choices[0].options | {"like": None})
        with start(self._averages.options, catalog=self._averages.catalog) as run:
            plan = run.plan_alone(replace(selection, choices=[choice], like=None), Scope.MAIN_SECTION)
            template = plan.outputs[0].template
            sink = ModuleSink(template.contents, self._model, rounds_as_saved=True)
            in_memory.fill_module(run, plan, sink)
        loaded = {}
        for name, value in sink.match.saved.items():
            if (saved := inert.as_tensor(value)) and torch.is_tensor(live := sink.match.state.live[name]):
                slot = template.contents.slot(saved)
                loaded[template.plan_of(slot).name] = _Loaded(live, getattr(torch, slot.dtype))
        return loaded

    def _calibrated(self, loaded: dict[str, _Loaded]) -> Changes:
        """Checksums show the changes, since a copy of the model might not fit."""
        if self._calibrate is None:
            return {}
        full_names = {id(tensor): name for name, (tensor, _) in loaded.items()}
        before = _tensors(self._model)
        saved_as = {
            name: full_names[id(tensor)] for name, tensor in before.items() if id(tensor) in full_names
        }
        shapes = {name: before[name].shape for name in saved_as}
        checksums = {name: _checksum(tensor) for name, tensor in before.items()}
        self._calibrate(self._model)
        after = _tensors(self._model)
        changed = [name for name, tensor in after.items() if _checksum(tensor) != checksums.get(name)]
        _refuse_unsaved([name for name in changed if after[name].shape != shapes.get(name)])
        changes = {}
        for name in changed:
            changes[saved_as[name]] = after[name].detach().to("cpu", loaded[saved_as[name]].dtype, copy=True)
            with torch.inference_mode():  # Rounded, as it will be in the output.
                after[name].copy_(changes[saved_as[name]])
        return changes


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def _checksum(tensor: torch.Tensor) -> int:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return crc32(data.numpy().data)


def _refuse_unsaved(names: list[str]) -> None:
    if names:
        raise MismatchError(
            f"calibrate has changed {listing(names)}, for which the checkpoints have no place of that shape. "
            "So the output would not be the model that was scored. Leave those as they are."
        )
