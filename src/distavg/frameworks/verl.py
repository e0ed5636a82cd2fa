"""verl."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("verl", rank_prefixes=(r"world_size_\d+_rank_",))
