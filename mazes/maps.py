"""Read maps and Moving AI scenarios. docs/mazes.md describes the formats."""

import ast
import csv
import re
from collections import Counter
from pathlib import Path

import numpy as np

from .errors import UserError
from .files import read_text
from .grid import Cell, Walls

MAX_SIDE = 1024
_DRAWN = dict.fromkeys(". OSGE", False) | {"#": True}
_MOVING_AI = dict.fromkeys(".GS", False) | dict.fromkeys("@OTW", True)
_BINARY = {"0": False, "1": True}

_Lines = list[tuple[int, str]]  # each with its number in the file
_Rows = list[tuple[int, list[str]]]


class _LineError(Exception):
    """Its arguments are the line's number and what is wrong there."""


def draw(walls: Walls) -> str:
    return "\n".join("".join(row) for row in np.where(walls, "#", "."))


def read_map(path: str | Path) -> Walls:
    """The walls of a map file, whose format is recognised from its content."""
    text = read_text(path)
    lines = list(enumerate(text.splitlines(), 1))
    filled = [(number, line) for number, line in lines if line.strip(" \t,;")]
    try:
        if not filled:
            raise _LineError(1, "the file is empty")
        if re.match(r"\s*(\{|\[\s*[\[\"'])", text):
            return _walls(_json_rows(text), _BINARY, "row")
        if any(line.strip().lower() == "map" for _, line in filled[1:5]):
            return _moving_ai(filled)
        if sum(bool(re.search(r"\d", line)) for _, line in filled) * 2 > len(filled):
            return _walls(_number_rows(filled), _BINARY)
        return _walls(_drawn_rows(lines, filled), _DRAWN)
    except _LineError as error:
        number, cause, *unit = error.args
        raise UserError(f"{path}, {unit[0] if unit else 'line'} {number}: {cause}") from None


def _walls(rows: _Rows, is_wall: dict[str, bool], unit: str = "line") -> Walls:
    if not rows:
        raise _LineError(1, "the map has no rows")
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    if max(len(rows), width) > MAX_SIDE:
        size = f"{len(rows)}x{width}, past the limit of {MAX_SIDE}x{MAX_SIDE}"
        raise _LineError(rows[0][0], f"the map is {size}; crop it or scale it down", unit)
    known = " ".join(cell for cell in is_wall if cell != " ")
    walls = []
    for number, cells in rows:
        try:
            walls.append([is_wall[cell.upper()] for cell in cells])
        except KeyError:
            unknown = next(cell for cell in cells if cell.upper() not in is_wall)
            cause = f"{unknown!r} is not a cell (cells are {known})" if unknown else "an empty cell"
            if unknown and number == rows[0][0] and unit == "line":
                cause += "; if this line is a title or a header, remove it"
            raise _LineError(number, cause, unit) from None
        if len(cells) != width:
            raise _LineError(number, f"{len(cells)} cells, where most rows have {width}", unit)
    return np.array(walls, bool)


def _drawn_rows(lines: _Lines, filled: _Lines) -> _Rows:
    """A space is an open cell here, so it is dropped only where it lies beyond the map's edge."""
    width = max(len(line.rstrip(" \t,;")) for _, line in filled)
    rows = [(number, line.rstrip("\t,;")) for number, line in lines]
    if any("." in line for _, line in filled):  # drawn with dots: a line of spaces is no row
        rows = [(number, line) for number, line in rows if line.strip()]
    else:
        inside = rows[filled[0][0] - 1 : filled[-1][0]]
        rows = [(number, line) for number, line in inside if line.strip() or len(line) >= width]
    # One long row is the ragged one, so the edge is where most rows end.
    ends = Counter(len(line.rstrip(" \t,;")) for _, line in rows)
    width = width if all(len(line) >= width for _, line in rows) else ends.most_common(1)[0][0]
    return [(number, list(line[:width] + line[width:].rstrip(" \t,;"))) for number, line in rows]


def _binary(cell: object) -> str:
    """'1' for 1, '1.0' and '1.000e+00'; anything else is left for the error message."""
    try:
        return f"{float(cell):g}"  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return str(cell).strip()


