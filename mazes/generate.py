"""Make a maze of any size, after Appendix G.2 of the GPS paper.

python -m mazes.generate rooms --size 32 --seed 1 > my_rooms.txt
"""

from random import Random
from typing import Literal

import numpy as np
import tyro

from .errors import UserError, short_errors
from .grid import Walls, distances, successors
from .maps import MAX_SIDE, draw

Kind = Literal["empty", "obstacles", "rooms", "corridors"]
_ATTEMPTS = 1000


def _bordered(size: int) -> Walls:
    return np.pad(np.zeros((size - 2, size - 2), bool), 1, constant_values=True)


def _open_cells(walls: Walls) -> list[tuple[int, int]]:
    return [(row, column) for row, column in np.argwhere(~walls).tolist()]


def _obstacles(size: int, share: float, rng: Random) -> Walls:
    walls = _bordered(size)
    inner = _open_cells(walls)
    for cell in rng.sample(inner, int(len(inner) * share)):
        walls[cell] = True
    return walls


def _rooms(size: int, rng: Random) -> Walls:
    walls, middle = _bordered(size), (size - 1) // 2
    walls[middle, :] = walls[:, middle] = True
    doors = [
        (rng.randint(1, middle - 1), middle),
        (middle, rng.randint(1, middle - 1)),
        (middle, rng.randint(middle + 1, size - 2)),
        (rng.randint(middle + 1, size - 3), middle),
    ]
    for door in doors:
        walls[door] = False
    cells = [
        (row, column)
        for row, column in _open_cells(walls)
        if all(abs(row - r) > 1 or abs(column - c) > 1 for r, c in doors)
    ]
    rng.shuffle(cells)
    for cell in cells[: round(0.05 * size * size)]:
        walls[cell] = True
    return walls


def _corridors(size: int, rng: Random) -> Walls:
    def lines() -> list[int]:  # moving the k-th line on by k keeps any two apart
        count = rng.randint(2, min(4, (size - 1) // 2))
        return [
            line + k for k, line in enumerate(sorted(rng.sample(range(1, size - count), count)))
        ]

    walls = np.ones((size, size), bool)
    walls[lines(), 1:-1] = False
    walls[1:-1, lines()] = False
    return walls


def generate(kind: Kind, size: int = 16, seed: int = 0, share: float = 0.15) -> Walls:
    """A square maze with a wall around it, whose open cells are all connected.

    Adding 100 to the seed until the maze is connected rarely ends on a large or dense one. After
    1000 attempts (fewer beyond 32x32), the last maze's cut-off pockets are walled up instead.
    """
    smallest = {"empty": 4, "obstacles": 4, "rooms": 6, "corridors": 5}[kind]
    if not smallest <= size <= MAX_SIDE:
        raise UserError(f"the size of {kind} must be from {smallest} to {MAX_SIDE}, not {size}")
    if not 0 <= share <= 0.4:
        raise UserError(f"the share of obstacles must be from 0 to 0.4, not {share}")
    if kind == "empty":
        return _bordered(size)
    if kind == "corridors":
        return _corridors(size, Random(seed))
    for attempt in range(min(_ATTEMPTS, _ATTEMPTS * 32**2 // size**2 + 1)):
        rng = Random(seed + 100 * attempt)
        walls = _rooms(size, rng) if kind == "rooms" else _obstacles(size, share, rng)
        successor, cells = successors(walls), np.flatnonzero(~walls)
        if (distances(successor, cells[0])[cells] >= 0).all():
            return walls
    regions = (distances(successor, cells[rng.randrange(len(cells))]) >= 0 for _ in range(20))
    return ~max(regions, key=np.count_nonzero).reshape(walls.shape)


def _main(kind: Kind, /, size: int = 16, seed: int = 0, share: float = 0.15) -> None:
    """Print a maze.

    Args:
        kind: the kind of maze
        size: its height and width, border included
        seed: the same seed gives the same maze
        share: the share of inner cells that are obstacles (for `obstacles`)
    """
    print(draw(generate(kind, size, seed, share)))


if __name__ == "__main__":
    with short_errors():
        tyro.cli(_main)
