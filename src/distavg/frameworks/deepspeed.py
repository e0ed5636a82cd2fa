"""DeepSpeed."""

import re
from collections.abc import Collection

from distavg.frameworks.base import Framework, NamedShapes

_ZERO_3_FILE = re.compile(r"zero_pp_rank_\d+_mp_rank_\d+_model_states(\.pt)?")


def _refuse_zero_3(file_name: str, section: NamedShapes) -> str | None:
    weights = (shape for name, shape in section if name.endswith("weight"))
    are_empty = next(weights, None) == (0,) and all(shape == (0,) for shape in weights)
    if not (are_empty or _ZERO_3_FILE.fullmatch(file_name)):
        return None
    return (
        "holds DeepSpeed ZeRO-3's empty placeholders, not weights. "
        "The weights are in the files *_optim_states.pt. Give each step's folder, with all of those."
    )


def _loading_hint(members: Collection[str], output: str) -> str | None:
    if not any(name.endswith("_model_states.pt") and "/" not in name for name in members):
        return None
    hint = f"DeepSpeed loads it with tag={output!r}, or if that name stands in a file `latest` beside it."
    if any(name.endswith("_optim_states.pt") for name in members):
        return hint
    return f"{hint} Without the optimizer's state it needs load_module_only=True."


FRAMEWORK = Framework(
    "DeepSpeed",
    precedence=10,
    sections=("module",),
    envelope=("frozen_param_fragments",),  # They repeat tensors of the module that never change.
    steps=("global_steps",),
    world_sizes=("mp_world_size",),
    refusal=_refuse_zero_3,
    optimizer_files=(r".*_optim_states\.pt",),
    master_files=(r".*_optim_states\.pt",),
    master_weights=(r".*\b(single_partition_of_fp32_groups|fp32_flat_groups|fp32_groups(_flat)?)\..*",),
    resume_copies=(r"global_step\d+/.*[-_](model|optim)_states\.pt",),
    tag_folders=(r"global_step\d+",),
    tag_files=("latest",),
    piece_files=(r"layer_\d+.*model_states",),
    converters={r"model_states": "DeepSpeed's ds_to_universal.py, or Megatron-DeepSpeed's converters"},
    wrappers=("_forward_module",),
    loading_hint=_loading_hint,
)
