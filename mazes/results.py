"""Find the results of runs, read them, and group those that differ in nothing but the seed."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import files
from .errors import UserError, note
from .maze import MAZES

Result = dict[str, Any]  # the content of a test.json, or of a line of an export
_EXPORT_SUFFIX = ".runs.jsonl"
_KEYS = {"algorithm": str, "preset": str, "env_id": str, "seed": int, "step": int, "args": dict}
_KEYS |= {"asr": object, "per": object, "sgf": object, "history": list}
_NO_SETTING = {"seed", "run_dir", "cuda", "cuda_graphs", "num_threads", "torch_deterministic"}
_NO_SETTING |= {"capture_video", "save_seconds", "env_id", "tasks", "decoder_path"}
_HASHES = {"maze_hash", "task_hash"}
_BY_MAZE = {"total_timesteps", "min_distance", "max_distance", "step_limit", *_HASHES}


def find_results(paths: Iterable[Path]) -> Iterator[Path]:
    """Each file given, and each test.json and export under the folders given, once."""
    found = []
    for path in paths:
        if path.is_dir():
            runs = {file.parent for name in ("best.pt", "resume.pt") for file in path.rglob(name)}
            for folder in sorted(runs):
                if not (folder / "test.json").exists():
                    note(f"{folder} is unfinished, and left out")
            found += sorted([*path.rglob("test.json"), *path.rglob(f"*{_EXPORT_SUFFIX}")])
        elif path.exists():
            found.append(path)
        else:
            raise UserError(f"there is no file or folder {path}")
    yield from {path.resolve(): path for path in found}.values()


def read_results(path: Path) -> list[Result]:
    """The one result of a test.json, or the many of an export."""
    text = files.read_text(path)
    try:
        documents = text.splitlines() if path.suffix == ".jsonl" else [text]
        results = [json.loads(document) for document in documents if document.strip()]
        for result in results:
            files.check_format(path, result)
            if not all(isinstance(result[key], kind) for key, kind in _KEYS.items()):
                raise TypeError
            add_outcomes(result)["source"] = str(path)
        if not results:
            raise TypeError
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not the result of a run") from error
    return results


def add_outcomes(result: Result) -> Result:
    """Add what an export keeps of the episodes.

    `successes` has a digit for each task in sorted order, `task_hash` names those tasks, and
    `example` is the first episode.
    """
    if "episodes" in result or "successes" not in result:
        episodes = sorted((*e["start"], *e["goal"], e["success"]) for e in result["episodes"])
        tasks = json.dumps([episode[:-1] for episode in episodes])
        result["task_hash"] = files.digest(tasks.encode())
        result["successes"] = "".join(str(int(episode[-1])) for episode in episodes)
        result["example"] = result["episodes"][0]
    return result


def export_results(results: list[Result], path: Path) -> Path:
    """One short line a run: all that the tables need, without the moves of the episodes."""
    path = Path(str(path).removesuffix(_EXPORT_SUFFIX) + _EXPORT_SUFFIX)
    with files.replacing(path) as file:
        for result in results:
            short = {
                key: value for key, value in result.items() if key not in ("episodes", "source")
            }
            short["args"] = {**result["args"], "run_dir": None}
            short["history"] = [
                {key: entry[key] for key in ("step", "split", "asr")}
                for entry in result["history"]
                if entry["split"] != "train"
            ]
            file.write(json.dumps(short, separators=(",", ":")).encode() + b"\n")
    return path


def caveat(results: list[Result]) -> str:
    """What the title of a table or a plot must add about these results, if anything."""
    hindsight = any(result["algorithm"].endswith("-HER") for result in results)
    return " (HER is not the paper's protocol)" if hindsight else ""


class Group(NamedTuple):
    """The runs of one method with one set of settings on one maze, by seed."""

    maze: str
    algorithm: str
    preset: str
    method: str  # the algorithm, and the settings that tell it from its namesakes
    runs: dict[int, Result]


class _Key(NamedTuple):
    maze: str
    algorithm: str
    preset: str
    settings: tuple[tuple[str, str], ...]


def _settings(result: Result) -> dict[str, str]:
    named = {key: result[key] for key in ("script", "replay", *_HASHES) if key in result}
    values = {**result["args"], **named, "total_timesteps": result["step"]}
    return {key: str(value) for key, value in values.items() if key not in _NO_SETTING}


def _maze_names(results: list[Result]) -> list[str]:
    """A map's file name; with its hash, if two different maps have that name."""
    names = [(Path(result["env_id"]).name, result.get("walls_hash", "")) for result in results]
    distinct = [name for name, _ in set(names)]
    return [f"{name} ({walls[:6]})" if distinct.count(name) > 1 else name for name, walls in names]


def _method(key: _Key, keys: Iterable[_Key]) -> str:
    own, differing = dict(key.settings), set()
    for other in keys:
        if (other.algorithm, other.preset) == (key.algorithm, key.preset):
            theirs = dict(other.settings)
            names = {name for name in own | theirs if own.get(name) != theirs.get(name)}
            if other.maze != key.maze:
                names -= _BY_MAZE
            differing |= names - _HASHES or names  # a hash is shown only where nothing else differs
    hidden = {"replay", "script"} if "exp_name" in differing else {"replay"}
    details = [f"{name}={own[name]}" for name in sorted(differing - hidden) if name in own]
    details += [own["replay"]] if "replay" in own else []
    return f"{key.algorithm} ({', '.join(details)})" if details else key.algorithm


def group_results(results: list[Result]) -> list[Group]:
    runs: dict[_Key, dict[int, Result]] = defaultdict(dict)
    for maze, result in zip(_maze_names(results), results, strict=True):
        settings = tuple(sorted(_settings(result).items()))
        seeds = runs[_Key(maze, result["algorithm"], result["preset"], settings)]
        if (first := seeds.setdefault(result["seed"], result)) is not result:
            note(f"{result['source']} repeats the settings and seed of {first['source']}; left out")

    groups = [
        Group(key.maze, key.algorithm, key.preset, _method(key, runs), dict(sorted(seeds.items())))
        for key, seeds in runs.items()
    ]
    order = {name: place for place, name in enumerate(MAZES)}
    return sorted(groups, key=lambda g: (order.get(g.maze, len(order)), g.maze, g.preset, g.method))
