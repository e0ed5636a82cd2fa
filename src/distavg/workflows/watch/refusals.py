"""What a running average cannot do, or must not be mixed with."""

from typing import Any

from distavg import frameworks, storage
from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Catalog
from distavg.errors import Advice, MismatchError, OutputError, UsageError, redact, spelled
from distavg.options import Options
from distavg.planning.adapters import choosing
from distavg.storage import paths
from distavg.workflows.watch.readiness import Readiness
from distavg.workflows.watch.state import State

_METHODS = ("mean", "wma", "ema", "step-ema", "power-ema")
_NOT_RUNNING = ("every", "reference", "weights", "no_normalize", "rank")


def check_options(options: Options) -> None:
    """Refuse what would change the shares of checkpoints that are gone."""
    given: dict[str, Any] = dict(options)
    unfit = [spelled(name) for name in _NOT_RUNNING if given[name]]
    if options["method"] not in _METHODS:
        unfit.insert(0, f"--method {options['method']}")
    if options["missing"] != "error":
        unfit.append("--missing average")
    if unfit:
        raise UsageError(
            f"{unfit[0]} has no running form. A watch can keep {', '.join(_METHODS)}. With --last N, it "
            "does any average of the checkpoints that are still there."
        )


def check_checkpoint(checkpoint: Candidate, catalog: Catalog, options: Options) -> None:
    if checkpoint.weight is not None:
        raise UsageError("A list with coefficients has no running form. Give a watch the run's folder.")
    index, only = catalog.index(checkpoint.file), options["only"]
    if not choosing.sections_of(index.adapters, only if only in index.schema.sections else None):
        return
    if options["base"]:
        raise UsageError("A watch cannot merge adapters as it goes. Drop --base, and merge its output.")
    if not (options["factors"] or options["keep_optimizer"]):
        factors = Advice.use(factors=True)
        raise UsageError(
            f"{checkpoint.file.path} has an adapter, whose exact average has no running form. Pass {factors} "
            "to average each factor by itself, as an EMA during training does.",
            advice=[factors],
        )


def check_place(path: str, newest: Candidate, readiness: Readiness) -> None:
    """A trainer that takes the output for a checkpoint of its own would delete a real one in its favour."""
    folders = {storage.identity(paths.parent(paths.absolute(each))) for each in (path, newest.file.path)}
    members = [name for name, _, _ in readiness.versions(newest.file)]
    if len(folders) == 1 and any(claims(members, paths.name(path)) for claims in frameworks.CLAIMS):
        raise OutputError(
            f"The trainer would take {path} for one of its checkpoints: it would resume from it, and delete "
            "others in its favour. Choose an -o outside its folder."
        )


def mismatch(stored: State, new: State, folder: str, resumed: bool) -> UsageError | None:
    """If the state is of another run, or was begun with other options."""
    anew, goes_on = Advice.use(force=True), Advice.use(resumed=True)
    otherwise = f"choose another -o, or pass {anew} to discard it and begin anew."
    if not resumed and (run := stored.has_other_run(new)):
        return UsageError(
            f"{folder} holds an average of {run}. If this run continues that one, pass {goes_on}. "
            f"Otherwise {otherwise}",
            advice=[goes_on, anew],
        )
    changed = [name for name, value in stored.options.items() if value != new.options[name]]
    if not changed or (changed == ["only"] and stored.sections == [new.options["only"]]):  # It has no other.
        return None
    value = stored.options[changed[0]]
    is_absent = value is None or value is False or value == []
    begun = f"without {spelled(changed[0])}" if is_absent else f"with {Advice((), {changed[0]: value})}"
    return UsageError(
        f"{folder} holds an average {begun}. Give what it was begun with, {otherwise}", advice=[anew]
    )


def misfit(error: MismatchError, state: State, folder: str) -> MismatchError:
    """For a checkpoint that does not fit the sums. The usual ways out would change what is in those."""
    problem = error.args[0].partition(". ")[0]
    for name in state.sums:
        problem = problem.replace(redact(paths.join(folder, name)), "the average so far")
    only = [advice for advice in error.advice if [advice.options.get("only")] == state.sections]
    first = f"Pass {only[0]} to go on with that section" if only else "Move that checkpoint out of the run"
    return MismatchError(f"{problem}. {first}, or begin a new average with another -o.", advice=only)
