"""transformers, and its Trainer."""

from distavg.frameworks import conventions
from distavg.frameworks.base import Evidence, Framework, TrainingInfo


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
