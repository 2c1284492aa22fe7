"""Read the tasks of a Moving AI scenario."""

import re
from pathlib import Path

from .errors import UserError
from .grid import Cell, Walls
from .text import read_text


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
