"""mmengine, on which the OpenMMLab toolkits run."""

from collections.abc import Collection, Iterable, Iterator

from distavg.frameworks.base import Evidence, Framework, LogRows, Row, TrainingInfo


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    meta = evidence.mapping(evidence.envelope, "meta") if evidence.wants_scores else {}
    if "iter" not in meta or info.step is None:
        return
    log = LogRows(
        "vis_data/scalars.json", "iter", (info.step,), adapt=_by_unit, saved_at=str(meta.get("time", "~"))
    )
    info.logs.append(log)
    if info.epoch is not None and evidence.in_name(evidence.name).step is None:  # Saved at an epoch's end.
        info.logs.append(log._replace(column="epoch", values=(info.epoch,)))


def _by_unit(rows: Iterable[Row]) -> Iterator[Row]:
    """A validation row's `step` is an epoch or an iteration. The training row before it shows which."""
    training: Row = {}
    for row in rows:
        scores = {name: value for name, value in row.items() if name not in ("epoch", "iter", "step")}
        step = row.get("step")
        if "iter" in row or "lr" in row:
            training = row
            yield scores | {"iter": step}
        elif not training:
            yield scores | {"iter": step, "epoch": step}
        else:
            is_epoch = "epoch" in training and step in (training["epoch"], training["epoch"] + 1)
            yield scores | {"epoch" if is_epoch else "iter": step}


def _caveat(section: str, names: Collection[str]) -> str | None:
    if section != "ema_state_dict" or "steps" not in names:
        return None
    return "mmengine swaps the two as it saves: ema_state_dict has the raw weights, and state_dict the EMA."


FRAMEWORK = Framework(
    "mmengine",
    precedence=7,
    sections=("ema_state_dict",),
    envelope=("meta", "message_hub"),
    steps=("meta.iter",),
    epochs=("meta.epoch",),
    describe=_describe,
    wrapper_state=("steps",),
    caveat=_caveat,
)
