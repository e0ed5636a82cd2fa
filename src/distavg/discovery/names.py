"""What the name of a checkpoint says: a step, an epoch, scores, which model it is, or only some numbers."""

import enum
import re
from functools import lru_cache
from typing import NamedTuple

from distavg import frameworks
from distavg.formats.registry import SUFFIX
from distavg.frameworks import conventions
from distavg.frameworks.base import TrainingInfo
from distavg.storage import File, paths

_TOKEN = re.compile(
    r"(?P<time>20[1-3]\d(?:(?P<dash>[-_.])[01]\d(?P=dash)[0-3]\d(?:[-_t+ ]\d\d[-_:.h]?\d\d(?:[-_:.m]?\d\d)?)?"
    r"|[01]\d[0-3]\d[-_t]?[0-2]\d[0-5]\d(?:[0-5]\d)?))(?!\d)"
    # A hash, or a date whose day and month cannot be told apart.
    r"|(?P<hash>\d\d[-_.]\d\d[-_.]20[1-3]\d(?!\d)|(?<![a-z\d])(?=\d*[a-f])(?=[a-f]*\d)(?!(?:e|ba)\d+(?![a-z\d]))[a-f\d]{6,}(?![a-z\d]))"
    # The digits of a metric's name, as in top1 or rouge2=0.4, stay text.
    r"|(?P<text>(?:top|(?<![a-z])f|@)\d\d?(?![\d.]\d)|(?<=[a-z])\d+(?==)|(?:acc|ap|rouge|bleu)\d+(?=[-_]-?\d))"
    r"|(?P<multiple>\d+(?:\.\d+)?[km](?![a-z]))"
    r"|(?P<decimal>-?(?:\d+\.\d+(?!\.?\d)(?:e[-+]?\d+)?|\d+e[-+]\d+|(?<==)nan|(?<=[=-])inf(?![a-z])))"
    r"|(?P<integer>(?:(?<=[=_-])-)?\d+)",
    re.IGNORECASE,
)
_TWO_NUMBERS = re.compile(r"(\d+)\.(\d+)")
_LENGTH_OF_RUN = re.compile(r"epochs|\d[-_]?ep(och)?(?![-_=]?\d|[a-z])", re.IGNORECASE)  # As in vit_300ep.
_MARK = "\0"
DASH = "~"


class Role(enum.IntEnum):
    """What a number in a name is."""

    STEP = enum.auto()
    EPOCH = enum.auto()
    BARE = enum.auto()  # No word says what it counts.
    RUN = enum.auto()  # As in seed_2.
    PIECE = enum.auto()  # As in rank_0.
    SCORE = enum.auto()
    TIME = enum.auto()
    OTHER = enum.auto()


class Pattern(NamedTuple):
    """A name without its numbers. Names that are alike but for their numbers have equal ones."""

    text: str
    suffix: str
    roles: tuple[Role, ...]
    keys: tuple[str, ...]  # For each number, its metric or else the word before it.
    label: frozenset[str]  # The words that tell which model it is.
    is_alias: bool  # Such as `last` or `best`.


class Name:
    def __init__(self, pattern: Pattern, numbers: tuple[str, ...]) -> None:
        self.pattern, self.numbers = pattern, numbers
        self._by_role: dict[Role, tuple[str, ...]] = {}
        for role, text in zip(pattern.roles, numbers, strict=True):
            self._by_role[role] = (*self._by_role.get(role, ()), text)
        steps, epochs = self.integers(Role.STEP), self.integers(Role.EPOCH)
        # The step and the epoch, as far as words mark them.
        self.position = steps[0] if steps else None, epochs[0] if epochs else None
        self.has_position = bool(steps or epochs)
        self.time = tuple([float(re.sub(r"\D", "", text).ljust(14, "0")) for text in self.texts(Role.TIME)])

    def texts(self, role: Role) -> tuple[str, ...]:
        return self._by_role.get(role, ())

    def integers(self, role: Role) -> tuple[int, ...]:
        return tuple(map(_integer, self._by_role.get(role, ())))

    def written_scores(self) -> dict[str, str]:
        """As text. One starts with DASH if a hyphen right after its metric may or may not be a minus sign."""
        columns = zip(self.pattern.keys, self.numbers, self.pattern.roles, strict=True)
        return {key: text for key, text, role in columns if role is Role.SCORE}


