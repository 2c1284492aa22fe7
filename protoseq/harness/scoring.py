"""Play a policy and score it: on a maze by its tasks, and elsewhere from fixed reset seeds.

A run, a replay and a video use either way through the same methods.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

import mazes
from mazes import UserError

from .environments import Copies, NewEnv, number, told_success, try_copies
from .flags import RunArgs
from .process import EVALUATION_SEED, own_randomness, seed_globals
from .spaces import Converted, own_action, own_plans, policy_space, while_legal
from .wrappers import describe_limit, our_limit, outermost, wrapper_names

Scores = dict[str, Any]
Decide = Callable[[list[Any]], list[list[Any]]]  # from observations to plans of own actions
FIRST_SEED = {"val": 10_000, "test": 20_000, "train": 30_000}
INFO = "info/"  # before the name of a score from --info-keywords
_BATCH_NUMBERS = 250_000  # in one batch of a maze's observations: bounds the memory of a CNN


@dataclass
class Played:
    """An episode. A new environment, reset with `seed` and on a maze `task`, repeats its plans."""

    seed: int
    task: mazes.Task | None = None
    plans: list[list[Any]] = field(default_factory=list)  # the actions made after each decision
    total_reward: float = 0.0
    success: bool | None = None  # None if the environment never said
    moves: int = 0  # as a maze counts them
    terminated: bool = False
    info: dict[str, Any] = field(default_factory=dict)  # the last one

    def reset(self, env: gymnasium.Env) -> Any:
        if self.task is None:
            return env.reset(seed=self.seed)[0]
        options = {"start": self.task.start, "goal": self.task.goal}
        return env.reset(seed=self.seed, options=options)[0]


def _play_together(envs: list[gymnasium.Env], episodes: Sequence[Played], decide: Decide) -> None:
    live = [(env, episode, episode.reset(env)) for env, episode in zip(envs, episodes)]
    masked = (layer := outermost(envs[0], Converted)) and layer.mask is not None
    while live:
        turn, live = zip(live, decide([obs for _, _, obs in live])), []
        for (env, episode, _), plan in turn:
            made, layer = [], outermost(env, Converted) if masked else None
            for action in while_legal(env, plan, layer.number) if layer else plan:
                obs, reward, episode.terminated, truncated, episode.info = env.step(copy(action))
                made.append(layer.executed if layer else action)
                episode.total_reward += number(reward)
                if (success := told_success(episode.info)) is not None:
                    episode.success = success
                if episode.terminated or truncated:
                    break
            else:
                live.append((env, episode, obs))
            episode.plans.append(made)


def describe(scores: Scores) -> str:
    if "per" not in scores:
        text = "return {return:.5g}, {moves_per_decision:.2f} moves per decision".format(**scores)
        text += f", ASR {scores['asr']:.3f}" if "asr" in scores else ""
        text += f", {scores['cut']:.0%} cut by --step-limit" if scores.get("cut") else ""
    elif scores["per"] is None:
        text = "ASR 0.000, PER -, SGF -"
    else:
        text = f"ASR {scores['asr']:.3f}, PER {scores['per']:.3f}, SGF {scores['sgf']:.2f}"
    own = [f", {key[len(INFO) :]} {scores[key]:.5g}" for key in scores if key.startswith(INFO)]
    return text + "".join(own)


class BySeeds:
    """The return of episodes from fixed reset seeds."""

    logged_splits: tuple[str, ...] = ("val",)

    def __init__(self, args: RunArgs, new_env: NewEnv, env: gymnasium.Env) -> None:
        if args.maze is None and max(args.val_size, args.test_size) > 10_000:
            raise UserError("--val-size and --test-size can be at most 10000 on this environment")
        self.args, self.new_env, self._env = args, new_env, env

    def __str__(self) -> str:
        counts = f"{self.args.val_size} for validation, {self.args.test_size} for the test"
        limit = describe_limit(self._env)
        if our_limit(self._env) and not self.args.step_limit:
            limit += ", the default of --step-limit, since this environment registers none"
        return f"Environment {self.args.env_id}\nEpisodes: {counts}\nTime limit: {limit}"

    @cached_property
    def copies(self) -> Copies:
        return try_copies(self.args.env_id, self.new_env)

    @cached_property
    def width(self) -> int:
        """How many episodes are played at a time."""
        return 25 if self.copies.repeat and self.copies.independent else 1

    def fingerprints(self) -> dict[str, str]:
        """What tells this problem from others, whatever it was called."""
        return {"env_name": getattr(self._env.unwrapped.spec, "id", self.args.env_id)}

    def for_checkpoint(self) -> dict[str, Any]:
        """What it takes to score a checkpoint on another machine, besides the flags."""
        return {}

    def episodes(self, split: str) -> list[Played]:
        count = self.args.test_size if split == "test" else self.args.val_size
        return [Played(FIRST_SEED[split] + k) for k in range(count)]

    def play(self, policy: nn.Module, episodes: list[Played], epsilon: float = 0) -> list[Played]:
        """Fill in `episodes`. With probability `epsilon`, a decision is one random move instead."""
        device = next(policy.parameters(), torch.empty(0)).device
        rng, space = np.random.default_rng(EVALUATION_SEED), self._own_actions

        def decide(observations: list[np.ndarray]) -> list[list[Any]]:
            output = policy(torch.as_tensor(np.array(observations), device=device))
            plans = own_plans(space, output.cpu().numpy())
            for row in np.flatnonzero(rng.random(len(plans)) < epsilon) if epsilon else ():
                ours = policy_space(space)
                action = rng.uniform(-1, 1, ours.shape) if ours.shape else rng.integers(ours.n)
                plans[row] = [own_action(space, action)]
            return plans

        modes = {module: module.training for module in policy.modules()}
        try:
            policy.eval()
            with own_randomness(device), torch.no_grad():
                return self.play_by(decide, episodes, self.new_env, self.width)
        finally:
            for module, training in modes.items():
                module.training = training

    @cached_property
    def _own_actions(self) -> Any:
        with self.new_env() as env:
            return env.action_space

    def play_by(
        self, decide: Decide, episodes: list[Played], new_env: NewEnv, width: int
    ) -> list[Played]:
        """Where episodes repeat, each gets a new environment, so that nothing carries over."""
        with ExitStack() as stack:
            for first in range(0, len(episodes), width):
                some = episodes[first : first + width]
                if not first or self.width > 1:
                    stack.close()
                    envs = [stack.enter_context(new_env()) for _ in some]
                if width == 1:  # for an environment that draws from the global streams
                    seed_globals(some[0].seed)
                _play_together(envs, some, decide)
                for env, episode in zip(envs, some):
                    self._close(env, episode)
        return episodes

    def _close(self, env: Any, episode: Played) -> None:
        """Take the last notes on an episode, in the environment as it has left it."""
        if recorder := outermost(env, gymnasium.wrappers.RecordEpisodeStatistics):
            episode.total_reward = number(recorder.episode_returns)  # as in CleanRL
        if not math.isfinite(episode.total_reward):
            cause = f"the episode of seed {episode.seed} returns {episode.total_reward}"
            raise UserError(f"{cause}, so no score is true; mend the environment's reward")
        episode.info = {name: _info_number(episode.info, name) for name in self.args.info_keywords}

    def scores(self, episodes: Sequence[Played]) -> Scores:
        plans = [plan for episode in episodes for plan in episode.plans]
        scores = {"return": fmean(episode.total_reward for episode in episodes)}
        scores["moves_per_decision"] = fmean(map(len, plans))
        if any(episode.success is not None for episode in episodes):
            scores["asr"] = fmean(bool(episode.success) for episode in episodes)
        if limit := our_limit(self._env):
            moves = [0 if each.terminated else sum(map(len, each.plans)) for each in episodes]
            scores["cut"] = moves.count(limit._max_episode_steps) / len(episodes)
        for name in self.args.info_keywords:
            scores[INFO + name] = fmean(episode.info[name] for episode in episodes)
        return scores

    def merit(self, scores: Scores) -> list[float]:
        """The policy with the greatest is kept."""
        return [scores["return"], scores["moves_per_decision"]]

    def to_json(self, episodes: Sequence[Played]) -> list[dict[str, Any]]:
        told = any(episode.success is not None for episode in episodes)
        return [
            {"seed": episode.seed, "return": episode.total_reward}
            | ({"success": bool(episode.success)} if told else {})
            | {"plans": [np.asarray(plan).tolist() for plan in episode.plans]}
            | ({"info": episode.info} if episode.info else {})
            for episode in episodes
        ]


def _info_number(info: dict[str, Any], name: str) -> float:
    if name not in info:
        known = ", ".join(map(str, info)) or "nothing"
        raise UserError(
            f"--info-keywords {name} is not in an episode's last info, which has {known}"
        )
    value = np.asarray(info[name])
    if value.size != 1 or value.dtype.kind not in "biuf" or not np.isfinite(value).all():
        raise UserError(f"--info-keywords {name} must be one finite number, not {info[name]!r:.40}")
    return float(value.item())


class ByTasks(BySeeds):
    """Each task of a maze's split is played once, and scored by ASR, PER and SGF."""

    logged_splits = ("train", "val")
    copies = Copies(repeat=True, differ=False, independent=True)

    def __init__(self, args: RunArgs, new_env: NewEnv, env: gymnasium.Env) -> None:
        super().__init__(args, new_env, env)
        self.maze: mazes.Maze = env.get_wrapper_attr("maze")
        self.width = max(1, _BATCH_NUMBERS // math.prod(self.maze.observe.space.shape))

    def __str__(self) -> str:
        return f"Maze {self.args.env_id}: {self.maze}"

    def fingerprints(self) -> dict[str, str]:
        return self.maze.hashes()

    def for_checkpoint(self) -> dict[str, Any]:
        splits = {split: list(map(tuple, tasks)) for split, tasks in self.maze.splits.items()}
        walls = torch.from_numpy(self.maze.walls)
        return {"walls": walls, "splits": splits, "marked": self.maze.marked}

    def episodes(self, split: str) -> list[Played]:
        return [Played(*each) for each in enumerate(self.maze.splits[split], FIRST_SEED[split])]

    def _close(self, env: Any, episode: Played) -> None:
        """The maze itself says how an episode ended, whatever its wrappers do with `info`."""
        super()._close(env, episode)
        env, cells = env.unwrapped, (episode.task or ())[:2]
        if [env.start, env.goal] != [mazes.cell_index(env.walls, cell) for cell in cells]:
            advice = "its reset must pass `options` on to the maze"
            raise UserError(f"a wrapper loses the task: {advice}")
        episode.success, episode.moves = env.cell == env.goal, env.moves

    def scores(self, episodes: Sequence[Played]) -> Scores:
        """ASR over all episodes; PER and SGF over the solved ones, or None where there are none."""
        solved = [
            (e.task.distance / e.moves, len(e.plans)) for e in episodes if e.success and e.task
        ]
        per, sgf = map(fmean, zip(*solved)) if solved else (None, None)
        return {"asr": 0, "per": per, "sgf": sgf} | super().scores(episodes)

    def merit(self, scores: Scores) -> list[float]:
        return [scores["asr"], scores["return"]]

    def to_json(self, episodes: Sequence[Played]) -> list[dict[str, Any]]:
        """A plan is a string of digits, unless a wrapper has made other actions of the moves."""
        by_chance, stored = self.maze.slip or wrapper_names(self._env), super().to_json(episodes)
        for episode, each in zip(episodes, stored):
            moves = [move for plan in each["plans"] for move in plan]
            if all(type(move) is int and 0 <= move <= 9 for move in moves):
                each["plans"] = ["".join(map(str, plan)) for plan in each["plans"]]
            each |= episode.task._asdict() if episode.task else {}
            del each["return"]
            if not by_chance:
                del each["seed"]
        return stored


def way_of_scoring(args: RunArgs, new_env: NewEnv, env: gymnasium.Env) -> BySeeds:
    on_maze = args.maze is not None and isinstance(getattr(env.unwrapped, "maze", 0), mazes.Maze)
    return ByTasks(args, new_env, env) if on_maze else BySeeds(args, new_env, env)
