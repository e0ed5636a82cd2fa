"""What a framework's module can say about it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

Paths = tuple[str, ...]  # Dotted paths into a checkpoint.
Patterns = tuple[str, ...]  # Regular expressions, each for a whole name unless it says otherwise.
NamedShapes = Iterable[tuple[str, tuple[int, ...]]]


class TensorNames(NamedTuple):
    """Some of a section's tensors. `applies` gets a name that has one of the `endings`, and all the names."""

    endings: tuple[str, ...]
    applies: Callable[[str, Collection[str]], bool] = lambda name, names: True


Row = Mapping[str, Any]


class LogRows(NamedTuple):
    """The rows of a run's log that are about one checkpoint: those with one of `values` in `column`."""

    path: str  # How the log's path ends.
    column: str
    values: tuple[int, ...]
    applies: Callable[[Row], bool] = lambda row: True
    parse: Callable[[bytes], Iterable[Row]] | None = None  # For a log that is no table.
    adapt: Callable[[Iterable[Row]], Iterable[Row]] = lambda rows: rows
    # If each start of the run has a log in a folder named for its time: when the checkpoint was saved.
    saved_at: str | None = None


@dataclass
class TrainingInfo:
    """Where in its run a checkpoint was saved, and how good it is."""

    step: int | None = None
    epoch: int | None = None
    time: tuple[float, ...] = ()  # Numbers that rise through the run, and count neither.
    is_guess: bool = False  # Whether a bare number in its name stands in for the step or the epoch.
    scores: dict[str, float] = field(default_factory=dict)
    modes: dict[str, str] = field(default_factory=dict)  # "min" or "max" as the run recorded.
    doubts: dict[str, str] = field(default_factory=dict)  # Scores that cannot be known, and why.
    stale: set[str] = field(default_factory=set)  # Metrics whose value in its name is of earlier weights.
    prefix: str = ""  # What its framework's users leave off the name of a validation score.
    logs: list[LogRows] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # About side files that could not be used.
    caveat: str = ""  # About its scores.


