"""SpeechBrain. A checkpoint is a folder with a file for each module, optimizer and counter."""

import re
from collections.abc import Collection, Iterator

from distavg.frameworks.base import Evidence, Framework, LogRows, Row, TrainingInfo

_META = "CKPT.yaml"


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    if _META not in evidence.members:
        return
    meta = evidence.mapping(evidence.member(_META, "yaml"))
    # The folder's name is no evidence: within one second, that of a deleted checkpoint is used again.
    if (time := evidence.number(meta.get("unixtime"))) is not None:
        info.time = (time,)
    info.step = evidence.count(evidence.member("brain.ckpt", "yaml"), "optimizer_step")
    for name in evidence.members:
        if re.fullmatch(r".*(counter|epoch).*\.ckpt", name):
            info.epoch = evidence.count(evidence.member(name, "yaml"))
    if info.epoch is not None and str(meta.get("end-of-epoch")).lower() == "true":
        info.logs.append(LogRows("train_log.txt", "epoch", (info.epoch,), parse=_rows))
        info.prefix = "valid "


def _rows(data: bytes) -> Iterator[Row]:
    """From lines such as `epoch: 1, lr: 0.1 - train loss: 0.7 - valid loss: 1.2, valid WER: 49.7`."""
    for line in data.decode(errors="replace").splitlines():
        pairs = (field.partition(": ") for field in re.split(r" - |, ", line))
        yield {("epoch" if name.lower() == "epoch" else name): value for name, _, value in pairs}


def _claims(members: Collection[str], output: str) -> bool:
    return _META in members and output.startswith("CKPT")


def _loading_hint(members: Collection[str], output: str) -> str | None:
    if _META not in members or _claims(members, output):
        return None
    return (
        "SpeechBrain's Checkpointer finds it once its name starts with CKPT, as in averaged/CKPT+average. "
        "Keep it out of a folder in which training goes on, which would take it for the reference."
    )


FRAMEWORK = Framework(
    "SpeechBrain",
    describe=_describe,
    marker_files=(_META,),
    needs_every_member=(_META,),
    loading_hint=_loading_hint,
    claims=_claims,
)
