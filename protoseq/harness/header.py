"""What every file of a run says about that run."""

import inspect
import linecache
from dataclasses import fields
from pathlib import Path
from typing import Any

import gymnasium
from torch import nn

from mazes import digest

from .flags import Args, exact_kwargs, plain, shared
from .presets import default_of
from .wrappers import wrapper_names


def script_of(policy: nn.Module) -> tuple[str, str]:
    """The name and the fingerprint of the file, or the notebook cell, that defines the policy."""
    members = (value for cls in type(policy).__mro__ for value in vars(cls).values())
    path = Path(inspect.getfile(inspect.unwrap(next(filter(inspect.isfunction, members)))))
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
    flags = [flag for flag in fields(args) if flag.name != "chosen_dir"]
    values = plain({flag.name: getattr(args, flag.name) for flag in flags})
    defaults = plain({flag.name: default_of(flag) for flag in flags})
    return {
        "algorithm": algorithm,
        "preset": args.preset,
        "env_id": values["env_id"],
        "seed": args.seed,
        "script": script,
        "script_hash": script_hash,
        "wrappers": wrapper_names(env),
        "device": next(policy.parameters()).device.type,
        "args": values,
        "exact_kwargs": exact_kwargs(shared(args, "env_kwargs")),
        "defaults": {name: value for name, value in defaults.items() if value != values[name]},
    }
