"""All that the harness knows of mazes: which one the flags mean, and how it is scored by tasks."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TimeLimit
from PIL import Image
from torch import nn

import mazes
from mazes import UserError

from .flags import Args, shared
from .playing import NewEnv, Played, play
from .scoring import FIRST_SEED, BySeeds, Scores
from .wrappers import layers, wrapper_names

_BATCH_NUMBERS = 250_000  # in one batch of observations: bounds the memory of a CNN


def _settings(args: Args) -> dict[str, Any]:
    younger = {name: shared(args, name) for name in ("slip", "wall_symbols")}
    return mazes.maze_settings(vars(args)) | younger | {"maze": args.env_id}


def pinned(args: Args) -> mazes.Maze | None:
    """The maze that `pin` has read, so that a run reads its files once, or not at all."""
    settings, maze = getattr(args, "_maze", ({}, None))
    return maze if settings == _settings(args) else None


def is_maze(args: Args) -> bool:
    return bool(pinned(args)) or mazes.is_maze(args.env_id)


def maze_of(args: Args) -> mazes.Maze:
    """The maze that the flags mean. Its range and step limit fill those that they leave open."""
    if shared(args, "env_kwargs"):
        raise UserError(f"--env-kwargs is not for mazes; {args.env_id} takes flags such as --slip")
    return pinned(args) or _filled_in(args, mazes.Maze(**_settings(args)))


def _filled_in(args: Args, maze: mazes.Maze) -> mazes.Maze:
    args.min_distance, args.max_distance = maze.min_distance, maze.max_distance
    args.step_limit = maze.step_limit
    return maze


def pin(args: Args, checkpoint: dict[str, Any] | None = None, tasks: str | None = None) -> None:
    """Tie `args` to their maze; or to a checkpoint's, with its own tasks or those of a file."""
    if checkpoint is None:
        maze = maze_of(args)
    else:
        splits = {s: [mazes.Task(*t) for t in each] for s, each in checkpoint["splits"].items()}
        stored: dict[str, Any] = {"maze": checkpoint["walls"].numpy(), "tasks": tasks or splits}
        maze = _filled_in(args, mazes.Maze(**_settings(args) | stored))
        maze.marked = checkpoint["marked"]
    args._maze = _settings(args), maze


class Episode(NamedTuple):
    task: mazes.Task
    success: bool
    plans: list[str]  # the moves executed after each call of the policy
    total_reward: float

    def to_json(self) -> dict[str, Any]:
        return {**self.task._asdict(), "success": self.success, "plans": self.plans}


def score(episodes: Sequence[Episode]) -> Scores:
    """ASR over all episodes; PER and SGF over the successful ones, or None where there are none."""
    return _score([(e.success, e.task.distance, sum(map(len, e.plans)), e.plans) for e in episodes])


def _score(episodes: list[tuple]) -> Scores:
    solved = [(distance / moves, len(plans)) for won, distance, moves, plans in episodes if won]
    per, sgf = map(fmean, zip(*solved)) if solved else (None, None)
    return {"asr": len(solved) / len(episodes), "per": per, "sgf": sgf}


