"""Turn a map file into a grid of symbols, without asking what they mean."""

import ast
import csv
import json
import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UserError
from .grid import MAX_SIDE
from .text import read_text

_MAX_BYTES = 32 * MAX_SIDE**2  # numpy.savetxt takes 25 bytes a cell
_TOO_LARGE = f"past the limit of {MAX_SIDE}x{MAX_SIDE} cells; crop the map or scale it down"
_PADDING = " \t,;"  # what editors and spreadsheets leave around a row
_Lines = dict[str, str]  # by place, such as "line 3"


class LineError(Exception):
    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


@dataclass
class Symbols:
    places: list[str]  # of each row, for messages
    rows: list[list[str]]
    doubts: list[str] = field(default_factory=list)  # why this may be a misreading
    moving_ai: bool = False


def symbol(cell: object) -> str:
    """One spelling for each symbol: 1, '1.0', '1,0', '1.000e+00' and True are all '1'."""
    text = str(cell).upper()
    text = text if len(text) == 1 else text.strip(_PADDING + "\"'")
    try:
        return f"{float(text.replace(',', '.')) + 0:g}"
    except ValueError:
        return {"TRUE": "1", "FALSE": "0"}.get(text, text)


def read_symbols(path: str | Path) -> Symbols:
    if Path(path).stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} has over {_MAX_BYTES >> 20} MB, {_TOO_LARGE}")
    with open(path, "rb") as file:
        is_array = file.read(6) == b"\x93NUMPY"
    grid = _array(path) if is_array else _text(read_text(path))
    if not any(grid.rows):
        raise LineError("line 1", "the map has no rows")
    _check_size(len(grid.rows), max(map(len, grid.rows)))
    spelling = cache(symbol)
    grid.rows = [list(map(spelling, row)) for row in grid.rows]
    return grid


def _check_size(*sides: float) -> None:
    if max(sides) > MAX_SIDE:
        raise LineError("line 1", f"the map is {_TOO_LARGE}")


def _numbered(rows: list[Any]) -> Symbols:
    return Symbols([f"row {number}" for number in range(1, len(rows) + 1)], rows)


def _array(path: str | Path) -> Symbols:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise UserError(f"{path} is damaged or holds Python objects; save plain numbers") from None
    if array.ndim != 2:
        raise UserError(f"{path} holds an array of shape {array.shape}, and a map has two axes")
    _check_size(*array.shape)
    return _numbered(array.astype(str).tolist())


def _text(text: str) -> Symbols:
    separators = text.count(";") or text.count("\t") or text.count(",")
    _check_size(max(separators, text.count("\n")) ** 0.5 - 8)  # roughly, before any parsing
    text = re.sub(r"(?m)^ *(```|~~~)\w* *$", "", text)  # a Markdown fence; its lines still count
    if re.match(r"\s*(\{|\[\s*[\[\"'])", text):
        return _json(text)
    lines = {f"line {number}": line for number, line in enumerate(text.splitlines(), 1)}
    filled = {place: line for place, line in lines.items() if line.strip(_PADDING)}
    if not filled:
        raise LineError("line 1", "the file is empty")
    if "map" in [line.strip(_PADDING).lower() for line in list(filled.values())[1:5]]:
        return _moving_ai(filled)

    last = list(filled.values())[-1].strip(_PADDING)
    separator = next((mark for mark in ";\t," if mark in last), " ")
    numbers = sum(bool(re.search(r"\d|true|false", line, re.I)) for line in filled.values())
    if separator != " " or numbers * 2 > len(filled):
        return _table(filled, separator)
    return _drawing(lines, filled)


def _json(text: str) -> Symbols:
    try:
        try:
            content = json.loads(text)
        except json.JSONDecodeError:  # the paper writes its mazes with Python's quotes and comments
            content = ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        raise LineError(f"line {getattr(error, 'lineno', None) or 1}", "not valid JSON") from None
    if isinstance(content, dict):
        content = {str(key).lower(): value for key, value in content.items()}.get("maze")
    if not isinstance(content, list) or not all(isinstance(row, str | list) for row in content):
        raise LineError("line 1", 'expected a list of rows, or {"maze": [rows]}')
    rows = [row.strip() if isinstance(row, str) and "#" not in text else row for row in content]
    return _numbered([list(map(str, row)) for row in rows])


