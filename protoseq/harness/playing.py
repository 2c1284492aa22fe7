"""Play episodes side by side, each from the seed of its reset."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import gymnasium
import torch
from gymnasium.wrappers import RecordEpisodeStatistics
from torch import Tensor, nn

import mazes
from protoseq.adapt.conversion import Converted
from protoseq.adapt.layers import layers, outermost
from protoseq.adapt.trial import as_number, random_moves, told_success

# From the rows of the episodes that still run, and their observations, to plans of own actions.
Decide = Callable[[list[int], list[Any]], list[list[Any]]]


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


def first_memory(policy: nn.Module, episodes: int, device: torch.device) -> Tensor | None:
    """A Policy with a memory has `initial_state`, which gives a row for each episode."""
    initial_state: Any = getattr(policy, "initial_state", None)
    return initial_state(episodes).to(device).clone() if initial_state else None


def ask(policy: nn.Module, obs: Tensor, memory: Tensor | None, rows: list[int]) -> Tensor:
    """The policy's moves. Its memory of the episodes in these `rows` is brought up to date."""
    if memory is None:
        return policy(obs)
    index = torch.tensor(rows, device=memory.device)
    moves, memory[index] = policy(obs, memory[index])
    return moves


class _Game:
    """What an environment's own recorder counts as one episode, which may have several lives.

    The recorder is Gymnasium's RecordEpisodeStatistics or Stable-Baselines3's Monitor.
    """

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        self._is_gymnasiums = isinstance(recorder, RecordEpisodeStatistics)

    @classmethod
    def of(cls, env: gymnasium.Env) -> "_Game | None":
        for layer in layers(env):
            is_monitor = type(layer).__name__ == "Monitor" and hasattr(layer, "episode_returns")
            if is_monitor or isinstance(layer, RecordEpisodeStatistics):
                return cls(layer)
        return None

    def _finished(self) -> int:
        recorder = self._recorder
        return recorder.episode_count if self._is_gymnasiums else len(recorder.episode_returns)

    def _start(self) -> Any:
        """An object that the recorder replaces whenever it is really reset."""
        recorder = self._recorder
        return recorder.episode_start_time if self._is_gymnasiums else recorder.rewards

    def begin(self, env: gymnasium.Env, episode: Played) -> Any:
        start, self._before = self._start(), self._finished()
        obs = episode.reset(env)
        if self._start() is start:  # an earlier game still has lives, so we lose those first
            for _ in islice(random_moves(env, 1), 100_000):
                if self._finished() > self._before:
                    break
            self._before, obs = self._finished(), episode.reset(env)
        return obs

    def next_life(self, env: gymnasium.Env, episode: Played, truncated: bool) -> Any:
        """After an end: the first observation of the next life, or None if the game is over."""
        recorder, start = self._recorder, self._start()
        if self._finished() > self._before:
            returns = recorder.return_queue if self._is_gymnasiums else recorder.episode_returns
            episode.total_reward = as_number(returns[-1])
            return None
        so_far = recorder.episode_returns if self._is_gymnasiums else sum(recorder.rewards)
        episode.total_reward = as_number(so_far)
        if truncated or episode.task:
            return None
        obs, _ = env.reset()
        return obs if self._start() is start else None


def play_together(
    envs: list[gymnasium.Env], episodes: Sequence[Played], decide: Decide, counts_games: bool
) -> None:
    """Fill in `episodes`. A plan ends before a later move that the action mask forbids."""
    is_wrapped = envs[0] is not envs[0].unwrapped
    games = [_Game.of(env) if counts_games and is_wrapped else None for env in envs]
    conversions = [outermost(env, Converted) if is_wrapped else None for env in envs]
    masks = [layer if layer and layer.interface["masked"] else None for layer in conversions]
    running = {
        row: game.begin(env, episode) if game else episode.reset(env)
        for row, (env, episode, game) in enumerate(zip(envs, episodes, games))
    }
    while running:
        rows = list(running)
        for row, plan in zip(rows, decide(rows, list(running.values()))):
            env, episode, game = envs[row], episodes[row], games[row]
            obs, truncated = _follow(plan, env, episode, masks[row])
            if episode.terminated or truncated:
                obs = game.next_life(env, episode, truncated) if game else None
            if obs is None:
                del running[row]
            else:
                running[row] = obs


def _follow(
    plan: list[Any], env: gymnasium.Env, episode: Played, mask: Converted | None
) -> tuple[Any, bool]:
    """Make a plan's moves. Return the last observation, and whether the episode was truncated."""
    made: list[Any] = []
    for action in plan:
        if mask and made and not mask.is_legal(action):
            break
        given = action if type(action) is int else copy(action)  # the environment may change it
        obs, reward, episode.terminated, truncated, episode.info = env.step(given)
        made.append(mask.executed if mask and mask.replaces_moves else action)
        episode.total_reward += as_number(reward)
        if (success := told_success(episode.info)) is not None:
            episode.success = success
        if episode.terminated or truncated:
            break
    episode.plans.append(made)
    return obs, truncated
