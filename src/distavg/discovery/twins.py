"""Count once what is there twice: one file under two names, or two copies of one moment."""

import contextlib
from collections.abc import Iterator, Sequence

from distavg import storage
from distavg.discovery.alike import grouped
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog, Index
from distavg.discovery.sections import main_section
from distavg.errors import InputError, redact
from distavg.formats.blocks import Stored, span
from distavg.formats.checkpoint import Extents
from distavg.formats.dtypes import SIZES
from distavg.report import TWIN
from distavg.storage import File, paths

_FIRST_BYTES, _CHUNK_BYTES = 4 << 10, 4 << 20


class Twins:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._telling = ""  # The tensor in which two last differed. It is tried first, as many are frozen.

    def count_once(self, candidates: Sequence[Candidate], found: Found) -> list[Candidate]:
        """Of twins, the one that is named for its step stays, and it gains what the others know."""
        kept = dict.fromkeys(candidates)
        for twin, original in self._pairs(sorted(candidates, key=_as_original)):
            del kept[twin]
            merge(twin, original, found)
        return list(kept)

    def _pairs(self, candidates: list[Candidate]) -> Iterator[tuple[Candidate, Candidate]]:
        given = [candidate.file.path for candidate in candidates]
        identities = dict(zip(given, storage.each(storage.identity, given), strict=True))
        files = grouped(candidates, lambda candidate: identities[candidate.file.path])
        for original, *links in files.values():
            yield from ((link, original) for link in links)
        distinct = [original for original, *_ in files.values() if not original.problem]
        placed = [candidate for candidate in distinct if candidate.moment]
        originals: list[Candidate] = []
        for group in grouped(placed, lambda candidate: candidate.moment).values():
            if len(group) == 1:
                originals += group
            else:
                yield from self._among(group, [], originals)
        kinds = grouped(originals, _kind_of_moment)
        usual = max(kinds.values(), key=len, default=[])
        odd = [other for group in kinds.values() if group is not usual for other in group]
        unplaced = [candidate for candidate in distinct if not candidate.moment]
        # Numbered names are a series of their own, and no copies.
        copies = [
            other for other in (*odd, *unplaced) if other.name.pattern.is_alias or not other.name.numbers
        ]
        if usual or any(other.name.pattern.is_alias for other in copies):
            copied = set(copies)
            yield from self._among(
                copies, [*(other for other in unplaced if other not in copied), *usual], []
            )

    def _among(
        self, group: list[Candidate], earlier: list[Candidate], originals: list[Candidate]
    ) -> Iterator[tuple[Candidate, Candidate]]:
        """Pair each with one of `earlier` or of its group. Those that have no twin go into `originals`."""
        seen = list(earlier)
        for candidate in group:
            if original := self.original_of(candidate, seen):
                yield candidate, original
            else:
                originals.append(candidate)
                seen.append(candidate)

    def original_of(self, candidate: Candidate, others: Sequence[Candidate]) -> Candidate | None:
        """The last of `others` that is its twin."""
        possible = (other for other in reversed(others) if _may_be_copy(candidate, other))
        return next((other for other in possible if self._have_equal_weights(candidate, other)), None)

    def _have_equal_weights(self, one: Candidate, other: Candidate) -> bool:
        """In the sections that both have. Only what the headers leave open is read."""
        if are_one_file(one.file, other.file):
            return True
        try:
            ours, theirs = self._catalog.index(one.file), self._catalog.index(other.file)
        except InputError:  # That is an error once it is chosen.
            return False
        tensors: list[tuple[str, Stored, Stored]] = []
        for own, their in common_sections(ours, theirs):
            if own.keys() != their.keys():
                return False
            tensors += ((name, stored, their[name]) for name, stored in own.items())
        if not tensors or not all(_may_be_equal(a, ours.extents, b, theirs.extents) for _, a, b in tensors):
            return False
        tensors.sort(key=lambda entry: entry[0] != self._telling)
        with _Bytes(ours.extents) as own_bytes, _Bytes(theirs.extents) as their_bytes:
            for name, a, b in tensors:
                if any(x != y for x, y in zip(own_bytes.of(a), their_bytes.of(b), strict=True)):
                    self._telling = name
                    return False
        return True


