"""DeepSpeed."""

import re

from distavg.frameworks.base import Framework, NamedShapes

_ZERO_3_FILE = re.compile(r"zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt")


def _refuse_zero_3(file_name: str, section: NamedShapes) -> str | None:
    weights = (shape for name, shape in section if name.endswith("weight"))
    are_empty = next(weights, None) == (0,) and all(shape == (0,) for shape in weights)
    if not (are_empty or _ZERO_3_FILE.fullmatch(file_name)):
        return None
    return (
        "holds DeepSpeed ZeRO-3's empty placeholders, not weights. "
        "Convert each checkpoint with its zero_to_fp32.py, and average the results."
    )


FRAMEWORK = Framework(
    "DeepSpeed",
    precedence=10,
    sections=("module",),
    steps=("global_steps",),
    world_sizes=("mp_world_size",),
    refusal=_refuse_zero_3,
)
