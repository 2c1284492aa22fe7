"""From a script's arguments to the settings of one run, which then stay as they are."""

import ast
import sys
from dataclasses import fields, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, TypeVar

import gymnasium

import mazes
from mazes import UserError

from . import files
from .environments import MakeEnv, random_moves, registered
from .flags import EnvArgs, MazeArgs, RunArgs, check_ranges, flag
from .process import own_randomness
from .spaces import DECLARED, Converted, check_fit
from .wrappers import layers, outermost

_A = TypeVar("_A", bound=RunArgs)


def resolve(args: _A, make_env: MakeEnv) -> _A:
    """A checked copy of `args`. It has the run's length, and either the maze with its range and
    step limit, or the way in which any other environment's observations become arrays.
    """
    check_ranges(args)
    _check_preset(args)
    args = replace(args, total_timesteps=args.total_timesteps or usual_length(args))
    stored = _stored_run(args)
    if mazes.is_maze(args.env_id):
        args = with_maze(args)
    else:
        _refuse_maze_flags(args)
        args = replace(args, maze=None)
        if stored and stored["env_id"] == args.env_id:
            return with_interface(args, make_env, stored, as_trained=True)
        source = read_source(args.weights_from) if args.weights_from and not stored else None
        args = with_interface(args, make_env, source)
    if not stored:
        _check_masks(args, make_env)
    return args


def settled(args: _A, **values: Any) -> _A:
    """`args` with values that the script has worked out. A run that is resumed keeps its own."""
    kept = stored["args"] if (stored := _stored_run(args)) else {}
    return replace(args, **{name: kept.get(name, value) for name, value in values.items()})


def usual_length(args: RunArgs) -> int:
    """The default of --total-timesteps."""
    own = args.presets.get(args.preset, {}).get("total_timesteps", type(args).total_timesteps)
    return own or args.run_lengths[args.env_id not in mazes.EASY_MAZES]


def _check_preset(args: RunArgs) -> None:
    held, named = args.built_with
    wanted = args.preset
    if args.presets and not named and wanted == held:
        wanted = args.usual_preset(args.env_id)
    if wanted != held:
        advice = f"build new ones, as Args(env_id={args.env_id!r}, preset={wanted!r})"
        raise UserError(f"these arguments have the values of the preset {held}; {advice}")


def _stored_run(args: RunArgs) -> dict[str, Any] | None:
    """A file of the run that is being continued."""
    folder = Path(args.run_dir or "")
    if not args.run_dir or not any((folder / name).exists() for name in ("resume.pt", "test.json")):
        return None
    for name, kind in ("best.pt", "checkpoint"), ("resume.pt", "resume"):
        try:
            return files.load(folder / name, kind)
        except UserError:  # `Run` reports what it cannot do without
            continue
    return None


def read_source(name: str) -> dict[str, Any]:
    """The checkpoint that --weights-from names."""
    path = Path(name, "best.pt") if Path(name).is_dir() else Path(name)
    source = files.load(path, "checkpoint")
    if "critic" not in source and source["stored_format"] < 3 and path.with_stem("resume").exists():
        parts = files.load(path.with_stem("resume"), "resume")["parts"]
        source["critic"] = parts.get("target_critic")
    return source


# --- Mazes ---


def _maze_flags(args: RunArgs) -> dict[str, Any]:
    return mazes.maze_settings(vars(args)) | {"maze": args.env_id}


def maze_of(args: RunArgs) -> mazes.Maze | None:
    """The maze that the flags mean, if any. A run reads its files once, and a replay not at all."""
    if args.maze is not None and args.maze.flags == _maze_flags(args):
        return args.maze
    if not mazes.is_maze(args.env_id):
        return None
    if not isinstance(args, MazeArgs):
        raise UserError("a maze's actions are discrete; use gps.py")
    usual = type(args)(env_id=args.env_id, preset=args.preset)
    for name in "env_kwargs", "image_axes":
        if getattr(args, name, None) != getattr(usual, name, None):
            raise UserError(f"{flag(name)} is not for mazes, which take flags such as --slip")
    return mazes.Maze(**_maze_flags(args))


