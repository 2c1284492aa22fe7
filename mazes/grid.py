"""Moves and shortest paths on a grid of walls. A cell's index is row * width + column."""

import numpy as np
from numpy.typing import NDArray

Walls = NDArray[np.bool_]
Cell = tuple[int, int]
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))  # up, down, left, right
MAX_SIDE = 1024


def successors(walls: Walls) -> NDArray[np.intp]:
    """[cells, 4]: where each move leads. A wall or the grid's edge leaves the agent in place."""
    cells = np.arange(walls.size)
    rows, columns = np.divmod(cells, walls.shape[1])
    blocked = np.pad(walls, 1, constant_values=True)
    targets = [
        np.where(blocked[rows + 1 + dr, columns + 1 + dc], cells, cells + dr * walls.shape[1] + dc)
        for dr, dc in MOVES
    ]
    return np.stack(targets, axis=1)


def distances(
    successor: NDArray[np.intp], start: int, limit: int | None = None, goal: int | None = None
) -> NDArray[np.int32]:
    """Breadth-first search, as far as `limit` or `goal`. Cells that it did not reach have -1."""
    distance = np.full(len(successor), -1, np.int32)
    last_seen = np.empty(len(successor), np.intp)
    frontier, depth = np.array([start]), 0
    while len(frontier):
        distance[frontier] = depth
        if depth == limit or (goal is not None and distance[goal] >= 0):
            break
        found = successor.take(frontier, axis=0).ravel()
        found = found[distance[found] < 0]
        last_seen[found] = order = np.arange(len(found))  # np.unique, without its sort
        frontier, depth = found[last_seen[found] == order], depth + 1
    return distance
