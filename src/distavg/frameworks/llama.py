"""Meta's Llama code."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("Llama", rank_prefixes=(r"consolidated\.",))
