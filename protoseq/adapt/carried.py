"""What an environment and its wrappers carry from one episode to the next."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Space
from gymnasium.wrappers import NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

from .layers import layers

State = dict[str, Any]
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def _carried(env: gymnasium.Env) -> Iterator[tuple[str, Any, str, Any]]:
    """Each thing with its key, its holder and its name. A holder is a layer, or an object in one,
    such as the game in MinAtar's environments.
    """
    for depth, layer in enumerate(reversed(list(layers(env)))):
        holders = {f"{depth}": layer}
        for name, value in vars(layer).items():
            if hasattr(value, "__dict__") and not isinstance(value, gymnasium.Env | Space):
                holders[f"{depth}.{name}"] = value
        for prefix, holder in holders.items():
            for name, value in vars(holder).items():
                is_state = isinstance(value, (RunningMeanStd, *_GENERATORS))
                is_return = isinstance(holder, NormalizeReward) and name == "discounted_reward"
                is_sticky = name == "last_action" and type(value) is int
                is_other = name == "_np_random" or isinstance(value, random.SystemRandom)
                if is_return or is_sticky or (is_state and not is_other):
                    yield f"{prefix}.{name}", holder, name, value


def carried_state(env: gymnasium.Env) -> State:
    """In plain values."""
    state: State = {}
    for key, _, _, value in _carried(env):
        if isinstance(value, np.random.Generator):
            state[key] = dict(value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            state[key] = legacy_state(value)
        elif isinstance(value, random.Random):
            state[key] = value.getstate()
        elif isinstance(value, RunningMeanStd):
            state[key] = {name: np.asarray(x).tolist() for name, x in vars(value).items()}
        else:
            state[key] = np.asarray(value).tolist()
    return state


def legacy_state(generator: Any) -> tuple:
    """That of a RandomState, or of the module `numpy.random`, in plain values."""
    name, keys, *rest = generator.get_state()
    return name, keys.tolist(), *rest


def restore_means(env: gymnasium.Env, state: State) -> None:
    """Only the running means of the normalising wrappers."""
    for key, _, _, value in _carried(env) if state else ():
        if key in state and isinstance(value, RunningMeanStd):
            value.mean = np.array(state[key]["mean"], value.mean.dtype)
            value.var = np.array(state[key]["var"], value.mean.dtype)
            value.count = state[key]["count"]


def restore_carried(env: gymnasium.Env, state: State) -> None:
    restore_means(env, state)
    for key, holder, name, value in list(_carried(env)):
        if key not in state or isinstance(value, RunningMeanStd):
            continue
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = state[key]
        elif isinstance(value, np.random.RandomState):
            value.set_state(state[key])
        elif isinstance(value, random.Random):
            value.setstate(state[key])
        else:
            setattr(holder, name, state[key] if type(value) is int else np.array(state[key]))


def share_means(envs: Sequence[gymnasium.Env]) -> None:
    """Copies that fill one buffer must normalise alike, so all update the first one's means."""
    first = {key: value for key, _, _, value in _carried(envs[0])}
    for env in envs[1:]:
        for key, holder, name, value in list(_carried(env)):
            if isinstance(value, RunningMeanStd):
                setattr(holder, name, first[key])


def freeze(env: gymnasium.Env, means: State) -> None:
    """For scoring: keep these running means of observations, and never normalise a reward."""
    restore_means(env, means)
    for layer in layers(env):
        if hasattr(layer, "update_running_mean"):
            layer.update_running_mean = False
        if isinstance(layer, NormalizeReward):
            layer.step = layer.env.step  # type: ignore[method-assign]


@contextmanager
def borrowed(env: gymnasium.Env) -> Iterator[None]:
    """Around the scoring on a copy that is also trained on. It undoes `freeze`, and the seeds."""
    state, generator = carried_state(env), env.np_random
    place = generator.bit_generator.state
    normalisers = [layer for layer in layers(env) if hasattr(layer, "update_running_mean")]
    were_updating = [layer.update_running_mean for layer in normalisers]
    try:
        yield
    finally:
        restore_carried(env, state)
        generator.bit_generator.state = place
        env.np_random = generator
        for layer, was_updating in zip(normalisers, were_updating):
            layer.update_running_mean = was_updating
            if isinstance(layer, NormalizeReward):
                vars(layer).pop("step", None)
