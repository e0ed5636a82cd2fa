"""What planning needs to know of each source. Each rank reads that for its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distavg import storage
from distavg.discovery.adapter_settings import AdapterSettings
from distavg.discovery.catalog import Catalog, Schema
from distavg.planning import tokenizers
from distavg.planning.pairing import NamedSchema
from distavg.selection.choices import Selection
from distavg.storage import File


class SourceInfo(NamedTuple):
    """What a rank tells rank 0 about one source."""

    schema: Schema
    files: list[File]
    configs: dict[str, Any]
    tokenizer_files: dict[str, tokenizers.Summed]
    adapters: dict[str, AdapterSettings]  # By section.

    def named(self, path: str) -> NamedSchema:
        return NamedSchema(self.schema, path, self.configs)


def read(selection: Selection, sources: Sequence[int], catalog: Catalog) -> dict[int, SourceInfo]:
    indexes = catalog.indexes([selection.sources[source].file for source in sources])
    where = selection.sources[0].file.path
    summed = storage.each(lambda index: tokenizers.sum_up(index.tokenizer_files), indexes, where)
    return {
        source: SourceInfo(index.schema, index.extents.files, index.configs, tokenizer_files, index.adapters)
        for source, index, tokenizer_files in zip(sources, indexes, summed, strict=True)
    }
