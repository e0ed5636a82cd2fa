"""The plan of an average in parts, as it lies in the folder OUTPUT.parts beside those parts."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from distavg import storage
from distavg.errors import InputError, OutputError
from distavg.options import Options, PathLike, RunOptions, resolve
from distavg.planning import record
from distavg.selection.choices import Source
from distavg.sinks import guard
from distavg.sinks.files import write_file
from distavg.storage import File, paths

VERSION = 1
_PLAN = "plan.json"
_OURS = re.compile(r"plan\.json|part-\d+\.(pt|json)")
_UNSIGNED = ("digest", "run", "report")  # What bears on no part.


@dataclass(frozen=True)
class SplitFile:
    folder: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, described: dict[str, Any], options: Options, report: dict[str, Any]) -> "SplitFile":
        run = RunOptions.__annotations__
        fields = {
            "version": VERSION,
            **described,
            "options": {k: v for k, v in options.items() if k not in run},
        }
        fields |= {"digest": record.digest(fields), "run": {k: v for k, v in options.items() if k in run}}
        fields["report"] = report
        return cls(fields["output"] + ".parts", fields)

    @classmethod
    def load(cls, folder: PathLike) -> "SplitFile":
        path = paths.clean(folder)
        if (fields := _read(path)) is None:
            raise InputError(f"{path} holds no plan. `distavg split` writes one, and the merge removes it.")
        if fields.get("version", VERSION) != VERSION:
            raise InputError(f"The plan in {path} is from a newer distavg. Upgrade, or split again.")
        if fields.get("digest") != record.digest({k: v for k, v in fields.items() if k not in _UNSIGNED}):
            raise InputError(f"The plan in {path} is damaged or was edited. Split again.")
        return cls(path, fields)

    def save(self) -> bool:
        """Write the plan, and say whether it took the place of a different one."""
        earlier = _read(self.folder) or {}
        if "slices" not in earlier and self._files():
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

    def remove(self) -> None:
        for path in (*self._files(), self.folder):
            with contextlib.suppress(OutputError):  # What someone else put there stays.
                storage.remove(path)

    def _files(self) -> list[str]:
        """The parts, and last the plan."""
        names = storage.children(self.folder) if storage.look(self.folder) else {}
        return [paths.join(self.folder, name) for name in sorted(filter(_OURS.fullmatch, names))]

    @property
    def parts(self) -> range:
        return range(len(self.fields["slices"]))

    def options(self, **changes: Any) -> Options:
        return resolve(self.fields["options"] | self.fields["run"] | changes)

    def part_path(self, index: int) -> str:
        return paths.join(self.folder, f"part-{index}.pt")

    def save_notices(self, index: int, notices: list[str]) -> None:
        """For the merge to repeat: few read the log of each task of an array."""
        if notices:
            fields = {"part": self.part_record(index), "notices": notices}
            write_file(paths.join(self.folder, f"part-{index}.json"), json.dumps(fields).encode())

    def notices_of(self, index: int) -> list[str]:
        fields = _read(self.folder, f"part-{index}.json") or {}
        return list(fields["notices"]) if fields.get("part") == self.part_record(index) else []

    def sources_of(self, index: int) -> list[dict[str, Any]]:
        return [self.fields["sources"][number] for number in self.fields["slices"][index]]

    def share(self, index: int) -> float:
        return math.fsum(source["coefficient"] for source in self.sources_of(index))

    def part_record(self, index: int) -> dict[str, Any]:
        """A part's record. It covers all that decides the part, so mending one input costs one part."""
        digest = record.digest([self.fields["output"], self.fields["options"], self.sources_of(index)])
        return {"version": VERSION, "plan": digest, "part": index, "share": self.share(index)}

    def _record_found(self, index: int) -> dict[str, Any] | None:
        file = storage.look(self.part_path(index))
        return file and guard.record_of(file)

    def has_part(self, index: int) -> bool:
        return self._record_found(index) == self.part_record(index)

    def problems(self) -> Iterator[str]:
        records = list(map(self.part_record, self.parts))
        for index in self.parts:
            found = self._record_found(index)
            if found is None:
                yield f"part {index} is missing or incomplete"
            elif found not in records:
                yield f"part {index} is from another plan"
            elif found != records[index]:
                yield f"part {index} is a second copy of part {found['part']}"

    def unchanged_source(self, number: int) -> Source:
        """A checkpoint, which must still be as it was when the plan was made."""
        planned = self.fields["sources"][number]
        when = "after the split. Split or submit again."
        for (path, size, version), sample in zip_longest(planned["files"], planned.get("samples", ())):
            storage.check_unchanged(file := File(path, size, version, 0), when)
            if sample and sample != storage.sample_digest(file):
                raise InputError(f"{path} changed {when}")
        return Source(storage.stat(planned["path"]), planned["step"])


def _read(folder: str, name: str = _PLAN) -> dict[str, Any] | None:
    file = storage.look(paths.join(folder, name))
    return file and (record.parse(storage.read_text(file)) or {})
