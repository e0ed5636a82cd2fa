"""accelerate's `save_state`."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "accelerate",
    name_noise=(r"fsdp_\d+",),
    save_counters=(r"checkpoint_\d+",),
    further_models=(r"(pytorch_)?model_[1-9]\.(safetensors|bin)",),
    weight_files=(r"custom_checkpoint_\d+\.pkl",),
    optimizer_folders=(r"optimizer_\d+",),
)
