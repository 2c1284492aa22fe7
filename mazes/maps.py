"""Read a map: turn the file into a grid of symbols, then decide which symbols are walls.

symbols.py does the first step. docs/mazes.md describes both.
"""

import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .errors import UserError
from .grid import Cell, Walls
from .symbols import LineError, Symbols, read_symbols, symbol

# The known ways to write a map, as its wall symbols and its open ones.
_DRAWN = {"#"}, set(". OSGE")
_NUMBERS = {"1"}, set("0SGE")
_MOVING_AI = set("@OTW"), set(".GS")
_START_TO_GOAL = "SARP?EFBG"  # of two marks, the one further left here is the start


class Map(NamedTuple):
    walls: Walls
    marked: tuple[Cell, Cell] | None = None  # a start and a goal


def draw(walls: Walls) -> str:
    return "\n".join("".join(row) for row in np.where(walls, "#", "."))


def read_map(path: str | Path, wall_symbols: str | None = None) -> Map:
    """The format is recognised from the content. What may be misread needs `wall_symbols`."""
    try:
        grid = read_symbols(path)
        counts = Counter(itertools.chain.from_iterable(grid.rows))
        _refuse_title(grid, counts)
        _refuse_ragged(grid, counts)
        solid = _named(str(wall_symbols), counts, path) if wall_symbols else _usual(grid, counts)
    except LineError as error:
        raise UserError(f"{path}, {error}") from None

    walls = np.array([[cell in solid for cell in row] for row in grid.rows], bool)
    border = np.concatenate([walls[0], walls[-1], walls[:, 0], walls[:, -1]])
    if "1" in counts and not border.any():
        grid.doubts.append("its border is all open; if 0 is the wall, give --wall-symbols 0")
    if grid.doubts and not wall_symbols and not border.all():  # a closed border settles them all
        reading = f"{path} reads as {len(walls)}x{walls.shape[1]}, but {grid.doubts[0]}"
        raise UserError(f"{reading}. To take it as it is, give --wall-symbols '{min(solid)}'")
    return Map(walls, _marked(grid, counts, solid))


def _listed(counts: Counter[str]) -> str:
    shown = " ".join(repr(each[:12]) for each, _ in counts.most_common(12))
    return shown + " ..." * (len(counts) > 12)


def _refuse_title(grid: Symbols, counts: Counter[str]) -> None:
    """A title is a first line that is mostly words which no other line has."""
    first = [cell for cell in grid.rows[0] if cell.strip()]
    own = [cell for cell in first if first.count(cell) == counts[cell]]
    letters = {char for cell in own for char in cell if char.isalpha()}
    is_words = len(letters) >= 3 and 2 * len(own) > len(first) and not letters <= _DRAWN[1]
    if is_words and len(grid.rows) > 1 and not grid.moving_ai:
        raise LineError(grid.places[0], "this looks like a title or a header; remove it")


def _refuse_ragged(grid: Symbols, counts: Counter[str]) -> None:
    width = Counter(map(len, grid.rows)).most_common(1)[0][0]
    for place, row in zip(grid.places, grid.rows):
        if len(row) != width:
            cause = f"{len(row)} cells, where most rows have {width}"
            if place == grid.places[0]:
                cause += "; if this is a title or a header, remove it"
            if " " in counts and "." not in counts:
                cause += "; editors trim spaces from the ends of rows, so draw open cells as dots"
            raise LineError(place, cause)
        if "" in row:
            raise LineError(place, "an empty cell")


def _named(wall_symbols: str, counts: Counter[str], path: str | Path) -> set[str]:
    """'#X' and '# X' both name two symbols. A longer one, such as 255, is taken whole."""
    words = [symbol(word) for word in wall_symbols.split()] or [" "]
    solid = {each for word in words for each in ([word] if word in counts else word)}
    if solid.isdisjoint(counts):
        raise UserError(f"{path} has none of --wall-symbols {wall_symbols}, only {_listed(counts)}")
    return solid


def _usual(grid: Symbols, counts: Counter[str]) -> set[str]:
    """The walls of the known way of writing that fits. Two single letters may be marks."""
    ways = [_MOVING_AI] if grid.moving_ai else [_DRAWN, _NUMBERS]
    solid, clear = max(ways, key=lambda way: sum(counts[each] for each in way[0] | way[1]))
    singles = {each for each in counts if counts[each] == len(each) == 1 and each.isalpha()}
    unknown = counts.keys() - solid - clear - (singles if len(singles) == 2 else set())
    if not unknown:
        return solid
    place, first = next(
        (place, cell)
        for place, row in zip(grid.places, grid.rows)
        for cell in row
        if cell in unknown
    )
    if "|" in unknown and not unknown.isdisjoint("-_"):
        raise LineError(place, "the walls are drawn between the cells; draw each wall as a cell, #")
    advice = "say which are walls with --wall-symbols"
    raise LineError(place, f"{first!r} is not a cell; the symbols are {_listed(counts)}: {advice}")


def _marked(grid: Symbols, counts: Counter[str], solid: set[str]) -> tuple[Cell, Cell] | None:
    """Two open symbols that stand once each are a start and a goal."""
    marks = [each for each in counts if counts[each] == 1 and each not in solid]
    if len(marks) != 2:
        return None
    marks.sort(key=lambda mark: _START_TO_GOAL.index(mark if mark in _START_TO_GOAL else "?"))
    start, goal = (
        next((k, row.index(mark)) for k, row in enumerate(grid.rows) if mark in row)
        for mark in marks
    )
    return start, goal
