"""Every option of the command and of the Python calls, defined once."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_args, get_origin

from distavg.errors import UsageError, spelled

PathLike = str | os.PathLike[str]
Inputs = PathLike | Sequence[PathLike]
Counts = int | str | Sequence[int]
Numbers = float | str | Sequence[float]
Scores = Mapping[Any, float | Mapping[str, float]]  # By path: one score, or several by name.
OutputDType = Literal["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


class Flag(NamedTuple):
    """How an option is read. `kind` is the type of one value."""

    help: str
    kind: type = str
    metavar: str | None = None
    default: Any = None
    many: Literal["commas", "repeats"] | None = None
    minimum: float = -math.inf


class ContentOptions(TypedDict, total=False):
    """What happens to each entry."""

    exclude: Annotated[
        str | Sequence[str],
        Flag("Copy matching tensors from the reference. Repeatable.", str, "GLOB", many="repeats"),
    ]
    section: Annotated[
        str | Sequence[str],
        Flag("Average this entry too (a dotted path). Repeatable.", str, "PATH", many="repeats"),
    ]
    missing: Annotated[
        Literal["error", "average"],
        Flag("A tensor that some inputs lack: refuse, or average those that have it.", default="error"),
    ]
    base: Annotated[
        PathLike | None,
        Flag("The model that the inputs were trained from: to complete or to merge into.", str, "CHECKPOINT"),
    ]
    rank: Annotated[int | None, Flag("For LoRAs: the closest adapter of this rank.", int, "R", minimum=1)]
    factors: Annotated[bool, Flag("For adapters: average each factor by itself.", bool, default=False)]
    dtype: Annotated[OutputDType | None, Flag("Cast floating tensors to this.")]
    accumulate: Annotated[Literal["float32", "float64"], Flag("The dtype of the sum.", default="float32")]
    keep_optimizer: Annotated[
        bool, Flag("Keep the optimizer's state, to resume from the average.", bool, default=False)
    ]


class SelectionOptions(TypedDict, total=False):
    """Which checkpoints are averaged."""

    order: Annotated[
        Literal["step", "listed", "mtime"] | None,
        Flag("What oldest means. Default: by step, and as listed if none has one."),
    ]
    min_step: Annotated[int | None, Flag("From this step on.", int, "N")]
    max_step: Annotated[int | None, Flag("Up to this step.", int, "N")]
    min_epoch: Annotated[int | None, Flag("From this epoch on.", int, "N")]
    max_epoch: Annotated[int | None, Flag("Up to this epoch.", int, "N")]
    every: Annotated[int | None, Flag("Every K-th, counted back from the newest.", int, "K", minimum=1)]
    last: Annotated[Counts | None, Flag("The newest N.", int, "N[,N...]", many="commas", minimum=1)]
    best: Annotated[Counts | None, Flag("The best N by --metric.", int, "N[,N...]", many="commas", minimum=1)]
    metric: Annotated[str | None, Flag("The score that --best ranks by.", str, "NAME")]
    mode: Annotated[
        Literal["min", "max"] | None,
        Flag("Which end is best. Default: as the run recorded, or from the name."),
    ]
    scores: Annotated[
        PathLike | Scores | None,
        Flag("Scores by checkpoint, step or epoch: CSV, JSON lines or JSON.", str, "FILE"),
    ]
    allow_fewer: Annotated[bool, Flag("Accept fewer than N checkpoints.", bool, default=False)]
    reference: Annotated[
        PathLike | None,
        Flag("The selected one that gives the output its form. Default: the last.", str, "PATH"),
    ]


class MethodOptions(TypedDict, total=False):
    """Each checkpoint's share."""

    method: Annotated[
        Literal["mean", "task-arithmetic", "ema", "step-ema", "posthoc-ema", "wma", "wsm", "power-ema"],
        Flag("How the checkpoints are weighted.", default="mean"),
    ]
    decay: Annotated[
        Numbers | None,
        Flag("For ema (a checkpoint) and step-ema (a step).", float, "D[,D...]", many="commas", minimum=0),
    ]
    warmup: Annotated[bool, Flag("For ema: cap the decay at (1 + step) / (10 + step).", bool, default=False)]
    curve: Annotated[Literal["linear", "sqrt", "cosine"] | None, Flag("For wsm. Default: linear.")]
    sigma_rel: Annotated[
        Numbers | None,
        Flag("For power-ema and posthoc-ema: the profile's width.", float, "S[,S...]", many="commas"),
    ]
    snapshot_sigma_rel: Annotated[
        Numbers | None,
        Flag("For posthoc-ema: the widths of the stored profiles 0, 1, ...", float, "S,S,...", many="commas"),
    ]
    weights: Annotated[
        Numbers | None, Flag("Coefficients for the inputs as listed.", float, "W,W,...", many="commas")
    ]
    weights_for: Annotated[
        str | Sequence[str],
        Flag("Other coefficients for the matching tensors. Repeatable.", str, "GLOB=W,W,...", many="repeats"),
    ]
    no_normalize: Annotated[bool, Flag("Do not divide coefficients by their sum.", bool, default=False)]


