"""What names mean in training scripts at large, whatever their framework."""

import re

# Keys of a checkpoint.
NAMES_FOR_BARE = ("model", "state_dict")  # What `--only` may call a bare state dict, if no input says.
PARAMETER_LIST = re.compile(r"shadow|(?<![a-z])ema|(?<!_packed_)param", re.IGNORECASE)
RUN_BEST = re.compile(r"(.*\.)?best(_.*)?|.*_best", re.IGNORECASE)  # The run's best so far, not this file's.
NO_SCORE = re.compile(r"(.*\.)?((cur_|global_|total_|max_|num_)?(step|epoch)s?|version|.*_num|.*_idx.*)")

# Words in the name of a metric.
LOWER_IS_BETTER = {"loss", "wer", "cer", "ter", "ppl", "perplexity", "error", "err", "eer", "fid", "nll"}
LOWER_IS_BETTER |= {"mse", "mae", "rmse"}
HIGHER_IS_BETTER = {"acc", "accuracy", "bleu", "f1", "auc", "auroc", "map", "iou", "miou", "dice", "psnr"}
HIGHER_IS_BETTER |= {"ssim", "rouge", "fitness", "precision", "recall", "reward", "top1", "top5"}

# Files and folders.
ALIAS = re.compile(r"last|latest|best|init|final")  # In the name of a copy of some step's checkpoint.
CHECKPOINT_FOLDERS = ("checkpoints", "checkpoint")
_STEP_FOLDER = re.compile(
    r"(?P<named>(checkpoint|ckpt|(global_)?step|iter(ation)?|epoch)s?[-_]?\d+)|\d+|.*=.*"
)


def may_be_step_folder(name: str) -> bool:
    """Such as `step_500`, but also `500` or `epoch=3`, which could as well name a run."""
    return _STEP_FOLDER.fullmatch(name) is not None


def is_step_folder(name: str) -> bool:
    match = _STEP_FOLDER.fullmatch(name)
    return match is not None and match["named"] is not None
