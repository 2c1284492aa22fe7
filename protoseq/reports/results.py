"""Find the results of runs, read them, and export them in short."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mazes import UserError, digest, note
from protoseq.harness.files import load, load_results, replacing
from protoseq.harness.identity import plain
from protoseq.harness.run import Result as Result
from protoseq.harness.scoring import INFO

_EXPORT_SUFFIX = ".runs.jsonl"
_SCORES = "asr", "per", "sgf", "return", "moves_per_decision", "cut"
_OUTCOMES = "episodes", "task_hash", "successes", "returns", "infos"
# The samples that the paper replays for each move: its batch size over its moves per update.
_PAPER_SAMPLES = {"GPS": 256, "GPS-D": 256, "DQN": 128, "DAR": 128, "TempoRL": 128}


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files, through symbolic links, and once even where they form a loop."""
    seen = set()
    for folder, below, names in os.walk(top, followlinks=True):
        below.sort()
        if os.path.realpath(folder) in seen:
            below.clear()
            continue
        seen.add(os.path.realpath(folder))
        for name in names:
            if not Path(folder, name).exists():
                note(f"{Path(folder, name)} is a link that leads nowhere")
        yield Path(folder), sorted(name for name in names if Path(folder, name).exists())


def find_results(paths: Iterable[Path]) -> Iterator[Path]:
    """Each file given, and each test.json and export under the folders given, once."""
    found = []
    for path in paths:
        if not path.exists():
            raise UserError(f"there is no file or folder {path}")
        found += [] if path.is_dir() else [path]
        for folder, names in _walk(path):
            if "test.json" not in names and {"best.pt", "resume.pt"}.intersection(names):
                note(f"{folder} is unfinished, and left out")
            found += [folder / n for n in names if n == "test.json" or n.endswith(_EXPORT_SUFFIX)]
    yield from {path.resolve(): path for path in found}.values()


def read_results(path: Path, split: str = "test") -> list[Result]:
    """The one result of a test.json, or the many of an export. A run without a test, and with the
    split `val` any run, gives the validation of its kept policy.
    """
    results = load_results(path := Path(path))
    if path.name == "test.json" and path.with_name("resume.pt").exists():
        _note_if_being_extended(path, results[0])
    try:
        if split == "val":
            results = [result for result in results if result["history"]]  # and so no replays
        found = [
            _validation(result) if split == "val" or result.keys().isdisjoint(_SCORES) else result
            for result in results
        ]
        return [add_outcomes(result) | {"source": str(path)} for result in found]
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged, or is not the result of a run") from error


def _note_if_being_extended(path: Path, result: Result) -> None:
    with suppress(UserError, OSError):
        if path.with_name("best.pt").stat().st_mtime >= path.stat().st_mtime:
            wanted = load(path.with_name("best.pt"), "checkpoint")["args"]["total_timesteps"]
            if wanted > result["args"]["total_timesteps"]:
                cause = f"its score is of step {result['step']}, not {wanted}"
                note(f"{path.parent} is unfinished: {cause}")


def _validation(result: Result) -> Result:
    """The same run with its kept policy's validation in place of its test."""
    if result.get("split") == "val":
        return result
    history = [entry for entry in result["history"] if entry["split"] != "test"]
    at_best = [entry for entry in history if entry["step"] == result["best_step"]]
    scores = result.get("val") or next(entry for entry in at_best if entry["split"] == "val")
    about_the_run = {
        key: value
        for key, value in result.items()
        if key not in (*_SCORES, *_OUTCOMES) and not key.startswith(INFO)
    }
    validation = scores | about_the_run | {"split": "val", "history": history}
    if "val_episodes" in result:
        return validation | {"episodes": result["val_episodes"]}
    return validation | {"task_hash": f"{result['args'].get('val_size')} for validation"}


def folder_for(result: Result, out: Path) -> Path:
    """Where the score of a function goes, so that it replaces only an earlier one of itself."""
    keys = "algorithm", "preset", "seed", "env_id", "args"
    identity = [plain(result[key]) for key in keys]
    if not (out / "test.json").exists():
        return out
    [there] = load_results(out / "test.json")
    if [there[key] for key in keys] == identity:
        return out
    return out / f"seed_{result['seed']}__{digest(repr(identity).encode())[:6]}"


