"""torchtitan."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "torchtitan", precedence=12, envelope=("train_state", "dataloader"), steps=("train_state.step",)
)
