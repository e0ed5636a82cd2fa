"""torchvision's reference scripts."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("torchvision", precedence=2, sections=("model", "model_ema"), optimizers=("optimizer",))
