"""transformers, and its Trainer."""

import sys
from typing import Any

from distavg.frameworks import conventions
from distavg.frameworks.base import Evidence, Framework, TrainingInfo

CONFIG = "config.json"
RENAMED = (
    "If its library renames tensors as it loads them, as transformers does for mixtures of experts, let that "
    "library load a file: distavg.search without model= hands over paths, and distavg.average writes one."
)


def empty_model(config: Any) -> Any:
    """The model that a config names, with the ties that its files omit. Call it on the meta device.

    None, unless the program has imported transformers, and that has the class. No code is fetched.
    """
    library = sys.modules.get("transformers")
    if library is None or not isinstance(config, dict) or not config.get("architectures"):
        return None
    model_class: Any = getattr(library, str(config["architectures"][0]), None)
    if library.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        return None
    try:
        return model_class(model_class.config_class.from_dict(_without_downloads(config)))
    except Exception:  # Another version wrote it, or it needs a package. Its tensors then stay as saved.
        return None


def saved_names(model: Any) -> set[str]:
    """Those that `save_pretrained` would write, tied ones too."""
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    return set(revert(model, model.state_dict()) if revert else model.state_dict())


def _without_downloads(config: Any) -> Any:
    """Without the settings that can name a kernel or a backbone on the hub."""
    if not isinstance(config, dict):
        return config
    return {
        key: False if key == "use_pretrained_backbone" else _without_downloads(value)
        for key, value in config.items()
        if "_implementation" not in key
    }


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    if "trainer_state.json" not in evidence.members:
        return
    state = evidence.mapping(evidence.member("trainer_state.json", "json"))
    if (step := evidence.count(state, "global_step")) is None:
        return
    info.step, info.epoch = step, evidence.count(state, "epoch")
    history = state.get("log_history")
    if not (evidence.wants_scores and isinstance(history, list)):
        return
    best = evidence.number(state.get("best_metric"))
    logged: dict[str, set[float]] = {}
    for row in map(evidence.mapping, history):
        for name, value in row.items():
            if type(value) in (int, float):
                logged.setdefault(name, set()).add(value)
                if row.get("step") == step and not conventions.NO_SCORE.fullmatch(name):
                    info.scores[name] = value
    for name, values in logged.items():  # The best so far shows which end the run took for best.
        if name.startswith("eval_") and len(values) > 1 and best in (min(values), max(values)):
            info.modes[name] = "min" if best == min(values) else "max"


FRAMEWORK = Framework(
    "transformers",
    describe=_describe,
    tied_heads=(r"(.*\.)?(\w*head|embed_out|proj_out|output\w*|decoder)\.weight",),
    embeddings=(r".*(embed|wte|shared).*\.weight",),
    tie_settings=("tie_word_embeddings",),
    vocabulary_settings=("vocab_size",),
    width_settings=("hidden_size", "n_embd"),
    depth_settings=("num_hidden_layers", "n_layer"),
    outer_heads=(r"(lm_head|embed_out|score|classifier|qa_outputs)\.weight",),
    tokenizer_files=(
        r"(?:tokenizer|tokenizer_config|added_tokens|vocab|chat_template)\.json",
        r"vocab\.txt|chat_template\.jinja|(?:tokenizer|spiece|sentencepiece\.bpe)\.model",
    ),
    dtype_settings=("dtype", "torch_dtype"),
    model_stems=("model", "pytorch_model"),
    volatile_settings=(".*_version", "_name_or_path"),
    settings_files=(r"training_args\.(bin|pt|pth|ckpt)",),
    state_files=("trainer_state.json",),
    log_folders=("runs", "wandb"),
)
