"""What becomes of the inputs' adapters: one adapter, a merged model, or the means of their factors."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from distavg.discovery.adapter_settings import AdapterSettings
from distavg.discovery.catalog import Schema
from distavg.discovery.sections import main_section, require_main
from distavg.errors import Advice, InputError, MismatchError, UsageError
from distavg.formats.checkpoint import Checkpoint
from distavg.frameworks import peft
from distavg.options import Options
from distavg.planning import configs, pairing, wrappers
from distavg.planning.adapters import layers
from distavg.planning.adapters.layers import Adapter
from distavg.planning.headers import SourceInfo
from distavg.planning.updates import Approximation
from distavg.selection.choices import Choice

if TYPE_CHECKING:
    from distavg.planning.adapters.combining import Combination


class Inputs(NamedTuple):
    """The sources of some outputs, by number."""

    headers: Mapping[int, SourceInfo]
    paths: Mapping[int, str]
    reference: int
    sources: list[int]  # Those that have a coefficient.

    def section_in(self, source: int, section: str) -> str | None:
        """Its name for a section of the reference's."""
        ours, theirs = (self.headers[each].named(self.paths[each]) for each in (self.reference, source))
        pairs = pairing.pair_sections(ours, theirs)
        return pairs.get(section) if pairs else main_section(self.headers[source].schema.sections)


def sections_of(adapters: Mapping[str, AdapterSettings], only: str | None) -> list[str]:
    """Those that are or hold an adapter whose plain mean would be wrong."""
    names = [
        name for name, settings in adapters.items() if not any(map(peft.is_plain, settings.configs.values()))
    ]
    return names if only is None else [name for name in names if name == only]


def read(inputs: Inputs, section: str) -> dict[int, Adapter]:
    """Each source's. Those of one run are read once."""
    found, known = {}, dict[tuple[Any, ...], Adapter]()
    for source, header in inputs.headers.items():
        name = inputs.section_in(source, section)
        if name is None or (settings := header.adapters.get(name)) is None:
            raise MismatchError(
                f"{inputs.paths[source]} has no adapter, unlike {inputs.paths[inputs.reference]}. "
                "If it is the model that the adapters belong to, give it as --base."
            )
        key = (header.schema, name, json.dumps(settings))
        if key not in known:
            known[key] = layers.read(inputs.paths[source], header.schema.sections[name], settings)
        found[source] = known[key]._replace(path=inputs.paths[source])
    return found


def read_to_merge(inputs: Inputs, section: str) -> dict[int, Adapter]:
    try:
        return read(inputs, section)
    except layers.NotOneProduct as error:
        raise InputError(
            f"{error.problem} It cannot be merged here: use its own library, or drop --base."
        ) from None


def check_metadata_is_kept(reference: SourceInfo, sections: list[str], path: str | None) -> None:
    """For factors that go out unscaled, in another format than the reference's."""
    settings = (reference.adapters[name] for name in sections)
    is_in_metadata = any(each.configs and each.config_file is None for each in settings)
    if is_in_metadata and not (path or "").endswith(".safetensors"):
        raise UsageError(
            f"The adapter's scale is in its metadata, for which {path} has no place. "
            "Write a .safetensors file."
        )


def to_merge(inputs: Inputs, sections: list[str], base: Schema, options: Options) -> str | None:
    """The section that goes into the base. None, if the base has adapters too, and so only completes them."""
    ours = inputs.headers[inputs.reference].schema.sections
    section = require_main(sections, inputs.paths[inputs.reference])
    has_them = (len(wrappers.pair_names(ours[section], tensors)) for tensors in base.sections.values())
    if len(ours[section]) in has_them:
        if options["method"] == "task-arithmetic":
            raise UsageError("Task arithmetic needs a --base without adapters, to merge these into.")
        return None
    if options["keep_optimizer"]:
        raise UsageError(
            "A merged model cannot resume the adapter's training. Drop --base or --keep-optimizer."
        )
    return section


def without_layers(inputs: Inputs, found: Mapping[str, Mapping[int, Adapter]]) -> dict[int, Schema]:
    """What is left of each source for ordinary matching. `found` has the adapters by section."""
    rests = {}
    for source, header in inputs.headers.items():
        own = {inputs.section_in(source, name) or "": each[source].whole for name, each in found.items()}
        rests[source] = replace(header.schema, sections=header.schema.sections | own)
    return rests


