"""diffusers' training scripts and pipelines."""

import re
from collections.abc import Mapping
from typing import Any

from distavg.frameworks.base import Framework

METADATA = "lora_adapter_metadata"  # In a LoRA's file: PEFT's config of each component.


def unpack_configs(packed: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """From keys such as `unet.r` to a config for each prefix, such as `unet.`."""
    configs: dict[str, dict[str, Any]] = {}
    for key, value in packed.items():
        component, dot, setting = key.rpartition(".")
        configs.setdefault(component + dot, {})[setting] = value
    return configs


def pack_configs(configs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {prefix + key: value for prefix, config in configs.items() for key, value in config.items()}


def without_processor(module: str) -> str:
    """Old LoRAs were saved as parts of an attention's processor, and not of its projections."""
    return re.sub(r"\.processor\.(to_out$)?", lambda match: ".to_out.0" if match[1] else ".", module)


FRAMEWORK = Framework(
    "diffusers",
    precedence=11,
    sections=("unet", "transformer", "unwrapped_model"),
    volatile_settings=("optimization_step",),
    model_stems=("diffusion_pytorch_model",),
    weight_stems=("pytorch_lora_weights",),
    marker_files=("model_index.json",),
    component_folders=(
        r"(unet|vae|transformer|text_encoder|controlnet|unwrapped_model|ema)(_\D+)?",
        ".*_ema",
    ),
)
