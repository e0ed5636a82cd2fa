"""Rows from CSV, JSON lines or JSON: a run's log, or the user's own scores."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from distavg import storage
from distavg.errors import FormatError
from distavg.formats import footprint, inert
from distavg.frameworks.base import Row
from distavg.storage import File

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)


def to_number(text: str) -> float | None:
    try:
        return float(re.sub(r"\.(?=nan|inf)", "", text.lower()))  # YAML spells them .nan and .inf.
    except ValueError:
        return None


def rows(file: File, is_growing: bool = False) -> Iterator[Row]:
    """A CSV's cells stay text. If it `is_growing`, its last line may be half written."""
    text = io.StringIO(storage.read_text(file), newline=None).read().strip()
    try:
        yield from (
            _json_rows(text, file, is_growing) if text.startswith(("{", "[")) else _csv_rows(text, is_growing)
        )
    except (ValueError, RecursionError, csv.Error) as error:
        raise FormatError(f"{file.path} cannot be parsed: {error}.") from None


def _json_rows(text: str, file: File, is_growing: bool) -> Iterator[Row]:
    first_line, _, rest = text.partition("\n")
    if not (first_line.rstrip().endswith("}") and rest.lstrip().startswith("{")):
        footprint.check_json(text.encode(), file.path)
        yield from _rows_in(json.loads(text))
        return
    for line in io.StringIO(text):
        try:
            yield from _rows_in([json.loads(line)] if line.strip() else [])
        except ValueError:
            if line.endswith("\n") or not is_growing:
                raise


def _rows_in(value: Any) -> list[Row]:
    """A list of rows, also as the one list in an object, or an object of columns. Any other is a row."""
    if isinstance(value, dict):
        columns = list(value.values())
        if columns and all(
            isinstance(column, list) and not any(map(inert.is_container, column)) for column in columns
        ):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
        lists = [
            inner
            for inner in value.values()
            if isinstance(inner, list) and inner and isinstance(inner[0], dict)
        ]
        value = lists[0] if len(lists) == 1 else [value]
    if not isinstance(value, list) or not all(isinstance(row, dict) for row in value):
        raise ValueError("its rows must be objects")
    return value


def _csv_rows(text: str, is_growing: bool) -> Iterator[Row]:
    heading = text.partition("\n")[0]
    delimiter = csv.Sniffer().sniff(heading, ",;\t").delimiter if re.search(r"[,;\t]", heading) else ","
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    columns = [name.strip() for name in next(reader, [])]
    for cells in reader:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise ValueError(f"line {reader.line_num} has more cells than the heading, {heading[:60]!r}")
        if len(cells) >= len(columns) or not is_growing:
            filled = ((name, cell.strip()) for name, cell in zip(columns, cells, strict=False))
            yield {name: _with_decimal_point(cell, delimiter) for name, cell in filled if cell}


def _with_decimal_point(cell: str, delimiter: str) -> str:
    return cell.replace(",", ".") if delimiter != "," and _DECIMAL_COMMA.fullmatch(cell) else cell
