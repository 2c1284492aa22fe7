"""Make the Gymnasium environment that an id names, with its time limit and its conversion."""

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
from protoseq.randomness import own_randomness

from .actions import check_actions
from .conversion import Converted
from .layers import outermost
from .measuring import DECLARED, Interface, check_fit, measure
from .trial import ENDLESS_LIMIT, try_env

Wrap = Callable[[gymnasium.Env], gymnasium.Env]


def family(env_id: str) -> str:
    """`maze`, `MiniGrid`, `MinAtar`, `MuJoCo` or `other`, for a script to choose its preset by."""
    name = env_id.rpartition(":")[2]
    if mazes.is_maze(env_id) or name == "RandomMaze-v0":
        return "maze"
    specs = (spec for spec in gymnasium.registry.values() if name in (spec.id, spec.name))
    if any("gymnasium.envs.mujoco" in str(spec.entry_point) for spec in specs):
        return "MuJoCo"
    return next((kind for kind in ("MiniGrid", "MinAtar") if name.startswith(kind)), "other")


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
    if name == "Maze-v0":
        raise UserError(f"give the maze's name or file as --env-id: {', '.join(mazes.MAZES)}")
    if name in {*gymnasium.registry, *(spec.name for spec in gymnasium.registry.values())}:
        return name
    if name.startswith("MiniGrid") and not module:
        raise UserError(f"{env_id} is registered by its package; give --env-id minigrid:{name}")
    if "gym" in sys.modules and name in str(sys.modules["gym"].envs.registry):
        raise UserError(f"{env_id} is registered with the old package gym; port it to gymnasium")

    names = {known.lower(): known for known in [*mazes.MAZES, *gymnasium.registry]}
    near = [names[match] for match in difflib.get_close_matches(name.lower(), names)]
    hint = f"did you mean {' or '.join(near)}?" if near else "your own is given as module:Name-v0"
    raise UserError(
        f"{env_id!r} is neither a Gymnasium environment, nor a map file, nor one of "
        f"{', '.join(mazes.MAZES)}; {hint}"
    )


def bare_env(env_id: str, keywords: dict[str, Any]) -> gymnasium.Env:
    name = registered(env_id)
    try:
        # A constructor that draws from `np.random` then makes equal copies. Gymnasium's checker
        # refuses habits that do no harm here, such as a reused array.
        with own_randomness():
            env = gymnasium.make(name, disable_env_checker=True, **keywords)
    except (gymnasium.error.Error, ImportError, TypeError, LookupError, ValueError) as error:
        cause = " ".join(str(error).split(" was raised from the environment creator")[0].split())
        raise UserError(f"cannot make {env_id}: {type(error).__name__}: {cause}") from error
    for space in env.observation_space, env.action_space:
        if type(space).__module__.startswith("gym."):
            advice = "take them from gymnasium.spaces"
            raise UserError(f"the spaces of {env_id} are those of the old package gym; {advice}")
    return env


def make(args: Any, wrappers: Sequence[Wrap], interface: Interface | str | None) -> Converted:
    """Without an `interface`, a trial measures one."""
    settings = {"max_episode_steps": args.step_limit} if args.step_limit else {}
    env = bare_env(args.env_id, args.env_kwargs | settings)
    limit: Any = outermost(env, TimeLimit)
    if unlimited := not limit:
        env = limit = TimeLimit(env, sys.maxsize)
    if unlimited or args.step_limit:
        limit.counts_moves = True
    made = env
    for wrap in wrappers:
        env = wrap(env)
    check_actions(env.action_space)

    if interface is None:
        interface = try_env(args.env_id, env, args.image_axes, unlimited)
    elif isinstance(interface, str):
        interface = measure(env, args.image_axes, None, masked=False)
        interface |= {"limit": ENDLESS_LIMIT, DECLARED: True}
    else:
        check_fit(interface, measure(env, args.image_axes, None, interface["masked"]), "the run")
    if unlimited:
        limit._max_episode_steps = interface["limit"]
    return Converted(env, interface, made)
