"""The plan of an average in parts, as it lies in the folder OUTPUT.parts beside those parts."""

import abc
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, ClassVar

from distavg import storage
from distavg.errors import InputError, OutputError
from distavg.options import Options, PathLike, RunOptions, resolve
from distavg.planning import record
from distavg.planning.output_plan import RunPlan
from distavg.report import Plan, Report
from distavg.run import Job, Progress
from distavg.selection.choices import Choice, Selection, Source
from distavg.sinks.base import Target
from distavg.sinks.files import write_file
from distavg.sinks.targets import FileTarget
from distavg.storage import File, paths, staging

_PLAN = "plan.json"
_OURS = re.compile(r"plan\.json|part-\d+\.(pt|json)")
_DRAFT = re.compile(r"\.draft-[0-9a-f]+-\w+")  # Hidden, so that no search takes it for a checkpoint.
_UNSIGNED = ("digest", "run", "report")  # What bears on no part.


@dataclass(frozen=True)
class SplitFile(abc.ABC):
    """What the two ways to divide the work have in common."""

    VERSION: ClassVar[int]
    folder: str
    fields: dict[str, Any]

    @classmethod
    @abc.abstractmethod
    def check(cls, selection: Selection) -> None:
        """Refuse what these parts cannot do."""

    @classmethod
    @abc.abstractmethod
    def describe(cls, fields: dict[str, Any], plan: RunPlan, job: Job, parts: int) -> dict[str, Any]:
        """The common `fields`, with all else that decides the parts."""

    @classmethod
    @abc.abstractmethod
    def to_report(cls, summary: Plan) -> dict[str, Any]:
        """What the merge is to say of the whole job."""

    @property
    @abc.abstractmethod
    def parts(self) -> range: ...

    def prepare(self, targets: Sequence[FileTarget]) -> None:
        """Once the plan is saved."""
        self._remove_drafts()

    @abc.abstractmethod
    def has_part(self, index: int) -> bool: ...

    @abc.abstractmethod
    def run_part(self, index: int, progress: Progress | None) -> Report: ...

    @abc.abstractmethod
    def problems(self) -> Iterator[str]:
        """What keeps the parts from being merged."""

    @abc.abstractmethod
    def merge(self, force: bool, progress: Progress | None) -> Report: ...

    @classmethod
    def of(cls, described: dict[str, Any], options: Options, summary: Plan) -> "SplitFile":
        run = RunOptions.__annotations__
        fields = {
            "version": cls.VERSION,
            **described,
            "options": {k: v for k, v in options.items() if k not in run},
        }
        fields |= {"digest": record.digest(fields), "run": {k: v for k, v in options.items() if k in run}}
        fields["report"] = cls.to_report(summary)
        return cls(fields["output"] + ".parts", fields)

    def save(self) -> bool:
        """Write the plan, and say whether it took the place of a different one."""
        earlier = self.read(_PLAN) or {}
        if "sources" not in earlier and self._files():
            raise OutputError(
                f"{self._files()[0]} belongs to no plan, and the parts would replace it. "
                "Move it away, or choose another -o."
            )
        is_same_job = all(earlier.get(key) == self.fields[key] for key in ("inputs", "options"))
        is_new = bool(earlier) and earlier.get("digest") != self.fields["digest"]
        if is_new and not (is_same_job or self.fields["run"]["force"]):
            raise OutputError(
                f"{self.folder} holds the plan of another average, whose jobs may still be waiting. "
                "Choose another -o, or pass --force to replace it."
            )
        write_file(paths.join(self.folder, _PLAN), json.dumps(self.fields, indent=1).encode())
        return is_new

    def keep_private(self, targets: Sequence[Target]) -> None:
        """An output that is replaced may be private, and the parts hold its weights."""
        if not paths.is_url(self.folder) and any(storage.look(target.path) for target in targets):
            with contextlib.suppress(OSError):
                os.chmod(self.folder, 0o700)

    def is_current(self) -> bool:
        """Whether it has neither been merged nor replaced meanwhile."""
        return bool((self.read(_PLAN) or {}).get("digest") == self.fields["digest"])

    def remove(self) -> None:
        self._remove_drafts()
        for path in (*self._files(), self.folder):
            with contextlib.suppress(OutputError):  # What someone else put there stays.
                storage.remove(path)

    def _remove_drafts(self, but: Iterable[str] = ()) -> None:
        for path in set(self._files(_DRAFT)).difference(but):
            staging.discard(path)

    def _files(self, pattern: re.Pattern[str] = _OURS) -> list[str]:
        """The parts, and last the plan."""
        names = storage.children(self.folder) if storage.look(self.folder) else {}
        return [paths.join(self.folder, name) for name in sorted(filter(pattern.fullmatch, names))]

    def draft_path(self, output: int | str) -> str:
        """It is this plan's alone, so that a part of an earlier one, still running, cannot write to it."""
        return paths.join(self.folder, f".draft-{self.fields['digest'][:16]}-{output}")

    def read(self, name: str) -> dict[str, Any] | None:
        return _read(self.folder, name)

    def write(self, name: str, fields: dict[str, Any]) -> None:
        write_file(paths.join(self.folder, name), json.dumps(fields).encode())

    def options(self, **changes: Any) -> Options:
        return resolve(self.fields["options"] | self.fields["run"] | changes)

    def unchanged_source(self, number: int) -> Source:
        """A checkpoint, which must still be as it was when the plan was made."""
        planned = self.fields["sources"][number]
        when = "after the split. Split or submit again."

        def check(file: File, sample: str | None) -> None:
            storage.check_unchanged(file, when)
            if sample and sample != storage.sample_digest(file):
                raise InputError(f"{file.path} changed {when}")

        files = [File(path, size, version, 0) for path, size, version in planned["files"]]
        storage.each(lambda pair: check(*pair), list(zip_longest(files, planned.get("samples", ()))))
        return Source(storage.stat(planned["path"]), planned["step"])

    def selection(self, sources: list[Source], choices: list[Choice]) -> Selection:
        """With the base and the form that the options name, and with what no output may replace."""
        fields, options = self.fields, choices[0].options
        found = storage.each(storage.look, [source["path"] for source in fields["sources"]])
        selection = Selection(
            sources,
            choices,
            protected=list(filter(None, found)),
            run_folders=[File(path, 0, "", 0) for path in fields["runs"]],
        )
        if options["base"]:
            selection.add_base(self.unchanged_source(len(fields["sources"]) - 1).file)
        if options["like"]:
            selection.add_like(storage.stat(str(options["like"])))
        return selection


def load(folder: PathLike, kinds: Iterable[type[SplitFile]]) -> SplitFile:
    path, by_version = paths.clean(folder), {kind.VERSION: kind for kind in kinds}
    if (fields := _read(path, _PLAN)) is None:
        raise InputError(f"{path} holds no plan. `distavg split` writes one, and the merge removes it.")
    version = fields.get("version", min(by_version))
    if version not in list(by_version):
        raise InputError(f"The plan in {path} is from a newer distavg. Upgrade, or split again.")
    if fields.get("digest") != record.digest({k: v for k, v in fields.items() if k not in _UNSIGNED}):
        raise InputError(f"The plan in {path} is damaged or was edited. Split again.")
    return by_version[version](path, fields)


def _read(folder: str, name: str) -> dict[str, Any] | None:
    file = storage.look(paths.join(folder, name))
    return file and (record.parse(storage.read_text(file)) or {})