class RunOptions(TypedDict, total=False):
    """Where and how it runs."""

    force: Annotated[bool, Flag("Replace an existing output (never an input).", bool, default=False)]
    device: Annotated[Literal["auto", "cpu", "cuda"], Flag("Where to sum.", default="auto")]
    backend: Annotated[
        Literal["gloo", "nccl"] | None, Flag("Use a process group of this kind, even for one process.")
    ]
    parallel: Annotated[
        Literal["checkpoints", "tensors"],
        Flag("What ranks or parts divide. With tensors, each writes its range.", default="checkpoints"),
    ]
    timeout: Annotated[
        float, Flag("How long the run may go without progress.", float, "SECONDS", 600.0, minimum=1)
    ]


class ModelOptions(ContentOptions, SelectionOptions, MethodOptions, RunOptions, total=False):
    """The options that `load_average` takes. It has `only` by name."""


class Options(ModelOptions, total=False):
    """The command's options, with underscores."""

    only: Annotated[
        str | None, Flag("Write this section, or a part of one, as a bare state dict.", str, "SECTION")
    ]
    like: Annotated[
        PathLike | None,
        Flag("Write the model in the form of this one, and with its side files.", str, "CHECKPOINT"),
    ]
    max_shard_size: Annotated[
        int | str, Flag("For a whole model whose files nothing else gives.", str, "SIZE", "5GB")
    ]


def _choices(hint: Any) -> tuple[str, ...]:
    if get_origin(hint) is Literal:
        return get_args(hint)
    return tuple(choice for part in get_args(hint) for choice in _choices(part))


FLAGS: dict[str, Flag] = {name: get_args(hint)[1] for name, hint in Options.__annotations__.items()}
CHOICES = {name: _choices(get_args(hint)[0]) for name, hint in Options.__annotations__.items()}
SWEEPS = ("last", "best", "decay", "sigma_rel")
_WIDEST_PROFILE = 12**-0.5  # The sigma_rel of a plain mean over the whole run.
_METHODS_OF = {
    "decay": ("ema", "step-ema"),
    "sigma_rel": ("power-ema", "posthoc-ema"),
    "snapshot_sigma_rel": ("posthoc-ema",),
    "warmup": ("ema",),
    "curve": ("wsm",),
    "weights": ("mean", "task-arithmetic"),
    "no_normalize": ("mean", "task-arithmetic"),
}


