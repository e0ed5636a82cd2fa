"""OpenNMT-py."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("OpenNMT-py", precedence=6, sections=("generator",), optimizers=("optim",))
