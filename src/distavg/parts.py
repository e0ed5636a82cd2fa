"""One average as independent jobs: `split` fixes the plan, `run_part` does a slice, `merge` ends it.

A part is the ordinary average of its slice, kept in the sum's dtype. The merge is one more weighted sum,
with the parts' shares for coefficients and the real reference for the structure.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from distavg import storage
from distavg.api import execute, make_job
from distavg.engine.run import Job, Progress, prepare
from distavg.engine.team import Team
from distavg.errors import InputError, UsageError, listing, redact
from distavg.formats import torchfile
from distavg.formats.blocks import Slot, Tensor
from distavg.formats.script import Contents, FileSink, write_file
from distavg.options import Inputs, Options, PathLike, RunOptions, resolve
from distavg.planning import plan as planning
from distavg.planning import record
from distavg.planning.catalog import Catalog
from distavg.planning.plan import Target
from distavg.planning.selection import Choice, Selection, Source, add_base
from distavg.report import Member, Plan, Report
from distavg.storage import File, paths

VERSION = 1
_PLAN = "plan.json"
_PART = re.compile(r"part-\d+\.pt")


@dataclass(frozen=True)
class Split:
    folder: str
    parts: int
    pending: list[int] | None  # None: the output itself is already done.
    plan: Plan


def split(inputs: Inputs, output: PathLike | None, parts: int, given: Options) -> Split:
    """Check the job and write its plan beside the output. Parts of the very same plan are kept."""
    job = make_job(inputs, output, options := resolve(given))
    if options["missing"] == "average":
        raise UsageError(
            "Parts cannot do --missing average: a part's share would differ from tensor to tensor."
        )
    records: list[dict[str, Any]] = []

    def destination(
        contents: Contents, choice: Choice, noted: dict[str, Any], selection: Selection
    ) -> Target:
        if len(selection.choices) > 1:
            raise UsageError("Parts cannot do a sweep. Submit one average for each value, or use --jobs.")
        if min(choice.coefficients.values()) < 0:
            raise UsageError(
                "Parts cannot do negative coefficients: a part's share could be 0. Run it as one job."
            )
        records.append(noted | {"sections": [name for name in contents.sections if name]})
        return planning.to_files(contents, choice, noted, selection)

    catalog = Catalog(options)
    selection, prepared = prepare(
        job._replace(destination=destination), Team("cpu", options["timeout"]), catalog
    )
    assert prepared
    target = paths.absolute(prepared.targets[0].path)
    if any(redact(path) != path for path in (target, *(source.file.path for source in selection.sources))):
        raise UsageError(
            "A plan is a file, so its URLs cannot carry credentials. Put them in fsspec's configuration."
        )
    coefficients = selection.choices[0].coefficients
    count = min(parts, len(coefficients))
    sources = [
        {
            "path": paths.absolute(source.file.path),
            "step": source.step,
            "coefficient": coefficients.get(number),
        }
        | {
            "files": [
                [paths.absolute(f.path), f.size, f.version] for f in catalog.index(source.file).records.files
            ]
        }
        for number, source in enumerate(selection.sources)
    ]
    fixed = {
        "version": VERSION,
        "output": target,
        "sections": records[0].pop("sections"),
        "record": records[0],
        "options": {name: value for name, value in options.items() if name not in RunOptions.__annotations__},
        "sources": sources,
        "slices": [
            list(range(len(coefficients)))[
                len(coefficients) * k // count : len(coefficients) * (k + 1) // count
            ]
            for k in range(count)
        ],
    }
    fixed |= {
        "digest": record.digest(fixed),
        "run": {name: given.get(name) for name in RunOptions.__annotations__},
    }
    frozen = _Frozen(target + ".parts", fixed)
    if prepared.targets[0].already_done:
        return Split(frozen.folder, count, None, prepared.plan)
    write_file(paths.join(frozen.folder, _PLAN), json.dumps(fixed, indent=1).encode())
    return Split(frozen.folder, count, [k for k in range(count) if not frozen.has_part(k)], prepared.plan)


@dataclass(frozen=True)
class _Frozen:
    """A plan as `split` wrote it."""

    folder: str
    fixed: dict[str, Any]

    @classmethod
    def load(cls, folder: PathLike) -> "_Frozen":
        path = paths.clean(folder)
        if (file := storage.look(paths.join(path, _PLAN))) is None:
            raise InputError(f"{path} holds no plan. `distavg split` writes one, and the merge removes it.")
        fixed = record.parse(storage.read_text(file)) or {}
        if fixed.get("version", VERSION) != VERSION:
            raise InputError(f"The plan in {path} is from a newer distavg. Upgrade, or split again.")
        if fixed.get("digest") != record.digest(
            {k: v for k, v in fixed.items() if k not in ("digest", "run")}
        ):
            raise InputError(f"The plan in {path} is damaged or was edited. Split again.")
        return cls(path, fixed)

    def options(self, **changes: Any) -> Options:
        return resolve(self.fixed["options"] | self.fixed["run"] | changes)

    def part_path(self, index: int) -> str:
        return paths.join(self.folder, f"part-{index}.pt")

    def share(self, index: int) -> float:
        return math.fsum(
            self.fixed["sources"][number]["coefficient"] for number in self.fixed["slices"][index]
        )

    def stamp(self, index: int) -> dict[str, Any]:
        return {"version": VERSION, "plan": self.fixed["digest"], "part": index, "share": self.share(index)}

    def stamp_found(self, index: int) -> dict[str, Any] | None:
        file = storage.look(self.part_path(index))
        return file and record.of_whole_output(file)

    def has_part(self, index: int) -> bool:
        return self.stamp_found(index) == self.stamp(index)

    def source(self, number: int) -> Source:
        """A checkpoint, which must still be as it was when the plan was made."""
        planned = self.fixed["sources"][number]
        for path, size, version in planned["files"]:
            storage.check_unchanged(File(path, size, version, 0))
        return Source(storage.stat(planned["path"]), planned["step"])


def run_part(folder: PathLike, index: int, progress: Progress | None = None) -> Report:
    frozen = _Frozen.load(folder)
    if not 0 <= index < len(frozen.fixed["slices"]):
        raise UsageError(
            f"This plan has the parts 0 to {len(frozen.fixed['slices']) - 1}, and no part {index}."
        )
    # The merge does the rest. It may be only the real reference that has what --exclude and --section name.
    options = frozen.options(base=None, dtype=None, keep_optimizer=False)
    numbers, share = frozen.fixed["slices"][index], frozen.share(index)
    coefficients = {
        k: frozen.fixed["sources"][number]["coefficient"] / share for k, number in enumerate(numbers)
    }

    def select(_: Catalog) -> Selection:
        choice = Choice(frozen.part_path(index), options, coefficients, len(numbers) - 1)
        return Selection([frozen.source(number) for number in numbers], [choice], is_part=True)

    def destination(contents: Contents, choice: Choice, *_: Any) -> Target:
        def wide(tensor: Tensor) -> Slot:
            return contents.slot(
                tensor, dtype="float64" if tensor.stored.dtype == "float64" else options["accumulate"]
            )

        tree = contents.wrapped.get("", {}) | {
            name: values for name, values in contents.wrapped.items() if name
        }
        script = torchfile.script(tree, wide, json.dumps(frozen.stamp(index)))
        return Target(
            frozen.part_path(index),
            FileSink(frozen.part_path(index), {"": script}, True),
            frozen.has_part(index),
        )

    return execute(Job(options, select, destination), None, progress)


def merge(folder: PathLike, progress: Progress | None = None) -> Report:
    """Write the output, and then remove the parts and the plan."""
    frozen = _Frozen.load(folder)
    fixed, count = frozen.fixed, len(frozen.fixed["slices"])
    if problems := list(_problems(frozen)):
        raise InputError(
            f"The parts in {frozen.folder} cannot be merged: {listing(problems)}. Run those parts again."
        )
    options = frozen.options(section=fixed["sections"])
    reference = fixed["slices"][-1][-1]

    def select(_: Catalog) -> Selection:
        sources = [
            *(Source(storage.stat(frozen.part_path(k))) for k in range(count)),
            frozen.source(reference),
        ]
        choice = Choice(fixed["output"], options, {k: frozen.share(k) for k in range(count)}, count)
        selection = Selection(
            sources, [choice], protected=[File(s["path"], 0, "", 0) for s in fixed["sources"]]
        )
        if options["base"]:
            add_base(selection, frozen.source(reference + 1).file)
        return selection

    def destination(contents: Contents, choice: Choice, _: Any, selection: Selection) -> Target:
        return planning.to_files(contents, choice, fixed["record"], selection)

    report = execute(Job(options, select, destination), None, progress)
    ours = [name for name in storage.children(frozen.folder) if _PART.fullmatch(name)]
    for path in (*(paths.join(frozen.folder, name) for name in (*ours, _PLAN)), frozen.folder):
        with contextlib.suppress(OSError):  # What someone else put there stays.
            storage.remove(path)
    averaged = [each for each in fixed["sources"] if each["coefficient"]]
    members = [Member(each["path"], each["step"], None, None, each["coefficient"]) for each in averaged]
    return replace(report, outputs=[replace(report.outputs[0], checkpoints=members)])


def _problems(frozen: _Frozen) -> Iterator[str]:
    for index in range(len(frozen.fixed["slices"])):
        stamp = frozen.stamp_found(index)
        if stamp is None:
            yield f"part {index} is missing or incomplete"
        elif stamp.get("plan") != frozen.fixed["digest"]:
            yield f"part {index} is from another plan"
        elif stamp != frozen.stamp(index):
            yield f"part {index} is a second copy of part {stamp.get('part')}"
