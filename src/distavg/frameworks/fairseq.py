"""fairseq."""

import re

from distavg.frameworks.base import Framework, TensorNames

_MARKER = re.compile(r"(.*\.)?_float_tensor|(en|de)coder\.version")

FRAMEWORK = Framework(
    "fairseq",
    precedence=4,
    sections=("extra_state.ema",),
    optimizers=("last_optimizer_state",),
    steps=("optimizer_history.-1.num_updates",),
    epochs=("extra_state.train_iterator.epoch",),
    scores=("extra_state.val_loss",),
    counters=(TensorNames(("_float_tensor", "version"), lambda name, _: bool(_MARKER.fullmatch(name))),),
)
