"""Find the results of runs, read them, and export them in short."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mazes import UserError, digest, note
from protoseq.harness.files import load, load_results, replacing
from protoseq.harness.run import Result as Result
from protoseq.harness.scoring import INFO

_EXPORT_SUFFIX = ".runs.jsonl"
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


def read_results(path: Path) -> list[Result]:
    """The one result of a test.json, or the many of an export."""
    results = load_results(path := Path(path))
    if path.name == "test.json" and path.with_name("resume.pt").exists():
        with suppress(UserError):
            wanted = load(path.with_name("best.pt"), "checkpoint")["args"]["total_timesteps"]
            if wanted > (step := results[0]["step"]):
                note(f"{path.parent} is unfinished: its score is of step {step}, not {wanted}")
    try:
        return [add_outcomes(result) | {"source": str(path)} for result in results]
    except (LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not the result of a run") from error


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
    return {key: value for key, value in result.items() if key != "episodes"}


def read_all(paths: Sequence[Path]) -> list[Result]:
    results = [
        without_episodes(each) for file in find_results(paths) for each in read_results(file)
    ]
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
            short = {key: result[key] for key in result if key not in ("episodes", "source")}
            short["args"] = {**result["args"], "run_dir": None}
            short["history"] = [
                {key: rounded(value) for key, value in entry.items()} for entry in result["history"]
            ]
            file.write(json.dumps(short, separators=(",", ":")).encode() + b"\n")
    return path


def _share_of_samples(result: Result) -> float:
    """How much a run under the preset `paper` replays for each move, relative to the paper."""
    args, usual = result.get("args", {}), _PAPER_SAMPLES.get(result["algorithm"])
    if usual and result.get("preset") == "paper" and {"batch_size", "train_frequency"} <= set(args):
        return args["batch_size"] / args["train_frequency"] / usual
    return 1


def caveat(results: list[Result]) -> str:
    """What the title of a table or a plot must add about these results, if anything."""
    hindsight = any(result["algorithm"].endswith("-HER") for result in results)
    text = " (HER is not the paper's protocol)" if hindsight else ""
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
