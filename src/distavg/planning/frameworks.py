"""What we know about training frameworks, as data. To support another, add a row."""

import re
from typing import NamedTuple


class Framework(NamedTuple):
    """Dotted paths into a checkpoint. A score that ends in `.*` stands for every number below it."""

    sections: str = ""
    optimizers: str = ""
    steps: str = ""
    epochs: str = ""
    scores: str = ""


# The first section named here that a checkpoint has is its main one. Likewise for steps and epochs.
FRAMEWORKS = {
    "Lightning": Framework("state_dict current_model_state", "optimizer_states", "global_step", "epoch"),
    "torchvision": Framework("model model_ema", "optimizer"),
    "timm": Framework("state_dict_ema"),
    "fairseq": Framework(
        "extra_state.ema",
        "last_optimizer_state",
        "optimizer_history.-1.num_updates",
        "extra_state.train_iterator.epoch",
        "extra_state.val_loss",
    ),
    "icefall": Framework("model_avg", steps="batch_idx_train", epochs="cur_epoch"),
    "OpenNMT-py": Framework("generator", "optim"),
    "mmengine": Framework("ema_state_dict", steps="meta.iter", epochs="meta.epoch"),
    "nanoGPT": Framework(steps="iter_num"),
    "ultralytics": Framework("ema", scores="train_metrics.*"),
    "DeepSpeed": Framework("module", steps="global_steps"),
    "diffusers": Framework("unet transformer unwrapped_model"),
    "torchtitan": Framework(steps="train_state.step"),
    "kohya": Framework(steps="ss_steps", epochs="ss_epoch"),
    "plain PyTorch": Framework(
        "model_state_dict model_state net network",
        "optimizer_state_dict optimizer_state optimizers",
        "step steps iteration iter num_updates",
        scores="metrics.* scores.*",
    ),
}


def _column(field: str) -> list[str]:
    return [path for framework in FRAMEWORKS.values() for path in getattr(framework, field).split()]


SECTIONS, OPTIMIZERS, STEPS, EPOCHS, SCORES = map(_column, Framework._fields)

# Keys.
ENVELOPE = re.compile(
    r"hyper_parameters|callbacks|loops|args|config|cfg|meta|message_hub|train_state|dataloader"
    r"|.*scheduler.*|(.*_)?(grad|loss)?scalers?(_.*)?|(.*_)?(rng|random_states?)(_.*)?",
    re.IGNORECASE,
)
PARAMETER_LIST = re.compile(r"shadow|(?<![a-z])ema|(?<!_packed_)param", re.IGNORECASE)
WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
RUN_BEST = re.compile(r"(.*\.)?best(_.*)?|.*_best", re.IGNORECASE)  # The run's best so far, not this file's.
NO_SCORE = re.compile(r"(.*\.)?((cur_|global_|total_|max_|num_)?(step|epoch)s?|version|.*_num|.*_idx.*)")
LOWER_IS_BETTER = {"loss", "wer", "cer", "ter", "ppl", "perplexity", "error", "err", "eer", "fid", "nll"}
LOWER_IS_BETTER |= {"mse", "mae", "rmse"}
HIGHER_IS_BETTER = {"acc", "accuracy", "bleu", "f1", "auc", "auroc", "map", "iou", "miou", "dice", "psnr"}
HIGHER_IS_BETTER |= {"ssim", "rouge", "fitness", "precision", "recall", "reward", "top1", "top5"}
VOLATILE_CONFIG = re.compile(r"optimization_step|.*_version|_name_or_path|inference_mode")

# File and folder names.
SIDE_FILE = re.compile(
    r".*\.(ya?ml|jsonl?|txt|lst|list|log|csv|tsv|md|png|jpg|wav|py|sh|out|err|tmp|lock|crc|md5|sha\d*)"
    r"|events\.out\..*"
)
EARLIER_AVERAGE = re.compile(  # Without its suffix.
    r"(avg|averaged?)([-_.]?(\d|last|best|top|model))*|.*\.ave([._].*)?|.*[-_.]avg([-_]?\d+)?"
)
RECOVERY = re.compile(r"recovery-.*")
ALIAS = re.compile(r"last|latest|best|init|final")
NAMED_STEP = re.compile(r"(checkpoint|ckpt|(global_)?step|iter(ation)?|epoch)s?[-_]?\d+")
STEP_FOLDER = re.compile(rf"{NAMED_STEP.pattern}|\d+|.*=.*")
COMPONENT_FOLDER = re.compile(
    r"(unet|vae|transformer|text_encoder|controlnet|unwrapped_model|ema)(_\D+)?|.*_ema"
)
ZERO_3 = re.compile(r"zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt")
MODEL_SHARD = re.compile(
    r"(?:(?<![a-z])[mtpe]p_?rank_?|consolidated\.|world_size_\d+_rank_)(\d+)(?=\.|_|/|$)"
)
