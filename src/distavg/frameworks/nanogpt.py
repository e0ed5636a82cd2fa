"""nanoGPT."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("nanoGPT", precedence=8, steps=("iter_num",))
