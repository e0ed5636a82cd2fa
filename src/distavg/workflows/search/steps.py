"""`search`: score each candidate once, and write the winner."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distavg import storage
from distavg.errors import NotFiniteError, UsageError, counted, redact
from distavg.options import Inputs, Options, PathLike, resolve
from distavg.planning import summary
from distavg.report import NOT_CHOSEN, Contribution, PassedOver
from distavg.selection import sweeps
from distavg.sinks import guard
from distavg.storage import paths
from distavg.workflows.search import scores as stored
from distavg.workflows.search.candidates import Average, Averages, check_greedy
from distavg.workflows.search.evaluator import Evaluator, remove_candidates
from distavg.workflows.search.ranking import Goal, Ranking, add_greedy_soup
from distavg.workflows.work_folder import WorkFolder

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Trial:
    """A candidate, with its score."""

    name: str
    checkpoints: list[Contribution]
    score: float
    seconds: float | None  # To average and to evaluate it. None, if an earlier search did.


@dataclass(frozen=True)
class Search:
    goal: Goal
    candidates: list[Trial]  # In the order in which they were tried.
    winner: int  # Its place among them.
    newest: int | None  # That of the newest checkpoint alone, if the order is known.
    margin: float | None  # By how much the winner beats that one.
    output: str | None
    passed_over: list[PassedOver]
    notices: list[str]


def search(
    inputs: Inputs,
    evaluate: Callable[[Any], float],
    *,
    goal: Goal,
    output: PathLike | None = None,
    model: "torch.nn.Module | None" = None,
    calibrate: Callable[[Any], object] | None = None,
    greedy: bool = False,
    progress: Callable[[Trial], None] | None = None,
    **given: "Unpack[Options]",
) -> Search:
    """Find the average that scores best, and write it to `output` if there is one.

    `evaluate` gets a candidate's path, or else `model` with the candidate loaded. `calibrate(model)` runs
    before it, and what that changes goes into the output. `progress` is called after each candidate.
    """
    options = resolve(given)
    if not callable(evaluate):
        raise UsageError("evaluate must be a function. For a command, use `distavg search --eval`.")
    _check_usage(options, goal, output, model is not None, calibrate is not None)
    if greedy:
        check_greedy(options)
    path = sweeps.output_path(output)
    averages = Averages(inputs, options, for_a_model=model is not None)
    newest, best = averages.newest(), averages.best()
    soup = averages.selected() if greedy else []
    listed = [*filter(None, (newest, best)), *([] if greedy else averages.listed())]
    if not (newest or greedy):
        listed[:0] = averages.each_alone()

    with _work_folder(path, averages) as folder:
        if model is None:
            scratch = folder.path if folder and not paths.is_url(folder.path) else None
            evaluator = Evaluator(evaluate, averages, path, scratch)
        else:
            from distavg.workflows.search.in_model import ModelEvaluator  # With it comes torch.

            evaluator = ModelEvaluator(evaluate, averages, path, model, calibrate)
        for average in [*listed, *([averages.mean_of(soup, "all")] if greedy else [])]:
            evaluator.check(average.selection)
        evaluation = [stored.identity_of(evaluate), stored.identity_of(calibrate), type(model).__name__]
        scores = stored.Scores(folder, averages.catalog, evaluation)
        if path and not options["force"]:
            scores.by_key |= _scores_in_record(path)
        trials = _Trials(evaluator, scores, progress)
        ranking = Ranking(goal, trials.score, evaluator.on_winner)
        for average in listed:
            ranking.add(average)
        if greedy:
            add_greedy_soup(ranking, averages, soup)
        winner = ranking.scored[ranking.winner]
        record = {"score": winner.score, "search": {"goal": goal, "scores": trials.by_key}}
        report = evaluator.finish(winner.average.selection, record)
        if folder:
            folder.remove(folder.index)

    notices = [*averages.notices, *trials.notices(), *(report or winner.average.selection).notices]
    newest_at = newest and ranking.add(newest)
    margin = math.nan if newest_at is None else ranking.loss(newest_at) - ranking.loss(ranking.winner)
    return Search(
        goal=goal,
        candidates=trials.done,
        winner=ranking.winner,
        newest=newest_at,
        margin=margin if math.isfinite(margin) else None,
        output=report.outputs[0].path if report else None,
        passed_over=[other.redacted() for other in averages.found.passed_over if other.reason != NOT_CHOSEN],
        notices=list(dict.fromkeys(map(redact, notices))),
    )


def _check_usage(
    options: Options, goal: str, output: PathLike | None, has_model: bool, calibrates: bool
) -> None:
    if goal not in ("min", "max"):
        raise UsageError(f"--goal is min or max, not {goal!r}.")
    if output and sweeps.is_template(str(output)):
        raise UsageError("A search writes its winner alone, so -o is one name, and no template.")
    if calibrates and not has_model:
        raise UsageError("calibrate= changes a live model, so it needs model=.")
    if calibrates and options["keep_optimizer"]:
        raise UsageError("The optimizer's state would not follow calibrate=. Drop --keep-optimizer.")


@contextlib.contextmanager
def _work_folder(output: str | None, averages: Averages) -> Iterator[WorkFolder | None]:
    if output is None:
        yield None
        return
    storage.check_writable(output)
    guard.check_apart(output, averages.found.protected)
    folder = stored.folder_for(output.rstrip("/"))
    with folder.held(output, averages.found.protected):
        if not paths.is_url(folder.path):
            remove_candidates(folder.path)
        yield folder


def _scores_in_record(output: str) -> dict[str, float | None]:
    """A search that has ended is not done again."""
    existing = storage.look(output.rstrip("/"))
    found = ((existing and guard.record_of(existing)) or {}).get("search")
    return dict(found["scores"]) if isinstance(found, dict) else {}


@dataclass
class _Trials:
    """Evaluates the candidates that have no stored score."""

    evaluator: Evaluator
    scores: stored.Scores
    progress: Callable[[Trial], None] | None
    done: list[Trial] = field(default_factory=list)
    by_key: dict[str, float | None] = field(default_factory=dict)
    _failures: list[str] = field(default_factory=list)

    def score(self, average: Average) -> float:
        selection, seconds = average.selection, None
        key = self.scores.key(selection)
        if (score := self.scores.get(key)) is None:
            self.evaluator.check_place(selection)
            started = time.perf_counter()
            try:
                score = self.evaluator.score(selection)
            except NotFiniteError as error:
                score = math.nan
                self._failures.append(f"Averages with this checkpoint lose: {error}")
            seconds = time.perf_counter() - started
            self.scores.add(key, score)
        self.by_key[key] = self.scores.by_key[key]
        checkpoints = summary.contributions(selection.choices[0], selection.sources)
        self.done.append(Trial(average.name, checkpoints, score, seconds))
        if self.progress:
            self.progress(self.done[-1])
        return score

    def notices(self) -> list[str]:
        earlier = sum(trial.seconds is None for trial in self.done)
        kept = f"An earlier search with this evaluation gave {counted(earlier, 'score')}, which were kept."
        return self._failures + ([kept] if earlier else [])
