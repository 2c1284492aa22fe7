"""Try an environment with random moves, before a run depends on it."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.utils import passive_env_checker as checker

from mazes import UserError
from protoseq.randomness import own_randomness

from .actions import own_action, signature
from .conversion import Conversion
from .masks import NOTHING_LEGAL, find_mask, is_additive, legal_actions
from .measuring import Interface, measure

TRIAL_MOVES = 100
ENDLESS_LIMIT = 1000  # the time limit where no episode ends
_PATIENCE = 10_000  # how long we wait for one to end


class Move(NamedTuple):
    obs: Any
    reward: float
    ended: bool
    mask: Any  # None, if the environment gave none


def as_number(reward: Any) -> float:
    return reward if type(reward) is float else float(np.asarray(reward).item())


def told_success(info: dict[str, Any]) -> bool | None:
    success = info.get("is_success", info.get("success"))
    return success if success is None or type(success) is bool else bool(np.all(success))


def random_moves(env: gymnasium.Env, seed: int) -> Iterator[Move]:
    """Each reset and each random legal move, across episodes."""
    actions = deepcopy(env.action_space)
    actions.seed(seed)
    reading: Interface = {"actions": signature(actions), "additive_masks": False}
    obs, info = env.reset(seed=seed)
    reward: Any = 0.0
    ended = False
    while True:
        mask = find_mask(env, obs, info) if "sizes" in reading["actions"] else None
        yield Move(deepcopy(obs), as_number(reward), ended, deepcopy(mask))
        if ended:
            obs, info = env.reset()
            reward, ended = 0.0, False
            continue
        action = actions.sample()
        if mask is not None:
            reading["additive_masks"] |= is_additive(mask)
            legal = np.flatnonzero(legal_actions(reading, mask))
            if not len(legal):
                raise UserError(NOTHING_LEGAL)
            action = own_action(actions, actions.np_random.choice(legal))
        obs, reward, terminated, truncated, info = env.step(action)
        ended = terminated or truncated


def try_env(name: str, env: gymnasium.Env, axes: str, unlimited: bool) -> Interface:
    """Only what fails is put before Gymnasium's checker, which also objects to harmless habits."""
    try:
        with own_randomness():
            moves = list(islice(random_moves(env, 1), TRIAL_MOVES))
            moves += [next(random_moves(env, seed)) for seed in range(2, 12)]
            masked = any(move.mask is not None for move in moves)
            interface = measure(env, axes, [move.obs for move in moves], masked)
            interface["additive_masks"] = any(is_additive(move.mask) for move in moves)
            interface["checked"] = True  # values that do not fit their space are refused
            convert = Conversion(interface)
            for move in moves:
                convert(move.obs, legal_actions(interface, move.mask) if masked else None)
            interface["limit"] = _time_limit(env) if unlimited else ENDLESS_LIMIT
    except Exception as error:
        if isinstance(error, UserError) or not (objection := _objection(env.unwrapped)):
            raise  # the environment's author needs the traceback
        cause = " ".join(f"{objection} ({type(error).__name__}: {error})".split())
        raise UserError(f"{name} does not follow Gymnasium's API: {cause}") from error
    if not isinstance(env.np_random, np.random.Generator):
        advice = "call super().reset(seed=seed) instead"
        raise UserError(f"{name} replaces its np_random; {advice}")
    return interface


def _time_limit(env: gymnasium.Env) -> int:
    """Where episodes end by themselves, our limit only stops a policy that is stuck for ever.

    It depends on no policy, so every method gets the same.
    """
    moves = enumerate(islice(random_moves(env, 1), _PATIENCE + 1))
    length = next((count for count, move in moves if move.ended), math.inf)
    return ENDLESS_LIMIT if length == math.inf else max(_PATIENCE, 2 * int(length))


def _objection(env: gymnasium.Env) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with suppress(Exception):
            checker.env_reset_passive_checker(env, seed=1)
            for _ in range(10):
                checker.env_step_passive_checker(env, env.action_space.sample())
    return re.sub(r"\x1b\[\d+m|WARN: ", "", str(caught[-1].message)) if caught else ""
