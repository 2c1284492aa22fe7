"""What every file of a run says about that run."""

import inspect
import linecache
from dataclasses import fields
from pathlib import Path
from typing import Any

import gymnasium
from torch import nn

from ._below import digest
from .environments import wrapper_names
from .flags import Args, default_of, plain


def script_of(policy: nn.Module) -> tuple[str, str]:
    """The name and the fingerprint of the file, or the notebook cell, that defines the policy."""
    path = Path(inspect.getfile(type(policy).forward))
    if path.is_file():
        return path.name, digest(path.read_bytes())
    return "notebook", digest("".join(linecache.getlines(str(path))).encode())


def make_header(
    args: Args, env: gymnasium.Env, algorithm: str, policy: nn.Module
) -> dict[str, Any]:
    """`defaults` holds the default of each flag that is not at it. It says which value a run
    stands for that was made before the flag was added.
    """
    script, script_hash = script_of(policy)
    values = plain({flag.name: getattr(args, flag.name) for flag in fields(args)})
    defaults = plain({flag.name: default_of(flag) for flag in fields(args)})
    return {
        "algorithm": algorithm,
        "preset": args.preset,
        "env_id": values["env_id"],
        "seed": args.seed,
        "script": script,
        "script_hash": script_hash,
        "wrappers": wrapper_names(env),
        "args": values,
        "defaults": {name: value for name, value in defaults.items() if value != values[name]},
    }
