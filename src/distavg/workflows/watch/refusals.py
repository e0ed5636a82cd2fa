"""What a running average cannot do, or must not be mixed with."""

from typing import Any

from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Catalog
from distavg.errors import Advice, UsageError, spelled
from distavg.options import Options
from distavg.planning.adapters import choosing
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


def mismatch(stored: State, new: State, folder: str) -> UsageError | None:
    """If the state is of another run, or was begun with other options."""
    changed = [name for name, value in stored.options.items() if value != new.options[name]]
    if run := stored.has_other_run(new):
        difference = f"of {run}"
    elif not changed:
        return None
    elif (value := stored.options[changed[0]]) is None or value is False or value == []:
        difference = f"without {spelled(changed[0])}"
    else:
        difference = f"with {Advice((), {changed[0]: value})}"
    anew = Advice.use(force=True)
    return UsageError(
        f"{folder} holds an average {difference}. Give what it was begun with, choose another -o, "
        f"or pass {anew} to discard it and begin anew.",
        advice=[anew],
    )
