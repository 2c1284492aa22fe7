"""From a checkpoint back to its script and its problem."""

import ast
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import mazes
import protoseq
from mazes import UserError

from . import files
from .agents import Agent
from .decoders import DECODER_PATH
from .devices import gpu_works
from .flags import Origin, as_field, default_of, stored_fields
from .identity import edited_modules, play_hash
from .problem import Problem, carry_over_interface, check_imported, on_maze, stored_kwargs
from .settings import usual_value
from .upgrade import FORMAT

Script = Path | ModuleType
SHIPPED_AGENT = DECODER_PATH.with_name("agent.pt")


def _defines_policy(path: Path) -> bool:
    """Whether this file is an algorithm, found out without running it."""
    if path.suffix != ".py" or not path.is_file():
        return False
    statements = ast.parse(path.read_bytes(), path).body
    return any(isinstance(part, ast.ClassDef) and part.name == "Policy" for part in statements)


def find_script(checkpoint: dict[str, Any], chosen: Any, only_one: bool = True) -> Script:
    """A checkpoint gives a bare name, which counts only for an algorithm beside evaluate.py.

    Among several checkpoints, a `chosen` script stands for those of its name, and for unknown ones.
    """
    name = Path(checkpoint["script"]).name
    beside = [Path(folder, name) for folder in protoseq.__path__]
    ours = next(filter(_defines_policy, beside), None)
    if chosen and (only_one or not ours or chosen.name == name):
        return chosen
    if not ours:
        raise UserError(f"there is no script {beside[-1]}; say where it is with --script")
    return ours


def import_script(script: Script) -> ModuleType:
    """The script as it is now, even if an earlier version of it was imported before."""
    if not isinstance(script, ModuleType):
        if not script.is_file():
            raise UserError(f"there is no script {script}; say where it is with --script")
        script = _run_script(script.resolve(), script.read_bytes())
    if not hasattr(script, "Args") or not hasattr(script, "Policy"):
        name = getattr(script, "__file__", script)
        raise UserError(f"{name} does not define both Args and Policy")
    return script


@cache
def _run_script(path: Path, source: bytes) -> ModuleType:
    module = sys.modules[f"_script_{path.stem}"] = ModuleType(f"_script_{path.stem}")
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:  # it may import its neighbours
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def _other_code(checkpoint: dict[str, Any], script: ModuleType, env_id: str | None) -> str:
    """How the code that would play this checkpoint differs from its own; nothing, if it does not.

    The scripts of a later release stand for those of an earlier one that have their names.
    """
    if env_id in (None, checkpoint["env_id"]) and (edited := edited_modules(checkpoint)):
        return f"{edited[0].name} has been edited since"
    if not (file := getattr(script, "__file__", None)):  # a notebook's cells cannot be compared
        return ""
    path, own_name = Path(file), checkpoint["script"]
    if checkpoint["stored_format"] < FORMAT:
        is_same = path.name == own_name
    else:
        is_same = play_hash(path.read_bytes()) == checkpoint["play_hash"]
    if is_same:
        return ""
    if path.name != own_name:
        return f"it was trained by {own_name}, not by {path.name}"
    return f"the Policy or make_env of {path.name} has been edited since"


