"""PyTorch's own wrappers, layers and kinds of tensors."""

import re
from collections.abc import Collection

from distavg.frameworks.base import Framework, NamedShapes, TensorNames

_SPECTRAL_VECTOR = re.compile(r"(.*\.)?parametrizations\..*\._[uv]")
_IS_SHARD = "is one rank's shard of a model. Give each step's folder, with all its ranks' files"


def _is_vector_or_mask(name: str, names: Collection[str]) -> bool:
    """Spectral norm's unit vectors and pruning's masks."""
    return bool(_SPECTRAL_VECTOR.fullmatch(name)) or f"{name.rpartition('_')[0]}_orig" in names


def _refuse_chunks(file_name: str, section: NamedShapes) -> str | None:
    """Such a file begins as a torch file does."""
    if not file_name.endswith(".distcp"):
        return None
    return "holds one rank's chunks of a DCP folder. Give each step's folder."


FRAMEWORK = Framework(
    "PyTorch",
    optimizer_keys=("param_groups",),
    packed_containers=("_packed_params",),
    unreadable={
        "_load_from_bytes": (
            "is hidden in a pickle of its own, which is unsafe to read. Save it with torch.save"
        ),
        "_rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values",
        "_rebuild_device_tensor_from_numpy": (
            "was saved from an XLA device. Move it to the CPU and save it again"
        ),
        "DTensor": _IS_SHARD,
        "ShardedTensor": "is one rank's shard of a model. Save it with torch.distributed.checkpoint",
    },
    wrappers=("_orig_mod", r"_\w+_wrapped_module"),
    outer_wrappers=("module",),
    wrapper_state=("n_averaged",),
    old_names={
        r"parametrizations\.(\w+)\.original0$": r"\1_g",  # weight_norm
        r"parametrizations\.(\w+)\.original1$": r"\1_v",
    },
    counters=(TensorNames(("_extra_state",)),),
    derived=(TensorNames(("_u", "_v", "_mask"), _is_vector_or_mask),),
    optional=("n_averaged", ".*_extra_state"),
    opaque=("_extra_state",),
    variances=("running_var",),
    refusal=_refuse_chunks,
    shard_tensors=("flat_param",),
)
