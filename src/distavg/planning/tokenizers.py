"""Tell where the inputs' tokenizers differ. Their embeddings then average rows that mean different things."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.errors import InputError
from distavg.formats.headers import read_json
from distavg.storage import File


class Summed(NamedTuple):
    """A file and the CRC of its content. It is parsed only if that is not the reference's."""

    file: File
    crc: int


class _Meaning(NamedTuple):
    tokens: dict[int, str]
    chat_template: Any


def sum_up(files: Mapping[str, File]) -> dict[str, Summed]:
    summed = {}
    for name, file in files.items():
        crc = 0
        for chunk in storage.chunks(file):
            crc = crc32(chunk, crc)
        summed[name] = Summed(file, crc)
    return summed


def compare(inputs: dict[str, dict[str, Summed]], reference: str, notify: Callable[[str], None]) -> None:
    """`inputs` has each one's tokenizer files, by its path."""
    ours = inputs[reference]
    variants = {_crcs(files): path for path, files in inputs.items()}
    own: _Meaning | None = None
    for path in variants.values():
        theirs = inputs[path]
        if not (ours and theirs) or _crcs(ours) == _crcs(theirs):
            continue
        try:
            own = own or _meaning(ours)
            differences = _differences(own, _meaning(theirs))
        except InputError as error:
            notify(f"The tokenizers of {path} and {reference} could not be compared: {error}")
            continue
        binary = [name for name in ours if name.endswith(".model") and name in theirs]
        differences += [f"{name} is another" for name in binary if ours[name].crc != theirs[name].crc]
        if differences:
            notify(f"The reference's tokenizer is kept. In {path}, {'; '.join(differences)}.")


def _crcs(files: dict[str, Summed]) -> frozenset[tuple[str, int]]:
    return frozenset((name, summed.crc) for name, summed in files.items())


def _differences(ours: _Meaning, theirs: _Meaning) -> list[str]:
    found = []
    ids = ours.tokens.keys() | theirs.tokens.keys() if ours.tokens and theirs.tokens else set()
    if other := sorted(number for number in ids if ours.tokens.get(number) != theirs.tokens.get(number)):
        more = f", and {len(other) - 3:,} more tokens differ" if len(other) > 3 else ""
        each = (f"token {n} is {theirs.tokens.get(n)!r}, not {ours.tokens.get(n)!r}" for n in other[:3])
        found.append(", ".join(each) + more)
    if ours.chat_template != theirs.chat_template:
        found.append("the chat template is another")
    return found


def _meaning(files: dict[str, Summed]) -> _Meaning:
    tokens: dict[int, str] = {}
    template = None
    # The added tokens come last, and win.
    for name in sorted(files, key=lambda name: not name.startswith("vocab")):
        file = files[name].file
        if name.endswith(".jinja"):
            template = storage.read_text(file).strip()
        elif name.endswith(".txt"):
            tokens |= enumerate(storage.read_text(file).splitlines())
        elif name.endswith(".json") and isinstance(fields := read_json(file), dict):
            is_vocabulary = name.startswith(("vocab", "added_tokens"))
            tokens |= _by_id(fields) if is_vocabulary else _tokens_in(fields)
            stated = None if is_vocabulary else fields.get("chat_template")
            template = template or (stated.strip() if isinstance(stated, str) else stated)
    return _Meaning(tokens, template)


def _tokens_in(fields: dict[str, Any]) -> dict[int, str]:
    """From a tokenizer, or from its config."""
    model, added, by_id = (fields.get(key) for key in ("model", "added_tokens", "added_tokens_decoder"))
    tokens = _by_id(model.get("vocab")) if isinstance(model, dict) else {}
    entries = (
        [(token.get("id"), token) for token in added if isinstance(token, dict)]
        if isinstance(added, list)
        else []
    )
    entries += by_id.items() if isinstance(by_id, dict) else ()
    return tokens | {
        int(str(number)): str(token.get("content"))
        for number, token in entries
        if str(number).isdecimal() and isinstance(token, dict)
    }


def _by_id(vocabulary: Any) -> dict[int, str]:
    """A unigram model lists pairs of a token and its score."""
    if isinstance(vocabulary, list):
        return {
            number: str(pair[0]) for number, pair in enumerate(vocabulary) if isinstance(pair, list) and pair
        }
    pairs = vocabulary.items() if isinstance(vocabulary, dict) else ()
    return {number: token for token, number in pairs if isinstance(number, int)}
