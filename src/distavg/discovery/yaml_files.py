"""The YAML file beside a checkpoint, as far as a step or a score can stand in it."""

from collections.abc import Iterator
from typing import Any

import yaml

from distavg import limits, storage
from distavg.errors import InputError
from distavg.storage import File

_MAPPING_DEPTH = 3
_MOST_ENTRIES = 100_000


def load(file: File) -> Any:
    text = storage.read_text(file)
    try:
        return _mappings(yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)))
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{file.path} cannot be parsed: {' '.join(str(error).split())}.") from None


def _mappings(events: Iterator[Any]) -> Any:
    """The outer mappings and their text. Lists pass by unbuilt: they would take 100 times their size."""
    anchors: dict[str | None, Any] = {}
    entries = 0

    def build(event: Any, depth: int) -> Any:
        nonlocal entries
        value: Any = None
        if isinstance(event, yaml.AliasEvent):
            return anchors.get(event.anchor)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
        elif isinstance(event, yaml.MappingStartEvent) and depth < _MAPPING_DEPTH:
            value = {}
            while not isinstance(key := next(events), yaml.MappingEndEvent):
                if (entries := entries + 1) > _MOST_ENTRIES:
                    raise ValueError(f"it has more than the limit of {_MOST_ENTRIES:,} entries")
                name = str(build(key, _MAPPING_DEPTH))
                value[name] = build(next(events), depth + 1)
        else:
            _skip_collection(events)
        if event.anchor:
            anchors[event.anchor] = value
        return value

    documents = [build(next(events), 0) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    if len(documents) > 1:
        raise ValueError("it holds several documents")
    return documents[0] if documents else None


def _skip_collection(events: Iterator[Any]) -> None:
    depth = 1
    while depth:
        event = next(events)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limits.NESTING:
            raise ValueError(f"it is nested deeper than the limit of {limits.NESTING} levels")
