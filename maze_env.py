"""The mazes as Gymnasium environments, and the scripts' one door to the rest of the project.

env = gymnasium.make("maze_env:Maze-v0", maze="16x16_corridors", split="test")
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch import nn

if TYPE_CHECKING or not __package__:
    import harness as _harness
    import mazes as _mazes
    import reports as _reports
else:  # installed from the wheel, where they lie beneath this module
    from . import harness as _harness
    from . import mazes as _mazes
    from . import reports as _reports

# A script's flags, and the types that give them a range
Args = _harness.Args
DecoderArgs = _harness.DecoderArgs
Count = _harness.Count
Length = _harness.Length
Natural = _harness.Natural
NonNegative = _harness.NonNegative
Positive = _harness.Positive
Share = _harness.Share
Size = _harness.Size
at_most, check_ranges = _harness.at_most, _harness.check_ranges
read_preset, resolve, run_length = _harness.read_preset, _harness.resolve, _harness.run_length

# A script's run
Run = _harness.Run
SavedColumns = _harness.SavedColumns
UserError = _mazes.UserError
discrete, continuous, bare_maze = _harness.discrete, _harness.continuous, _harness.on_maze.bare_maze
prepare, as_cuda_graphs = _harness.prepare, _harness.as_cuda_graphs
check_sizes, conv_stride = _harness.check_sizes, _harness.conv_stride
DECODER_PATH = _harness.DECODER_PATH
load_decoder, load_pool = _harness.load_decoder, _harness.load_pool
load, save, replacing = _harness.load, _harness.save, _harness.replacing
new_run_dir, digest = _harness.new_run_dir, _mazes.digest
note, short_errors, shell_line = _mazes.note, _harness.short_errors, _harness.shell_line

# The benchmark
Maze = _mazes.Maze
Task = _mazes.Task
Episode = _harness.on_maze.Episode
CliffEnv = _mazes.CliffEnv
World = _mazes.World
MAZES, MOVES, SPLITS = _mazes.MAZES, _mazes.MOVES, _mazes.SPLITS
GRID_AGENT, GRID_GOAL = _mazes.GRID_AGENT, _mazes.GRID_GOAL
cell_index, maze_settings, picture = _mazes.cell_index, _mazes.maze_settings, _mazes.picture
score = _harness.on_maze.score

# Results
Group = _reports.Group
Result = _reports.Result
Style = _reports.Style
Table = _reports.Table
find_results, read_results = _reports.find_results, _reports.read_results
add_outcomes, export_results = _reports.add_outcomes, _reports.export_results
group_results, caveat = _reports.group_results, _reports.caveat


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
        self._mazes = _mazes.RandomMazes(kind, size, share, min_distance, max_distance)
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


def make(args: Args, *wrappers: Callable[[gymnasium.Env], gymnasium.Env]) -> gymnasium.Env:
    """The environment that `args` name, with each observation as one array.

    `wrappers` come first, so they see the environment's own observations. Where `args` have not
    been through `resolve`, the run's length and a maze's range are written into them.
    """
    if not _harness.on_maze.is_pinned(args.env_id):
        check_ranges(args)
        args.total_timesteps = args.total_timesteps or run_length(args.env_id, args.preset)
    if not _harness.on_maze.is_maze(args.env_id):
        return _harness.environments.make(args, wrappers)
    env: gymnasium.Env = MazeEnv(_harness.on_maze.maze_of(args))
    for wrap in wrappers:
        env = wrap(env)
    return env


def _by_tasks(maze: Maze) -> Any:
    return _harness.on_maze.ByTasks(Args(), lambda: MazeEnv(maze), MazeEnv(maze))


def play(maze: Maze, policy: nn.Module, tasks: Sequence[Task], epsilon: float = 0) -> list[Episode]:
    """One episode per task. With probability `epsilon`, a decision is one random move instead.

    `policy` maps observations to moves [B, L], padded with EOS. The random numbers are always the
    same, and torch's streams are left as they were.
    """
    scoring = _by_tasks(maze)
    return list(map(scoring.episode, scoring.play(policy, scoring.of_tasks(tasks), epsilon)))


def frames(maze: Maze, episode: Episode) -> Iterator[Image.Image]:
    """One picture before the first move, and one after each."""
    scoring = _by_tasks(maze)
    [played] = scoring.of_tasks([episode.task])
    played.plans = [list(map(int, plan)) for plan in episode.plans]
    return scoring.frames(MazeEnv(maze), played)


gymnasium.register("Maze-v0", entry_point="maze_env:MazeEnv")
gymnasium.register("RandomMaze-v0", entry_point="maze_env:RandomMazeEnv")
gymnasium.register("Cliff-v0", entry_point="maze_env:CliffEnv")