class ByTasks(BySeeds):
    """Each task of a split is played once, and scored by ASR, PER and SGF."""

    logged_splits = ("train", "val")

    def __init__(self, args: Args, new_env: NewEnv, env: gymnasium.Env) -> None:
        self.args, self.new_env, self._env = args, new_env, env
        self.maze: mazes.Maze = env.get_wrapper_attr("maze")
        self.width = max(1, _BATCH_NUMBERS // math.prod(self.maze.observe.space.shape))
        self._by_chance = bool(self.maze.slip or wrapper_names(env))
        self._distance: dict[tuple, int] = {}  # by start and goal

    def __str__(self) -> str:
        return f"Maze {self.args.env_id}: {self.maze}"

    def fingerprints(self) -> dict[str, str]:
        return self.maze.hashes()

    def for_checkpoint(self) -> dict[str, Any]:
        splits = {split: list(map(tuple, tasks)) for split, tasks in self.maze.splits.items()}
        walls = torch.from_numpy(self.maze.walls)
        return {"walls": walls, "splits": splits, "marked": self.maze.marked}

    def episodes(self, split: str) -> list[Played]:
        return self.of_tasks(self.maze.splits[split], FIRST_SEED[split])

    def of_tasks(self, tasks: Sequence[mazes.Task], first_seed: int = 0) -> list[Played]:
        tasks = [mazes.Task((*task.start,), (*task.goal,), task.distance) for task in tasks]  # type: ignore[arg-type]
        self._distance |= {task[:2]: task.distance for task in tasks}
        options = ({"start": task.start, "goal": task.goal} for task in tasks)
        return [Played(seed, each) for seed, each in enumerate(options, first_seed)]

    def to_film(self, start: mazes.Cell | None, goal: mazes.Cell | None) -> list[Played] | None:
        pair = (start, goal) if start and goal else self.maze.marked
        if pair is None:
            return None
        return self.of_tasks(mazes.Maze(self.maze.walls, tasks=[pair]).splits["test"])

    def play(
        self, policy: nn.Module, episodes: Sequence[Played], epsilon: float = 0
    ) -> Sequence[Played]:
        return play(self.new_env, policy, episodes, self.width, epsilon, self._inspect)

    def _inspect(self, env: Any, episode: Played) -> None:
        """The maze itself says how an episode ended, whatever its wrappers do with `info`."""
        env, task = env.unwrapped, self._task(episode)
        if (env.start, env.goal) != tuple(mazes.cell_index(env.walls, cell) for cell in task[:2]):
            raise UserError(
                "a wrapper loses the task: its reset must pass `options` on to the maze"
            )
        episode.success, episode.moves = env.cell == env.goal, env.moves

    def _task(self, episode: Played) -> mazes.Task:
        assert episode.options
        start, goal = episode.options["start"], episode.options["goal"]
        return mazes.Task(start, goal, self._distance[start, goal])

    def scores(self, episodes: Sequence[Played]) -> Scores:
        outcomes = [(e.success, self._task(e).distance, e.moves, e.plans) for e in episodes]
        return _score(outcomes) | super().scores(episodes)

    def merit(self, scores: Scores) -> list[float]:
        return [scores["asr"], scores["return"]]

    def episode(self, played: Played) -> Episode:
        """A plan is a string of digits, unless a wrapper has made other actions of the moves."""
        plans: list[Any] = played.plans
        if all(type(move) is int and 0 <= move <= 9 for plan in plans for move in plan):
            plans = ["".join(map(str, plan)) for plan in plans]
        else:
            plans = [np.asarray(plan).tolist() for plan in plans]
        return Episode(self._task(played), bool(played.success), plans, played.total_reward)

    def to_json(self, episodes: Sequence[Played]) -> list[dict[str, Any]]:
        return [
            self.episode(e).to_json() | ({"seed": e.seed} if self._by_chance else {})
            for e in episodes
        ]

    def rendering(self) -> Args:
        return self.args

    def frames(self, env: gymnasium.Env, episode: Played) -> Iterator[Image.Image]:
        """One picture before the first move, and one after each."""
        env.reset(seed=episode.seed, options=episode.options)
        inner: Any = env.unwrapped
        walls, (start, goal, _) = self.maze.walls, self._task(episode)
        path, decisions = [start], []
        yield mazes.picture(walls, start, goal, path)
        for plan in episode.plans:
            decisions.append(path[-1])
            for move in plan:
                env.step(move)
                path.append(divmod(inner.cell, walls.shape[1]))
                yield mazes.picture(walls, start, goal, path, decisions)


def way_of_scoring(args: Args, new_env: NewEnv, env: gymnasium.Env) -> BySeeds:
    on_maze = is_maze(args) and isinstance(getattr(env.unwrapped, "maze", 0), mazes.Maze)
    return ByTasks(args, new_env, env) if on_maze else BySeeds(args, new_env, env)


def bare_maze(env: gymnasium.Env, args: Args) -> mazes.Maze:
    """The maze, for a script that rebuilds observations and rewards from it.

    Only wrappers that leave those alone can be honoured, such as one that changes the moves.
    """
    if not is_maze(args):
        raise UserError(f"hindsight goals need one of our mazes, and {args.env_id} is none")
    harmless = (gymnasium.ActionWrapper.step, gymnasium.Wrapper.step, TimeLimit.step)
    for layer in layers(env):
        kind = type(layer)
        resets_as_usual = kind.reset in (gymnasium.Wrapper.reset, TimeLimit.reset)
        honoured = kind.step in harmless and resets_as_usual and layer.action_space == Discrete(4)
        if kind.__name__ in wrapper_names(env) and not honoured:
            raise UserError(
                f"hindsight cannot honour the wrapper {kind.__name__}, since it rebuilds "
                "observations and rewards from the maze; only an ActionWrapper or TimeLimit works"
            )
    return env.get_wrapper_attr("maze")