class Evidence(Protocol):
    """One checkpoint and its surroundings, for a framework to look for its step and its scores."""

    @property
    def path(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def wants_scores(self) -> bool: ...

    @property
    def envelope(self) -> dict[Any, Any]: ...

    @property
    def members(self) -> Collection[str]: ...

    def at(self, value: Any, path: str) -> Any:
        """What lies at a dotted path in `value`, through dicts and objects, or None."""

    def mapping(self, value: Any, path: str = "") -> dict[Any, Any]:
        """The dict at a dotted path in `value`, or an empty one."""

    def number(self, value: Any) -> float | None:
        """A value as a number, also if it is a tensor or text."""

    def count(self, value: Any, path: str = "") -> int | None:
        """The same, for a step or an epoch."""

    def member(self, name: str, syntax: Literal["json", "yaml"]) -> Any:
        """The content of a small file that was saved with it, or None."""

    def has_neighbour(self, name: str) -> bool: ...

    def neighbour(self, name: str) -> Any:
        """The content of another checkpoint beside this one, or None."""

    def in_name(self, name: str) -> TrainingInfo:
        """What a checkpoint's name says."""


class Framework(NamedTuple):
    """Every field is tried on every checkpoint: distavg never has to tell which framework wrote one."""

    name: str
    # Where a checkpoint has several frameworks' sections, the main one is that of the lowest number.
    # Likewise for steps and epochs.
    precedence: int = 50

    # The entries of a checkpoint.
    sections: Paths = ()
    optimizers: Paths = ()
    optimizer_keys: tuple[str, ...] = ()  # Keys that only an optimizer's state has.
    flat_optimizers: Patterns = ()  # How the names of its entries start, where a format has no nesting.
    master_weights: Patterns = ()  # The dotted paths of the weights that an optimizer keeps, and steps from.
    envelope: Patterns = ()  # Keys under which no section is looked for.
    unreadable: Mapping[str, str] = {}  # A class or function, and why it is.

    # Its step and its scores.
    steps: Paths = ()
    epochs: Paths = ()
    scores: Paths = ()  # One that ends in `.*` stands for every number below it.
    settings_groups: Patterns = ()  # Keys of a side file whose numbers are no scores.
    describe: Callable[[Evidence, TrainingInfo], None] | None = None  # Mends what the general rules found.

    # The tensors of a section.
    wrappers: Patterns = ()  # Parts of a dotted name that a wrapper adds, at any depth.
    outer_wrappers: tuple[str, ...] = ()  # Those that could also be the name of a real submodule.
    wrapper_state: tuple[str, ...] = ()  # What an outer wrapper keeps beside the model.
    unwrap: Callable[[dict[str, str]], dict[str, str]] | None = None  # Maps on from saved to plain names.
    old_names: Mapping[str, str] = {}  # A pattern, and the name that loads as it.
    tied_heads: Patterns = ()  # Tensors that a file omits if they are tied to the embedding,
    embeddings: Patterns = ()
    tie_settings: tuple[str, ...] = ()  # and the keys of a config that say whether they are.
    caveat: Callable[[str, Collection[str]], str | None] | None = None  # On a section that is written alone.
    counters: tuple[TensorNames, ...] = ()  # Never averaged and never cast.
    derived: tuple[TensorNames, ...] = ()  # Never averaged, since the mean would not be of their kind.
    optional: Patterns = ()  # Inputs may differ in having them at all.
    opaque: tuple[str, ...] = ()  # Endings of entries that are one value, whatever they hold.
    padded: tuple[str, ...] = ()  # Endings of flat master weights that have uninitialised memory in them.
    variances: tuple[str, ...] = ()  # Endings of tensors that cannot be negative.
    packed_containers: tuple[str, ...] = ()  # In the names of entries that hold one quantized layer.
    packed: Patterns = ()  # Integer tensors that hold quantized weights.
    scaled: tuple[TensorNames, ...] = ()  # float8 tensors that mean nothing without their scale.

    # Adapters, configs and metadata.
    adapter_configs: tuple[str, ...] = ()  # Files that describe an adapter.
    tokenizer_files: Patterns = ()  # Group 1, if there is one, is the name without what varies.
    dtype_settings: tuple[str, ...] = ()  # Keys of a config that name the weights' dtype.
    vocabulary_settings: tuple[str, ...] = ()  # Those that a language model has,
    width_settings: tuple[str, ...] = ()  # and that give its width
    depth_settings: tuple[str, ...] = ()  # and the number of its layers.
    outer_heads: Patterns = ()  # Tensors that lie at the top of the model that a config describes.
    # Patterns in the names that no such model has. Each with whose they are, and the way out.
    foreign_names: Mapping[str, str] = {}
    content_hashes: Patterns = ()  # Keys of text metadata that would be wrong for other weights.
    volatile_settings: Patterns = ()  # Keys of a config that may differ without a notice.
    unordered_settings: Patterns = ()  # Keys of a config whose lists are sets.

    # One rank's share of a model.
    rank_prefixes: Patterns = ()  # What stands before the rank in the path of a shard.
    world_sizes: tuple[str, ...] = ()  # Keys that say over how many ranks the model is split.
    shard_tensors: tuple[str, ...] = ()  # Endings of tensors that only a shard has.
    piece_files: Patterns = ()  # Parts of the path of a member that is a shard.
    converters: Mapping[str, str] = {}  # For such a pattern, what joins them.
    tag_folders: Patterns = ()  # Subfolders for the shards, which are no model of their own.
    tag_files: tuple[str, ...] = ()  # Files that name the one such folder beside them.
    refusal: Callable[[str, NamedShapes], str | None] | None = None  # Given a file's name and a section.

    # Files and folders in a run.
    side_files: Patterns = ()
    averages: Patterns = ()  # Without their suffix.
    recovery_files: Patterns = ()
    copy_marks: Patterns = ()  # Parts of a name that only tell it from one that was taken.
    name_noise: Patterns = ()  # Parts of a name whose number is no step.
    save_counters: Patterns = ()  # Folders whose number counts saves.

    # The members of a checkpoint that is a folder.
    model_stems: tuple[str, ...] = ()  # What a loader calls the weight file of a folder's model.
    adapter_stems: tuple[str, ...] = ()  # Those of them that may lie beside a whole model.
    weight_stems: tuple[str, ...] = ()  # Further weight files that a loader knows by name.
    marker_files: tuple[str, ...] = ()  # Files that show a folder to be one checkpoint.
    component_folders: Patterns = ()
    further_models: Patterns = ()  # Numbered files that are no steps, if the folder can be resumed from.
    weight_files: Patterns = ()  # Files that hold weights, though their suffix does not say so.
    settings_files: Patterns = ()  # Files that hold none, though their suffix says so.
    optimizer_files: Patterns = ()  # All that only resuming needs.
    master_files: Patterns = ()  # Those of them that hold master weights.
    state_files: tuple[str, ...] = ()  # Files that give its step and its scores, so that no other is read.
    envelope_members: tuple[str, ...] = ()  # Stems of members that hold what one file would hold itself.
    optimizer_folders: Patterns = ()
    resume_copies: Patterns = ()  # Paths of members that repeat the model at the top of the folder.
    log_folders: Patterns = ()
    needs_every_member: tuple[str, ...] = ()  # Files that show that the loader refuses a folder without one.
    loading_hint: Callable[[Collection[str], str], str | None] | None = None  # Given its files and its name.
    # Given the same: whether a trainer takes such a folder among its checkpoints for one of its own.
    claims: Callable[[Collection[str], str], bool] | None = None
