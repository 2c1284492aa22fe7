"""An endless supply of mazes, in three splits that share no layout."""

from random import Random

import numpy as np

from .errors import UserError
from .grid import distances, successors
from .layout import Kind, check_layout, random_layout
from .maze import Maze
from .tasks import Task
from .text import digest

_TENTHS = {"train": range(6), "val": range(6, 8), "test": range(8, 10)}


class RandomMazes:
    """A hash of its walls gives each layout to one split, however often it is drawn."""

    def __init__(
        self, kind: Kind, size: int, share: float, min_distance: int, max_distance: int
    ) -> None:
        check_layout(kind, size, share)
        if not 1 <= min_distance <= max_distance:
            raise UserError("min_distance must be from 1 to max_distance")
        self._layout, self._low, self._high = (kind, size, share), min_distance, max_distance

    def draw(self, split: str, rng: Random, **settings: object) -> Maze:
        """A maze with one task: a random start, and a random goal within the range from it."""
        for _ in range(1000):
            walls = random_layout(*self._layout, rng)
            if int(digest(walls.tobytes()), 16) % 10 not in _TENTHS[split]:
                continue
            start = rng.choice(np.flatnonzero(~walls).tolist())
            distance = distances(successors(walls), start, self._high)
            if goals := np.flatnonzero(distance >= self._low).tolist():
                goal, width = rng.choice(goals), walls.shape[1]
                task = Task(divmod(start, width), divmod(goal, width), int(distance[goal]))
                tasks = dict.fromkeys(_TENTHS, [task])
                return Maze(walls, tasks=tasks, max_distance=self._high, **settings)  # type: ignore[arg-type]
        raise UserError(f"these settings give too few layouts, or tasks, for the {split} split")
