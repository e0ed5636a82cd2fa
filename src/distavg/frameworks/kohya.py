"""kohya's scripts, which note the step in the metadata of a safetensors file."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "kohya",
    precedence=13,
    steps=("ss_steps",),
    epochs=("ss_epoch",),
    adapter_tensors=("lora_.*",),
    content_hashes=("sshs_.*hash", r"modelspec\.hash.*"),
)
