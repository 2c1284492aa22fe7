"""The time limit that comes from --step-limit or its default. It counts the agent's moves."""

import math
from typing import Any

import gymnasium
from gymnasium.wrappers import NormalizeReward, TimeLimit

from .layers import Internal, changing, layers, layers_above, outermost

_ONE_STEP_EACH = (
    gymnasium.ObservationWrapper,
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    NormalizeReward,
)


class _LiftedLimit(TimeLimit, Internal):
    counts_moves = True


def our_limit(env: gymnasium.Env) -> Any:
    """That TimeLimit, if there is one."""
    return next((layer for layer in layers(env) if hasattr(layer, "counts_moves")), None)


def _may_skip_frames(env: gymnasium.Env, limit: TimeLimit) -> bool:
    return bool(changing(layers_above(limit, env), but=_ONE_STEP_EACH))


def limit_on_top(env: gymnasium.Env) -> gymnasium.Env:
    """No wrapper that skips frames may lie above our limit."""
    limit = our_limit(env)
    if not limit or not _may_skip_frames(env, limit):
        return env
    moves, limit._max_episode_steps = limit._max_episode_steps, math.inf
    return _LiftedLimit(env, moves)


def describe_limit(env: gymnasium.Env) -> str:
    limit = our_limit(env) or outermost(env, TimeLimit)
    if not limit:
        return "none"
    unit = "steps beneath the wrappers" if _may_skip_frames(env, limit) else "moves"
    return f"{limit._max_episode_steps} {unit}"
