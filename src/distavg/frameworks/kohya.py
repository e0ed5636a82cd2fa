"""kohya's scripts, which note the step in the metadata of a safetensors file."""

from distavg.frameworks.base import Framework

RANK = "ss_network_dim"
# What the name of a layer starts with, and the component of a pipeline that it is in.
COMPONENTS = {
    "lora_unet_": "unet",
    "lora_transformer_": "transformer",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
}
# What may follow, and which a base need not have.
INNER_PREFIXES = ("text_model_", "lora_", "lycoris_")

FRAMEWORK = Framework(
    "kohya",
    precedence=13,
    steps=("ss_steps",),
    epochs=("ss_epoch",),
    content_hashes=("sshs_.*hash", r"modelspec\.hash.*"),
)
