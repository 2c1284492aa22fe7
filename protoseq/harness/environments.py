"""Make the environment that the flags name, and try it before a run depends on it."""

import difflib
import importlib
import math
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import replace
from importlib.metadata import entry_points
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.utils import passive_env_checker as checker
from gymnasium.wrappers import TimeLimit

import mazes
from mazes import UserError

from . import spaces
from .flags import EnvArgs
from .process import own_randomness, seed_globals
from .wrappers import Ours, limit_on_top, outermost

_ENDLESS, _PATIENCE = 1000, 10_000  # the limit where no episode ends, and how long we wait for one
_MOVES = 100  # of a trial
Wrap = Callable[[gymnasium.Env], gymnasium.Env]
MakeEnv = Callable[[Any], gymnasium.Env]  # a script's make_env
NewEnv = Callable[[], gymnasium.Env]

# --- Making ---


def family(env_id: str) -> str:
    """`maze`, `MiniGrid`, `MinAtar`, `MuJoCo` or `other`, for a script to choose its preset by."""
    name = env_id.rpartition(":")[2]
    if mazes.is_maze(env_id) or name == "RandomMaze-v0":
        return "maze"
    specs = (spec for spec in gymnasium.registry.values() if name in (spec.id, spec.name))
    if any("gymnasium.envs.mujoco" in str(spec.entry_point) for spec in specs):
        return "MuJoCo"
    return next((each for each in ("MiniGrid", "MinAtar") if name.startswith(each)), "other")


def registered(env_id: str) -> str:
    """The id without its module, which is imported: it may lie in the current folder."""
    module, _, name = env_id.rpartition(":")
    if module.replace(".", "").isidentifier() and not name.startswith(("\\", "/")):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            advice = "install it, or run in the folder that holds it"
            raise UserError(f"{env_id} needs the module {error.name}; {advice}") from None
    if name not in gymnasium.registry:  # as for MinAtar; since 1.0, Gymnasium loads no plug-ins
        for plugin in entry_points(group="gymnasium.envs", name=name.partition("/")[0]):
            if not any(spec.namespace == plugin.name for spec in gymnasium.registry.values()):
                plugin.load()()
    known = {*gymnasium.registry, *(spec.name for spec in gymnasium.registry.values())}
    if name == "Maze-v0":
        raise UserError(f"give the maze's name or file as --env-id: {', '.join(mazes.MAZES)}")
    if name in known:
        return name
    if name.startswith("MiniGrid") and not module:
        raise UserError(f"{env_id} is registered by its package; give --env-id minigrid:{name}")
    names = {each.lower(): each for each in [*mazes.MAZES, *gymnasium.registry]}
    near = [names[each] for each in difflib.get_close_matches(name.lower(), names)]
    hint = f"did you mean {' or '.join(near)}?" if near else "your own is given as module:Name-v0"
    raise UserError(
        f"{env_id!r} is neither a Gymnasium environment, nor a map file, nor one of "
        f"{', '.join(mazes.MAZES)}; {hint}"
    )


def bare_env(env_id: str, keywords: dict[str, Any]) -> gymnasium.Env:
    name = registered(env_id)
    try:  # Gymnasium's checker refuses habits that do no harm here, such as a reused array
        with (
            own_randomness()
        ):  # so that a constructor that draws from `np.random` makes equal copies
            return gymnasium.make(name, disable_env_checker=True, **keywords)
    except (gymnasium.error.Error, ImportError, TypeError, LookupError, ValueError) as error:
        cause = " ".join(str(error).split(" was raised from the environment creator")[0].split())
        raise UserError(f"cannot make {env_id}: {type(error).__name__}: {cause}") from error


def make(args: EnvArgs, wrappers: Sequence[Wrap]) -> gymnasium.Env:
    settings = {"max_episode_steps": args.step_limit} if args.step_limit else {}
    env = bare_env(args.env_id, args.env_kwargs | settings)
    limit: Any = outermost(env, TimeLimit)
    if unlimited := not limit:
        env = limit = TimeLimit(env, sys.maxsize)
    if unlimited or args.step_limit:
        limit.counts_moves = True
    for wrap in wrappers:
        env = wrap(env)

    interface = args.interface
    if interface == spaces.DECLARED:
        interface = spaces.measure(env, args.image_axes, None, False)
        interface |= {"limit": _ENDLESS, spaces.DECLARED: True}
    elif interface is None:
        interface = _try(args, env, unlimited)
    if unlimited:
        limit._max_episode_steps = interface["limit"]
    return spaces.Converted(env, interface)


