"""What can be told about a stack of wrappers by looking at it."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, TypeVar

import gymnasium
from gymnasium import wrappers

_Layer = TypeVar("_Layer")
_PASSIVE = (
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.PassiveEnvChecker,
    wrappers.OrderEnforcing,
)


class Internal(gymnasium.Wrapper):
    """A wrapper that this project puts around a script's environment."""

    stored_as = ""  # its name among a run's wrappers, if it changes what an agent sees


def layers(env: gymnasium.Env) -> Iterator[Any]:
    """The wrappers from the outside in, and the environment last."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def layers_above(inner: gymnasium.Env, env: gymnasium.Env) -> list[Any]:
    """Those of `env` that are wrapped around `inner`, from the outside in."""
    return list(takewhile(lambda layer: layer is not inner, layers(env)))


def outermost(env: gymnasium.Env, kind: type[_Layer]) -> _Layer | None:
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def wrapper_names(env: gymnasium.Env) -> list[str]:
    """Of those that may change what an agent sees, does or earns."""
    names = []
    for layer in layers_above(env.unwrapped, env):
        if not isinstance(layer, _PASSIVE):
            names.append(layer.stored_as if isinstance(layer, Internal) else type(layer).__name__)
    return [name for name in names if name]


def changing(some_layers: Iterable[Any], but: tuple[Any, ...]) -> list[Any]:
    """The script's wrappers that do anything in `step`, but for those that step like `but`."""
    harmless = [gymnasium.Wrapper.step, wrappers.TimeLimit.step, *(kind.step for kind in but)]
    active = [layer for layer in some_layers if not isinstance(layer, (Internal, *_PASSIVE))]
    return [layer for layer in active if type(layer).step not in harmless]
