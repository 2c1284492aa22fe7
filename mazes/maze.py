"""A maze with its tasks and rules. It never changes, so many environments can share one."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .errors import UserError
from .grid import MAX_SIDE, successors
from .maps import Map, read_map
from .observations import OBSERVATIONS
from .scenarios import read_scenario
from .tasks import SPLITS, Splits, Task, longest_path, measure, split_pairs, split_tasks
from .text import digest

# The paper's nine, each with the range of its tasks' shortest paths (Table 1).
MAZES = {
    "8x8": (1, 14),
    "16x16": (16, 26),
    "16x16_obstacles_15": (20, 30),
    "16x16_obstacles_25": (20, 30),
    "16x16_rooms": (20, 30),
    "16x16_corridors": (10, 30),
    "24x24": (20, 30),
    "24x24_obstacles_15": (10, 20),
    "24x24_obstacles_25": (10, 20),
}
EASY_MAZES = "8x8", "16x16", "24x24", "16x16_corridors"  # they get shorter runs
HARDEST_MAZE = "16x16_obstacles_25"  # and this one longer runs


def is_maze(name: str) -> bool:
    return name in MAZES or os.path.isfile(name)


def load_map(maze: str | Path | ArrayLike, wall_symbols: str | None = None) -> Map:
    """A built-in maze, a map file or an array."""
    if isinstance(maze, str) and maze in MAZES:
        return read_map(Path(__file__).parent / "layouts" / f"{maze}.txt")
    if isinstance(maze, str | Path):
        if not Path(maze).is_file():
            raise UserError(f"{str(maze)!r} is neither a map file nor one of {', '.join(MAZES)}")
        return read_map(maze, wall_symbols)
    walls = np.asarray(maze)
    if walls.ndim != 2 or not np.isin(walls, (0, 1)).all() or max(walls.shape) > MAX_SIDE:
        raise UserError(f"walls must be a 2-D array of 0 and 1, at most {MAX_SIDE}x{MAX_SIDE}")
    return Map(walls.astype(bool))


def maze_settings(args: dict[str, Any]) -> dict[str, Any]:
    """Of these settings, those that are keywords of `Maze`."""
    return {name: args[name] for name in Maze.__init__.__kwdefaults__ or () if name in args}


class Maze:
    """The keywords are the flags of the same names. Cells are indices: row * width + column.

    `tasks` is a .scen file, which is split like the pairs of a map; or a list of (start, goal),
    which stands for every split; or a dict of the three splits. `marked` is the start and the goal
    that the map file marks, if any; they are no part of the splits.
    """

    def __init__(
        self,
        maze: str | Path | ArrayLike = "16x16_corridors",
        *,
        observation: str = "compact",
        reward: str = "max-level",
        tasks: str | Path | Sequence[Any] | Splits | None = None,
        min_distance: int | None = None,
        max_distance: int | None = None,
        step_limit: int | None = None,
        train_size: int = 100,
        val_size: int = 100,
        test_size: int = 1000,
        slip: float = 0.0,
        wall_symbols: str | None = None,
    ) -> None:
        if observation not in OBSERVATIONS:
            raise UserError(
                f"observation must be one of {', '.join(OBSERVATIONS)}, not {observation!r}"
            )
        if reward not in ("max-level", "map-size"):
            raise UserError(f"reward must be max-level or map-size, not {reward!r}")
        if not 0 <= slip <= 1:
            raise UserError(f"slip must be from 0 to 1, not {slip}")
        walls, self.marked = load_map(maze, wall_symbols)
        self.walls, self.slip = walls, slip
        if walls.all():
            raise UserError("the map has no open cell")
        self.successor = successors(walls)
        self.observe = OBSERVATIONS[observation](walls)
        self._remark = ""

        sizes = {"train": train_size, "val": val_size, "test": test_size}
        low, high = min_distance, max_distance
        if tasks is None:
            if isinstance(maze, str) and maze in MAZES:
                usual = MAZES[maze]
            else:  # as long as the paper's longest tasks, if the map allows
                longest = longest_path(walls)
                self._remark = f", longest shortest path {longest}" if longest else ""
                usual = (1, min(longest or walls.size, max(30, (low or 0) + 10)))
            low, high = low or usual[0], high or usual[1]
            if low > high:
                raise UserError(f"--min-distance {low} is above --max-distance {high}")
            self.splits = split_pairs(walls, low, high, sizes)
        else:
            if isinstance(tasks, str | Path):
                self.splits, given = self._scenario(tasks, low or 1, high or walls.size, sizes)
            else:
                self.splits = tasks if isinstance(tasks, dict) else self._own(tasks)
                given = [task for split in self.splits.values() for task in split]
            low = low or min(task.distance for task in given)
            high = high or max(task.distance for task in given)

        self.min_distance, self.max_distance = low, high
        self.step_limit = step_limit or max(75, math.ceil(2.5 * high))
        hardest = max(task.distance for split in self.splits.values() for task in split)
        if self.step_limit < hardest:
            raise UserError(f"--step-limit {step_limit} is too low for tasks of {hardest} moves")
        self.move_cost = 1 / (high if reward == "max-level" else walls.size)

    def _scenario(
        self, path: str | Path, low: int, high: int, sizes: dict[str, int]
    ) -> tuple[Splits, list[Task]]:
        listed = measure(self.walls, read_scenario(path, self.walls))
        usable = [task for task in dict.fromkeys(listed) if low <= task.distance <= high]
        self._remark = f", {len(usable)} of the {len(listed)} tasks in {path} usable"
        if len(usable) < 3:
            raise UserError(f"{path} has {len(usable)} usable tasks, and three splits need three")
        return split_tasks(usable, sizes), usable

    def _own(self, pairs: Sequence[Any]) -> Splits:
        tasks = measure(self.walls, pairs)
        if not tasks:
            raise UserError("the list of tasks is empty")
        for start, goal, distance in tasks:
            if distance < 1:
                raise UserError(f"no moves lead from {start} to {goal}")
        return dict.fromkeys(SPLITS, tasks)

    def reward(self, cell: Any, next_cell: Any, goal: Any) -> Any:
        """+1 at the goal; any other move costs one unit, and a bump three. Takes arrays too."""
        cost = self.move_cost * (1 + 2 * (next_cell == cell))
        return (next_cell == goal) - cost * (next_cell != goal)

    def hashes(self) -> dict[str, str]:
        """Fingerprints of the walls, and of the walls with all three splits."""
        walls = digest(repr(self.walls.shape).encode() + self.walls.tobytes())
        return {"walls_hash": walls, "maze_hash": digest(json.dumps([walls, self.splits]).encode())}

    def __deepcopy__(self, memo: dict) -> "Maze":
        return self

    def __str__(self) -> str:
        height, width = self.walls.shape
        counts = " / ".join(f"{len(self.splits[split])} {split}" for split in SPLITS)
        return (
            f"{height}x{width}, {(~self.walls).sum()} open cells{self._remark}\n"
            f"Tasks: {counts}, {self.min_distance} to {self.max_distance} moves long, "
            f"step limit {self.step_limit}"
        )
