"""timm's training script."""

from distavg.frameworks.base import Evidence, Framework, LogRows, TrainingInfo


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    envelope = evidence.envelope
    if not ("state_dict" in envelope and ("arch" in envelope or "metric" in envelope)):
        return
    info.prefix = "eval_"
    metric = evidence.at(envelope, "args.eval_metric")
    if isinstance(metric, str) and "metric" in info.scores:
        info.scores[f"eval_{metric}"] = info.scores["metric"]
        info.modes["metric"] = "min" if metric == "loss" else "max"
    if info.epoch is not None:
        info.logs.append(LogRows("summary.csv", "epoch", (info.epoch,)))


FRAMEWORK = Framework(
    "timm", precedence=3, sections=("state_dict_ema",), describe=_describe, recovery_files=("recovery-.*",)
)
