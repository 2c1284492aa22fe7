"""Find out how the copies of an environment behave beside each other."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mazes import digest
from protoseq.randomness import own_randomness, seed_globals

from .carried import legacy_state
from .trial import TRIAL_MOVES, random_moves


class Habits(NamedTuple):
    repeat: bool = True  # an episode follows from the seed of its reset alone
    differ: bool = False  # each copy repeats, but is another environment
    independent: bool = True  # side by side, they give what each would give alone


class _Trace(NamedTuple):
    outcomes: str
    global_streams: Any  # as they are afterwards


def _global_streams() -> Any:
    return random.getstate(), legacy_state(np.random)


def _trace(env: gymnasium.Env, beside: gymnasium.Env | None = None) -> _Trace:
    """What the moves from one seed give, alone or in turn with another copy's."""
    seed_globals(1)
    moves = random_moves(env, 1)
    if beside:
        moves = (ours for ours, _ in zip(moves, random_moves(beside, 2)))
    outcomes = [
        digest(np.asarray(move.obs).tobytes() + np.float64(move.reward).tobytes())
        for move in islice(moves, TRIAL_MOVES)
    ]
    return _Trace("".join(outcomes), _global_streams())


def _leaves_globals_alone(trace: _Trace) -> bool:
    seed_globals(1)
    return trace.global_streams == _global_streams()


def try_copies(first: gymnasium.Env, second: gymnasium.Env | None) -> Habits:
    with own_randomness():
        alone, again = _trace(first), _trace(first)
        first.reset()  # one that takes its scenarios in turn may just have come full circle
        repeat = alone == again == _trace(first)
        if second is None or not repeat:  # then a simulator that they share would go unnoticed
            return Habits(repeat, differ=False, independent=False)
        if _trace(second) != alone:  # either it is another one, or its past still showed
            differ = _trace(second) != alone
            return Habits(repeat=differ, differ=differ, independent=False)
        independent = _leaves_globals_alone(alone) and _trace(first, beside=second) == alone
        return Habits(repeat, differ=False, independent=independent)


def new_copies_play_side_by_side(new_env: Callable[[], gymnasium.Env]) -> bool:
    """As runs before format 5 decided it, which scored each episode on a new copy."""

    def in_a_new_copy(beside: gymnasium.Env | None = None) -> _Trace:
        with closing(new_env()) as env:
            return _trace(env, beside)

    def first_sight(seed: int) -> bytes:
        with closing(new_env()) as env:
            return np.asarray(env.reset(seed=seed)[0]).tobytes()

    with own_randomness(), closing(new_env()) as env:
        alone = _trace(env)
        repeat = _trace(env) == alone
        if not repeat and in_a_new_copy() == alone:
            repeat = len(set(map(first_sight, range(8)))) > 1
        return repeat and _leaves_globals_alone(alone) and in_a_new_copy(beside=env) == alone


_watches: list[set[str]] = []


@cache
def _watch_open() -> None:
    def hook(event: str, details: tuple) -> None:
        if event == "open" and _watches and isinstance(details[0], str | bytes | os.PathLike):
            path, _, flags = details
            if flags & os.O_TRUNC:
                _watches[-1].add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(hook)


@contextmanager
def files_overwritten() -> Iterator[set[str]]:
    """The files that Python opens inside to write them anew, as a log is."""
    _watch_open()
    paths: set[str] = set()
    _watches.append(paths)
    try:
        yield paths
    finally:
        _watches.pop()
        paths -= {path for path in paths if not os.path.isfile(path)}
