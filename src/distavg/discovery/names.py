"""What the name of a checkpoint says: a step, an epoch, scores, or only some numbers."""

import re
from collections.abc import Collection, Sequence

from distavg import frameworks
from distavg.discovery.candidates import TrainingInfo
from distavg.formats.registry import SUFFIX
from distavg.frameworks import conventions
from distavg.storage import File, paths

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_ANY_NUMBER = re.compile(rf"(?<==)-?(?:nan|inf)|(?:(?<=[=_])-)?{_NUMBER}")
_STEP = re.compile(
    r"(?<![a-z])(?:steps?|iter(?:ation)?s?|updates?|ba)[-_=]?(\d+k?)(?!\.?\d)|(\d+k?)_?steps?(?![-_=]?\d)"
)
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=]?(\d+)(?!\.?\d)|(\d+)_?epochs?(?![-_=]?\d)")
_SCORE = re.compile(rf"([A-Za-z][\w/@]*)=(-?(?:{_NUMBER}|nan|inf))|([A-Za-z][A-Za-z_]*?)[-_]?(\d+\.\d+)")
_NUMBER_OF_ITS_OWN = re.compile(r"(?<![A-Za-z\d])\d")  # Unlike the 50 of resnet50.
_BARE_NUMBER = re.compile(r"(?<![\d=])(?<!\d\.)(\d+k?)(?!\.?\d)")

ANY_NUMBER = "\0"  # In a pattern.


def pattern_of(name: str) -> str:
    """The name without its numbers. The names of a series have one pattern."""
    return _ANY_NUMBER.sub(ANY_NUMBER, without_copy_mark(name))


def without_copy_mark(name: str) -> str:
    return frameworks.COPY_MARK.sub("", name)


def is_named_as_average(name: str) -> bool:
    return frameworks.AVERAGE.fullmatch(SUFFIX.sub("", name)) is not None


def info_from_name(file: File) -> TrainingInfo:
    name = _telling_name(file)
    lower = name.lower()
    info = TrainingInfo(_integer(_STEP.search(lower)), _integer(_EPOCH.search(lower)))
    for key, value, other_key, other_value in _SCORE.findall(name):
        if not conventions.NO_SCORE.fullmatch(key or other_key):
            info.scores[key or other_key] = float(value or other_value)
    if file.is_folder and frameworks.SAVE_COUNTER.fullmatch(name):
        info.epoch = _integer(_BARE_NUMBER.search(name))
    if info.step is None and info.epoch is None:
        info.bare_numbers = [_integer(match) or 0 for match in _BARE_NUMBER.finditer(lower)]
    return info


def _telling_name(file: File) -> str:
    """Without what says nothing, and with its folder's name where that is part of what it says."""
    name = SUFFIX.sub("", without_copy_mark(paths.name(file.path)))
    name = frameworks.NAME_NOISE.sub("", frameworks.RANK_IN_PATH.sub("", name))
    folder = paths.parent(paths.absolute(file.path))
    if "=" in name:
        while re.search(r"=.*[A-Za-z]$", paths.name(folder)):  # A metric such as val/acc made a folder.
            name, folder = f"{paths.name(folder)}/{name}", paths.parent(folder)
    elif not _NUMBER_OF_ITS_OWN.search(name) and conventions.may_be_step_folder(paths.name(folder)):
        name = f"{paths.name(folder)}/{name}"
    return name


def _integer(match: re.Match[str] | None) -> int | None:
    return int(next(filter(None, match.groups())).replace("k", "000")) if match else None


def interpret_bare_numbers(run: Sequence[TrainingInfo], unreadable: Collection[TrainingInfo] = ()) -> None:
    """Let a bare number serve as the step and as the epoch, unless the checkpoints show which it is."""
    numbered = [info for info in run if info.bare_numbers]
    numbers = _telling_numbers(numbered)
    if not numbers:
        return
    pairs = list(zip(numbered, numbers, strict=True))
    unreadable_ids = set(map(id, unreadable))
    readable = [(info, number) for info, number in pairs if id(info) not in unreadable_ids]
    # A name and an envelope may count epochs from 0 and from 1.
    is_epoch = any(info.epoch is not None for info in numbered) and all(
        info.epoch is not None and abs(info.epoch - number) <= 1 for info, number in readable
    )
    fits_as_step = all(info.step in (None, number) for info, number in pairs)
    fits_as_epoch = all(info.epoch is None and info.step != number for info, number in pairs)
    for info, number in pairs:
        if info.step is None and fits_as_step and not is_epoch:
            info.step = number
        if info.epoch is None and (is_epoch or fits_as_epoch):
            info.epoch = number
        info.bare_numbers = []


def _telling_numbers(numbered: list[TrainingInfo]) -> tuple[int, ...]:
    """One for each name: of several, the first that varies. None at all, if that does not tell all apart."""
    columns = list(zip(*(info.bare_numbers for info in numbered), strict=False))
    for column in columns:
        if len(set(column)) > 1:
            return column if len(set(column)) == len(column) else ()
    return columns[-1] if columns else ()