def on_screen(make_env: MakeEnv, args: Any, render_mode: str | None) -> gymnasium.Env:
    """The script's environment, with this `render_mode` if there is one."""
    if render_mode and args.maze is None:
        args = replace(args, env_kwargs=args.env_kwargs | {"render_mode": render_mode})
    env = make_env(args)
    if render_mode and args.maze is not None:
        env.unwrapped.render_mode = render_mode
    return env


def number(reward: Any) -> float:
    return reward if type(reward) is float else float(np.asarray(reward).item())


def told_success(info: dict[str, Any]) -> bool | None:
    success = info.get("is_success", info.get("success"))
    return success if success is None or type(success) is bool else bool(np.all(success))


class _Stepper(Ours):
    """Takes a policy's actions, and gives a reward as the plain number that a script expects."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        if not isinstance(env.observation_space, Box):
            kind = type(env.observation_space).__name__
            advice = "pass the wrapper to maze_env.make(args, wrapper) instead"
            raise UserError(f"make_env gives {kind} observations, not an array; {advice}")
        self._own, self.action_space = env.action_space, spaces.policy_space(env.action_space)

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self.succeeded, self._best_reward = False, 0.0
        return self.env.reset(**keywords)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = spaces.own_action(self._own, action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = number(reward)
        if terminated:
            told = told_success(info)
            self.succeeded = reward > self._best_reward if told is None else told
        self._best_reward = max(self._best_reward, reward)
        return obs, reward, bool(terminated), bool(truncated), info


def succeeded(env: gymnasium.Env) -> bool:
    """Whether the latest episode terminated in a success. Where `info` does not tell, that is a
    last reward above 0 and above all earlier ones.
    """
    return env.get_wrapper_attr("succeeded")


def discrete(env: gymnasium.Env) -> Any:
    """`env` with its actions numbered from 0, and with the episodes' statistics for the logs."""
    if isinstance(env.action_space, Box):
        raise UserError("this environment's actions are continuous; use gps_continuous_action.py")
    if not isinstance(spaces.policy_space(env.action_space), Discrete):
        kinds = "Discrete, MultiDiscrete or MultiBinary"
        raise UserError(f"the actions must be {kinds}, not {env.action_space}")
    return _for_training(env)


def continuous(env: gymnasium.Env) -> Any:
    """`env` with its actions as vectors within ±1, and with the episodes' statistics."""
    space = env.action_space
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        raise UserError("this environment's actions are discrete; use gps_plus.py")
    if not isinstance(space, Box) or not np.issubdtype(space.dtype, np.floating):
        raise UserError(f"the actions must be a Box of real numbers, not {space}")
    if max(abs(space.low).max(), abs(space.high).max()) >= np.finfo(np.float32).max / 2:
        clips = outermost(env, gymnasium.wrappers.ClipAction)
        advice = "drop ClipAction: ours need none" if clips else "give their Box finite bounds"
        raise UserError(f"this environment's actions are unbounded; {advice}")
    return _for_training(env)


def _for_training(env: gymnasium.Env) -> gymnasium.Env:
    env = _Stepper(limit_on_top(env))
    return gymnasium.wrappers.RecordEpisodeStatistics(env, stats_key="_protoseq")


# --- Trying ---


class Move(NamedTuple):
    obs: Any
    reward: float
    ended: bool
    mask: Any  # None, if the environment gave none


