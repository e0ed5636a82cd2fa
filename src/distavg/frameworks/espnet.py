"""ESPnet."""

import re

from distavg.frameworks.base import Evidence, Framework, Log


def _log(evidence: Evidence) -> Log | None:
    """The weights of each epoch are bare, and the scores of all lie in the file for resuming."""
    epoch = re.fullmatch(r"(\d+)epoch\.pth", evidence.name)
    if not (epoch and evidence.wants_scores):
        return None
    stats = evidence.mapping(evidence.neighbour("checkpoint.pth"), "reporter.stats")
    return Log(None, [stats.get(int(epoch[1]))], ("train.*", "valid.*"))


FRAMEWORK = Framework("ESPnet", precedence=60, log=_log, averages=(r".*\.ave([._].*)?",))
