"""What names mean in training scripts at large, whatever their framework."""

import re

# Keys of a checkpoint.
NAMES_FOR_BARE = ("model", "state_dict", "module")  # What `--only` may call a bare state dict.
PARAMETER_LIST = re.compile(r"shadow|(?<![a-z])ema|(?<!_packed_)param", re.IGNORECASE)
RUN_BEST = re.compile(r"(.*\.)?best(_.*)?|.*_best", re.IGNORECASE)  # The run's best so far, not this file's.
NO_SCORE = re.compile(
    r"(.*\.)?((cur_|global_|total_|max_|num_)?(step|epoch)s?|version|.*_num|.*_idx.*|unixtime|timestamp)"
)

# Words in the name of a metric.
LOWER_IS_BETTER = {"loss", "wer", "cer", "ter", "ppl", "perplexity", "error", "err", "eer", "fid", "nll"}
LOWER_IS_BETTER |= {"mse", "mae", "rmse"}
HIGHER_IS_BETTER = {"acc", "accuracy", "bleu", "f1", "auc", "auroc", "map", "iou", "miou", "dice", "psnr"}
HIGHER_IS_BETTER |= {"ssim", "rouge", "fitness", "precision", "recall", "top1", "top5", "ap", "ar", "mdice"}
OFTEN_NEGATIVE = {"reward", "rew", "return"}
HIGHER_IS_BETTER |= OFTEN_NEGATIVE
METRIC_WORDS = LOWER_IS_BETTER | HIGHER_IS_BETTER
VALIDATION_WORDS = {"val", "valid", "validation", "eval", "cv", "dev"}
LOG_WORDS = METRIC_WORDS | {"history", "log", "logs", "losses", "metrics", "scores", "stats"}
NEGATION_WORDS = {"neg", "negative"}

# Words in the name of a file or a folder, by what a number after them is.
STEP_WORDS = {"step", "iter", "iteration", "update", "ba", "globalstep", "timestep"}
EPOCH_WORDS = {"epoch", "ep"}
SNAPSHOT_WORDS = {"checkpoint", "ckpt", "chkpt", "snapshot", "snap", "save"}  # One of the two.
RUN_WORDS = {"version", "seed", "fold", "trial", "split"}
RUN_FOLDER_WORDS = RUN_WORDS | {"run", "exp", "experiment", "job"}  # `run_500.pt` is a step of a run.
PIECE_WORDS = {"rank", "shard", "tp", "pp", "mp", "dp", "worker", "consolidated"}
# Words that do not tell one model from another.
PLAIN_WORDS = SNAPSHOT_WORDS | {"model", "weight", "state", "dict", "global", "saved", "output", "log"}
ALIAS = re.compile(r"(best|last|latest|final|init)\w*|\w+best")  # For the checkpoint of some step.
SMOOTHED_WORDS = {"ema", "swa"}  # Weights of the same shapes that belong to no raw series.
# Words in the name of a file that is saved with a checkpoint and gives its step or its scores.
STATE_WORDS = {
    "meta",
    "metadata",
    "metric",
    "score",
    "result",
    "info",
    "stat",
    "progress",
    "training",
    "train",
}
DATA_FOLDER = re.compile(r"data(sets?)?|cache|features|latents|site-packages|node_modules|__pycache__")


def words(text: str) -> list[str]:
    """In lower case. `valLoss`, `val_loss` and `val/loss` have the same."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text).lower()
    return re.findall(r"(?<![a-z])(?:f1|top\d)|[^\W\d_]+", spaced)


def direction(metric: str) -> str | None:
    """Which end is best, "min" or "max", if the name tells."""
    found = set(words(metric))
    lower, higher = found & LOWER_IS_BETTER, found & HIGHER_IS_BETTER
    if bool(lower) == bool(higher) or found & NEGATION_WORDS:
        return None
    return "min" if lower else "max"
