"""Ultralytics' YOLO. A file counts epochs from 0, and the log from 1."""

from distavg.frameworks.base import Evidence, Framework, LogRows, TrainingInfo


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    envelope = evidence.envelope
    if "train_args" not in envelope and "best_fitness" not in envelope:
        return
    if info.epoch is None:
        info.epoch = _epoch_of_finished(evidence)
    if info.epoch is not None and not evidence.mapping(envelope, "train_metrics"):
        info.logs.append(LogRows("results.csv", "epoch", (info.epoch + 1,)))


def _epoch_of_finished(evidence: Evidence) -> int | None:
    """last.pt and best.pt lose their epoch when the run ends. It is that of the row with their scores."""
    history = evidence.mapping(evidence.envelope, "train_results")
    own = evidence.mapping(evidence.envelope, "train_metrics")
    columns = {name: column for name, column in history.items() if name in own and isinstance(column, list)}
    if not columns or not isinstance(epochs := history.get("epoch"), list):
        return None
    scores = [evidence.number(own[name]) for name in columns]
    fitting = [
        evidence.count(epoch)
        for epoch, *row in zip(epochs, *columns.values(), strict=False)
        if all(_agree(evidence.number(logged), score) for logged, score in zip(row, scores, strict=True))
    ]
    if evidence.name == "last.pt":
        fitting = fitting[-1:]
    return fitting[0] - 1 if len(fitting) == 1 and fitting[0] else None


def _agree(logged: float | None, score: float | None) -> bool:
    """The log has five or six digits. NaNs agree."""
    return logged is not None and score is not None and not abs(logged - score) > 1e-4 * abs(score)


FRAMEWORK = Framework(
    "ultralytics", precedence=9, sections=("ema",), scores=("train_metrics.*",), describe=_describe
)
