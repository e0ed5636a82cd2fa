"""diffusers' training scripts and pipelines."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "diffusers",
    precedence=11,
    sections=("unet", "transformer", "unwrapped_model"),
    volatile_settings=("optimization_step",),
    manifests=("model_index.json",),
    component_folders=(
        r"(unet|vae|transformer|text_encoder|controlnet|unwrapped_model|ema)(_\D+)?",
        ".*_ema",
    ),
)
