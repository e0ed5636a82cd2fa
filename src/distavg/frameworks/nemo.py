"""NeMo. Its `.ckpt` files are Lightning's, and a `.nemo` archive holds no step, epoch or score."""

from distavg.frameworks import lightning
from distavg.frameworks.base import Evidence, Framework, LogRows, TrainingInfo


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    if not evidence.wants_scores:
        return
    if "model_config.yaml" in evidence.members:
        if info.step:
            info.logs.append(lightning.rows_at(info.step - 1, info.epoch))
        elif info.epoch is not None:
            info.logs.append(LogRows(lightning.LOG, "epoch", (info.epoch,)))
    elif evidence.name.endswith(".ckpt") and evidence.has_neighbour(evidence.name[:-5] + "-EMA.ckpt"):
        info.caveat = "NeMo evaluates the EMA, so the scores are those of the -EMA.ckpt files beside these."


FRAMEWORK = Framework(
    "NeMo", describe=_describe, tokenizer_files=(r"[0-9a-f]{32}_((?:tokenizer|vocab)\.\w+)",)
)
