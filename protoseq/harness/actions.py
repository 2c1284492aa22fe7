"""From a policy's actions to the environment's own.

A policy counts discrete actions from 0 and pads with EOS, their number; the combinations of a
MultiDiscrete or MultiBinary count as one action each. It gives continuous actions as flat vectors
within ±1, and pads with NaN.
"""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from mazes import UserError

from .wrappers import Ours, limit_on_top, outermost

MOST_ACTIONS = 64  # that are numbered, or given a decoder, without being asked


def _choices(space: Any) -> list[int]:
    return (
        space.nvec.ravel().tolist()
        if isinstance(space, MultiDiscrete)
        else [2] * math.prod(space.shape)
    )


def policy_space(space: Space) -> Any:
    if isinstance(space, Box):
        return Box(-1, 1, (space.low.size,), np.float32)
    if isinstance(space, MultiDiscrete | MultiBinary):
        if (count := math.prod(_choices(space))) > MOST_ACTIONS:
            raise UserError(f"{space} has {count} combinations, and at most {MOST_ACTIONS} work")
        return Discrete(count)
    return Discrete(space.n) if isinstance(space, Discrete) else space


def own_action(space: Any, action: Any) -> Any:
    if isinstance(space, Discrete):
        return int(action) + int(space.start)
    if not isinstance(space, Box):
        parts = np.reshape(np.unravel_index(action, _choices(space)), space.shape)
        return (parts + getattr(space, "start", 0)).astype(space.dtype)
    if np.isnan(action).any():
        raise UserError("an action is not finite; the checkpoints are from before")
    scaled = space.low + (np.reshape(action, space.shape) + 1) / 2 * (space.high - space.low)
    return np.asarray(scaled.clip(space.low, space.high), space.dtype)


def own_plans(space: Any, padded: np.ndarray) -> list[list[Any]]:
    """The environment's actions in each row of a policy's output."""
    if isinstance(space, Box):
        ended = np.isnan(padded).any(2) if padded.ndim == 3 else None
    else:
        eos = space.n if isinstance(space, Discrete) else policy_space(space).n
        valid = padded.ndim == 2 and padded.min() >= 0 and padded.max() <= eos
        ended = padded == eos if valid else None
    if ended is None or ended[:, 0].any():
        raise ValueError("a Policy must return [B, L] moves padded with EOS, at least one each")
    lengths = (ended.cumsum(1) == 0).sum(1).tolist()
    if not isinstance(space, Discrete):
        return [[own_action(space, a) for a in row[:n]] for row, n in zip(padded, lengths)]
    return [row[:n] for row, n in zip((padded + int(space.start)).tolist(), lengths)]


class Stepper(Ours):
    """Takes a policy's actions, and gives a reward as the plain number that a script expects."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        if not isinstance(env.observation_space, Box):
            kind = type(env.observation_space).__name__
            advice = "pass the wrapper to maze_env.make(args, wrapper) instead"
            raise UserError(f"make_env gives {kind} observations, not an array; {advice}")
        self._own, self.action_space = env.action_space, policy_space(env.action_space)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(own_action(self._own, action))
        return obs, number(reward), bool(terminated), bool(truncated), info


def number(reward: Any) -> float:
    return reward if type(reward) is float else float(np.asarray(reward).item())


def discrete(env: gymnasium.Env) -> Any:
    """`env` for a script with discrete actions, with the episodes' statistics for its logs."""
    if isinstance(env.action_space, Box):
        raise UserError("this environment's actions are continuous; use gps_continuous_action.py")
    if not isinstance(policy_space(env.action_space), Discrete):
        kinds = "Discrete, MultiDiscrete or MultiBinary"
        raise UserError(f"the actions must be {kinds}, not {env.action_space}")
    return _with_statistics(env)


def continuous(env: gymnasium.Env) -> Any:
    """`env` for a script with continuous actions, with the episodes' statistics for its logs."""
    space = env.action_space
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        raise UserError("this environment's actions are discrete; use gps.py")
    if not isinstance(space, Box) or not np.issubdtype(space.dtype, np.floating):
        raise UserError(f"the actions must be a Box of real numbers, not {space}")
    if max(abs(space.low).max(), abs(space.high).max()) >= np.finfo(np.float32).max / 2:
        clips = outermost(env, gymnasium.wrappers.ClipAction)
        advice = "drop ClipAction: ours need none" if clips else "give their Box finite bounds"
        raise UserError(f"this environment's actions are unbounded; {advice}")
    return _with_statistics(env)


def _with_statistics(env: gymnasium.Env) -> gymnasium.Env:
    env = Stepper(limit_on_top(env))
    return gymnasium.wrappers.RecordEpisodeStatistics(env, stats_key="_protoseq")
