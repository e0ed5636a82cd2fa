"""PEFT."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from distavg.frameworks.base import Framework

CONFIG = "adapter_config.json"
WEIGHT_FILE = re.compile(r"adapter_model\.(safetensors|bin)")
PREFIX = "base_model.model."
WRAPPED_LAYER = re.compile(r"\bbase_layer\.(?=[^.]+$)")
SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")  # `bias="all"` saves these biases too.
# Kinds whose tensors act linearly, or are no update at all. The plain mean is right for them.
_PLAIN_KINDS = ("IA3", "LN_TUNING", "TRAINABLE_TOKENS", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING")
_HARMLESS_INITS = (None, True, False, "gaussian", "eva", "orthogonal")  # The others change the base too.
_HARMLESS_VARIANTS = ("use_rslora", "eva_config", "runtime_config", "megatron_config", "velora_config")
_COVERAGE = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
# Settings that leave what a trained adapter computes as it is.
OF_TRAINING = re.compile(r".*dropout|base_model_name_or_path|revision|auto_mapping|inference_mode|.*_version")
OF_SCALE = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
MUST_AGREE = ("lora_bias", "alora_invocation_tokens", "layer_replication", "trainable_token_indices")
UNMERGEABLE = ("alora_invocation_tokens", "layer_replication")


def is_plain(config: Mapping[str, Any]) -> bool:
    return config.get("peft_type") in _PLAIN_KINDS


def other_kind(config: Mapping[str, Any]) -> str | None:
    """The setting by which its update is not scale · B · A."""
    if config.get("peft_type", "LORA") != "LORA":
        return f"peft_type is {config['peft_type']}"
    if config.get("init_lora_weights") not in _HARMLESS_INITS:
        return f"init_lora_weights is {config['init_lora_weights']!r}, which changes the base too"
    variants = (key for key in config if key.startswith("use_") or key.endswith(("_config", "_parameters")))
    return next((f"{key} is set" for key in variants if config[key] and key not in _HARMLESS_VARIANTS), None)


def scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", module))
    alpha = float(next(matching, config.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def restated(config: Mapping[str, Any], ranks: Mapping[str, int], covers_more: bool) -> dict[str, Any]:
    """The config of an adapter whose modules have these ranks. Its alphas stay."""
    ((usual, _),) = Counter(ranks.values()).most_common(1)
    pattern = {f"^{module}": rank for module, rank in ranks.items() if rank != usual}
    changes: dict[str, Any] = {"r": usual, "rank_pattern": pattern}
    if covers_more:  # A list would also take in every module that ends like one of these.
        changes |= dict.fromkeys(_COVERAGE) | {"target_modules": "|".join(map(re.escape, ranks))}
    return {**config, **changes}


def active_adapter(model: Any) -> str | None:
    """Of a live model that PEFT has wrapped, or has put an adapter into."""
    if not (configs := getattr(model, "peft_config", None)):
        return None
    active = getattr(model, "active_adapters", list(configs))
    return str((active() if callable(active) else active)[0])


def live_config(model: Any) -> dict[str, Any]:
    return dict(vars(model.peft_config[active_adapter(model)]))


def live_state(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The adapter's own tensors under the names that PEFT saves, and the rest, which it may save too."""
    import peft  # The model came from it.

    whole = model.state_dict(keep_vars=True)
    # By default it would ask the hub whether the base's embeddings were resized.
    adapter = peft.get_peft_model_state_dict(
        model, whole, str(active_adapter(model)), save_embedding_layers=False
    )
    if isinstance(model, peft.PeftModel):
        return adapter, whole
    adapter, whole = ({PREFIX + name: value for name, value in state.items()} for state in (adapter, whole))
    return adapter, whole


def load(model: Any, values: Mapping[str, Any]) -> None:
    """Some tensors of an adapter, under the names that PEFT saves."""
    import peft

    peft.set_peft_model_state_dict(model, {**live_state(model)[0], **values}, str(active_adapter(model)))


FRAMEWORK = Framework(
    "PEFT",
    model_stems=("adapter_model",),
    adapter_stems=("adapter_model",),
    adapter_configs=(CONFIG,),
    foreign_names={r"^base_model\.model\.": "those of a model with adapters. Merge them into it with --base"},
    volatile_settings=("inference_mode",),
    unordered_settings=(".*_modules", ".*modules_to_save"),
)