def resolve(given: Mapping[str, Any]) -> Options:
    """Check options and fill in the defaults. One that takes many values becomes a list of texts."""
    if unknown := given.keys() - FLAGS.keys():
        raise UsageError(f"There is no option {min(unknown)!r}. The options are: {', '.join(FLAGS)}.")
    options = {name: _checked(name, given.get(name)) for name in FLAGS}
    method = options["method"]
    for name, methods in _METHODS_OF.items():
        if options[name] and method not in methods:
            raise UsageError(f"{spelled(name)} goes with --method {' or '.join(methods)}, not {method}.")
        if name in (*SWEEPS, "snapshot_sigma_rel") and method in methods and not options[name]:
            raise UsageError(f"--method {method} needs {spelled(name)}.")
    for decay in options["decay"]:
        if float(decay) > 1:
            raise UsageError(f"--decay lies between 0 and 1, not at {decay}.")
    for name in ("sigma_rel", "snapshot_sigma_rel"):
        for width in options[name]:
            if not 1e-6 <= float(width) <= _WIDEST_PROFILE:
                raise UsageError(f"{spelled(name)} lies above 0 and below 0.2887, not at {width}.")
    if method == "task-arithmetic" and not options["base"]:
        raise UsageError(
            "--method task-arithmetic needs --base, the model that the inputs were trained from."
        )
    if options["rank"] and (options["factors"] or options["keep_optimizer"]):
        raise UsageError(
            "--factors and --keep-optimizer keep the inputs' rank, so they do not go with --rank."
        )
    weights_by_glob(cast(Options, options))
    for name in ("best", "mode"):
        if options[name] and not (options["metric"] or options["scores"]):
            raise UsageError(f"{spelled(name)} needs --metric NAME. `distavg inspect` shows the scores.")
    if options["only"] and options["keep_optimizer"]:
        raise UsageError("--only writes a bare state dict, which has no place for --keep-optimizer's state.")
    if options["like"] and options["keep_optimizer"]:
        raise UsageError("--like writes the model alone, which has no place for --keep-optimizer's state.")
    in_bytes(options["max_shard_size"])
    if (options["backend"], options["device"]) in (("gloo", "cuda"), ("nccl", "cpu")):
        raise UsageError("--backend gloo goes with --device cpu, and --backend nccl with --device cuda.")
    return cast(Options, options)


def in_bytes(size: int | str) -> int:
    """From a size such as 5GB or 500MiB."""
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f"--max-shard-size takes a size such as 5GB or 500MiB, not {size!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def values(options: Options, name: str) -> list[str]:
    """The values, as typed, of a resolved option that takes many."""
    return cast(dict[str, list[str]], options)[name]


def weights_by_glob(options: Options) -> list[tuple[str, list[float]]]:
    """What `--weights-for` gives."""
    found = []
    for text in values(options, "weights_for"):
        glob, _, weights = text.rpartition("=")
        try:
            found.append((glob.strip(), [float(weight) for weight in _checked("weights", weights)]))
        except UsageError:
            glob = ""
        if not glob.strip():
            raise UsageError(
                f"--weights-for takes a glob and coefficients, as in 'head.*=1,0', not {text!r}."
            )
    return found


class Declared(NamedTuple):
    """The entries that the user has said are sections."""

    sections: Sequence[str] = ()
    only: str | None = None  # One of them. It may also be the start of some names in a section.
    has_masters: bool = False  # Whether the master weights that an optimizer keeps are a section too.


def declared_sections(options: Options) -> Declared:
    sections = [*values(options, "section"), *filter(None, [options["only"]])]
    return Declared(sections, options["only"], options["keep_optimizer"])


def _checked(name: str, value: Any) -> Any:
    flag = FLAGS[name]
    if value is None:
        return [] if flag.many else flag.default
    if name == "scores" and isinstance(value, Mapping):
        return {os.fspath(path): _scores_of(path, scores) for path, scores in value.items()}
    if not flag.many:
        return _parsed(name, value)
    value = value.tolist() if hasattr(value, "tolist") else value  # An array or a tensor.
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",")] if flag.many == "commas" else [value]
    texts = [str(item) for item in (value if hasattr(value, "__iter__") else [value])]
    for text in texts:
        _parsed(name, text)
    return texts


def _scores_of(path: PathLike, scores: Any) -> float | dict[str, float]:
    try:
        if isinstance(scores, Mapping):
            return {str(name): float(score) for name, score in scores.items()}
        return float(scores)
    except (TypeError, ValueError):
        raise UsageError(f"The score of {os.fspath(path)} must be a number, not {scores!r}.") from None


def _parsed(name: str, value: Any) -> Any:
    flag = FLAGS[name]
    if flag.kind is bool:
        return bool(value)
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if choices := CHOICES[name]:
        text = text.removeprefix("torch.")
        if text not in choices:
            raise UsageError(f"{spelled(name)} is one of {', '.join(choices)}, not {text!r}.")
    if flag.kind is str:
        return text
    try:
        number = flag.kind(text)
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and number >= flag.minimum):
        wanted = "a whole number" if flag.kind is int else "a number"
        bound = f" of at least {flag.minimum:g}" if math.isfinite(flag.minimum) else ""
        raise UsageError(f"{spelled(name)} takes {wanted}{bound}, not {text!r}.")
    return number
