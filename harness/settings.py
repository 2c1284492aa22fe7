"""From a preset, the flags and the environment to the settings of one run, once."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from . import environments, files, on_maze
from ._below import UserError, note
from .flags import Args, default_of
from .ranges import check_ranges

_A = TypeVar("_A", bound=Args)
_QUICK_MAZES = ("8x8", "16x16", "24x24", "16x16_corridors")


def run_length(env_id: str, preset: str) -> int:
    """The default of --total-timesteps."""
    lengths = {"control": (100_000, 100_000), "best": (150_000, 500_000)}
    lengths["paper"] = 1_000_000, 1_500_000
    short, long = lengths.get(preset, (100_000, 300_000))
    return short if env_id in _QUICK_MAZES else long


def _usual_preset(env_id: str, presets: Mapping[str, Args]) -> str:
    ours = on_maze.is_maze(env_id) or env_id.endswith("RandomMaze-v0")
    return "control" if "control" in presets and not ours else next(iter(presets))


def read_preset(presets: Mapping[str, _A], argv: list[str] | None) -> tuple[_A, list[str]]:
    """The preset that the flags ask for, or that suits their environment; and the flags."""
    if argv is None:  # a notebook's command line is its kernel's
        argv = [] if Path(sys.argv[0]).stem.endswith("kernel_launcher") else sys.argv[1:]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", nargs="?")
    parser.add_argument("--env-id", "--env_id", nargs="?", default=Args.env_id, const="")
    given, _ = parser.parse_known_args(argv)
    return presets.get(given.preset) or presets[_usual_preset(given.env_id, presets)], argv


def _with_preset(args: _A, presets: Mapping[str, _A]) -> _A:
    """Whatever an `Args` was not given, in its call or since, takes its preset's value."""
    defaults = {flag.name: default_of(flag) for flag in fields(args)}
    untouched = {name for name in defaults if getattr(args, name) == defaults[name]}
    left_open = untouched - args._given
    name = _usual_preset(args.env_id, presets) if "preset" in left_open else args.preset
    if name not in presets:
        raise UserError(f"there is no preset {name!r}, only {', '.join(presets)}")
    values = {key: value for key, value in vars(presets[name]).items() if value != defaults[key]}
    own = values.keys() - {"preset"}
    if own and own <= untouched - left_open:  # as after replace(Args(), preset="paper")
        advice = f"start from Args(preset={name!r}) or PRESETS[{name!r}]"
        raise UserError(f"these arguments have only the name of the preset {name}; {advice}")
    return replace(args, **{key: values[key] for key in values.keys() & left_open})


def resolve(args: _A, presets: Mapping[str, _A] | None = None) -> _A:
    """A checked copy of `args` with nothing left open. `args` itself stays as it is."""
    args = _with_preset(args, presets) if presets else replace(args)
    check_ranges(args)
    args.total_timesteps = args.total_timesteps or run_length(args.env_id, args.preset)
    if on_maze.is_maze(args.env_id):
        on_maze.pin(args)
    else:
        environments.check(args)
        if presets and args.preset != (usual := _usual_preset(args.env_id, presets)) == "control":
            note(f"the preset {args.preset} was made for mazes; {usual} suits {args.env_id}")
    if hasattr(args, "exploration_fraction"):
        _settle_exploration(args)
    return args


def _settle_exploration(args: Any) -> None:
    """A fraction of the run is counted once, so that extending the run does not raise epsilon."""
    steps = max(1, int(args.exploration_fraction * args.total_timesteps))
    if args.exploration_steps is None:
        for name, kind in ("resume.pt", "resume"), ("best.pt", "checkpoint"):
            if args.run_dir and (stored := Path(args.run_dir, name)).exists():
                steps = files.load(stored, kind)["args"].get("exploration_steps", steps)
                break
        args.exploration_steps = steps
    elif args.exploration_fraction != type(args).exploration_fraction:
        note("--exploration-fraction counts only with --exploration-steps None")
