"""Try an environment before a run, and say what would make its scores untrue."""

import random
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import passive_env_checker as checker

from mazes import UserError, note, raised_by_environment

from .actions import number
from .observations import has_wide_bounds, left_out
from .playing import NewEnv, own_randomness, seed_globals

_MOVES = 100


def _moves(env: gymnasium.Env, seed: int) -> Iterator[np.ndarray]:
    """The observation and the reward of each random move, as one vector, across episodes."""
    actions = deepcopy(env.action_space)
    actions.seed(seed)
    obs, _ = env.reset(seed=seed)
    reward: Any = 0.0
    ended = False
    while True:
        yield np.append(np.float32(obs), np.float32(number(reward)))
        if ended:
            (obs, _), reward, ended = env.reset(), 0.0, False
        else:
            obs, reward, terminated, truncated, _ = env.step(actions.sample())
            ended = terminated or truncated


def try_interface(name: str, env: gymnasium.Env) -> None:
    """Only what fails is put before Gymnasium's checker, which also objects to harmless habits."""
    if not isinstance(env.observation_space, gymnasium.spaces.Box):
        return  # the script refuses it, with advice
    try:
        with own_randomness():
            info = env.reset(seed=1)[1]
            seen = np.array(list(islice(_moves(env, 1), _MOVES)))[:, :-1]
    except Exception as error:
        if isinstance(error, UserError) or raised_by_environment(error):
            raise
        cause = " ".join(f"{_objection(env.unwrapped)} ({type(error).__name__}: {error})".split())
        raise UserError(f"{name} does not follow Gymnasium's API: {cause}") from error
    if not isinstance(env.np_random, np.random.Generator):
        raise UserError(f"{name} replaces its np_random; call super().reset(seed=seed) instead")

    spread, space = np.ptp(seen, axis=0), env.unwrapped.observation_space
    if has_wide_bounds(space) and ((spread > 0) & (spread < 0.002)).any():
        advice = "give the Box its true bounds, or infinite ones"
        note(f"{name} fills under 0.1% of an observation's range, which is scaled away; {advice}")
    if "action_mask" in info:
        note(f"{name} gives an action_mask, which is ignored; see docs/environments.md")
    if names := left_out(space):
        note(f"the text in the observation is left out: {', '.join(names)}")


def _objection(env: gymnasium.Env) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with suppress(Exception):
            checker.env_reset_passive_checker(env, seed=1)
            for _ in range(10):
                checker.env_step_passive_checker(env, env.action_space.sample())
    return re.sub(r"\x1b\[\d+m|WARN: ", "", str(caught[-1].message)) if caught else ""


def _global_state() -> Any:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tolist(), numpy[2]


def _trace(env: gymnasium.Env, beside: gymnasium.Env | None = None) -> tuple[bytes, Any]:
    """What the moves from one seed give, alone or in turn with another copy's."""
    seed_globals(1)
    moves = _moves(env, 1)
    if beside:
        moves = (ours for ours, _ in zip(moves, _moves(beside, 2)))
    return np.array(list(islice(moves, _MOVES))).tobytes(), _global_state()


def can_play_together(name: str, new_env: NewEnv) -> bool:
    """Whether copies side by side give the episodes that each would give alone."""
    with own_randomness(), new_env() as first, new_env() as second:
        seed_globals(1)
        untouched, alone = _global_state(), _trace(first)
        repeats, equal = _trace(first) == alone, _trace(second) == alone
        independent = alone[1] == untouched and _trace(first, beside=second) == alone
    if not repeats:
        note(
            f"{name} does not repeat from the seed of its reset, so neither a run nor its "
            "test may repeat, and the test may share episodes with the validation"
        )
    elif not equal:
        note(
            f"each copy of {name} is another environment, so scores, replays and a resumed "
            "run use other ones than the training; fix what it draws with --env-kwargs"
        )
    return repeats and independent
