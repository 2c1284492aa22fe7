"""The maze benchmark as a Gymnasium environment, and the scripts' one door to `mazes/`.

env = gymnasium.make("maze_env:Maze-v0", maze="16x16_corridors", split="test")
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING or not __package__:
    from mazes.interface import *
else:  # installed from the wheel, where `mazes` lies beneath this module
    from .mazes.interface import *

DECODER_PATH = Path(__file__).parent / "pretrained" / "decoder.pt"
_QUICK_MAZES = ("8x8", "16x16", "24x24", "16x16_corridors")


class MazeEnv(gymnasium.Env[np.ndarray, Any]):
    """Reach the goal by moving up (0), down (1), left (2) or right (3).

    `maze` is a name, a path or an array of walls. `settings` are the keywords of `Maze`.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}

    def __init__(
        self,
        maze: str | Path | ArrayLike = "16x16_corridors",
        split: str = "train",
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        if split not in SPLITS:
            raise UserError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
        self.maze = Maze(maze, **settings)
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
        self._start, self._goal = cell_index(self.walls, start), cell_index(self.walls, goal)
        self._agent, self._steps = self._start, 0
        return self._observe()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(MOVES):
            raise UserError(f"{action} is not a move; they are 0 to {len(MOVES) - 1}")
        before, self._agent = self._agent, self.maze.successor.item(self._agent, int(action))
        self._steps += 1
        terminated = self._agent == self._goal
        truncated = not terminated and self._steps >= self.maze.step_limit
        obs, info = self._observe()
        return obs, self.maze.reward(before, self._agent, self._goal), terminated, truncated, info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        obs = self.maze.observe(self._agent, self._goal, self._start)
        return obs, {"cell": self._agent, "goal": self._goal}

    def render(self) -> Any:
        start, goal, agent = (
            divmod(cell, self.walls.shape[1]) for cell in (self._start, self._goal, self._agent)
        )
        if self.render_mode == "ansi":
            text = np.where(self.walls, "#", ".")
            text[start], text[goal], text[agent] = "S", "G", "A"
            return "\n".join("".join(row) for row in text)
        if self.render_mode == "rgb_array":
            return np.array(picture(self.walls, start, goal, [agent]))
        return None


def run_length(env_id: str, preset: str) -> int:
    """The default of --total-timesteps."""
    short, long = (100_000, 300_000) if preset == "fast" else (1_000_000, 1_500_000)
    return short if env_id in _QUICK_MAZES else long


def make(args: Args) -> gymnasium.Env:
    """Check `args`, fill in its defaults that depend on the maze, and make the training env."""
    check_ranges(args)
    env = MazeEnv(args.env_id, **maze_settings(vars(args)))
    args.min_distance, args.max_distance = env.maze.min_distance, env.maze.max_distance
    args.step_limit = env.maze.step_limit
    args.total_timesteps = args.total_timesteps or run_length(args.env_id, args.preset)
    return env


gymnasium.register("Maze-v0", entry_point="maze_env:MazeEnv")
gymnasium.register("Cliff-v0", entry_point="maze_env:CliffEnv")
