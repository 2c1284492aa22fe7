"""Make a maze of any size, after Appendix G.2 of the GPS paper."""

from random import Random
from typing import Literal, get_args

import numpy as np

from .errors import UserError
from .grid import MAX_SIDE, Walls, distances, successors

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


def check_layout(kind: Kind, size: int, share: float, flag: str = "") -> None:
    if kind not in get_args(Kind):
        raise UserError(f"the kind must be one of {', '.join(get_args(Kind))}, not {kind!r}")
    smallest = {"empty": 4, "obstacles": 4, "rooms": 6, "corridors": 5}[kind]
    if not smallest <= size <= MAX_SIDE:
        raise UserError(f"{flag}size must be from {smallest} to {MAX_SIDE} for {kind}, not {size}")
    if not 0 <= share <= 0.4:
        raise UserError(f"{flag}share must be from 0 to 0.4, not {share}")


def random_layout(kind: Kind, size: int, share: float, rng: Random) -> Walls:
    """A square maze with a wall around it. Some of its open cells may be cut off."""
    if kind == "obstacles":
        return _obstacles(size, share, rng)
    if kind == "rooms":
        return _rooms(size, rng)
    return _corridors(size, rng) if kind == "corridors" else _bordered(size)


def generate(kind: Kind, size: int = 16, seed: int = 0, share: float = 0.15) -> Walls:
    """A square maze with a wall around it, whose open cells are all connected.

    Adding 100 to the seed until the maze is connected rarely ends on a large or dense one. After
    1000 attempts (fewer beyond 32x32), the last maze's cut-off pockets are walled up instead.
    """
    check_layout(kind, size, share, flag="--")
    for attempt in range(min(_ATTEMPTS, _ATTEMPTS * 32**2 // size**2 + 1)):
        rng = Random(seed + 100 * attempt)
        walls = random_layout(kind, size, share, rng)
        successor, cells = successors(walls), np.flatnonzero(~walls)
        if (distances(successor, cells[0])[cells] >= 0).all():
            return walls
    regions = (distances(successor, cells[rng.randrange(len(cells))]) >= 0 for _ in range(20))
    return ~max(regions, key=np.count_nonzero).reshape(walls.shape)
