"""Group the runs that differ in nothing but their seed, and name what tells the groups apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mazes import MAZES, UserError, note
from protoseq.harness.flags import BOOKKEEPING

from .results import Result

_HASHES = {"maze_hash", "task_hash", "trained_on", "start_hash", "decoder_hash"}
_ALWAYS_SHOWN = {
    "decoder",
    "start",
}  # what was learnt elsewhere is named even in a table of one row
_SET_BY_THE_MAZE = {"total_timesteps", "min_distance", "max_distance", "step_limit", *_HASHES}
_SET_BY_THE_MAZE |= {"num_envs", "wrappers", "env_kwargs", "env_version"}
# These change the problem or the budget, so they are named between any two methods that differ.
_CONDITIONS = {"total_timesteps", "step_limit", "train_size", "val_size", "min_distance"}
_CONDITIONS |= {"max_distance", "reward", "slip", "env_kwargs", "wrappers", "env_version"}
_CONDITIONS |= {"observation"}
_UNNAMED = {"seed", "decoder_width", *BOOKKEEPING}
_Settings = dict[str, str]


@dataclass(frozen=True, eq=False)
class Group:
    """The runs of one method with one set of settings on one maze or environment, by seed."""

    maze: str
    algorithm: str
    preset: str
    method: str  # the algorithm, and the settings that tell it from the others
    runs: dict[int, Result]

    @property
    def first(self) -> Result:
        return next(iter(self.runs.values()))

    @property
    def results(self) -> list[Result]:
        return list(self.runs.values())


class _Key(NamedTuple):
    maze: str
    algorithm: str
    preset: str
    settings: tuple[tuple[str, str], ...]


def _defaults(results: list[Result]) -> dict[Any, dict[str, Any]]:
    """By script, the value that each flag stands at in a run from before it was added."""
    found: dict[Any, dict[str, Any]] = defaultdict(dict)
    for result in results:
        if result.get("defaults") is not None:
            known = result["args"] | result["defaults"]
            found[result.get("script")] |= known
            found[None] |= {name: known[name] for name in _CONDITIONS & known.keys()}
    return found


def _settings(result: Result, defaults: dict, decoders: dict, merge_versions: bool) -> _Settings:
    values = defaults[None] | defaults[result.get("script")] | result["args"]
    about_the_run = "script", "replay", "split", "start", *_HASHES
    values |= {key: result[key] for key in about_the_run if key in result}
    # Seeds that stop early, each at its own step, are still one method. Tables show their moves.
    planned = result["args"].get("total_timesteps") if "seconds" in result else None
    values["total_timesteps"] = planned or result["step"]
    if name := decoders.get(values.get("decoder_hash")):
        values["decoder"] = name
    else:  # the usual decoder, whose last digits depend on the processor that trained it
        values.pop("decoder_hash", None)
    values["wrappers"] = "+".join(result.get("wrappers", [])) or "none"
    for name, key in ("version", "script_hash"), ("env_version", "env_hash"):
        if not merge_versions and result.get(key):
            values[name] = "+".join(part[:6] for part in result[key].split("+"))
    if isinstance(values.get("env_kwargs"), dict):
        exact = values["env_kwargs"] | (result.get("exact_kwargs") or {})
        values["env_kwargs"] = dict(sorted(exact.items()))
    return {key: str(value) for key, value in values.items() if key not in _UNNAMED}


def _maze_name(result: Result) -> tuple[str, str]:
    """A map's file name and hash; or an environment's registered name, and its module."""
    if "per" in result:
        return Path(result["env_id"]).name, result.get("walls_hash", "")[:6]
    module, _, name = result["env_id"].rpartition(":")
    return result.get("env_name", name), module


def _maze_names(results: list[Result]) -> list[str]:
    """Two that share a name are told apart."""
    names = list(map(_maze_name, results))
    counts = Counter(name for name, detail in set(names) if detail)
    return [f"{name} ({detail})" if detail and counts[name] > 1 else name for name, detail in names]


def _varying(keys: Iterable[_Key]) -> set[str]:
    settings = [dict(key.settings) for key in keys]
    return {name for name in set().union(*settings) if len({s.get(name) for s in settings}) > 1}


def _methods(keys: list[_Key]) -> dict[_Key, str]:
    """Each is named by the settings in which it differs from its namesakes, on any maze, and by
    the conditions in which the methods on its own maze differ.
    """
    circles: dict[Any, list[_Key]] = defaultdict(list)
    for key in keys:
        maze, method = key.maze, (key.algorithm, key.preset)
        for circle in maze, method, (maze, method):
            circles[circle].append(key)
    differs_within = {circle: _varying(members) for circle, members in circles.items()}

    shown = {}
    for key in keys:
        maze, method = key.maze, (key.algorithm, key.preset)
        across_mazes = differs_within[method] - _SET_BY_THE_MAZE
        on_this_maze = differs_within[maze, method] - _HASHES
        unequal_conditions = differs_within[maze] & _CONDITIONS
        names = across_mazes | on_this_maze | unequal_conditions | _ALWAYS_SHOWN
        shown[key] = {name: value for name, value in key.settings if name in names}
    _hide_lone_versions(shown)
    _show_hashes_of_namesakes(shown)
    return {key: _name(key, details) for key, details in shown.items()}


def _hide_lone_versions(shown: dict[_Key, _Settings]) -> None:
    """Two scripts are no two versions of one."""

    def script_of(key: _Key) -> tuple:
        return key.algorithm, key.preset, dict(key.settings).get("script")

    versions: dict[tuple, set[str]] = defaultdict(set)
    for key in shown:
        versions[script_of(key)].update(value for name, value in key.settings if name == "version")
    for key, details in shown.items():
        if len(versions[script_of(key)]) < 2:
            details.pop("version", None)
    for (algorithm, _, script), found in versions.items():
        if len(found) > 1:
            advice = "each has rows of its own, unless you give --merge-versions"
            note(f"{algorithm} was run with {len(found)} versions of {script}; {advice}")


def _show_hashes_of_namesakes(shown: dict[_Key, _Settings]) -> None:
    """A hash is shown only where nothing else tells two groups apart."""
    namesakes: dict[tuple, list[_Key]] = defaultdict(list)
    for key, details in shown.items():
        namesakes[key.maze, key.algorithm, key.preset, *sorted(details.items())].append(key)
    for members in namesakes.values():
        hashes = _varying(members)
        for key in members:
            shown[key] |= {name: value[:6] for name, value in key.settings if name in hashes}


def _name(key: _Key, details: _Settings) -> str:
    hidden = {"replay", "split", "script"} if "exp_name" in details else {"replay", "split"}
    words = [f"{name}={details[name]}" for name in sorted(details.keys() - hidden)]
    words += [value for name, value in key.settings if name == "replay"]
    words += [f"{value} split" for name, value in key.settings if name == "split"]
    return f"{key.algorithm} ({', '.join(words)})" if words else key.algorithm


def group_results(results: list[Result], merge_versions: bool = False) -> list[Group]:
    runs: dict[_Key, dict[int, Result]] = defaultdict(dict)
    defaults, flags = _defaults(results), [result["args"] for result in results]
    paths = {args.get("decoder_hash"): args.get("decoder_path") for args in flags}
    decoders = {key: Path(path).name for key, path in paths.items() if key and path}
    for maze, result in zip(_maze_names(results), results, strict=True):
        settings = tuple(sorted(_settings(result, defaults, decoders, merge_versions).items()))
        seeds = runs[_Key(maze, result["algorithm"], result["preset"], settings)]
        if (first := seeds.setdefault(result["seed"], result)) is not result:
            note(f"{result['source']} repeats the settings and seed of {first['source']}; left out")

    methods = _methods(list(runs))
    groups = [Group(*key[:3], methods[key], dict(sorted(runs[key].items()))) for key in runs]
    order = {name: place for place, name in enumerate(MAZES)}
    return sorted(groups, key=lambda g: (order.get(g.maze, len(order)), g.maze, g.preset, g.method))


def _fits(group: Group, name: str) -> bool:
    """`name` is an algorithm, an --exp-name or an experiment's label, perhaps with (flag=value)."""
    head, _, details = name.strip().lower().removesuffix(")").partition(" (")
    flags = group.first["args"]
    heads = group.algorithm, str(flags.get("exp_name")), group.first.get("label", "")
    settings = {f"{flag}={value}".lower() for flag, value in flags.items()}
    wanted = set(re.split(r", (?=\w+=)", details)) - {""}
    return head in map(str.lower, heads) and wanted <= settings