def _moving_ai(filled: _Lines) -> Symbols:
    places, lines = list(filled), [line.strip(_PADDING) for line in filled.values()]
    first = [line.lower() for line in lines[:5]].index("map", 1) + 1
    grid = Symbols(places[first:], [list(line) for line in lines[first:]], moving_ai=True)
    size = {"height": len(grid.rows), "width": len(lines[-1])}
    for place, line in zip(places, lines[: first - 1]):
        key, *value = line.lower().split()
        if key != "type" and key not in size:
            raise LineError(place, f"expected type, height or width, not {line!r}")
        if key in size and value != [str(size[key])]:
            raise LineError(place, f"{line!r}, but the grid's {key} is {size[key]}")
    return grid


def _table(filled: _Lines, separator: str) -> Symbols:
    """Cells with a separator between them, under the header that pandas writes, if any."""
    lines = [line.strip() if separator == " " else line.rstrip(" ") for line in filled.values()]
    _check_size(max(map(len, lines)) / 50)  # csv cannot take a cell of a huge length
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    while not any(row[-1].strip() for row in rows):  # a separator at the end of every row
        rows = [row[:-1] for row in rows]
    grid = Symbols(list(filled), rows)
    if separator == " " and all(len(row) == 1 for row in rows[len(rows) // 2 :]):  # as in 0110
        grid.rows = [list(line.strip(_PADDING + "\"'")) for line in filled.values()]
        return grid

    header, counting = list(map(symbol, rows[0])), list(map(str, range(MAX_SIDE + 5)))
    if header == ["", *counting[: len(header) - 1]]:
        if [symbol(row[0]) for row in rows[1:]] != counting[: len(rows) - 1]:
            raise LineError(grid.places[0], "a header, but the index does not count from 0")
        return Symbols(grid.places[1:], [row[1:] for row in rows[1:]])
    if header == counting[: len(header)] and len(header) > 2:
        return Symbols(grid.places[1:], rows[1:])
    if header == ["0", "1"]:
        grid.doubts.append("its first line may be a header; if so, remove it")
    return grid


def _has_gaps(rows: list[str]) -> bool:
    """Whether every second column is blank."""
    return len(rows) > 1 and not any(row[1::2].strip() for row in rows)


def _drawing(lines: _Lines, filled: _Lines) -> Symbols:
    """One character a cell. A space may be a cell, a margin, or a gap between two cells."""
    rows = [line.rstrip("\t,;") for line in filled.values()]
    dotted = any("." in row for row in rows)
    # A margin is dropped if it lies outside a solid wall, or if the open cells are dots.
    dedented = textwrap.dedent("\n".join(rows)).split("\n")
    walled_in = len(rows) > 2 and len({row[0] for row in dedented}) == 1
    no_spaces = not any(" " in row.rstrip() for row in dedented)
    if walled_in or (dotted and (no_spaces or _has_gaps(dedented))):
        rows = dedented

    # Spaces beyond the map's edge are no cells. One long row is ragged, and does not move the edge.
    ends = [len(row.rstrip(_PADDING)) for row in rows]
    width = max(ends) if min(map(len, rows)) >= max(ends) else Counter(ends).most_common(1)[0][0]
    kept = {place: row[: max(width, end)] for place, row, end in zip(filled, rows, ends)}
    if (dotted or width >= 5) and _has_gaps(list(kept.values())):
        kept = {place: row[::2] for place, row in kept.items()}

    doubts = []
    if not dotted:  # then open cells may be spaces, and a row of spaces is a row
        places = list(lines)
        first, last = places.index(next(iter(kept))), places.index(list(kept)[-1])
        kept = {
            place: kept.get(place, " " * width)
            for place in places[first : last + 1]
            if place in kept or len(lines[place]) >= width
        }
        is_untrimmed = any(row.endswith(" ") for row in kept.values())  # so empty lines are no rows
        left_out = [line for place, line in lines.items() if place not in kept]
        lost_row = any(len(line) >= width or not is_untrimmed for line in left_out)
        lost_column = min(map(len, rows)) > width
        if (lost_row or lost_column) and any(" " in row for row in kept.values()):
            doubts.append("its open cells are spaces, and blank rows and row ends are left out")
    return Symbols(list(kept), [list(row) for row in kept.values()], doubts)