def _number_rows(filled: _Lines) -> _Rows:
    separator = next((mark for mark in ";,\t" if mark in filled[-1][1].strip(" \t,;")), " ")
    rows = []
    for number, line in filled:
        line = line.strip() if separator == " " else line.rstrip(" ")
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        rows.append((number, [cell.strip() for cell in cells]))
    if all(not cells[-1] for _, cells in rows):  # a separator at the end of every row
        rows = [(number, cells[:-1]) for number, cells in rows]
    if separator == " " and all(len(cells) == 1 for _, cells in rows[len(rows) // 2 :]):  # 0110
        return [(number, list(line.strip(" \t,;\"'"))) for number, line in filled]

    rows = [(number, [_binary(cell.strip("',;")) for cell in cells]) for number, cells in rows]
    header = rows[0][1]
    if header == ["", *map(str, range(len(header) - 1))]:  # pandas, with its index
        if [cells[0] for _, cells in rows[1:]] != list(map(str, range(len(rows) - 1))):
            raise _LineError(rows[0][0], "a header with an index, but the rows do not count from 0")
        rows = [(number, cells[1:]) for number, cells in rows[1:]]
    elif len(header) > 2 and header == list(map(str, range(len(header)))):  # and without
        rows = rows[1:]
    return rows


def _json_rows(text: str) -> _Rows:
    try:  # Python's reader takes JSON's lists and numbers, and single quotes too
        content = ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError) as error:
        line = getattr(error, "lineno", None) or 1
        raise _LineError(line, "not valid JSON made of lists, strings and numbers") from None
    if isinstance(content, dict):
        content = {str(key).lower(): value for key, value in content.items()}.get("maze")
    if not isinstance(content, list) or not all(isinstance(row, str | list) for row in content):
        raise _LineError(1, 'expected a list of rows, or {"maze": [rows]}')
    rows = [row.strip() if isinstance(row, str) else row for row in content]
    return [(number, [_binary(cell) for cell in row]) for number, row in enumerate(rows, 1)]


def _moving_ai(filled: _Lines) -> Walls:
    start = next(k for k, (_, line) in enumerate(filled) if k and line.strip().lower() == "map")
    rows = [(number, list(line.strip(" \t,;"))) for number, line in filled[start + 1 :]]
    walls = _walls(rows, _MOVING_AI)
    size = {"height": walls.shape[0], "width": walls.shape[1]}
    for number, line in filled[:start]:
        key, *value = line.lower().split()
        if key != "type" and key not in size:
            raise _LineError(number, f"expected type, height or width, not {line.strip()!r}")
        if key in size and value != [str(size[key])]:
            raise _LineError(number, f"{line.strip()!r}, but the grid's {key} is {size[key]}")
    return walls


def read_scenario(path: str | Path, walls: Walls) -> list[tuple[Cell, Cell]]:
    """The (start, goal) pairs of a .scen file. Its lengths allow diagonals, so they are ignored."""
    pairs = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = re.split(
            r"[\s;]+" if re.search(r"\S[\t;]\S", line) else r"[\s,]+", line.strip(" \t,;")
        )
        if words == [""] or words[0].lower() == "version":
            continue
        where = f"{path}, line {number}"
        try:  # counted from the end, since the map's name may hold spaces
            width, height, x, y, goal_x, goal_y = (int(word.strip('"')) for word in words[-7:-1])
        except ValueError:
            fields = "bucket, map, width, height, start x, start y, goal x, goal y, length"
            raise UserError(f"{where}: expected {fields}") from None
        if (height, width) != walls.shape:
            actual = f"{walls.shape[0]}x{walls.shape[1]}"
            raise UserError(f"{where}: a task for a {height}x{width} map, but this one is {actual}")
        for row, column in ((y, x), (goal_y, goal_x)):
            if not (0 <= row < height and 0 <= column < width) or walls[row, column]:
                raise UserError(f"{where}: x = {column}, y = {row} is not an open cell of the map")
        pairs.append(((y, x), (goal_y, goal_x)))
    return pairs