def check_like(inputs: Inputs, like: Checkpoint) -> None:
    """Its config will stand beside factors that have the reference's scales."""
    ours = inputs.headers[inputs.reference].configs.get(peft.CONFIG, {})
    theirs = like.configs.get(peft.CONFIG, ours)
    if keys := configs.differing(peft.OF_SCALE, ours, theirs):
        raise MismatchError(
            f"The adapter of --like {like.path} has another {keys[0]} than the reference. Drop --like."
        )


def check_options(options: Options, has_adapters: bool, path: str) -> None:
    if options["rank"] and not has_adapters:
        raise UsageError(f"--rank is for LoRAs, and {path} has none.")
    if options["weights_for"] and has_adapters:
        raise UsageError(
            "--weights-for is not for adapters. Merge each into its model with --base, and combine those."
        )


def check_factors(inputs: Inputs, sections: list[str], choice: Choice, notify: Callable[[str], None]) -> None:
    """For tensors that are each averaged by themselves, and so must mean the same in all."""
    ours = inputs.headers[inputs.reference].adapters
    for source, header in inputs.headers.items():
        for section in ours:
            if theirs := header.adapters.get(inputs.section_in(source, section) or ""):
                paths = inputs.paths[source], inputs.paths[inputs.reference]
                configs.require_same_adapter(theirs.configs, ours[section].configs, *paths)
    if not sections:
        return
    options = choice.options
    if options["method"] != "posthoc-ema" and (
        min(choice.coefficients.values()) < 0 or not choice.keeps_equal
    ):
        raise UsageError(
            "An adapter's update is a product of factors, so coefficients that are negative or do not sum to "
            "1 would not scale it as you expect. For LoRAs, drop --factors and --keep-optimizer."
        )
    if len(choice.coefficients) > 1:
        why = (
            "" if options["factors"] else "So that training can resume, --keep-optimizer implies --factors. "
        )
        notify(
            f"{why}Each factor was averaged by itself. The product of the means is not the mean of the "
            "products; it is close only for checkpoints of one run."
        )


def outcome(
    combinations: list["Combination"], choice: Choice, notify: Callable[[str], None]
) -> tuple[dict[str, Any], Approximation | None]:
    """What the record is to say, and what may be lost."""
    updates = [update for combination in combinations for update in combination.updates]
    ranks = Counter(rank for combination in combinations for rank in combination.ranks.values())
    rank, asked = max(ranks, default=0), choice.options["rank"]
    if not any(update.loses(choice.coefficients) for update in updates):
        spelled = f"ranks up to {rank}" if len(ranks) > 1 else f"rank {rank}"
        hint = "" if asked else " --rank R gives the closest adapter of a lower rank."
        whose = f"{choice.path} has" if choice.path else "The adapter has"
        but = ", but for what --exclude matches" if choice.options["exclude"] else ""
        notify(f"{whose} {spelled}, and its update is exactly the weighted sum of the inputs'{but}.{hint}")
        return {"update": "exact", "rank": rank}, None
    why = None if asked else next(filter(None, (each.why_rank_is_kept for each in combinations)), None)
    return {"update": "closest", "rank": rank}, Approximation(updates, min(rank, asked or rank), why)


def judge(approximation: Approximation, error: float, path: str | None, accepts_any: bool) -> str:
    """A notice of how much is lost, unless that is too much."""
    _, rank, why = approximation
    if why and error > 0.1 and not accepts_any:
        anyway, factors = Advice.use(rank=rank), Advice.use(factors=True)
        raise UsageError(
            f"The adapter must keep the reference's rank {rank}, since {why}. That loses {error:.0%} of the "
            f"update. Pass {anyway} to accept this, or {factors} for checkpoints of one run. Adapters with "
            "their configs, written as such or merged with --base, lose nothing.",
            advice=[anyway],
        )
    kept = f" It keeps the reference's rank, since {why}." if why else ""
    return (
        f"{path or 'The result'} has the closest update of rank {rank}, "
        f"with a relative error of {100 * error:.3g}%.{kept}"
    )
