"""diffusers' training scripts and pipelines."""

from distavg.frameworks.base import Framework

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
