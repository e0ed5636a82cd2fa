"""PyTorch Lightning."""

import posixpath
from typing import Any

from distavg.frameworks.base import Evidence, Framework


def _own_scores(envelope: dict[Any, Any], evidence: Evidence) -> dict[str, float]:
    """What each ModelCheckpoint callback monitors."""
    callbacks = evidence.mapping(envelope, "callbacks").values()
    states = [state for state in callbacks if isinstance(state, dict) and "best_model_path" in state]
    scores = {}
    for state in states:
        # With two callbacks, `current_score` may be another file's.
        value = state.get("current_score") if len(states) == 1 else None
        folder = posixpath.normpath(str(state.get("dirpath")))
        for saved, listed in evidence.mapping(state, "best_k_models").items():
            if evidence.path.endswith("/" + str(saved).removeprefix(folder).lstrip("/")):
                value = listed
        if isinstance(state.get("monitor"), str) and (score := evidence.number(value)) is not None:
            scores[state["monitor"]] = score
    return scores


FRAMEWORK = Framework(
    "Lightning",
    precedence=1,
    sections=("state_dict", "current_model_state"),
    optimizers=("optimizer_states",),
    envelope=("hyper_parameters", "callbacks", "loops"),
    steps=("global_step",),
    epochs=("epoch",),
    own_scores=_own_scores,
    copy_marks=(r"-v\d+(?=\.[a-z]+$|$)",),
)
