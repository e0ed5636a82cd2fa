"""From a selection and its checkpoints' headers to a plan for each output. Planning starts here."""

from collections.abc import Mapping
from dataclasses import replace

from distavg.discovery.catalog import Catalog, Schema
from distavg.discovery.sections import find_structure, main_section
from distavg.formats.checkpoint import Checkpoint, Extents
from distavg.options import declared_sections
from distavg.planning import configs, record, tokenizers
from distavg.planning.adapters import choosing
from distavg.planning.adapters.choosing import Inputs
from distavg.planning.headers import SourceInfo
from distavg.planning.matching import section_for
from distavg.planning.output_plan import Given, OutputPlan, RunPlan, Template
from distavg.planning.pairing import NamedSchema
from distavg.planning.template import Scope, TemplateBuilder
from distavg.planning.updates import Approximation
from distavg.selection.choices import Choice, Selection


def open_references(selection: Selection, catalog: Catalog) -> dict[int, Checkpoint]:
    """The references and the base: the checkpoints of which more than their sections is needed."""
    sources = {choice.reference for choice in selection.choices}
    if selection.base is not None:
        sources.add(selection.base)
    # The newest first, since the catalog may still have its tree.
    return {source: catalog.open(selection.sources[source].file) for source in sorted(sources, reverse=True)}


