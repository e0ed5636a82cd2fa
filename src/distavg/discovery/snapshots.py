"""The EMA snapshots that `--method posthoc-ema` fits: PROFILE.STEP.pt. A step has one for each profile."""

import re

from distavg.discovery.candidates import Candidate, Found
from distavg.errors import InputError
from distavg.storage import paths

_NAME = re.compile(r"(\d+)\.(\d+)(?:\.[a-z]+)?")


def among(candidates: list[Candidate], are_named: bool, found: Found) -> list[Candidate]:
    """Each gets its profile and its step from its name. Inside it, the step may be a float16."""
    snapshots = []
    for candidate in candidates:
        if name := _NAME.fullmatch(paths.name(candidate.file.path)):
            candidate.profile, candidate.info.step = int(name[1]), int(name[2])
            snapshots.append(candidate)
        elif are_named:
            raise InputError(
                f"--method posthoc-ema takes EMA snapshots named PROFILE.STEP.pt, unlike "
                f"{candidate.file.path}. For a run's own checkpoints, use --method power-ema."
            )
        else:
            found.pass_over(candidate.file, "not named PROFILE.STEP.pt")
    return snapshots