def random_moves(env: gymnasium.Env, seed: int) -> Iterator[Move]:
    """Each reset and each random legal move, across episodes."""
    actions = deepcopy(env.action_space)
    actions.seed(seed)
    shape = spaces.signature(actions)
    obs, info = env.reset(seed=seed)
    reward: Any = 0.0
    ended = False
    while True:
        mask = spaces.find_mask(env, obs, info) if "sizes" in shape else None
        yield Move(deepcopy(obs), number(reward), ended, mask)
        if ended:
            (obs, info), reward, ended = env.reset(), 0.0, False
            continue
        action = actions.sample()
        if mask is not None:
            if not len(legal := np.flatnonzero(spaces.numbered_mask(shape, mask))):
                raise UserError("the action mask allows nothing, though the episode has not ended")
            action = spaces.own_action(actions, actions.np_random.choice(legal))
        obs, reward, terminated, truncated, info = env.step(action)
        ended = terminated or truncated


def _try(args: EnvArgs, env: gymnasium.Env, unlimited: bool) -> spaces.Interface:
    """Only what fails is put before Gymnasium's checker, which also objects to harmless habits."""
    try:
        with own_randomness():
            moves = list(islice(random_moves(env, 1), _MOVES))
            moves += [next(random_moves(env, seed)) for seed in range(2, 12)]
            masked = any(move.mask is not None for move in moves)
            interface = spaces.measure(env, args.image_axes, [move.obs for move in moves], masked)
            converted = spaces.Converted(env, interface)
            for move in moves:
                converted.convert(move.obs, None)
            interface["limit"] = _limit(env) if unlimited else _ENDLESS
    except Exception as error:
        if isinstance(error, UserError) or not (objection := _objection(env.unwrapped)):
            raise  # the environment's author needs the traceback
        cause = " ".join(f"{objection} ({type(error).__name__}: {error})".split())
        raise UserError(f"{args.env_id} does not follow Gymnasium's API: {cause}") from error
    if not isinstance(env.np_random, np.random.Generator):
        advice = "call super().reset(seed=seed) instead"
        raise UserError(f"{args.env_id} replaces its np_random; {advice}")
    return interface


def _limit(env: gymnasium.Env) -> int:
    """Where episodes end by themselves, our limit only stops a policy that is stuck for ever.

    It depends on no policy, so every method gets the same.
    """
    moves = enumerate(islice(random_moves(env, 1), _PATIENCE + 1))
    length = next((count for count, move in moves if move.ended), math.inf)
    return _ENDLESS if length == math.inf else max(_PATIENCE, 2 * int(length))


def _objection(env: gymnasium.Env) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with suppress(Exception):
            checker.env_reset_passive_checker(env, seed=1)
            for _ in range(10):
                checker.env_step_passive_checker(env, env.action_space.sample())
    return re.sub(r"\x1b\[\d+m|WARN: ", "", str(caught[-1].message)) if caught else ""


class Copies(NamedTuple):
    repeat: bool  # an episode follows from the seed of its reset, at least in a new copy
    differ: bool  # each repeats, but is another environment
    independent: bool  # side by side, they give what each would give alone


def _global_state() -> Any:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tolist(), numpy[2]


def _trace(env: gymnasium.Env, beside: gymnasium.Env | None = None, seed: int = 1) -> Any:
    """What the moves from one seed give, alone or in turn with another copy's."""
    seed_globals(1)
    moves = random_moves(env, seed)
    if beside:
        moves = (ours for ours, _ in zip(moves, random_moves(beside, 2)))
    numbers = [np.append(np.float32(move.obs), move.reward) for move in islice(moves, _MOVES)]
    return np.array(numbers).tobytes(), _global_state()


def try_copies(name: str, new_env: NewEnv) -> Copies:
    def another() -> gymnasium.Env:
        try:
            return new_env()
        except Exception as error:  # it has been made before, with the same settings
            cause = f"a second one fails with {error!r}"
            raise UserError(f"we open several copies of {name} at a time, but {cause}") from error

    def fresh(**how: Any) -> Any:
        with another() as env:
            return _trace(env, **how)

    def first_sight(seed: int) -> bytes:
        with closing(another()) as env:
            return np.asarray(env.reset(seed=seed)[0]).tobytes()

    with own_randomness(), another() as env:
        seed_globals(1)
        untouched, alone = _global_state(), _trace(env)
        again, equal = _trace(env) == alone, fresh() == alone
        repeat = again or (equal and len(set(map(first_sight, range(8)))) > 1)
        independent = alone[1] == untouched and fresh(beside=env) == alone
    return Copies(repeat, again and not equal, independent)
