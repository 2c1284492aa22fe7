"""Make any Gymnasium environment, and say in one line why one cannot be made."""

import difflib
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

import mazes
from mazes import UserError

from .flags import MAZE_FLAGS, Args, shared
from .observations import as_array
from .playing import own_randomness
from .ranges import flag
from .wrappers import outermost

STEP_LIMIT = 1000  # for an environment that has none
Wrap = Callable[[gymnasium.Env], gymnasium.Env]
MakeEnv = Callable[[Any], gymnasium.Env]  # a script's make_env


def _registered(env_id: str) -> str:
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


def _bare(args: Args) -> gymnasium.Env:
    name = _registered(args.env_id)
    settings = {"max_episode_steps": args.step_limit} if args.step_limit else {}
    try:  # Gymnasium's checker refuses habits that do no harm here, such as a reused array
        return gymnasium.make(
            name, disable_env_checker=True, **shared(args, "env_kwargs") | settings
        )
    except (gymnasium.error.Error, ImportError, TypeError, LookupError, ValueError) as error:
        cause = " ".join(str(error).split(" was raised from the environment creator")[0].split())
        raise UserError(f"cannot make {args.env_id}: {type(error).__name__}: {cause}") from error


def make(args: Args, wrappers: Sequence[Wrap] = ()) -> gymnasium.Env:
    with own_randomness():  # so that a constructor which draws from `np.random` makes equal copies
        env = _bare(args)
    limit: Any = outermost(env, TimeLimit)
    if not limit or args.step_limit:
        if not limit:
            env = limit = TimeLimit(env, STEP_LIMIT)
        limit.counts_moves = True
    for wrap in wrappers:
        env = wrap(env)
    return as_array(env, args.image_axes)


def check(args: Args) -> None:
    """Refuse the flags that cannot work here."""
    if args.preset == "paper":
        raise UserError(f"the preset paper is for the paper's mazes, not for {args.env_id}")
    _registered(args.env_id)
    for name in MAZE_FLAGS:
        if shared(args, name) != getattr(Args, name):
            advice = "--env-kwargs passes settings on"
            raise UserError(f"{flag(name)} is for mazes, not for {args.env_id}; {advice}")
