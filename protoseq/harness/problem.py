"""What an agent is trained and scored on: a script's environment, with its maze or interface."""

import ast
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any

import gymnasium

import mazes
from mazes import UserError
from protoseq.adapt import making
from protoseq.adapt.conversion import Converted, StackAsChannels
from protoseq.adapt.layers import outermost
from protoseq.adapt.limits import limit_on_top
from protoseq.adapt.measuring import DECLARED, check_fit

from .flags import EnvArgs, MazeArgs, RunArgs
from .ranges import flag
from .settings import usual_value
from .upgrade import FORMAT

MakeEnv = Callable[[Any], gymnasium.Env]  # a script's make_env
_being_made: ContextVar["Problem | None"] = ContextVar("being_made", default=None)


@dataclass
class Problem:
    """A run reads its maze once, and measures its interface once. All copies then share them."""

    args: Any
    make_env: MakeEnv
    maze: mazes.Maze | None = None
    interface: Any = None  # if None, the first copy measures it
    first_format: int = FORMAT  # of the release that began the run
    replaces_moves: bool = False

    @property
    def is_masked(self) -> bool:
        return isinstance(self.interface, dict) and self.interface["masked"]

    def new_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """As the policy sees it."""
        args = self.args
        if render_mode and not self.maze:
            args = replace(args, env_kwargs=args.env_kwargs | {"render_mode": render_mode})
        token = _being_made.set(self)  # for `maze_env.make`, which the script calls in turn
        try:
            env = self.make_env(args)
        finally:
            _being_made.reset(token)

        if render_mode and self.maze:
            env.unwrapped.render_mode = render_mode
        if conversion := outermost(env, Converted):
            self.interface = conversion.interface
            conversion.replaces_moves = self.replaces_moves
        if len(env.observation_space.shape or ()) == 4 and self.first_format >= 5:
            env = StackAsChannels(env)
        return limit_on_top(env)


def make(
    args: Any, wrappers: Sequence[making.Wrap], maze_env: Callable[[mazes.Maze], gymnasium.Env]
) -> gymnasium.Env:
    """The body of `maze_env.make`. Outside a run, it reads the maze or makes a trial each time."""
    problem = _being_made.get()
    if problem and problem.maze and _maze_flags(args) == _maze_flags(problem.args):
        env = maze_env(problem.maze)
    elif mazes.is_maze(args.env_id):
        env = maze_env(mazes.Maze(**_maze_flags(args)))
    else:
        return making.make(args, wrappers, problem.interface if problem else None)
    for wrap in wrappers:
        env = wrap(env)
    return env


def new_problem(
    args: RunArgs, make_env: MakeEnv, stored: dict[str, Any], source: dict[str, Any]
) -> Problem:
    """That of a run. It continues the run `stored`, or begins with the networks of `source`."""
    if mazes.is_maze(args.env_id):
        problem = on_maze(args, make_env)
    else:
        _refuse_maze_flags(args)
        problem = Problem(args, make_env)
        if stored.get("env_id") == args.env_id:
            problem.interface = stored.get("interface")
        elif source:
            carry_over_interface(source, problem)
    problem.first_format = stored.get("first_format", FORMAT)
    return problem


# --- Mazes ---


def _maze_flags(args: RunArgs) -> dict[str, Any]:
    """A run without a test has the usual test tasks all the same, for a later one."""
    settings = mazes.maze_settings(vars(args))
    return settings | {"maze": args.env_id, "test_size": args.test_size or RunArgs.test_size}


def on_maze(args: RunArgs, make_env: MakeEnv, **instead: Any) -> Problem:
    """The maze's range and step limit fill those that `args` leave open."""
    if not isinstance(args, MazeArgs):
        raise UserError("a maze's actions are discrete; use gps.py")
    for name in "env_kwargs", "image_axes":
        if hasattr(args, name) and getattr(args, name) != usual_value(args, name):
            raise UserError(f"{flag(name)} is not for mazes, which take flags such as --slip")
    maze = mazes.Maze(**_maze_flags(args) | instead)
    filled = {name: getattr(maze, name) for name in ("min_distance", "max_distance", "step_limit")}
    return Problem(replace(args, **filled), make_env, maze)


def _refuse_maze_flags(args: RunArgs) -> None:
    making.registered(args.env_id)
    if not isinstance(args, EnvArgs):
        raise UserError(f"this script needs one of our mazes or a map file, not {args.env_id}")
    for setting in fields(MazeArgs)[len(fields(RunArgs)) :]:
        if (value := getattr(args, setting.name, setting.default)) != setting.default:
            given = f"{flag(setting.name)} {value}"
            if setting.name in args.presets.get(args.preset, {}):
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


def _measured(problem: Problem) -> Any:
    with closing(problem.new_env()):
        return problem.interface


def carry_over_interface(stored: dict[str, Any], problem: Problem) -> None:
    """Convert another environment as a `stored` agent's was, if it fits."""
    theirs, ours = stored["interface"], _measured(problem)
    if not theirs or not ours:
        return
    if theirs == DECLARED:  # only its own environment knows the bounds that it was scaled by
        check_imported(stored["env_id"])
        then = {"env_id": stored["env_id"], "env_kwargs": stored_kwargs(stored)}
        then["image_axes"] = stored["args"].get("image_axes", "guess")
        theirs = _measured(replace(problem, args=replace(problem.args, **then), interface=DECLARED))
    check_fit(theirs, ours, f"the run on {stored['env_id']}")
    inputs_and_outputs = {key: theirs[key] for key in ("parts", "holds_codes", "bounds")}
    problem.interface = ours | inputs_and_outputs
