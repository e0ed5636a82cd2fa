"""Megatron, and the trainers that name their shards as it does."""

from collections.abc import Collection

from distavg.frameworks.base import Framework


def _loading_hint(members: Collection[str], output: str) -> str | None:
    is_torch_dist = "common.pt" in members and "metadata.json" in members
    if not (is_torch_dist or any(n.endswith("/model_optim_rng.pt") for n in members)):
        return None
    return (
        "Megatron loads it under a name like the reference's, iter_N with seven digits, "
        "beside a file latest_checkpointed_iteration.txt that holds N."
    )


FRAMEWORK = Framework(
    "Megatron",
    rank_prefixes=("(?<![a-z])[mtpe]p_?rank_?",),
    optimizer_files=(r"distrib_optim\.pt",),
    master_files=(r"distrib_optim\.pt",),
    flat_optimizers=(r"(chained_\d+\.)?optimizer\.",),
    master_weights=(
        r".*\bfp32_from_fp16(_params)?\..*",
        r".*\boptimizer\.(.*\.)?state\.(fp32_)?param\..*",
        r".*\b(optimizer\.distributed|distrib_optim|param_state)\..*\.param",
    ),
    world_sizes=("tensor_model_parallel_size", "pipeline_model_parallel_size"),
    padded=(".param",),
    converters={r"mp_rank_\d+(_\d+)?/": "Megatron's tools/checkpoint/convert.py"},
    foreign_names={
        r"self_attention\.linear_qkv\.": "Megatron's. Average it first, and then run its converter"
    },
    loading_hint=_loading_hint,
)
