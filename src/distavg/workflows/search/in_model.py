"""Hand a candidate to the user's evaluation in a live module, and keep what calibration changes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from distavg.errors import MismatchError, listing
from distavg.formats import inert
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

Changes = dict[str, torch.Tensor]  # By the full name in the checkpoint.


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
        return float(self._evaluate(self._model))

    def on_winner(self) -> None:
        self._best = self._latest

    def finish(self, selection: Selection, record: dict[str, Any]) -> Report | None:
        loaded = self._load(selection)
        if self._best and self._best[0] is selection:
            with torch.inference_mode():
                for name, value in self._best[1].items():
                    loaded[name].copy_(value)
        else:  # Its score is from an earlier search.
            self._best = selection, self._calibrated(loaded)
        return super().finish(selection, record)

    def _target(self, plan: RunPlan) -> Target:
        assert self._best
        target, changes, template = super()._target(plan), self._best[1], plan.outputs[0].template
        names = {slot: template.plan_of(slot).name for slot in target.sink.slots}
        _refuse_unsaved(list(changes.keys() - names.values()))
        values = {slot: changes[name] for slot, name in names.items() if name in changes}
        return replace(target, sink=ReplacingSink(target.sink, values)) if values else target

    def _load(self, selection: Selection) -> dict[str, torch.Tensor]:
        """Returns the model's tensors that were loaded, by their full names in the checkpoint."""
        choice = replace(selection.choices[0], options=selection.choices[0].options | {"like": None})
        with start(self._averages.options, catalog=self._averages.catalog) as run:
            plan = run.plan_alone(replace(selection, choices=[choice], like=None), Scope.MAIN_SECTION)
            template = plan.outputs[0].template
            sink = ModuleSink(template.contents, self._model, rounds_as_saved=True)
            in_memory.fill_module(run, plan, sink)
        tensors = {name: inert.as_tensor(value) for name, value in sink.match.saved.items()}
        return {
            template.plan_of(template.contents.slot(tensor)).name: sink.match.state.live[name]
            for name, tensor in tensors.items()
            if tensor and torch.is_tensor(sink.match.state.live[name])
        }

    def _calibrated(self, loaded: dict[str, torch.Tensor]) -> Changes:
        """Checksums show the changes, since a copy of the model might not fit."""
        if self._calibrate is None:
            return {}
        saved_as = {id(tensor): name for name, tensor in loaded.items()}
        before = {name: (tensor, _checksum(tensor)) for name, tensor in _tensors(self._model).items()}
        self._calibrate(self._model)
        changes, unsaved = {}, []
        for name, tensor in _tensors(self._model).items():
            earlier, checksum = before.get(name, (None, None))  # A layer may have got a new tensor.
            if id(earlier) in saved_as:
                loaded[saved_as[id(earlier)]] = tensor
            if (found := _checksum(tensor)) == checksum:
                continue
            if id(earlier) in saved_as and checksum and found[0] == checksum[0]:
                changes[saved_as[id(earlier)]] = tensor.detach().to("cpu", copy=True)
            else:
                unsaved.append(name)
        _refuse_unsaved(unsaved)
        return changes


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def _checksum(tensor: torch.Tensor) -> tuple[torch.Size, int]:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return tensor.shape, crc32(data.numpy().data)


def _refuse_unsaved(names: list[str]) -> None:
    if names:
        raise MismatchError(
            f"calibrate has changed {listing(names)}, for which the checkpoints have no place of that shape. "
            "So the output would not be the model that was scored. Leave those as they are."
        )
