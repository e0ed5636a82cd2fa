"""Order the checkpoints, and narrow them down as the options say."""

import math
import re
from collections.abc import Callable

from distavg import storage
from distavg.errors import InputError, NoInputsError, UsageError, counted, listing
from distavg.options import Options, spelled, values
from distavg.planning import facts, frameworks
from distavg.planning.facts import Facts
from distavg.planning.series import Candidate

Notify = Callable[[str], None]


def _position(each: Facts, unit: str) -> int | None:
    return each.step if unit == "step" else each.epoch


def _in_training_order(candidates: list[Candidate], known: list[Facts]) -> list[Candidate] | None:
    for unit in ("step", "epoch"):
        pairs = zip(known, candidates, strict=True)
        positions = {at: candidate for each, candidate in pairs if (at := _position(each, unit)) is not None}
        if len(positions) == len(candidates):
            return [positions[at] for at in sorted(positions)]
    return None


def _mtime(candidate: Candidate) -> float:
    file = candidate.file
    inside = storage.children(file.path).values() if file.is_folder else ()
    return max((child.mtime for child in inside), default=file.mtime)


def ordered(candidates: list[Candidate], options: Options, notify: Notify) -> list[Candidate]:
    """Oldest first."""
    if options["order"] == "listed":
        return candidates
    if options["order"] == "mtime":
        return sorted(candidates, key=_mtime)
    result = None
    if any(each.peek.problem for each in candidates):  # A name and an envelope need not count alike.
        facts.settle(named := [facts.from_name(each.file) for each in candidates])
        result = _in_training_order(candidates, named)
    result = result or _in_training_order(candidates, [each.peek.facts for each in candidates])
    if result is None and options["order"] == "step":
        raise InputError(
            "--order step needs a different step or epoch for each checkpoint. Try --order mtime."
        )
    if result and result != candidates and not options["order"]:
        notify("The checkpoints were put in the order of their steps. --order listed keeps yours.")
    return result or candidates


def narrowed(candidates: list[Candidate], options: Options, notify: Notify) -> list[Candidate]:
    """Apply the bounds, --every, --last and --best, in that order."""
    for name, bound in (
        ("min_step", options["min_step"]),
        ("max_step", options["max_step"]),
        ("min_epoch", options["min_epoch"]),
        ("max_epoch", options["max_epoch"]),
    ):
        if bound is not None:
            candidates = _within(candidates, name, bound)
    candidates = candidates[:: -(options["every"] or 1)][::-1]
    for count in map(int, values(options, "last")):
        _check_enough(len(candidates), count, "--last", options, notify)
        candidates = candidates[-count:]
    for count in map(int, values(options, "best")):
        ranked = _ranked(candidates, options, notify)
        _check_enough(len(ranked), count, "--best", options, notify)
        best = set(ranked[:count])
        candidates = [each for each in candidates if each in best]
    return candidates


def _within(candidates: list[Candidate], name: str, bound: int) -> list[Candidate]:
    end, unit = name.split("_")
    sign, kept, is_past = 1 if end == "max" else -1, [], False
    for each in candidates[::sign]:
        position = _position(each.peek.facts, unit)
        if position is None and not each.peek.problem:
            raise InputError(f"{spelled(name)} needs the {unit} of {each.file.path}, and nothing gives it.")
        # One that cannot be read is out of bounds if a neighbour that lies before it has reached them.
        if not is_past if position is None else sign * position <= sign * bound:
            kept.append(each)
        is_past |= position is not None and sign * position >= sign * bound
    kept = kept[::sign]
    if not kept:
        positions = [_position(each.peek.facts, unit) or 0 for each in candidates]
        raise NoInputsError(
            f"{spelled(name)} {bound} leaves no checkpoint: "
            f"the {unit}s go from {min(positions)} to {max(positions)}."
        )
    return kept


def _check_enough(found: int, wanted: int, option: str, options: Options, notify: Notify) -> None:
    if found < wanted:
        shortage = f"{option} {wanted} found only {counted(found, 'checkpoint')} to choose from."
        if not found or not options["allow_fewer"]:
            raise InputError(shortage + " Pass --allow-fewer to average those." * bool(found))
        notify(shortage)


def metric_name(candidates: list[Candidate], metric: str) -> str:
    """The metric's full name: `loss` finds `loss_dict.loss`, if it finds nothing else."""
    names = sorted({name for each in candidates for name in each.peek.facts.scores})
    matches = [metric] if metric in names else [name for name in names if name.endswith("." + metric)]
    if len(matches) != 1:
        have = f"They have: {listing(matches or names, 40)}." if names else "They have no scores at all."
        doubts = [doubt for each in candidates for doubt in each.peek.facts.doubts]
        raise InputError(
            f"The checkpoints have {'more than one' if matches else 'no'} metric named {metric!r}. "
            + " ".join([have, *doubts[:1]])
        )
    return matches[0]


def _ranked(candidates: list[Candidate], options: Options, notify: Notify) -> list[Candidate]:
    """Best first; of equals, the newer."""
    metric = options["metric"] or ""
    sign = 1 if (options["mode"] or _default_mode(metric)) == "min" else -1
    scores = {each: each.peek.facts.scores.get(metric, math.nan) for each in reversed(candidates)}
    for each in candidates:
        if math.isnan(scores[each]) and each.peek.facts.doubts and not each.peek.problem:
            raise InputError(f"{each.peek.facts.doubts[0]} So the {metric} of {each.file.path} is unknown.")
    if unscored := [each.file.path for each in candidates if math.isnan(scores[each])]:
        notify(f"Left out, with no {metric} or a NaN: {listing(unscored)}.")
    return sorted(
        (each for each in scores if not math.isnan(scores[each])), key=lambda each: sign * scores[each]
    )


def _default_mode(metric: str) -> str:
    words = set(re.findall(r"f1|top\d|[a-z]+", metric.lower())) - {"dict"}
    lower, higher = words & frameworks.LOWER_IS_BETTER, words & frameworks.HIGHER_IS_BETTER
    if bool(lower) == bool(higher) or words & {"neg", "negative"}:
        raise UsageError(f"Is a lower or a higher {metric} better? Say so with --mode min or --mode max.")
    return "min" if lower else "max"