def matching(groups: list[Group], name: str) -> list[Group]:
    """On each maze, the groups that have this name; or else those that fit it, trained if any."""

    def distance(group: Group) -> tuple[bool, bool]:
        names = group.method.lower(), group.first.get("label", "").lower()
        return name.strip().lower() not in names, "replay" in group.first

    found = [group for group in groups if not distance(group)[0] or _fits(group, name)]
    nearest = {group.maze: distance(group) for group in sorted(found, key=distance, reverse=True)}
    return [group for group in found if distance(group) == nearest[group.maze]]


def unknown_method(flag: str, name: str, groups: list[Group]) -> UserError:
    names = sorted({name for group in groups for name in (group.algorithm, group.method)})
    return UserError(f"{flag} {' '.join(name.split())} is none of {'; '.join(names[:20])}")


def choose_methods(groups: list[Group], methods: Sequence[str]) -> list[Group]:
    """Keep the methods that are listed, in their order. 'old=New' renames one."""
    if not methods:
        return groups
    chosen: list[Group] = []
    for entry in methods:
        old, _, new = (entry, "", "") if matching(groups, entry) else entry.rpartition("=")
        if not (found := matching(groups, old or entry)):
            raise unknown_method("--methods", old or entry, groups)
        if new and len({group.maze for group in found}) < len(found):
            names = "; ".join(dict.fromkeys(group.method for group in found))
            raise UserError(f"--methods {old} is several methods, so name one of them: {names}")
        chosen += [replace(group, method=new.strip() or group.method) for group in found]
    if len({(g.maze, g.preset, g.method) for g in chosen}) < len(chosen):
        raise UserError("--methods gives two methods the same name, or lists one twice")
    kept = {id(group.runs) for group in chosen}
    if left := dict.fromkeys(group.method for group in groups if id(group.runs) not in kept):
        note(f"--methods leaves out {'; '.join(left)}")
    mazes = list(dict.fromkeys(group.maze for group in groups))
    return sorted(chosen, key=lambda group: mazes.index(group.maze))
