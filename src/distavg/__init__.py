"""Average PyTorch checkpoints: streamed, verified, in constant memory."""

TYPE_CHECKING = False  # Not typing's: until the command handles Ctrl-C, any import is time for a traceback.

__all__ = [
    "Advice",
    "DistavgError",
    "EvaluationError",
    "FormatError",
    "InputError",
    "Inspection",
    "MismatchError",
    "MissingFileError",
    "NoInputsError",
    "Notice",
    "Options",
    "OutputError",
    "Plan",
    "RankError",
    "Report",
    "Search",
    "Soup",
    "Trial",
    "UsageError",
    "average",
    "average_checkpoints",
    "greedy_soup",
    "inspect",
    "kaldi",
    "load_average",
    "nn",
    "plan",
    "search",
    "update",
]

if TYPE_CHECKING:
    from distavg import kaldi, nn
    from distavg.api import average, plan
    from distavg.errors import (
        Advice,
        DistavgError,
        EvaluationError,
        FormatError,
        InputError,
        MismatchError,
        MissingFileError,
        NoInputsError,
        Notice,
        OutputError,
        RankError,
        UsageError,
    )
    from distavg.options import Options
    from distavg.report import Plan, Report
    from distavg.workflows.in_memory import average_checkpoints, load_average
    from distavg.workflows.inspection import Inspection, inspect
    from distavg.workflows.search.soup import Soup, greedy_soup
    from distavg.workflows.search.steps import Search, Trial, search
    from distavg.workflows.watch.steps import update
else:
    # Imported on first use, so that `--help` and a dry run never pay for torch.
    _HOMES = {
        "api": ("average", "plan"),
        "errors": ("Advice", "Notice", *(name for name in __all__ if name.endswith("Error"))),
        "workflows.inspection": ("Inspection", "inspect"),
        "workflows.in_memory": ("average_checkpoints", "load_average"),
        "options": ("Options",),
        "report": ("Plan", "Report"),
        "workflows.search.soup": ("Soup", "greedy_soup"),
        "workflows.search.steps": ("Search", "Trial", "search"),
        "workflows.watch.steps": ("update",),
    }

    def __getattr__(name):
        import importlib

        if name in ("kaldi", "nn"):
            return importlib.import_module(f"distavg.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"distavg.{home}"), name)
        raise AttributeError(f"module 'distavg' has no attribute {name!r}")

    def __dir__():
        return __all__
