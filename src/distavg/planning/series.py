"""Find the one series of checkpoints among the files of a run folder or a glob."""

import posixpath
import re
import shlex
from collections import Counter
from dataclasses import dataclass, field

from natsort import natsorted
from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.errors import InputError, NoInputsError, listing
from distavg.formats import singlefile
from distavg.formats.blocks import span
from distavg.formats.dtypes import SIZES
from distavg.planning import facts, frameworks
from distavg.planning.catalog import Catalog, Index, Peek
from distavg.planning.facts import NUMBER, VERSION, Facts
from distavg.report import PassedOver
from distavg.storage import File, paths

_NUMBERS = re.compile(rf"(?<==)-?(?:nan|inf)|(?:(?<=[=_])-)?{NUMBER}")
DANGLING = "a dangling link"
_CHUNK_BYTES = 16 << 20


@dataclass(eq=False)
class Candidate:
    file: File
    peek: Peek
    weight: float | None = None


@dataclass
class Found:
    candidates: list[Candidate]
    passed_over: list[PassedOver]
    protected: list[File]  # What no output may replace.
    runs: list[File] = field(default_factory=list)  # The folders that were searched.


def one_series(files: list[File], source: str, catalog: Catalog, may_be_soup: bool = True) -> Found:
    files = natsorted(
        (file for file in files if not frameworks.SIDE_FILE.fullmatch(paths.name(file.path))),
        key=lambda file: singlefile.SUFFIX.sub("", file.path),
    )
    everything = list(map(Candidate, files, storage.each(catalog.peek, files, source)))
    root = posixpath.commonpath([posixpath.dirname(paths.flat(file.path)) for file in files] or [""])
    patterns = {
        each: _NUMBERS.sub("\0", VERSION.sub("", posixpath.relpath(paths.flat(each.file.path), root)))
        for each in everything
    }
    readable = {patterns[each] for each in everything if not each.peek.problem}
    found = Found([], [], [])
    for each in everything:
        name = paths.name(each.file.path)
        is_average = each.peek.is_average or is_named_as_average(name)
        if not is_average:
            found.protected.append(each.file)
        if is_average:
            found.passed_over.append(PassedOver(each.file.path, "an earlier average"))
        elif frameworks.RECOVERY.fullmatch(name):
            found.passed_over.append(PassedOver(each.file.path, "a recovery file"))
        elif each.file.is_dangling and "\0" not in patterns[each]:
            found.passed_over.append(PassedOver(each.file.path, DANGLING))
        elif not each.peek.has_sections:
            found.passed_over.append(PassedOver(each.file.path, "no model tensors"))
        elif patterns[each] in readable or singlefile.SUFFIX.search(name):
            found.candidates.append(each)
        elif each.file.is_dangling:
            found.passed_over.append(PassedOver(each.file.path, DANGLING))
    series = _series(found.candidates, patterns, source)
    if not (series or may_be_soup) and len(found.candidates) > 1:
        names = listing(paths.name(each.file.path) for each in found.candidates)
        raise InputError(
            f"{source} is one step with several models: {names}. Give the files, or a glob for one."
        )
    if series:
        for each in found.candidates:
            if patterns[each] != series:
                reason = "not of the series" if "\0" in patterns[each] else "unnumbered"
                reason = DANGLING if each.file.is_dangling else reason
                found.passed_over.append(PassedOver(each.file.path, reason))
        found.candidates = [each for each in found.candidates if patterns[each] == series]
    _count_twins_once(found, catalog)
    if not found.candidates:
        passed = listing(f"{paths.name(each.path)} ({each.reason})" for each in found.passed_over)
        raise NoInputsError(
            f"{source} holds no checkpoints."
            + (f" Passed over: {passed}." if passed else " If they lie deeper, give their folder or a glob.")
        )
    return found


def is_named_as_average(name: str) -> bool:
    return frameworks.EARLIER_AVERAGE.fullmatch(singlefile.SUFFIX.sub("", name)) is not None


def _series(candidates: list[Candidate], patterns: dict[Candidate, str], source: str) -> str | None:
    sizes = Counter(patterns[each] for each in candidates if "\0" in patterns[each])
    several = [pattern for pattern, size in sizes.items() if size > 1]
    known = [each.peek.facts for each in candidates if "\0" in patterns[each]]
    steps = {each.numbers[-1] if each.numbers else each.step for each in known}
    if not several and len(sizes) > 1 and len(steps) == 1 and None not in steps:
        several = [pattern for pattern in sizes if re.search(r"[-_]\0(\.[a-z]+)*$", pattern)]
    if len(several) > 1:
        globs = [_glob(next(each for each in candidates if patterns[each] == p), p) for p in several]
        raise InputError(f"{source} holds {len(several)} series of checkpoints. Choose one: {listing(globs)}")
    others = [patterns[each] for each in candidates if "\0" not in patterns[each]]
    if not several and len(sizes) == 1 and all(map(frameworks.ALIAS.search, others)):
        several = list(sizes)
    return several[0] if several else None


def _glob(member: Candidate, pattern: str) -> str:
    folder = member.file.path
    for _ in pattern.split("/"):
        folder = paths.parent(folder)
    return shlex.quote(paths.join(folder, re.sub(r"(?<==)\0", "*", pattern).replace("\0", "[0-9]*")))


def _count_twins_once(found: Found, catalog: Catalog) -> None:
    """Links to one file, and files that are named for one step."""
    first: dict[object, Candidate] = {}
    named = {each: facts.from_name(each.file) for each in found.candidates}
    is_run = len({known.step for known in named.values()}) > 1  # Otherwise it may be a soup of one step.
    for each, known in named.items():
        path = each.file.path
        twin = first.setdefault(storage.identity(path), each)
        if twin is each:
            step = (paths.parent(path), known.step, known.epoch)
            twin = first.setdefault(
                step if is_run and known.step is not None else (VERSION.sub("", path),), each
            )
        if twin is each or twin.peek.problem or each.peek.problem:
            continue
        if _fingerprint(catalog.index(twin.file)) == _fingerprint(catalog.index(each.file)):
            found.candidates.remove(each)
            found.passed_over.append(PassedOver(path, f"the same as {paths.name(twin.file.path)}"))
        elif twin.peek.facts.step == each.peek.facts.step and known != Facts():
            problem = InputError(
                f"{twin.file.path} and {path} are named for one step, but their weights differ. "
                "Do they come from two runs? List the checkpoints that you want."
            )
            twin.peek, each.peek = (one.peek._replace(problem=problem) for one in (twin, each))


def _fingerprint(index: Index) -> dict[tuple[str, str], list[int]]:
    """A CRC for each block of each tensor. It is read only where the file has none."""
    records, prints = index.records, {}
    for section, tensors in index.layout.sections.items():
        for name, stored in tensors.items():
            crcs = prints[section, name] = list(stored.shape)
            for block in stored.blocks:
                size, crc = span(block.shape, block.strides) * SIZES[stored.dtype], 0
                if size == records.size[block.record] and records.crc[block.record]:
                    size, crc = 0, records.crc[block.record]
                for done in range(0, size, _CHUNK_BYTES):
                    crc = crc32(
                        records.read(block.record, block.offset + done, min(_CHUNK_BYTES, size - done)), crc
                    )
                crcs.append(crc)
    return prints
