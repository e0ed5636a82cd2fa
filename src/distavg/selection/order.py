"""Put the checkpoints in order, oldest first."""

from collections.abc import Callable

from distavg import storage
from distavg.discovery import names
from distavg.discovery.candidates import Candidate, TrainingInfo
from distavg.errors import InputError
from distavg.options import Options


def oldest_first(
    candidates: list[Candidate], options: Options, notify: Callable[[str], None]
) -> list[Candidate]:
    if options["order"] == "listed":
        return candidates
    if options["order"] == "mtime":
        return sorted(candidates, key=_mtime)
    ordered = None
    if any(candidate.problem for candidate in candidates):  # A name and an envelope need not count alike.
        from_names = [names.info_from_name(candidate.file) for candidate in candidates]
        names.interpret_bare_numbers(from_names)
        ordered = _in_training_order(candidates, from_names)
    ordered = ordered or _in_training_order(candidates, [candidate.info for candidate in candidates])
    if ordered is None and options["order"] == "step":
        raise InputError(
            "--order step needs a different step or epoch for each checkpoint. Try --order mtime."
        )
    if ordered and ordered != candidates and not options["order"]:
        notify("The checkpoints were put in the order of their steps. --order listed keeps yours.")
    return ordered or candidates


def _in_training_order(candidates: list[Candidate], infos: list[TrainingInfo]) -> list[Candidate] | None:
    """By step or else by epoch, if each has a different one."""
    for positions in ([info.step for info in infos], [info.epoch for info in infos]):
        placed = {
            at: candidate for at, candidate in zip(positions, candidates, strict=True) if at is not None
        }
        if len(placed) == len(candidates):
            return [placed[at] for at in sorted(placed)]
    return None


def _mtime(candidate: Candidate) -> float:
    file = candidate.file
    members = storage.children(file.path).values() if file.is_folder else ()
    return max((member.mtime for member in members), default=file.mtime)
