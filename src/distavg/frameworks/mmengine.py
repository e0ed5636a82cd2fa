"""mmengine, on which the OpenMMLab toolkits run."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "mmengine",
    precedence=7,
    sections=("ema_state_dict",),
    envelope=("meta", "message_hub"),
    steps=("meta.iter",),
    epochs=("meta.epoch",),
)