def add_outcomes(result: Result) -> Result:
    """Add what the tables need of the episodes, in the order of their tasks or seeds.

    `task_hash` names those, `successes` has a digit for each, and `returns` a number. So has
    `infos` for each of --info-keywords.
    """
    if "episodes" not in result and "task_hash" in result:
        return result
    episodes = result["episodes"]
    if "start" in episodes[0]:
        episodes = sorted(episodes, key=lambda e: (e["start"], e["goal"]))
        tasks = [(*e["start"], *e["goal"]) for e in episodes]
    else:
        episodes = sorted(episodes, key=lambda e: e["seed"])
        tasks, result["returns"] = [e["seed"] for e in episodes], [e["return"] for e in episodes]
    result["task_hash"] = digest(json.dumps(tasks).encode())
    if names := episodes[0].get("info"):
        result["infos"] = {INFO + name: [e["info"][name] for e in episodes] for name in names}
    if "success" in episodes[0]:
        result["successes"] = "".join(["1" if e["success"] else "0" for e in episodes])
    return result


def without_episodes(result: Result) -> Result:
    """The moves take a hundred times the memory of all the rest."""
    return {key: value for key, value in result.items() if key not in ("episodes", "val_episodes")}


def read_all(paths: Sequence[Path]) -> list[Result]:
    results = [without_episodes(run) for file in find_results(paths) for run in read_results(file)]
    if not results:
        raise UserError(f"found no finished run in {', '.join(map(str, paths)) or 'no path'}")
    return results


def export_results(results: list[Result], path: Path) -> Path:
    """One short line a run: all that tables and curves need, without the moves of the episodes."""

    def rounded(value: Any) -> Any:
        return float(f"{value:.6g}") if isinstance(value, float) else value

    path = Path(str(path).removesuffix(_EXPORT_SUFFIX) + _EXPORT_SUFFIX)
    with replacing(path) as file:
        for result in results:
            short = without_episodes(result)
            short.pop("source", None)
            short["args"] = {**result["args"], "run_dir": None}
            short["history"] = [
                {key: rounded(value) for key, value in entry.items()} for entry in result["history"]
            ]
            file.write(json.dumps(short, separators=(",", ":")).encode() + b"\n")
    return path


def _share_of_samples(result: Result) -> float:
    """How much a run under `paper` or `image` replays for each move, relative to the paper."""
    args, usual = result.get("args", {}), _PAPER_SAMPLES.get(result["algorithm"])
    is_the_papers = result.get("preset") in ("paper", "image")
    if usual and is_the_papers and {"batch_size", "train_frequency"} <= args.keys():
        return args["batch_size"] / args["train_frequency"] / usual
    return 1


def caveat(results: list[Result]) -> str:
    """What the title of a table or a plot must add about these results, if anything."""
    hindsight = any(result["algorithm"].endswith("-HER") for result in results)
    text = " (HER is not the paper's protocol)" if hindsight else ""
    if results and all(result.get("split") == "val" for result in results):
        text += " (on the validation episodes)"
    shares = {(result["algorithm"], _share_of_samples(result)) for result in results}
    if changed := [f"{name} {100 * share:.3g}%" for name, share in sorted(shares) if share != 1]:
        text += f" ({', '.join(changed)} of the paper's samples per move)"
    cuts = {result["env_id"]: result["cut"] for result in sorted(results, key=_cut) if _cut(result)}
    if named := [f"{max(share, 0.01):.0%} on {name}" for name, share in cuts.items()]:
        text += f" (--step-limit cut test episodes short: up to {', '.join(named)})"
    return text


def _cut(result: Result) -> float:
    return result.get("cut", 0)


def curve(run: Result, score: str, split: str = "val") -> dict[int, float]:
    """A score by training step, where it was logged and defined."""
    entries = [entry for entry in run["history"] if entry["split"] == split]
    return {entry["step"]: entry[score] for entry in entries if entry.get(score) is not None}
