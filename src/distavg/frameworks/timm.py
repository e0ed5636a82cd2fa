"""timm's training script."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("timm", precedence=3, sections=("state_dict_ema",), recovery_files=("recovery-.*",))
