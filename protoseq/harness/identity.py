"""What every file of a run says about that run: its flags, and the code that made it."""

import ast
import inspect
import json
import linecache
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from mazes import digest
from protoseq.adapt.conversion import Converted
from protoseq.adapt.layers import changing, layers, layers_above, outermost, wrapper_names

from .flags import default_of, stored_fields
from .problem import Problem
from .settings import usual_length


def plain(value: Any) -> Any:
    """As JSON stores it, and `weights_only` loads it."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def _exact_kwargs(keywords: dict[str, Any]) -> dict[str, str]:
    """Those that `plain` would change: each as a Python literal, or as '#' and a fingerprint."""
    found = {}
    for name, value in keywords.items():
        text = repr(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, os.PathLike) or text == repr(plain(value)):
            continue
        try:
            ast.literal_eval(text)
        except (ValueError, SyntaxError):
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                text = repr(pickle.dumps(value))  # the text of a large table leaves rows out
            text = f"#{digest(text.encode())}"
        found[name] = text
    return found


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def code_hash(source: bytes) -> str:
    """A fingerprint that comments, docstrings and layout do not change."""
    with suppress(SyntaxError, ValueError):
        source = ast.unparse(_WithoutDocstrings().visit(ast.parse(source))).encode()
    return digest(source)


def play_hash(source: bytes) -> str:
    """That of the part of a script which plays: `Policy`, `make_env`, and whatever they name.

    An edit of the training alone leaves it as it is. `Args` is left out, since a run stores those.
    """
    statements: list[ast.stmt] = []
    with suppress(SyntaxError, ValueError):
        statements = ast.parse(source).body
    wanted, playing = {"Policy", "make_env"}, set[int]()
    while found := {k for k, part in enumerate(statements) if _defines(part) & wanted} - playing:
        playing |= found
        nodes = [node for k in found for node in ast.walk(statements[k])]
        wanted |= {node.id for node in nodes if isinstance(node, ast.Name)} - {"Args"}
    return code_hash("\n".join(ast.unparse(statements[k]) for k in sorted(playing)).encode())


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    nodes = [node for target in targets if target for node in ast.walk(target)]
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def module_file(name: str, *folders: Path) -> Path | None:
    """The file of a user's own module, found without importing it. Libraries have none."""
    package, relative = name.partition(".")[0], name.replace(".", "/")
    if package in ("maze_env", "mazes", "protoseq", *sys.stdlib_module_names):
        return None
    for folder in [*folders, *map(Path, sys.path), Path.cwd()]:
        for path in Path(folder, f"{relative}.py"), Path(folder, relative, "__init__.py"):
            if path.is_file():
                return None if {"site-packages", "dist-packages"} & set(path.parts) else path
    return None


def edited_modules(stored: dict[str, Any], *folders: Path) -> list[Path]:
    """The files of a stored run's environment that have changed since."""
    paths = {module_file(name, *folders): then for name, then in stored.get("modules", {}).items()}
    return [path for path, then in paths.items() if path and code_hash(path.read_bytes()) != then]


def _modules(problem: Problem, env: gymnasium.Env, script: Path | None) -> dict[str, str]:
    """The fingerprints of the user's modules that register or define the environment."""
    names = {kind.__module__ for layer in layers(env) for kind in type(layer).__mro__}
    if not problem.maze:
        names.add(problem.args.env_id.rpartition(":")[0])
    hashes = {}
    for name in sorted(names - {"", "__main__"}):
        path = module_file(name)
        if path and not (script and path.samefile(script)):
            hashes[name] = code_hash(path.read_bytes())
    return hashes


def _script_file(script: str | None) -> Path | None:
    return Path(script) if script and Path(script).is_file() else None


def script_name(script: str | None) -> str:
    return path.name if (path := _script_file(script)) else "notebook"


def reshaping_wrappers(env: gymnasium.Env) -> list[Any]:
    """Those of the script's that may give the agent other observations or actions."""
    conversion = outermost(env, Converted)
    added = layers_above(conversion.made if conversion else env.unwrapped, env)
    return changing(added, but=(gymnasium.RewardWrapper, gymnasium.wrappers.NormalizeReward))


def make_header(
    args: Any, problem: Problem, env: gymnasium.Env, script: str | None, decoder: Any = None
) -> dict[str, Any]:
    """`defaults` holds the default of each flag that is not at it. It says which value a run
    stands for that was made before the flag was added.
    """
    path, name = _script_file(script), script_name(script)
    cell = "".join(linecache.getlines(inspect.getfile(problem.make_env))) if not path else ""
    source = path.read_bytes() if path else cell.encode()
    settings = stored_fields(args)
    values = plain({setting.name: getattr(args, setting.name) for setting in settings})
    values["exp_name"] = args.exp_name or Path(name).stem
    defaults = plain({setting.name: default_of(setting) for setting in settings})
    if decoder and ("latent_size" in values or decoder.path):  # else only the usual pool is used
        values |= {"decoder_hash": decoder.fingerprint, "decoder_path": decoder.path}
        defaults |= {"decoder_hash": ""}
    modules = _modules(problem, env, path)
    return {
        "preset": args.preset,
        "env_id": values["env_id"],
        "seed": args.seed,
        "first_format": problem.first_format,
        "script": name,
        "script_hash": code_hash(source),
        "play_hash": play_hash(source),
        "modules": modules,
        "env_hash": digest(repr(modules).encode()) if modules else "",
        "wrappers": wrapper_names(env),
        "is_reshaped": bool(reshaping_wrappers(env)),
        "actions": problem.interface["actions"] if isinstance(problem.interface, dict) else None,
        "usual_steps": usual_length(args),
        "args": values,
        "exact_kwargs": _exact_kwargs(getattr(args, "env_kwargs", {})),
        "defaults": {name: value for name, value in defaults.items() if value != values[name]},
    }
