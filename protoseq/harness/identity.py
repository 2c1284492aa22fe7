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

from .environments import MakeEnv
from .flags import RunArgs, default_of, stored_fields
from .settings import usual_length
from .wrappers import layers, wrapper_names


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


def module_file(name: str) -> Path | None:
    """The file of a user's own module, found without importing it. Libraries have none."""
    folders = [Path(folder) for folder in (*sys.path, os.getcwd())]
    files = (
        f / f"{name.replace('.', '/')}{end}" for f in folders for end in (".py", "/__init__.py")
    )
    path = next((path for path in files if path.is_file()), None)
    is_ours = name.partition(".")[0] in ("maze_env", "mazes", "protoseq")
    if not path or is_ours or name.partition(".")[0] in sys.stdlib_module_names:
        return None
    return None if {"site-packages", "dist-packages"} & set(path.parts) else path


def _modules(args: RunArgs, env: gymnasium.Env, script: str | None) -> dict[str, str]:
    """The fingerprints of the user's modules that register or define the environment."""
    names = {kind.__module__ for layer in layers(env) for kind in type(layer).__mro__}
    names |= {args.env_id.rpartition(":")[0]} if args.maze is None else set()
    files = {name: module_file(name) for name in sorted(names - {"", "__main__"})}
    others = {n: f for n, f in files.items() if f and not (script and f.samefile(script))}
    return {name: code_hash(path.read_bytes()) for name, path in others.items()}


def make_header(
    args: RunArgs, env: gymnasium.Env, make_env: MakeEnv, script: str | None
) -> dict[str, Any]:
    """`defaults` holds the default of each flag that is not at it. It says which value a run
    stands for that was made before the flag was added.
    """
    script = script if script and Path(script).is_file() else None
    cell = "".join(linecache.getlines(inspect.getfile(make_env))).encode() if not script else b""
    name = Path(script).name if script else "notebook"
    values = plain({each.name: getattr(args, each.name) for each in stored_fields(args)})
    values["exp_name"] = args.exp_name or Path(name).stem
    defaults = plain({each.name: default_of(each) for each in stored_fields(args)})
    modules = _modules(args, env, script)
    return {
        "preset": args.preset,
        "env_id": values["env_id"],
        "seed": args.seed,
        "script": name,
        "script_hash": code_hash(Path(script).read_bytes() if script else cell),
        "modules": modules,
        "env_hash": digest(repr(modules).encode()) if modules else "",
        "wrappers": wrapper_names(env),
        "actions": args.interface and args.interface["actions"],
        "usual_steps": usual_length(args),
        "args": values,
        "exact_kwargs": _exact_kwargs(getattr(args, "env_kwargs", {})),
        "defaults": {name: value for name, value in defaults.items() if value != values[name]},
    }