def with_maze(args: _A, **instead: Any) -> _A:
    """`args` with their maze, whose range and step limit fill those that they leave open."""
    maze: Any = mazes.Maze(**_maze_flags(args) | instead) if instead else maze_of(args)
    names = "min_distance", "max_distance", "step_limit"
    args = replace(args, maze=maze, interface=None, **{name: getattr(maze, name) for name in names})
    maze.flags = _maze_flags(args)
    return args


def _refuse_maze_flags(args: RunArgs) -> None:
    registered(args.env_id)
    if not isinstance(args, EnvArgs):
        raise UserError(f"this script needs one of our mazes or a map file, not {args.env_id}")
    for each in fields(MazeArgs)[len(fields(RunArgs)) :]:
        if (value := getattr(args, each.name, each.default)) != each.default:
            given = f"{flag(each.name)} {value}"
            if each.name in args.presets.get(args.preset, {}):
                given = f"the preset {args.preset}, with its {given},"
            advice = "--env-kwargs passes settings on"
            raise UserError(f"{given} is for mazes, not for {args.env_id}; {advice}")


# --- Other environments ---


def stored_kwargs(stored: dict[str, Any]) -> dict[str, Any]:
    keywords = dict(stored["args"].get("env_kwargs", {}))
    for name, text in (stored["exact_kwargs"] or {}).items():
        if text.startswith("#"):
            advice = "give the keywords again: evaluate.load(run, env_kwargs=...)"
            raise UserError(f"the environment's {name} was an object that no file holds; {advice}")
        keywords[name] = ast.literal_eval(text)
    return keywords


def check_imported(env_id: str) -> None:
    """A stored file never chooses what is imported."""
    if (module := env_id.rpartition(":")[0]) not in ("", "maze_env", *sys.modules):
        raise UserError(f"to let it import {module}, name the environment: --env-id {env_id}")


def _interface(args: Any, make_env: MakeEnv, **changes: Any) -> Any:
    with make_env(replace(args, **changes)) as env:
        return layer.interface if (layer := outermost(env, Converted)) else None


def with_interface(
    args: _A, make_env: MakeEnv, stored: dict[str, Any] | None, as_trained: bool = False
) -> _A:
    """`args` with the interface of their environment, or with that of a `stored` agent, if it fits.

    `as_trained` says that this is the agent's own environment, where it keeps its limit too.
    """
    theirs = stored and stored["interface"]
    if as_trained and theirs == DECLARED:
        return replace(args, interface=_interface(args, make_env, interface=DECLARED))
    if as_trained and theirs and theirs.get(DECLARED):  # such a run, continued since
        return replace(args, interface=theirs)
    ours = _interface(args, make_env, interface=None)
    if not (stored and theirs and ours):
        return replace(args, interface=ours)
    if theirs == DECLARED:  # only its own environment knows the bounds that it was scaled by
        check_imported(stored["env_id"])
        then = {"env_id": stored["env_id"], "env_kwargs": stored_kwargs(stored)}
        then["image_axes"] = stored["args"].get("image_axes", "guess")
        theirs = _interface(args, make_env, interface=DECLARED, **then)
    check_fit(theirs, ours, f"the run on {stored['env_id']}")
    kept = {key: value for key, value in theirs.items() if key != DECLARED}
    return replace(args, interface=kept if as_trained else kept | {"limit": ours["limit"]})


def _check_masks(args: RunArgs, make_env: MakeEnv) -> None:
    """A mask is honoured inside `maze_env.make`, so it must be known there, and mean the same."""
    with own_randomness(), make_env(args) as env:
        if args.interface and args.interface["masked"]:
            outside = takewhile(lambda layer: not isinstance(layer, Converted), layers(env))
            wrong = any(isinstance(layer, gymnasium.ActionWrapper) for layer in outside)
        else:
            wrong = any(move.mask is not None for move in islice(random_moves(env, 1), 2))
    if wrong and args.maze:
        raise UserError("our mazes take no action masks; a move into a wall is a bump")
    if wrong:
        advice = "pass it to maze_env.make(args, wrapper) instead"
        raise UserError(
            f"a wrapper that adds a mask, or changes masked actions, is too late; {advice}"
        )