def load_agent(
    path: Path,
    script: Any = None,
    *,
    only_one: bool = True,
    allow_edits: bool = False,
    env_id: str | None = None,
    tasks: str | None = None,
    env_kwargs: dict | None = None,
    cuda: bool = True,
    first_moves: int | None = None,
    price: float | None = None,
    info_keywords: tuple[str, ...] = (),
) -> Agent:
    """The keywords are flags of evaluate.py. A checkpoint plays on a GPU only if it was trained on
    one, since the two kinds of device draw different noise.
    """
    checkpoint = files.load(path, "checkpoint")
    module = import_script(find_script(checkpoint, script, only_one))
    edit = "" if path == SHIPPED_AGENT and not script else _other_code(checkpoint, module, env_id)
    if edit and not allow_edits:
        advice = "to play it in this code all the same, give --allow-edits, or allow_edits=True"
        raise UserError(f"{path} is not of this code: {edit}; {advice}")

    changes: dict[str, Any] = {"info_keywords": info_keywords} if info_keywords else {}
    if price is not None and has_a_dial(checkpoint):
        changes["price"] = price
    problem = _stored_problem(checkpoint, module, env_id, tasks, env_kwargs, **changes)
    on_gpu = cuda and checkpoint.get("device") == "cuda" and gpu_works()
    device = torch.device("cuda" if on_gpu else "cpu")
    is_as_trained = not (edit or env_kwargs) and hasattr(module, "__file__")
    is_as_trained &= env_id in (None, checkpoint["env_id"])
    checkpoint["edited"] = bool(edit)
    return Agent(checkpoint, module, problem, device, first_moves, is_as_trained)


def has_a_dial(checkpoint: dict[str, Any]) -> bool:
    """Whether its price can be turned after training, as only that of today's GPS+ can."""
    flags = checkpoint["args"]
    return "price" in flags and "price_unit" not in flags and "effort_penalty" not in flags


def _stored_problem(
    checkpoint: dict[str, Any],
    script: Any,
    env_id: str | None,
    tasks: str | None,
    env_kwargs: dict | None,
    **changes: Any,
) -> Problem:
    """The run's own problem, or the one named. A flag that is new since takes its default."""
    stored = checkpoint["args"]
    values = {
        setting.name: as_field(setting, stored.get(setting.name, default_of(setting)))
        for setting in stored_fields(script.Args)
    }
    was_maze, moved = "walls" in checkpoint, env_id not in (None, stored["env_id"])
    is_maze = mazes.is_maze(env_id) if env_id else was_maze
    if tasks and not is_maze:
        raise UserError(f"--tasks is for mazes, not for {env_id or stored['env_id']}")
    if env_kwargs and is_maze:
        raise UserError("env_kwargs is not for mazes")
    if not env_id and not is_maze:
        check_imported(stored["env_id"])

    values["env_id"] = env_id or stored["env_id"]
    if "env_kwargs" in values:
        keeps_its_own = env_kwargs is None and not moved
        values["env_kwargs"] = stored_kwargs(checkpoint) if keeps_its_own else env_kwargs or {}
    if was_maze and (env_id or tasks):
        values |= {"min_distance": None, "max_distance": None, "step_limit": None, "tasks": tasks}
    if was_maze and moved:
        values["wall_symbols"] = None
    args = script.Args(**values | changes, origin=Origin(values["preset"], frozenset(values)))
    args.test_size = args.test_size or usual_value(args, "test_size") or 100  # it has had no test

    if not is_maze:
        problem = Problem(args, script.make_env)
        objects = [text for text in (checkpoint["exact_kwargs"] or {}).values() if text[0] == "#"]
        if not moved and (env_kwargs is None or objects):
            problem.interface = checkpoint["interface"]
        else:
            carry_over_interface(checkpoint, problem)
    elif env_id:
        problem = on_maze(args, script.make_env)
    else:
        problem = _on_its_own_maze(checkpoint, args, script, tasks)
    problem.first_format = checkpoint["first_format"]
    problem.replaces_moves = checkpoint["stored_format"] < 5
    return problem


def _on_its_own_maze(checkpoint: dict[str, Any], args: Any, script: Any, tasks: Any) -> Problem:
    """The checkpoint holds it, so its file is not read."""
    splits = {
        split: [mazes.Task(*task) for task in stored]
        for split, stored in checkpoint["splits"].items()
    }
    walls = checkpoint["walls"].numpy()
    problem = on_maze(args, script.make_env, maze=walls, tasks=tasks or splits)
    assert problem.maze
    problem.maze.marked = checkpoint["marked"]
    return problem
