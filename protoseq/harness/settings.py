"""From a script's arguments to the settings of one run, which then stay as they are."""

from dataclasses import replace
from typing import Any, TypeVar

import mazes
from mazes import UserError

from .flags import BOOKKEEPING, RunArgs, as_field, default_of, stored_fields
from .ranges import check_ranges, flag
from .upgrade import FORMAT

_Args = TypeVar("_Args", bound=RunArgs)


def resolve(args: _Args, stored: dict[str, Any]) -> _Args:
    """A checked copy of `args`, with the run's length. `stored` is the run that they continue."""
    check_ranges(args)
    _check_preset(args)
    if stored.get("first_format", FORMAT) < FORMAT:
        args = _with_its_own_values(args, stored["args"])
    return replace(args, total_timesteps=args.total_timesteps or usual_length(args))


def usual_value(args: RunArgs, name: str) -> Any:
    """What a flag has where the user does not give it."""
    [setting] = [setting for setting in stored_fields(args) if setting.name == name]
    return args.presets.get(args.preset, {}).get(name, default_of(setting))


def is_given(args: RunArgs, name: str) -> bool:
    """As a flag or a keyword, or by assigning to `args`."""
    return name in args.origin.given or getattr(args, name) != usual_value(args, name)


def usual_length(args: RunArgs) -> int:
    """The default of --total-timesteps."""
    easy, other, hardest = args.run_lengths
    by_maze = dict.fromkeys(mazes.EASY_MAZES, easy) | {mazes.HARDEST_MAZE: hardest}
    return usual_value(args, "total_timesteps") or by_maze.get(args.env_id, other)


def _check_preset(args: RunArgs) -> None:
    held, wanted = args.origin.preset, args.preset
    if args.presets and "preset" not in args.origin.given and wanted == held:
        wanted = args.usual_preset(args.env_id)
    if wanted != held:
        advice = f"build new ones, as Args(env_id={args.env_id!r}, preset={wanted!r})"
        raise UserError(f"these arguments have the values of the preset {held}; {advice}")


def _with_its_own_values(args: _Args, stored: dict[str, Any]) -> _Args:
    """Presets change between releases, so a run of an earlier one keeps what is not given."""
    kept = {}
    for setting in stored_fields(args):
        name = setting.name
        if name in BOOKKEEPING or name in ("env_kwargs", "exp_name"):
            continue
        chosen = name in args.origin.given if name == "preset" else is_given(args, name)
        if not chosen or getattr(args, name) is None:
            kept[name] = as_field(setting, stored.get(name, default_of(setting)))
    changed = [name for name in kept if getattr(args, name) not in (None, kept[name])]
    if changed:
        values = ", ".join(f"{flag(name)} {kept[name]}" for name in changed)
        print(f"This run was begun by an earlier release, and keeps its own values: {values}")
    return replace(args, **kept)
