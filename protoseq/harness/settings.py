"""From a preset, the flags and the environment to the settings of one run, once."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from mazes import note

from . import environments, files, on_maze, trial
from .flags import Args
from .presets import in_script, late_changes, usual_preset
from .ranges import check_ranges

_A = TypeVar("_A", bound=Args)
_QUICK_MAZES = ("8x8", "16x16", "24x24", "16x16_corridors")


def run_length(env_id: str, preset: str) -> int:
    """The default of --total-timesteps."""
    lengths = {"best": (150_000, 500_000), "paper": (1_000_000, 1_500_000)}
    lengths["control"] = lengths["tiles"] = 100_000, 100_000
    short, long = lengths.get(preset, (100_000, 300_000))
    return short if env_id in _QUICK_MAZES else long


def resolve(args: _A, presets: Mapping[str, _A] | None = None) -> _A:
    """A checked copy of `args` with nothing left open. `args` itself stays as it is."""
    origin, args = args, replace(args, **late_changes(args, presets) if presets else {})
    args._origin = origin
    if args.run_dir == args.chosen_dir:
        args.run_dir = None
    check_ranges(args)
    args.total_timesteps = args.total_timesteps or run_length(args.env_id, args.preset)
    if on_maze.is_maze(args):
        on_maze.pin(args)
    else:
        environments.check(args)
        with (in_script(args, "make_env") or environments.make)(args) as env:
            trial.try_interface(args.env_id, env)
        usual = usual_preset(args.env_id, presets) if presets else None
        if usual == "control" and args.preset in ("fast", "paper", "best"):
            note(f"the preset {args.preset} was made for mazes; control suits {args.env_id}")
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
