"""transformers, and its Trainer."""

from distavg.frameworks.base import Evidence, Framework, Log


def _log(evidence: Evidence) -> Log | None:
    state = evidence.mapping(evidence.step_file("trainer_state.json"))
    if not state:
        return None
    history = state.get("log_history")
    rows = map(evidence.mapping, history if isinstance(history, list) else ())
    return Log(state, [row for row in rows if row.get("step") == state.get("global_step")])


FRAMEWORK = Framework(
    "transformers",
    log=_log,
    dtype_settings=("dtype", "torch_dtype"),
    model_stems=("model", "pytorch_model"),
    volatile_settings=(".*_version", "_name_or_path"),
    settings_files=(r"training_args\.(bin|pt|pth|ckpt)",),
    skipped_folders=("runs", "wandb"),
)
