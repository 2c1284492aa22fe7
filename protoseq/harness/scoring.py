"""Score a policy: on a maze by its tasks, and elsewhere from fixed reset seeds.

A run, a replay and a video use either way through the same methods.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import RecordEpisodeStatistics
from torch import nn

import mazes
from mazes import UserError
from protoseq.adapt.actions import own_action, own_plans, policy_space
from protoseq.adapt.carried import State
from protoseq.adapt.conversion import Converted
from protoseq.adapt.layers import outermost, wrapper_names
from protoseq.adapt.limits import describe_limit, our_limit
from protoseq.adapt.trial import as_number
from protoseq.randomness import EVALUATION_SEED, own_randomness, seed_globals

from .copies import Copies, NewCopies
from .playing import Decide, Played, ask, first_memory, play_together

Scores = dict[str, Any]
FIRST_SEED = {"val": 10_000, "test": 20_000, "train": 30_000}
INFO = "info/"  # before the name of a score from --info-keywords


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

    def __init__(self, copies: Copies) -> None:
        self.copies, self.args, self._env = copies, copies.problem.args, copies.first
        self._as_before_format_5 = isinstance(copies, NewCopies)
        if not copies.problem.maze and max(self.args.val_size, self.args.test_size) > 10_000:
            raise UserError("--val-size and --test-size can be at most 10000 on this environment")

    def __str__(self) -> str:
        counts = f"{self.args.val_size} for validation, {self.args.test_size} for the test"
        limit = describe_limit(self._env)
        if our_limit(self._env) and not self.args.step_limit:
            limit += ", the default of --step-limit, since this environment registers none"
        return f"Environment {self.args.env_id}\nEpisodes: {counts}\nTime limit: {limit}"

    def fingerprints(self) -> dict[str, str]:
        """What tells this problem from others, whatever it was called."""
        return {"env_name": getattr(self._env.unwrapped.spec, "id", self.args.env_id)}

    def for_checkpoint(self) -> dict[str, Any]:
        """What it takes to score a checkpoint on another machine, besides the flags."""
        return {}

    def episodes(self, split: str) -> list[Played]:
        count = self.args.test_size if split == "test" else self.args.val_size
        return [Played(FIRST_SEED[split] + k) for k in range(count)]

    def play(
        self,
        policy: nn.Module,
        episodes: list[Played],
        means: State,
        epsilon: float = 0,
        first_moves: int | None = None,
    ) -> list[Played]:
        """Fill in `episodes`. With probability `epsilon`, a decision is one random move instead.

        `means` are those of the wrappers that normalise observations.
        """
        device = next(policy.parameters(), torch.empty(0)).device
        rng, space = np.random.default_rng(EVALUATION_SEED), self._env.action_space

        def decider(envs: list[gymnasium.Env]) -> Decide:
            memory = first_memory(policy, len(envs), device)

            def decide(rows: list[int], observations: list[Any]) -> list[list[Any]]:
                obs = torch.as_tensor(np.array(observations), device=device)
                plans = own_plans(space, ask(policy, obs, memory, rows))
                for k in np.flatnonzero(rng.random(len(plans)) < epsilon) if epsilon else ():
                    plans[k] = [_random_action(envs[rows[k]], rng)]
                return [plan[:first_moves] for plan in plans] if first_moves else plans

            return decide

        modes = {module: module.training for module in policy.modules()}
        try:
            policy.eval()
            with own_randomness(device), torch.no_grad():
                return self._play(decider, episodes, means, self.copies.width)
        finally:
            for module, training in modes.items():
                module.training = training

    def play_function(
        self,
        function: Callable[[Any], Any],
        episodes: list[Played],
        means: State,
        view: Callable[[gymnasium.Env], gymnasium.Env],
    ) -> list[Played]:
        """One episode after the other, since the function may have a memory. It sees the `view`."""

        def decide(rows: list[int], observations: list[Any]) -> list[list[Any]]:
            return [[function(observations[0])]]

        with own_randomness():
            return self._play(lambda envs: decide, episodes, means, 1, view)

    def _play(
        self,
        decider: Callable[[list[gymnasium.Env]], Decide],
        episodes: list[Played],
        means: State,
        width: int,
        view: Callable[[gymnasium.Env], gymnasium.Env] = lambda env: env,
    ) -> list[Played]:
        for first in range(0, len(episodes), width):
            some = episodes[first : first + width]
            with self.copies.lend(len(some), means) as envs:
                if width == 1:  # for an environment that draws from the global streams
                    seed_globals(some[0].seed)
                counts_games = not self._as_before_format_5
                play_together(list(map(view, envs)), some, decider(envs), counts_games)
                for env, episode in zip(envs, some):
                    self._close(env, episode)
        return episodes

    def _close(self, env: Any, episode: Played) -> None:
        """Take the last notes on an episode, in the environment as it has left it."""
        if self._as_before_format_5 and (recorder := outermost(env, RecordEpisodeStatistics)):
            episode.total_reward = as_number(recorder.episode_returns)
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
            unfinished = [episode for episode in episodes if not episode.terminated]
            lengths = [sum(map(len, episode.plans)) for episode in unfinished]
            scores["cut"] = lengths.count(limit._max_episode_steps) / len(episodes)
        for name in self.args.info_keywords:
            scores[INFO + name] = fmean(episode.info[name] for episode in episodes)
        return scores

    def merit(self, scores: Scores) -> list[float]:
        """The policy with the greatest is kept."""
        return [scores["return"], scores["moves_per_decision"]]

    def outcomes(self, episodes: Sequence[Played]) -> list[dict[str, Any]]:
        """As a test.json has them, but without their plans."""
        told = any(episode.success is not None for episode in episodes)
        return [
            {"seed": episode.seed, "return": episode.total_reward}
            | ({"success": bool(episode.success)} if told else {})
            | ({"info": episode.info} if episode.info else {})
            for episode in episodes
        ]

    def to_json(self, episodes: Sequence[Played]) -> list[dict[str, Any]]:
        return [
            outcome | {"plans": self._plans_to_json(episode.plans)}
            for outcome, episode in zip(self.outcomes(episodes), episodes)
        ]

    def _plans_to_json(self, plans: list[list[Any]]) -> list[Any]:
        return [np.asarray(plan).tolist() for plan in plans]


def _random_action(env: gymnasium.Env, rng: np.random.Generator) -> Any:
    space, conversion = policy_space(env.action_space), outermost(env, Converted)
    if space.shape:
        action = rng.uniform(-1, 1, space.shape)
    elif conversion and conversion.legal is not None:
        action = rng.choice(np.flatnonzero(conversion.legal))
    else:
        action = rng.integers(space.n)
    return own_action(env.action_space, action)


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

    def __init__(self, copies: Copies) -> None:
        super().__init__(copies)
        self.maze: mazes.Maze = self._env.get_wrapper_attr("maze")

    def __str__(self) -> str:
        return f"Maze {self.args.env_id}: {self.maze}"

    def fingerprints(self) -> dict[str, str]:
        return self.maze.hashes()

    def for_checkpoint(self) -> dict[str, Any]:
        splits = {split: list(map(tuple, tasks)) for split, tasks in self.maze.splits.items()}
        walls = torch.from_numpy(self.maze.walls)
        return {"walls": walls, "splits": splits, "marked": self.maze.marked}

    def episodes(self, split: str) -> list[Played]:
        tasks = enumerate(self.maze.splits[split], FIRST_SEED[split])
        return [Played(seed, task) for seed, task in tasks]

    def _close(self, env: Any, episode: Played) -> None:
        """The maze itself says how an episode ended, whatever its wrappers do with `info`."""
        super()._close(env, episode)
        maze_env, cells = env.unwrapped, (episode.task or ())[:2]
        if [maze_env.start, maze_env.goal] != [mazes.cell_index(self.maze.walls, c) for c in cells]:
            advice = "its reset must pass `options` on to the maze"
            raise UserError(f"a wrapper loses the task: {advice}")
        episode.success, episode.moves = maze_env.cell == maze_env.goal, maze_env.moves

    def scores(self, episodes: Sequence[Played]) -> Scores:
        """ASR over all episodes; PER and SGF over the solved ones, or None where there are none."""
        solved = [(episode, episode.task) for episode in episodes if episode.success]
        per = sgf = None
        if solved:
            per = fmean(task.distance / episode.moves for episode, task in solved if task)
            sgf = fmean(len(episode.plans) for episode, _ in solved)
        return {"asr": 0, "per": per, "sgf": sgf} | super().scores(episodes)

    def merit(self, scores: Scores) -> list[float]:
        return [scores["asr"], scores["return"]]

    def outcomes(self, episodes: Sequence[Played]) -> list[dict[str, Any]]:
        by_chance = self.maze.slip or wrapper_names(self._env)
        outcomes = super().outcomes(episodes)
        for episode, outcome in zip(episodes, outcomes):
            outcome |= episode.task._asdict() if episode.task else {}
            del outcome["return"]
            if not by_chance:
                del outcome["seed"]
        return outcomes

    def _plans_to_json(self, plans: list[list[Any]]) -> list[Any]:
        """A plan is a string of digits, unless a wrapper has made other actions of the moves."""
        if all(type(move) is int and 0 <= move <= 9 for plan in plans for move in plan):
            return ["".join(map(str, plan)) for plan in plans]
        return super()._plans_to_json(plans)


def way_of_scoring(copies: Copies) -> BySeeds:
    has_tasks = isinstance(getattr(copies.first.unwrapped, "maze", None), mazes.Maze)
    return ByTasks(copies) if copies.problem.maze and has_tasks else BySeeds(copies)
