"""What the harness must know about a stack of wrappers: its names, time limit and state."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers import NormalizeReward, TimeLimit
from gymnasium.wrappers.utils import RunningMeanStd

from mazes import Maze, UserError

_W = TypeVar("_W")
_ONE_STEP_EACH = (
    gymnasium.ObservationWrapper.step,
    gymnasium.ActionWrapper.step,
    gymnasium.RewardWrapper.step,
    wrappers.RecordEpisodeStatistics.step,
    NormalizeReward.step,
)


class Ours(gymnasium.Wrapper):
    """A wrapper that the harness puts around a script's environment."""

    stored_as = ""  # its name among a run's wrappers, if it changes what an agent sees


class _LiftedLimit(TimeLimit, Ours):
    counts_moves = True


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The wrappers from the outside in, and the environment last."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def outermost(env: gymnasium.Env, kind: type[_W]) -> _W | None:
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def wrapper_names(env: gymnasium.Env) -> list[str]:
    """Of those that may change what an agent sees, does or earns."""
    recorders = wrappers.RecordEpisodeStatistics, wrappers.RecordVideo
    passive = *recorders, wrappers.PassiveEnvChecker, wrappers.OrderEnforcing
    active = [each for each in layers(env) if not isinstance(each, passive)][:-1]
    names = (each.stored_as if isinstance(each, Ours) else type(each).__name__ for each in active)
    return list(filter(None, names))


def _changing(env: gymnasium.Env, harmless: tuple) -> list[str]:
    """The names of the wrappers whose `step` is none of the `harmless` ones."""
    harmless += gymnasium.Wrapper.step, gymnasium.ActionWrapper.step, TimeLimit.step
    kinds = (type(layer) for layer in layers(env) if not isinstance(layer, Ours))
    names = [kind.__name__ for kind in kinds if kind.step not in harmless]
    return [name for name in names if name in wrapper_names(env)]


def may_return_more_than_one(env: gymnasium.Env) -> bool:
    """Only of our mazes, with their own rewards, do we know that they cannot."""
    is_maze = isinstance(getattr(env.unwrapped, "maze", None), Maze)
    return not is_maze or bool(_changing(env, (gymnasium.ObservationWrapper.step,)))


def bare_maze(env: gymnasium.Env) -> Maze:
    """The maze, for a script that rebuilds observations and rewards from it.

    Only wrappers that leave those alone can be honoured, such as one that changes the moves.
    """
    wrong = _changing(env, ())
    if env.action_space != env.unwrapped.action_space:
        wrong = wrapper_names(env)
    if wrong:
        raise UserError(
            f"hindsight cannot honour the wrapper {wrong[0]}, since it rebuilds "
            "observations and rewards from the maze; only an ActionWrapper or TimeLimit works"
        )
    return env.get_wrapper_attr("maze")


def our_limit(env: gymnasium.Env) -> Any:
    """The TimeLimit that comes from --step-limit or its default, if there is one."""
    return next((layer for layer in layers(env) if hasattr(layer, "counts_moves")), None)


def _may_skip_frames(env: Any, limit: TimeLimit) -> bool:
    above = takewhile(lambda layer: layer is not limit, layers(env))
    return not all(isinstance(each, Ours) or type(each).step in _ONE_STEP_EACH for each in above)


def limit_on_top(env: gymnasium.Env) -> gymnasium.Env:
    """Our time limit counts the agent's moves, so no wrapper that skips frames may lie above it."""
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


def _carried(env: gymnasium.Env) -> Iterator[tuple[str, gymnasium.Env, str, Any]]:
    """What the layers carry from episode to episode, each with its key, its layer and its name."""
    for depth, layer in enumerate(reversed(list(layers(env)))):
        for name, value in vars(layer).items():
            is_state = isinstance(value, RunningMeanStd | np.random.Generator)
            is_return = isinstance(layer, NormalizeReward) and name == "discounted_reward"
            if is_return or (is_state and name != "_np_random"):
                yield f"{depth}.{name}", layer, name, value


def wrapper_state(env: gymnasium.Env) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for key, _, _, value in _carried(env):
        if isinstance(value, np.random.Generator):
            state[key] = dict(value.bit_generator.state)
        elif isinstance(value, RunningMeanStd):
            state[key] = {name: np.asarray(x).tolist() for name, x in vars(value).items()}
        else:
            state[key] = value.tolist()
    return state


def restore_wrappers(env: gymnasium.Env, state: dict[str, Any], generators: bool = True) -> None:
    for key, layer, name, value in _carried(env) if state else ():
        if key not in state:
            continue
        if isinstance(value, RunningMeanStd):
            value.mean = np.array(state[key]["mean"], value.mean.dtype)
            value.var = np.array(state[key]["var"], value.mean.dtype)
            value.count = state[key]["count"]
        elif not isinstance(value, np.random.Generator):
            setattr(layer, name, np.array(state[key]))
        elif generators:
            value.bit_generator.state = state[key]


def for_scoring(env: gymnasium.Env, state: dict[str, Any]) -> gymnasium.Env:
    """It keeps the training's running means of observations, and never normalises a reward."""
    restore_wrappers(env, state, generators=False)
    for layer in layers(env):
        if hasattr(layer, "update_running_mean"):
            layer.update_running_mean = False
        if isinstance(layer, NormalizeReward):
            layer.step = layer.env.step  # type: ignore[method-assign]
    return limit_on_top(env)
