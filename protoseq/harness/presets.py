"""A script's PRESETS: which one an `Args` means, and how it comes to hold that one's values."""

import argparse
import signal
import sys
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, TypeVar

from mazes import UserError, is_maze

from .help import first_flags

_A = TypeVar("_A")


def default_of(flag: Field) -> Any:
    return flag.default if flag.default_factory is MISSING else flag.default_factory()


def in_script(args: Any, name: str) -> Any:
    """What the script that defines the class of `args` has under this name, if anything."""
    found = (getattr(sys.modules.get(cls.__module__), name, None) for cls in type(args).__mro__)
    return next(filter(None, found), None)


def presets_of(args: Any) -> dict[str, Any]:
    """A notebook may still hold those of an earlier `Args`, which do not count."""
    presets = in_script(args, "PRESETS")
    items = presets.items() if isinstance(presets, Mapping) else ()
    return {name: preset for name, preset in items if isinstance(args, type(preset))}


def is_preset(args: Any) -> bool:
    return any(args is preset for preset in presets_of(args).values())


def usual_preset(env_id: str, presets: Mapping[str, Any]) -> str:
    ours = is_maze(env_id) or env_id.endswith("RandomMaze-v0")
    return "control" if "control" in presets and not ours else next(iter(presets))


def _own_values(preset: Any) -> dict[str, Any]:
    values = {flag: getattr(preset, flag.name) for flag in fields(preset) if flag.name != "preset"}
    return {flag.name: value for flag, value in values.items() if value != default_of(flag)}


class FromPreset(type):
    """`Args(preset="best", seed=2)` is the preset `best` with another seed."""

    def __call__(cls, *values: Any, **keywords: Any) -> Any:
        args = super().__call__(*values, **keywords)
        given = {*(flag.name for flag in fields(args)[: len(values)]), *keywords}
        presets = presets_of(args)
        if presets and "preset" not in given:
            args.preset = usual_preset(args.env_id, presets)
        if args.preset in presets:
            own = _own_values(presets[args.preset])
            vars(args).update({name: own[name] for name in own.keys() - given})
        args._built_with = args.preset, "preset" in given
        return args


def late_changes(args: Any, presets: Mapping[str, Any]) -> dict[str, Any]:
    """The values that follow from a `preset` or `env_id` that was set after `args` were built."""
    held, named = args._built_with
    name = args.preset if named or args.preset != held else usual_preset(args.env_id, presets)
    if name not in presets:
        raise UserError(f"there is no preset {name!r}, only {', '.join(presets)}")
    old = _own_values(presets[held]) if held in presets else {}
    if old and not any(getattr(args, key) == value for key, value in old.items()):
        if presets_of(args):  # as after replace(Args(), preset="paper")
            advice = f"start from Args(preset={held!r}) or PRESETS[{held!r}]"
            raise UserError(f"these arguments have only the name of the preset {held}; {advice}")
        old = {}  # their script is not in sys.modules, so they could not be filled in
    defaults = {flag.name: default_of(flag) for flag in fields(args)}
    old, new = defaults | old, defaults | _own_values(presets[name])
    moved = [key for key in new if old[key] != new[key] and getattr(args, key) == old[key]]
    return {key: new[key] for key in moved} | {"preset": name}


def read_preset(presets: Mapping[str, _A], argv: list[str] | None) -> tuple[_A, list[str]]:
    """The preset that the flags ask for, or that suits their environment; and the flags."""
    if argv is None:  # a notebook's command line is its kernel's
        argv = [] if Path(sys.argv[0]).stem.endswith("kernel_launcher") else sys.argv[1:]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", nargs="?")
    parser.add_argument("--env-id", "--env_id", nargs="?", default="8x8", const="")  # any maze
    given, _ = parser.parse_known_args(argv)
    preset = presets.get(given.preset) or presets[usual_preset(given.env_id, presets)]
    if {"-h", "--help"} & set(argv):
        # The process is about to exit, and `--help | head` should end without a traceback.
        if sys.platform != "win32" and {"-h", "--help"} & set(sys.orig_argv):
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        print(first_flags(preset, has_presets=len(presets) > 1))
    return preset, argv
