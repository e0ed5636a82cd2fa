"""icefall, k2's speech recipes."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "icefall", precedence=5, sections=("model_avg",), steps=("batch_idx_train",), epochs=("cur_epoch",)
)