def _integer(text: str) -> int:
    """Of negative numbers, only -1 counts anything: the state before training."""
    if text.isdecimal() or text == "-1":
        return int(text)
    return round(float(text.lstrip(f"-{DASH}").lower().replace("k", "e3").replace("m", "e6")))


@lru_cache(8192)
def parse(name: str) -> Name:
    suffix = SUFFIX.search(name := without_copy_mark(name))
    stem = frameworks.NAME_NOISE.sub("", name.replace(suffix[0], "") if suffix else name)
    if pair := _TWO_NUMBERS.fullmatch(stem):  # No decimal: a profile and a step.
        roles = (Role.PIECE, Role.BARE)
        return Name(
            Pattern(f"{_MARK}.{_MARK}", suffix[0] if suffix else "", roles, ("", ""), frozenset(), False),
            pair.groups(),
        )
    numbers: list[str] = []

    def take(token: re.Match[str]) -> str:
        if token.lastgroup == "text":
            return token[0]
        is_dashed = token[0][0] == "-" and stem[: token.start()][-1:].isalnum()
        numbers.append(DASH + token[0][1:] if is_dashed else token[0])
        return _MARK + ("w" if token[0].endswith(".0") else str(token.lastgroup)[0])

    marked = _TOKEN.sub(take, stem)
    return Name(_pattern(marked, suffix[0] if suffix else ""), tuple(numbers))


@lru_cache(1024)
def _pattern(marked: str, suffix: str) -> Pattern:
    """`marked` has a mark in place of each number, and after it a letter for the number's kind.

    That is the first of its group in `_TOKEN`, or "w" for a whole decimal such as 100.0.
    """
    first, *rest = marked.split(_MARK)
    texts, kinds = [first, *(text[1:] for text in rest)], [text[0] for text in rest]
    roles, keys = [], []
    for index, kind in enumerate(kinds):
        is_last = index + 1 == len(kinds)
        role, key = _role(kind, texts[index], texts[index + 1], is_last)
        if key == "batch" and Role.EPOCH in roles and role is Role.BARE:
            role = Role.STEP  # Within that epoch. By itself, it may be the batch size.
        roles.append(role)
        keys.append(key)
    words = [word for text in texts for word in conventions.words(text)]
    label = frozenset(word for word in words if not _is_plain(word) and not _is_about_scores(word))
    is_alias = any(map(conventions.ALIAS.fullmatch, words))
    return Pattern(_MARK.join(texts), suffix, tuple(roles), tuple(keys), label, is_alias)


def _role(kind: str, before: str, after: str, is_last: bool) -> tuple[Role, str]:
    if kind in "th":
        return Role.TIME if kind == "t" else Role.OTHER, ""
    word = _singular(conventions.words(before)[-1]) if re.search(r"[A-Za-z]\d*[-_=. ]*$", before) else ""
    # A word after the number counts it, as in 8epoch, unless that word has a number of its own.
    unit = re.match(r"[-_]?([A-Za-z]+)" + (r"" if is_last else r"(?![A-Za-z]*[-_=]?$)"), after)
    for counted in (word, _singular(unit[1].lower()) if unit else ""):
        if counted in conventions.STEP_WORDS or counted in conventions.EPOCH_WORDS:
            role = Role.STEP if counted in conventions.STEP_WORDS else Role.EPOCH
            return role if kind in "imw" else Role.OTHER, counted
    if word in conventions.RUN_WORDS:
        return Role.RUN, word
    if word in conventions.PIECE_WORDS:
        return Role.PIECE, word
    if (
        kind in "dw"
        and (glued := re.match(r"[A-Za-z]+", after))
        and glued[0].lower() in conventions.METRIC_WORDS
    ):
        return Role.SCORE, glued[0]  # As in 0.93acc.
    if before.endswith("=") or kind in "dw" or word in conventions.METRIC_WORDS:
        key = _metric_before(before)
        is_cut = kind == "i" and not is_last and after in ("_", "p", ",")  # 0_93 is no 0.
        is_score = key and kind != "m" and not is_cut and not conventions.NO_SCORE.fullmatch(key)
        return Role.SCORE if is_score else Role.OTHER, key
    return Role.OTHER if word == "of" else Role.BARE, word


def _metric_before(text: str) -> str:
    *earlier, last = re.split(r"[- ]", text.rstrip("-_= "))
    phase = earlier[-1].rpartition("_")[2] if earlier else ""
    has_phase = phase.lower() in (*conventions.VALIDATION_WORDS, "train", "test")
    return f"{phase}-{last}" if has_phase else without_plain_words(last)


