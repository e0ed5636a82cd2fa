"""Megatron, and the trainers that name their shards as it does."""

from collections.abc import Collection

from distavg.frameworks.base import Framework


def _loading_hint(members: Collection[str], output: str) -> str | None:
    if not any(name.endswith("/model_optim_rng.pt") for name in members):
        return None
    return (
        "Megatron loads it under a name like the reference's, iter_N with seven digits, "
        "beside a file latest_checkpointed_iteration.txt that holds N."
    )


FRAMEWORK = Framework(
    "Megatron",
    rank_prefixes=("(?<![a-z])[mtpe]p_?rank_?",),
    optimizer_files=(r"distrib_optim\.pt",),
    loading_hint=_loading_hint,
)
