"""Megatron, and the trainers that name their shards as it does."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("Megatron", rank_prefixes=("(?<![a-z])[mtpe]p_?rank_?",))
