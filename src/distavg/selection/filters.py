"""Narrow the checkpoints down: by the bounds, then `--every`, `--last` and `--best`."""

import operator
from collections.abc import Callable
from typing import Literal

from distavg.discovery.alike import grouped
from distavg.discovery.candidates import Candidate
from distavg.errors import Advice, InputError, NoInputsError, counted
from distavg.options import Options, values
from distavg.selection import order, ranking

Notify = Callable[[str], None]
End = Literal["min", "max"]
Unit = Literal["step", "epoch"]


def narrow(candidates: list[Candidate], options: Options, notify: Notify) -> list[Candidate]:
    """The candidates come oldest first, and so does the result."""
    candidates = within_bounds(candidates, options)
    moments = [[candidate] for candidate in candidates]
    if options["method"] == "posthoc-ema":  # The snapshots of one step count as one.
        moments = list(grouped(candidates, lambda candidate: candidate.info.step).values())
    for name in ("every", "last"):
        if options[name]:
            order.require_known([moment[0] for moment in moments], options, f"--{name}")
    if every := options["every"]:
        moments = moments[(len(moments) - 1) % every :: every]  # Counted back from the newest.
    for count in map(int, values(options, "last")):
        _check_enough(len(moments), count, "--last", options, notify)
        moments = moments[-count:]
    candidates = [candidate for moment in moments for candidate in moment]
    for count in map(int, values(options, "best")):
        ranked = ranking.best_first(candidates, options, notify)
        _check_enough(len(ranked), count, "--best", options, notify)
        best = set(ranked[:count])
        candidates = [candidate for candidate in candidates if candidate in best]
    return candidates


def within_bounds(candidates: list[Candidate], options: Options) -> list[Candidate]:
    candidates = _within(candidates, "min", "step", options["min_step"])
    candidates = _within(candidates, "max", "step", options["max_step"])
    candidates = _within(candidates, "min", "epoch", options["min_epoch"])
    return _within(candidates, "max", "epoch", options["max_epoch"])


def _within(candidates: list[Candidate], end: End, unit: Unit, bound: int | None) -> list[Candidate]:
    """One that cannot be read has no position. It is kept, unless the bound is reached before it."""
    if bound is None:
        return candidates
    positions = {candidate: getattr(candidate.info, unit) for candidate in candidates}
    is_inside = operator.le if end == "max" else operator.ge
    towards_the_bound = candidates if end == "max" else reversed(candidates)
    kept, has_reached_bound = set(), False
    for candidate in towards_the_bound:
        position = positions[candidate]
        if position is not None:
            if is_inside(position, bound):
                kept.add(candidate)
            if is_inside(bound, position):
                has_reached_bound = True
        elif not candidate.problem:
            raise InputError(
                f"--{end}-{unit} needs the {unit} of {candidate.file.path}, and nothing gives it."
            )
        elif not has_reached_bound:
            kept.add(candidate)
    if not kept:
        known = [position or 0 for position in positions.values()]
        raise NoInputsError(
            f"--{end}-{unit} {bound} leaves no checkpoint: the {unit}s go from {min(known)} to {max(known)}."
        )
    return [candidate for candidate in candidates if candidate in kept]


def _check_enough(found: int, wanted: int, option: str, options: Options, notify: Notify) -> None:
    if found >= wanted:
        return
    shortage = f"{option} {wanted} found only {counted(found, 'checkpoint')} to choose from."
    if not found:
        raise NoInputsError(shortage)
    if not options["allow_fewer"]:
        fewer = Advice.use(allow_fewer=True)
        raise NoInputsError(f"{shortage} Pass {fewer} to average those.", advice=[fewer])
    notify(shortage)
