"""From a selection and its checkpoints' headers to a plan for each output. Planning starts here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distavg import storage
from distavg.discovery.catalog import Catalog, Schema
from distavg.formats.checkpoint import Checkpoint
from distavg.planning import configs, like, record, tokenizers
from distavg.planning.output_plan import OutputPlan, RunPlan, Template
from distavg.planning.pairing import NamedSchema
from distavg.planning.template import Scope, TemplateBuilder
from distavg.selection.choices import Selection
from distavg.storage import File


class SourceInfo(NamedTuple):
    """What a rank tells rank 0 about one source."""

    schema: Schema
    files: list[File]
    configs: dict[str, Any]
    tokenizer_files: dict[str, tokenizers.Summed]


def read_headers(selection: Selection, sources: Sequence[int], catalog: Catalog) -> dict[int, SourceInfo]:
    indexes = catalog.indexes([selection.sources[source].file for source in sources])
    where = selection.sources[0].file.path
    summed = storage.each(lambda index: tokenizers.sum_up(index.tokenizer_files), indexes, where)
    return {
        source: SourceInfo(index.schema, index.extents.files, index.configs, tokenizer_files)
        for source, index, tokenizer_files in zip(sources, indexes, summed, strict=True)
    }


def open_references(selection: Selection, catalog: Catalog) -> dict[int, Checkpoint]:
    """The references and the base: the checkpoints of which more than their sections is needed."""
    sources = {choice.reference for choice in selection.choices}
    if selection.base is not None:
        sources.add(selection.base)
    # The newest first, since the catalog may still have its tree.
    return {source: catalog.open(selection.sources[source].file) for source in sorted(sources, reverse=True)}


def plan_run(
    selection: Selection,
    headers: list[SourceInfo],
    opened: dict[int, Checkpoint],
    scope: Scope,
    catalog: Catalog,
) -> RunPlan:
    """`headers` has one for each source, equal schemas being one object. The `opened` trees are edited."""
    numbers: dict[Schema, int] = {}
    schema_of = [numbers.setdefault(header.schema, len(numbers)) for header in headers]
    files = [list(header.files) for header in headers]  # Before planning locates more.
    notices = list(selection.notices)
    templates: dict[int, Template] = {}
    outputs = []
    for choice in selection.choices:
        if choice.reference not in templates:
            templates[choice.reference] = _template(
                choice.reference, selection, headers, numbers, opened, scope, notices, catalog
            )
        template = templates[choice.reference]
        for names in template.contents.sections.values():
            configs.check_adapter(names, choice.coefficients, notices.append)
        outputs.append(OutputPlan(choice, template, record.make(choice, selection, files)))
    extents = {source: checkpoint.extents for source, checkpoint in opened.items()}
    return RunPlan(selection, outputs, schema_of, extents, notices)


def _template(
    reference: int,
    selection: Selection,
    headers: list[SourceInfo],
    schema_numbers: dict[Schema, int],
    opened: dict[int, Checkpoint],
    scope: Scope,
    notices: list[str],
    catalog: Catalog,
) -> Template:
    """It is checked against the inputs of all the outputs that have this reference."""
    choices = [choice for choice in selection.choices if choice.reference == reference]
    sources = sorted({source for choice in choices for source in choice.coefficients})
    paths = {source: selection.sources[source].file.path for source in (*sources, reference)}
    compared = paths | (
        {} if selection.base is None else {selection.base: selection.sources[selection.base].file.path}
    )
    by_path = {path: headers[source] for source, path in compared.items()}
    configs.compare({path: info.configs for path, info in by_path.items()}, paths[reference], notices.append)
    tokenizers.compare(
        {path: info.tokenizer_files for path, info in by_path.items()}, paths[reference], notices.append
    )
    # The oldest source that has a schema stands for it.
    examples = {
        schema_numbers[headers[s].schema]: NamedSchema(headers[s].schema, paths[s], headers[s].configs)
        for s in reversed(sources)
    }
    builder = TemplateBuilder(
        reference=opened[reference],
        schema=headers[reference].schema,
        inputs=examples,
        base=None if selection.base is None else opened[selection.base],
        options=choices[0].options,
        notify=notices.append,
    )
    template = builder.build(scope)
    if not selection.like:
        return template
    return like.dress(template, opened[reference], catalog.read_form(selection.like), notices.append)