class Planner:
    """`headers` has one for each source, equal schemas being one object. The `opened` trees are edited."""

    def __init__(
        self,
        selection: Selection,
        headers: list[SourceInfo],
        opened: dict[int, Checkpoint],
        scope: Scope,
        catalog: Catalog,
    ) -> None:
        self._selection, self._headers, self._scope, self._catalog = selection, headers, scope, catalog
        self._options = selection.choices[0].options
        self._unedited = dict(opened)
        self._extents: dict[int, Extents] = {source: each.extents for source, each in opened.items()}
        numbers: dict[Schema, int] = {}
        self._schema_of = [numbers.setdefault(header.schema, len(numbers)) for header in headers]
        self._notices = list(selection.notices)
        self._templates: dict[int, Template] = {}  # By the source that gives them their form.

    def plan(self) -> RunPlan:
        selection = self._selection
        files = [list(header.files) for header in self._headers]  # Before planning locates more.
        outputs = []
        for choice in selection.choices:
            template = self._template_for(choice)
            outputs.append(
                OutputPlan(choice, template, record.make(choice, selection, files, template.adapter))
            )
        return RunPlan(selection, outputs, self._schema_of, self._extents, self._notices)

    def _template_for(self, choice: Choice) -> Template:
        options, base, inputs = self._options, self._selection.base, self._inputs(choice.reference, [choice])
        header = self._headers[choice.reference]
        if self._scope is Scope.SAMPLE:
            return self._plain(choice.reference)
        sections = choosing.sections_of(header.adapters, self._only(inputs))
        choosing.check_options(options, bool(sections), self._path(choice.reference))
        by_factors = options["factors"] or options["keep_optimizer"] or not sections
        if by_factors and header.adapters:
            choosing.check_factors(inputs, sections, choice, self._notices.append)
        if not sections:
            return self._plain(choice.reference)
        if base is not None:
            section = choosing.to_merge(inputs, sections, self._headers[base].schema, options)
            if section is not None:
                return self._templates.get(base) or self._merged(choice.reference, section, base)
        if by_factors:
            template = replace(self._plain(choice.reference), adapter={"update": "factors"})
        elif list(choice.coefficients.values()) == [1] and not options["rank"]:  # Any kind can be copied.
            template = self._build(inputs, self._take(choice.reference), {}, {})
        else:
            return self._combined(inputs, sections, choice)
        if self._scope is Scope.ALL and not self._catalog.is_written_as(choice.path, template.contents.form):
            choosing.check_metadata_is_kept(header, sections, choice.path)
        return template

    def _plain(self, reference: int) -> Template:
        """The outputs that have one reference share it, so it is checked against the inputs of all those."""
        if reference not in self._templates:
            choices = [choice for choice in self._selection.choices if choice.reference == reference]
            self._templates[reference] = self._build(
                self._inputs(reference, choices), self._take(reference), {}, {}
            )
        return self._templates[reference]

    def _inputs(self, reference: int, choices: list[Choice]) -> Inputs:
        sources = sorted({source for choice in choices for source in choice.coefficients})
        paths = {source: self._path(source) for source in (*sources, reference)}
        return Inputs({source: self._headers[source] for source in paths}, paths, reference, sources)

    def _path(self, source: int) -> str:
        return self._selection.sources[source].file.path

    def _named(self, source: int) -> NamedSchema:
        return self._headers[source].named(self._path(source))

    def _only(self, inputs: Inputs) -> str | None:
        """For adapters: the reference's one section that is written. With a base, `--only` may be its."""
        only, header = self._options["only"], self._headers[inputs.reference]
        if not header.adapters or (self._options["base"] and only not in header.schema.sections):
            return None
        if not only:
            is_alone = self._scope is Scope.MAIN_SECTION or self._options["like"]
            return main_section(header.schema.sections) if is_alone else None
        return section_for(only, self._named(inputs.reference), list(map(self._named, inputs.sources)))

    def _take(self, source: int) -> Checkpoint:
        """A tree that nothing has edited."""
        if source not in self._unedited:
            self._unedited[source] = self._catalog.open(self._selection.sources[source].file)
            self._extents[source] = self._unedited[source].extents
        return self._unedited.pop(source)

    def _build(
        self,
        inputs: Inputs,
        reference: Checkpoint,
        given: dict[str, dict[str, Given]],
        rests: Mapping[int, Schema],
    ) -> Template:
        """For the sections of adapters, `rests` has each source's schema without what is `given`."""
        base, notify = self._selection.base, self._notices.append
        compared = {self._path(s): self._headers[s] for s in (*inputs.paths, base) if s is not None}
        configs.compare({path: info.configs for path, info in compared.items()}, reference.path, notify)
        tokenizers.compare(
            {path: info.tokenizer_files for path, info in compared.items()}, reference.path, notify
        )
        # The oldest source that has a schema stands for it.
        examples = {
            self._schema_of[source]: self._named(source)._replace(
                schema=rests.get(source, self._headers[source].schema)
            )
            for source in reversed(inputs.sources)
        }
        builder = TemplateBuilder(
            reference=reference,
            schema=rests.get(inputs.reference, self._headers[inputs.reference].schema),
            inputs=examples,
            base=None if base is None else self._unedited[base],
            given=given,
            options=self._options,
            notify=notify,
        )
        return self._dressed(builder.build(self._scope), reference)

    def _dressed(self, template: Template, reference: Checkpoint) -> Template:
        if not self._selection.like:
            return template
        from distavg.planning import like

        return like.dress(
            template, reference, self._catalog.read_form(self._selection.like), self._notices.append
        )

    def _combined(self, inputs: Inputs, sections: list[str], choice: Choice) -> Template:
        """Its ranks depend on its sources, so no other output shares it."""
        from distavg.planning.adapters.combining import Combination  # Other jobs start sooner without it.

        reference, only = self._take(choice.reference), self._only(inputs)
        structure = find_structure(reference, declared_sections(self._options))
        form = reference.form if only is None else reference.form.of_section(only)
        keeps_form = self._scope is Scope.ALL and self._catalog.is_written_as(choice.path, form)
        selection = self._selection
        is_for_a_model = self._scope is Scope.MAIN_SECTION or selection.is_for_a_model or bool(selection.like)
        found = {section: choosing.read(inputs, section) for section in sections}
        combinations = [
            Combination(
                found[name], choice, structure.sections[name], reference.form, keeps_form, is_for_a_model
            )
            for name in sections
        ]
        for combination in combinations:
            combination.plan()
        if self._selection.like:
            choosing.check_like(inputs, self._catalog.read_form(self._selection.like))
        given = {combination.section.name: combination.given for combination in combinations}
        template = self._build(inputs, reference, given, choosing.without_layers(inputs, found))
        adapter, approximation = choosing.outcome(combinations, choice, self._notices.append)
        return replace(template, adapter=adapter, approximation=approximation)

    def _merged(self, reference: int, section: str, base: int) -> Template:
        """All outputs share it, and so one read of the base."""
        from distavg.planning.adapters.merging import Merge  # Other jobs start sooner without it.

        options, notify = self._options, self._notices.append
        inputs = self._inputs(reference, self._selection.choices)
        merge = Merge(
            choosing.read_to_merge(inputs, section),
            inputs.reference,
            self._named(base),
            self._schema_of,
            options,
            notify,
        )
        given, checkpoint = merge.plan(), self._take(base)
        builder = TemplateBuilder(
            reference=checkpoint,
            schema=self._headers[base].schema,
            inputs={},
            base=None,
            given=given,
            options=options if self._only(inputs) is None else options | {"only": None},
            notify=notify,
            is_base=True,
        )
        template = self._dressed(builder.build(self._scope), checkpoint)
        updates = dict.fromkeys(
            change.computed.update
            for changes in given.values()
            for change in changes.values()
            if change.computed
        )
        self._templates[base] = replace(
            template,
            schemas=merge.schemas,
            adapter={"update": "merged"},
            approximation=Approximation(list(updates), options["rank"], None) if options["rank"] else None,
        )
        return self._templates[base]
