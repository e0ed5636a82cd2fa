"""Set aside what is no checkpoint of a run at all."""

from collections.abc import Sequence

from distavg import frameworks
from distavg.discovery import names
from distavg.discovery.alike import likeness
from distavg.discovery.candidates import Candidate, Found
from distavg.formats.registry import SUFFIX
from distavg.report import DANGLING
from distavg.storage import paths


def checkpoints_among(candidates: Sequence[Candidate], found: Found) -> list[Candidate]:
    """One that cannot be read stays if it is named like a checkpoint, or like one that can."""
    readable = {likeness(candidate.name): candidate for candidate in candidates if not candidate.problem}
    # A dangling link in the place of a step's folder stands for what the other steps' folders hold.
    in_folder = {text.partition("/")[0]: example for (text, _), example in readable.items() if "/" in text}
    kept = []
    # Where all are named as averages, those are what the user has to average.
    usable = (paths.name(c.file.path) for c in candidates if c.has_sections and not c.problem)
    has_others = not all(map(names.is_named_as_average, usable))
    for candidate in candidates:
        file, name = candidate.file, paths.name(candidate.file.path)
        if file.is_dangling and (example := in_folder.get(candidate.name.pattern.text)):
            own = candidate.name.numbers
            candidate.name = names.Name(example.name.pattern, own + example.name.numbers[len(own) :])
        if candidate.is_average or (has_others and names.is_named_as_average(name)):
            found.pass_over(file, "an earlier average")
            continue
        found.protected.append(file)
        is_named_as_checkpoint = likeness(candidate.name) in readable or SUFFIX.search(name)
        if frameworks.RECOVERY_FILE.fullmatch(name):
            found.pass_over(file, "a recovery file")
        elif file.is_dangling and not (candidate.name.numbers and is_named_as_checkpoint):
            found.pass_over(file, DANGLING)
        elif not candidate.has_sections:
            found.pass_over(file, "no model tensors")
        elif is_named_as_checkpoint:
            kept.append(candidate)
        elif file.is_folder:
            found.pass_over(file, "no model tensors")
    return kept
