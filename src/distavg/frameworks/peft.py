"""PEFT."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "PEFT",
    renames_tensors=True,
    model_stems=("adapter_model",),
    adapter_stems=("adapter_model",),
    adapter_tensors=(r".*\.lora_.*",),
    adapter_configs=("adapter_config.json",),
    foreign_names={r"^base_model\.model\.": "those of a model with adapters. Merge them into it first"},
    volatile_settings=("inference_mode",),
    unordered_settings=(".*_modules", ".*modules_to_save"),
)
