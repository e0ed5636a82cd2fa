"""FunASR. Its `step` restarts in each epoch."""

import re

from distavg.frameworks.base import Evidence, Framework, TrainingInfo

_SCORES_BY_FILE = re.compile(r"(val_\w+)_step_or_ep?och")  # Older versions misspell it.


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    if "batch_total" not in evidence.envelope or not evidence.wants_scores:
        return
    for key, by_file in evidence.envelope.items():
        metric = _SCORES_BY_FILE.fullmatch(str(key))
        if metric and (score := evidence.number(evidence.mapping(by_file).get(evidence.name))) is not None:
            info.scores[metric[1]] = score


FRAMEWORK = Framework("FunASR", steps=("batch_total",), describe=_describe, averages=(r".*\.avg\d*",))