def are_one_file(one: File, other: File) -> bool:
    """From their listings alone."""
    return bool(one.fingerprint) and one._replace(path=other.path) == other


def merge(twin: Candidate, original: Candidate, found: Found) -> None:
    _, (name, _) = paths.below_common_folder([original.file.path, twin.file.path])
    found.pass_over(twin.file, f"{TWIN} {redact(name)}")
    original.twins += [twin.file, *twin.twins]
    info, more = original.info, twin.info
    info.scores, info.modes = more.scores | info.scores, more.modes | info.modes
    original.given_scores = twin.given_scores | original.given_scores
    original.given_doubts |= twin.given_doubts


def _as_original(candidate: Candidate) -> tuple[bool, bool, bool]:
    name = candidate.name
    return candidate.is_average, name.pattern.is_alias, not (name.numbers and candidate.moment)


def _kind_of_moment(candidate: Candidate) -> tuple[str, bool]:
    """Only moments of one kind can be compared: a bare number in a name may count anything."""
    assert candidate.moment
    return candidate.moment[0], candidate.info.is_guess


def _count_from_0_and_1(one: Candidate, other: Candidate) -> bool:
    """Whether they may be of one moment, as `epoch_4.pt` and a `last.pt` that states the next epoch."""
    alias, numbered = (one, other) if one.name.pattern.is_alias else (other, one)
    if not (alias.name.pattern.is_alias and alias.states_position and alias.moment and numbered.moment):
        return False
    (unit, own), (their_unit, their) = alias.moment, numbered.moment
    return unit == their_unit and abs(own - their) == 1 and (unit == "epoch" or not numbered.states_position)


def _may_be_copy(candidate: Candidate, other: Candidate) -> bool:
    """Equal weights at different steps are no twins. Nor are files with only their weights in common."""
    if candidate.moment and other.moment:
        if _kind_of_moment(candidate) == _kind_of_moment(other):
            return candidate.moment == other.moment or _count_from_0_and_1(candidate, other)
    elif not other.moment and not (candidate.name.pattern.is_alias or other.name.pattern.is_alias):
        return False
    ours, theirs = paths.flat(candidate.run) + "/", paths.flat(other.run) + "/"
    return ours.startswith(theirs) or theirs.startswith(ours)


def common_sections(ours: Index, theirs: Index) -> list[tuple[dict[str, Stored], dict[str, Stored]]]:
    """Those of one name, or else the main one of each."""
    own, their = ours.schema.sections, theirs.schema.sections
    if common := [(own[name], their[name]) for name in own if name in their]:
        return common
    mains = main_section(own), main_section(their)
    return [] if mains[0] is None or mains[1] is None else [(own[mains[0]], their[mains[1]])]


def _may_be_equal(a: Stored, ours: Extents, b: Stored, theirs: Extents) -> bool:
    if (a.dtype, a.shape, len(a.blocks)) != (b.dtype, b.shape, len(b.blocks)):
        return False
    for own, their in zip(a.blocks, b.blocks, strict=True):
        if own._replace(extent=their.extent, offset=their.offset) != their:
            return False
        size = span(own.shape, own.strides) * SIZES[a.dtype]
        crcs = ours.crc[own.extent], theirs.crc[their.extent]
        if size == ours.size[own.extent] == theirs.size[their.extent] and all(crcs) and crcs[0] != crcs[1]:
            return False
    return True


class _Bytes(contextlib.ExitStack):
    """A checkpoint's tensors as they are stored. Each begins with a short read, which tends to settle it."""

    def __init__(self, extents: Extents) -> None:
        super().__init__()
        self._extents = extents
        self._readers: dict[int, storage.Reader] = {}

    def of(self, stored: Stored) -> Iterator[bytes]:
        for block in stored.blocks:
            file = self._extents.file[block.extent]
            if file not in self._readers:
                self._readers[file] = storage.reader(self._extents.files[file])
                self.callback(self._readers[file].close)
            position = self._extents.start[block.extent] + block.offset
            end, most = position + span(block.shape, block.strides) * SIZES[stored.dtype], _FIRST_BYTES
            while position < end:
                yield self._readers[file].read(position, min(most, end - position))
                position, most = position + most, _CHUNK_BYTES
