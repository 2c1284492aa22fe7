"""Tasks, and their fixed split into train, validation and test. No run's seed reaches them."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, wraps
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .errors import UserError
from .grid import Cell, Walls, distances, successors

SPLITS = ("train", "val", "test")
_MOST_CELLS_TO_LIST = 1500  # with more open cells, tasks are sampled
_T = TypeVar("_T")


class Task(NamedTuple):
    start: Cell
    goal: Cell
    distance: int  # for scoring; no agent sees it


Splits = dict[str, list[Task]]


def _remembered(search: Callable[..., _T]) -> Callable[..., _T]:
    """Scoring makes many environments of one maze, and each would search it again."""

    @lru_cache(16)
    def cached(cells: bytes, shape: tuple[int, ...], *rest: Any) -> _T:
        return search(np.frombuffer(cells, bool).reshape(shape), *rest)

    return wraps(search)(lambda walls, *rest: cached(walls.tobytes(), walls.shape, *rest))


def _task(walls: Walls, start: int, goal: int, distance: int) -> Task:
    width = walls.shape[1]
    return Task(divmod(int(start), width), divmod(int(goal), width), int(distance))


def _deal(groups: Sequence[list[_T]], sizes: dict[str, int]) -> dict[str, list[_T]]:
    """Half of each group goes to train, a fifth to validation and the rest to test."""
    rng = Random(123)
    splits: dict[str, list[_T]] = {split: [] for split in SPLITS}
    for group in groups:
        rng.shuffle(group)
        train, val = int(len(group) * 0.5), int(len(group) * 0.2)
        splits["train"] += group[:train]
        splits["val"] += group[train : train + val]
        splits["test"] += group[train + val :]
    if not all(splits.values()):  # the groups are too small to share out
        pairs = [pair for group in groups for pair in group]
        if len(pairs) < 3:
            raise UserError(
                f"three splits need three tasks, and the distance range has {len(pairs)}"
            )
        train, val = len(pairs) // 2, max(1, len(pairs) // 5)
        rng.shuffle(pairs)
        splits = {"train": pairs[:train], "val": pairs[train:][:val], "test": pairs[train + val :]}
    for split in SPLITS:
        rng.shuffle(splits[split])
    return {split: splits[split][: sizes[split]] for split in SPLITS}


@_remembered
def longest_path(walls: Walls) -> int | None:
    """The longest of all shortest paths; None on a map too large to try every start."""
    cells, successor = np.flatnonzero(~walls), successors(walls)
    if len(cells) > _MOST_CELLS_TO_LIST:
        return None
    return max(int(distances(successor, cell).max()) for cell in cells.tolist())


def split_pairs(walls: Walls, low: int, high: int, sizes: dict[str, int]) -> Splits:
    """Split the pairs of cells whose shortest path has from `low` to `high` moves."""
    splits = _split_pairs(walls, low, high, *(sizes[split] for split in SPLITS))
    return {split: list(tasks) for split, tasks in splits.items()}


@_remembered
def _split_pairs(walls: Walls, low: int, high: int, *counts: int) -> Splits:
    cells, successor, sizes = np.flatnonzero(~walls), successors(walls), dict(zip(SPLITS, counts))
    if len(cells) > _MOST_CELLS_TO_LIST:
        return {split: _sample(walls, low, high, split, sizes[split]) for split in SPLITS}
    table = np.array([distances(successor, cell, high)[cells] for cell in cells.tolist()])
    groups = [np.flatnonzero(table == d).tolist() for d in range(low, table.max() + 1)]

    def task(i: int, j: int) -> Task:
        return _task(walls, cells[i], cells[j], table[i, j])

    return {
        split: [task(*divmod(pair, len(cells))) for pair in pairs]
        for split, pairs in _deal(groups, sizes).items()
    }


def _sample(walls: Walls, low: int, high: int, split: str, size: int) -> list[Task]:
    """A hash of each pair gives it to one split, so the splits are disjoint at any size."""
    cells, successor, rng = np.flatnonzero(~walls), successors(walls), Random(split)
    tenths = {"train": range(5), "val": range(5, 7), "test": range(7, 10)}[split]
    tasks: dict[Task, None] = {}  # an ordered set
    misses = 0
    while len(tasks) < size and misses < 100:
        start, before = int(cells[rng.randrange(len(cells))]), len(tasks)
        distance = distances(successor, start, high)
        goals = np.flatnonzero(distance >= low)
        tenth = ((start * 2654435761 + goals * 2246822519) >> 12) % 10
        goals = goals[(tenth >= tenths.start) & (tenth < tenths.stop)]
        for k in rng.sample(range(len(goals)), min(len(goals), 1 + high // 50)):  # reuse a search
            tasks[_task(walls, start, goals[k], distance[goals[k]])] = None
        misses = misses + 1 if len(tasks) == before else 0
    if not tasks:
        raise UserError(f"found no {split} task from {low} to {high} moves; lower --min-distance")
    return list(tasks)[:size]


def measure(walls: Walls, pairs: Iterable[Sequence[Cell]]) -> list[Task]:
    """Tasks from (start, goal) pairs. A goal that is out of reach has distance -1."""
    successor, tasks = successors(walls), []
    for pair in pairs:
        start, goal = (cell_index(walls, cell) for cell in pair[:2])
        tasks.append(_task(walls, start, goal, distances(successor, start, goal=goal)[goal]))
    return tasks


def split_tasks(tasks: list[Task], sizes: dict[str, int]) -> Splits:
    """Split a given list in the same shares."""
    return _deal([list(dict.fromkeys(tasks))], sizes)


def cell_index(walls: Walls, cell: Cell) -> int:
    row, column = cell
    if not (0 <= row < walls.shape[0] and 0 <= column < walls.shape[1]) or walls[row, column]:
        raise UserError(f"({row}, {column}) is not an open cell of the maze")
    return int(row * walls.shape[1] + column)
