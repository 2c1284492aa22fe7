"""The way of scoring that suits any environment: the return from fixed reset seeds.

on_maze.py has the other way. A run, a replay and a video use either through the same methods.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from PIL import Image
from torch import nn

from mazes import UserError

from .flags import Args, shared
from .playing import NewEnv, Played, play, seed_globals
from .trial import can_play_together
from .wrappers import describe_limit, our_limit

Scores = dict[str, Any]
FIRST_SEED = {"val": 10_000, "test": 20_000, "train": 30_000}


def describe(scores: Scores) -> str:
    if "per" not in scores:
        text = "return {return:.2f}, {moves_per_decision:.2f} moves per decision".format(**scores)
        text += f", ASR {scores['asr']:.3f}" if "asr" in scores else ""
        return text + (f", {scores['cut']:.0%} cut by --step-limit" if "cut" in scores else "")
    if scores["per"] is None:
        return "ASR 0.000, PER -, SGF -"
    return f"ASR {scores['asr']:.3f}, PER {scores['per']:.3f}, SGF {scores['sgf']:.2f}"


class BySeeds:
    logged_splits: tuple[str, ...] = ("val",)

    def __init__(self, args: Args, new_env: NewEnv, env: gymnasium.Env) -> None:
        if max(args.val_size, args.test_size) > 10_000:
            raise UserError("--val-size and --test-size can be at most 10000 on this environment")
        self.args, self.new_env, self._env = args, new_env, env

    def __str__(self) -> str:
        counts = f"{self.args.val_size} for validation, {self.args.test_size} for the test"
        limit = describe_limit(self._env)
        if our_limit(self._env) and not self.args.step_limit:
            limit += ", the default of --step-limit where an environment registers none"
        return f"Environment {self.args.env_id}\nEpisodes: {counts}\nTime limit: {limit}"

    @cached_property
    def width(self) -> int:
        """How many episodes are played at a time."""
        return 25 if can_play_together(self.args.env_id, self.new_env) else 1

    def fingerprints(self) -> dict[str, str]:
        """What tells this problem from others, whatever it was called."""
        return {"env_name": getattr(self._env.unwrapped.spec, "id", self.args.env_id)}

    def for_checkpoint(self) -> dict[str, Any]:
        """What it takes to score a checkpoint on another machine, besides the flags."""
        return {}

    def episodes(self, split: str) -> list[Played]:
        count = self.args.test_size if split == "test" else self.args.val_size
        return [Played(FIRST_SEED[split] + k) for k in range(count)]

    def to_film(self, start: Any, goal: Any) -> list[Played] | None:
        """The episode that a video shows instead of the first test episodes, if there is one."""
        if start or goal:
            raise UserError(f"--start and --goal are for mazes, not for {self.args.env_id}")
        return None

    def play(
        self, policy: nn.Module, episodes: Sequence[Played], epsilon: float = 0
    ) -> Sequence[Played]:
        return play(self.new_env, policy, episodes, self.width, epsilon)

    def scores(self, episodes: Sequence[Played]) -> Scores:
        plans = [plan for episode in episodes for plan in episode.plans]
        scores = {"return": fmean(episode.total_reward for episode in episodes)}
        scores["moves_per_decision"] = fmean(map(len, plans))
        if any(episode.success is not None for episode in episodes):
            scores["asr"] = fmean(bool(episode.success) for episode in episodes)
        if limit := our_limit(self._env):
            moves = [0 if each.terminated else sum(map(len, each.plans)) for each in episodes]
            scores["cut"] = moves.count(limit._max_episode_steps) / len(episodes)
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
            for episode in episodes
        ]

    def rendering(self) -> Args:
        """The arguments for an environment that `frames` can draw."""
        if sys.platform == "linux":  # pygame then looks for no display
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        keywords = shared(self.args, "env_kwargs") | {"render_mode": "rgb_array"}
        return replace(self.args, env_kwargs=keywords)

    def frames(self, env: gymnasium.Env, episode: Played) -> Iterator[Image.Image]:
        """At most about 150 pictures of an episode, each at most 400 pixels wide."""
        actions = [action for plan in episode.plans for action in plan]
        seed_globals(episode.seed)
        env.reset(seed=episode.seed)
        yield self._picture(env)
        for left, action in zip(reversed(range(len(actions))), actions):
            env.step(copy(action))
            if left % (1 + len(actions) // 150) == 0:
                yield self._picture(env)

    def _picture(self, env: gymnasium.Env) -> Image.Image:
        try:
            pixels: Any = env.render()
        except (gymnasium.error.Error, NotImplementedError, ImportError) as error:
            cause = str(error) or "it has no render()"
            raise UserError(f"cannot film {self.args.env_id}: {cause}") from error
        if np.ndim(pixels) not in (2, 3):
            raise UserError(f"cannot film {self.args.env_id}: it does not render as rgb_array")
        image = Image.fromarray(np.asarray(pixels, np.uint8))
        image.thumbnail((400, 400))
        return image
