"""The mazes as Gymnasium environments, and the scripts' one door to the rest of the project.

env = gymnasium.make("maze_env:Maze-v0", maze="16x16_corridors", split="test")
"""

from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

import mazes
from mazes import MOVES, SPLITS, CliffEnv, Maze, UserError, World, cell_index, picture
from protoseq.adapt.conversion import is_photo
from protoseq.adapt.making import family
from protoseq.adapt.masks import legal_moves
from protoseq.harness import problem
from protoseq.harness.decoders import load_decoder
from protoseq.harness.demonstrations import read_demonstrations
from protoseq.harness.devices import gpu_works
from protoseq.harness.endings import short_errors
from protoseq.harness.files import new_run_dir, replacing, save
from protoseq.harness.flags import Args, EnvArgs, MazeArgs
from protoseq.harness.ranges import (
    Count,
    Keywords,
    Length,
    Natural,
    NonNegative,
    Positive,
    Share,
    Size,
    at_most,
    check_ranges,
)
from protoseq.harness.run import Run
from protoseq.harness.training import bare_maze
from protoseq.maze_cnn import quick_cnn
from protoseq.reports.tables import Table


class MazeEnv(gymnasium.Env[np.ndarray, Any]):
    """Reach the goal by moving up (0), down (1), left (2) or right (3).

    `maze` is a name, a path, an array of walls or a `Maze`. `settings` are the keywords of `Maze`.
    `start`, `goal` and the agent's `cell` are indices: row * width + column.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}

    def __init__(
        self,
        maze: str | Path | ArrayLike | Maze = "16x16_corridors",
        split: str = "train",
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        if split not in SPLITS:
            raise UserError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
        self.maze = maze if isinstance(maze, Maze) else Maze(maze, **settings)
        self.walls, self.tasks = self.maze.walls, self.maze.splits[split]
        self.observation_space = self.maze.observe.space
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start a random task of the split, or the one from options["start"] to options["goal"]."""
        super().reset(seed=seed)
        if options and ("start" in options or "goal" in options):
            start, goal = options.get("start"), options.get("goal")
            if start is None or goal is None or tuple(start) == tuple(goal):
                raise UserError("a task needs a start and a goal, in two different cells")
        else:
            start, goal, _ = self.tasks[self.np_random.integers(len(self.tasks))]
        self.start, self.goal = cell_index(self.walls, start), cell_index(self.walls, goal)
        self.cell, self.moves = self.start, 0
        return self._observe()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(MOVES):
            raise UserError(f"{action} is not a move; they are 0 to {len(MOVES) - 1}")
        if self.maze.slip and self.np_random.random() < self.maze.slip:
            action = self.np_random.integers(len(MOVES))
        before, self.cell = self.cell, self.maze.successor.item(self.cell, int(action))
        self.moves += 1
        terminated = self.cell == self.goal
        truncated = not terminated and self.moves >= self.maze.step_limit
        obs, info = self._observe()
        return obs, self.maze.reward(before, self.cell, self.goal), terminated, truncated, info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        info = {"cell": self.cell, "goal": self.goal, "is_success": self.cell == self.goal}
        return self.maze.observe(self.cell, self.goal, self.start), info

    def render(self) -> Any:
        start, goal, agent = (
            divmod(cell, self.walls.shape[1]) for cell in (self.start, self.goal, self.cell)
        )
        if self.render_mode == "ansi":
            text = np.where(self.walls, "#", ".")
            text[start], text[goal], text[agent] = "S", "G", "A"
            return "\n".join("".join(row) for row in text)
        if self.render_mode == "rgb_array":
            return np.array(picture(self.walls, start, goal, [agent]))
        return None


class RandomMazeEnv(MazeEnv):
    """A new layout and task at each reset. `settings` are the other keywords of `Maze`.

    Without a `split`, the seed of the reset chooses it, as the harness's seeds need: 10000 to 19999
    give validation layouts, 20000 to 29999 test layouts, and any other or none training layouts.
    """

    def __init__(
        self,
        kind: Any = "obstacles",
        size: int = 16,
        share: float = 0.25,
        min_distance: int = 1,
        max_distance: int = 30,
        split: str | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self._mazes = mazes.RandomMazes(kind, size, share, min_distance, max_distance)
        self._split, self._settings = split, settings
        super().__init__(self._mazes.draw("train", Random(0), **settings), split or "train")
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        gymnasium.Env.reset(self, seed=seed)
        split = self._split or {1: "val", 2: "test"}.get((seed or 0) // 10_000, "train")
        rng = Random(int(self.np_random.integers(2**62)))
        self.maze = self._mazes.draw(split, rng, **self._settings)
        self.walls, self.tasks = self.maze.walls, self.maze.splits[split]
        return super().reset(options=options)


class SideSlip(gymnasium.ActionWrapper):
    """With this probability, a move in a maze goes to its left or its right instead."""

    def __init__(self, env: gymnasium.Env, probability: float) -> None:
        if not 0 <= probability <= 1:
            raise UserError(f"the probability of a slip must be from 0 to 1, not {probability}")
        super().__init__(env)
        self.probability = probability

    def action(self, action: Any) -> Any:
        if self.np_random.random() >= self.probability:
            return action
        return self.np_random.choice([2, 3] if action < 2 else [0, 1])


def make(args: Any, *wrappers: Callable[[gymnasium.Env], gymnasium.Env]) -> gymnasium.Env:
    """The maze or the Gymnasium environment that `args` name, with each observation as one array.

    `wrappers` come first, so they see the environment's own observations.
    """
    return problem.make(args, wrappers, MazeEnv)


gymnasium.register("Maze-v0", entry_point="maze_env:MazeEnv")
gymnasium.register("RandomMaze-v0", entry_point="maze_env:RandomMazeEnv")
gymnasium.register("Cliff-v0", entry_point="maze_env:CliffEnv")