def _singular(word: str) -> str:
    return word if word.endswith("ss") else word.removesuffix("s")


def _is_plain(word: str) -> bool:
    word = _singular(word)
    is_counting = word in conventions.STEP_WORDS or word in conventions.EPOCH_WORDS
    return is_counting or word in conventions.PLAIN_WORDS or conventions.ALIAS.fullmatch(word) is not None


def _is_about_scores(word: str) -> bool:
    return word in conventions.METRIC_WORDS or word in conventions.VALIDATION_WORDS


def without_plain_words(metric: str) -> str:
    """The metric in `best_checkpoint_val_loss`."""
    words = metric.strip("_.").split("_")
    while words and _is_plain(words[0].lower()):
        del words[0]
    return "_".join(words)


def without_copy_mark(name: str) -> str:
    return frameworks.COPY_MARK.sub("", name)


def is_named_as_average(name: str) -> bool:
    return frameworks.AVERAGE.fullmatch(SUFFIX.sub("", name)) is not None


@lru_cache(1024)
def is_named_for_state(stem: str) -> bool:
    """As `meta` or `eval_results` is, and `config` is not."""
    words = conventions.words(stem)
    return (
        bool(words)
        and all(
            _is_plain(word) or _is_about_scores(word) or _singular(word) in conventions.STATE_WORDS
            for word in words
        )
        and not {"log", "logs", "best"}.intersection(words)
    )


@lru_cache(8192)
def is_step_folder(name: str) -> bool:
    """Whether the name says that the folder is of one step: `step_500`, `epoch=3`, `checkpoint-500`."""
    parsed = parse(name)
    pattern = parsed.pattern
    if parsed.has_position:
        return not (pattern.label and _LENGTH_OF_RUN.search(name))
    numbered = (key for key, role in zip(pattern.keys, pattern.roles, strict=True) if role is Role.BARE)
    is_dated = Role.TIME in pattern.roles and conventions.words(name)[:1] in (["ckpt"], ["checkpoint"])
    return is_dated or not conventions.SNAPSHOT_WORDS.isdisjoint(numbered)


def is_plain_folder(name: str) -> bool:
    """Whether it is named for checkpoints at large, as `weights` or `best` is, and not for a run."""
    parsed = parse(name)
    return not parsed.pattern.label and not parsed.numbers


def is_alias_folder(name: str) -> bool:
    return parse(name).pattern.is_alias and is_plain_folder(name)


def is_half_a_name(folder: str) -> bool:
    """A metric with a slash, such as val/acc, turns the start of a name into a folder."""
    return "=" in folder and folder[-1].isalpha() and not is_named_as_file(folder)


def is_named_as_file(folder: str) -> bool:
    """A trainer that shards may keep the name that one file would have, as in `last.ckpt/`."""
    return any(match.end() == len(folder) for match in SUFFIX.finditer(folder))


def of_file(file: File) -> Name:
    """Its name, after those of its folders where they are part of what it says."""
    name, folder = paths.name(file.path), paths.parent(file.path)
    parsed = parse(name)
    if "=" in name and "=" in paths.absolute(folder):
        folder = paths.parent(paths.absolute(file.path))
        while is_half_a_name(paths.name(folder)):
            name, folder = f"{paths.name(folder)}/{name}", paths.parent(folder)
        return parse(name)
    if parsed.has_position or is_step_folder(name):
        return parsed
    outer, inner = _folders_above(folder if paths.is_url(folder) else paths.absolute(folder))
    has_own_number = Role.BARE in parsed.pattern.roles and re.search(r"(?<![A-Za-z\d])\d", name)
    if is_step_folder(inner) or ((inner.isdigit() or is_alias_folder(inner)) and not has_own_number):
        return parse(f"{inner}/{name}")
    return parse(f"{outer}/{inner}/{name}") if is_step_folder(outer) else parsed


@lru_cache(64)
def _folders_above(folder: str) -> tuple[str, str]:
    return paths.name(paths.parent(folder)), paths.name(folder)


def info_from(name: Name) -> TrainingInfo:
    """What it says by itself. Bare numbers and hyphens mean more among other names."""
    scores = {key: float(text.lstrip(DASH)) for key, text in name.written_scores().items()}
    return TrainingInfo(*name.position, name.time, scores=scores)
