"""WeNet, whose checkpoints have a YAML file with the scores and the whole configuration."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("WeNet", settings_groups=(".*conf",))
