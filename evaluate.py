"""ASR, PER, SGF and McNemar's test, from the results of runs or by replaying their checkpoints."""

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any, Literal

import gymnasium
import torch
import tyro
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.weightstats import DescrStatsW

import maze_env
from maze_env import Group, Result, Share, Table, UserError


@dataclass
class Args:
    """Print the comparison tables of runs. The flags from --replay on play best.pt again."""

    paths: tyro.conf.Positional[tuple[Path, ...]]
    """run folders, folders above them, test.json files, exports or checkpoints"""
    format: maze_env.Style = "markdown"
    """how the tables are printed"""
    reference: str | None = None
    """the method that McNemar's test sets against the others (default: GPS)"""
    export: Path | None = None
    """also save the results, in short, as NAME.runs.jsonl; this script reads such files too"""
    replay: bool = False
    """play the checkpoints instead of reading test.json"""
    split: Literal["train", "val", "test"] = "test"
    """the tasks to play"""
    greedy: bool = False
    """decode GPS by argmax instead of sampling"""
    eval_epsilon: Share = 0.0
    """the probability that a decision is replaced by one random move"""
    env_id: str | None = None
    """play on this maze or map file instead of the checkpoint's own"""
    tasks: str | None = None
    """take the tasks from this Moving AI .scen file"""
    script: Path | None = None
    """the script that defines the Policy, if it does not lie beside this file"""
    cuda: bool = True
    """play on CUDA if there is a device"""


# Replaying a checkpoint


@cache
def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_script_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"there is no script {path}; say where it is with --script")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "Policy") or not hasattr(module, "Args"):
        raise UserError(f"{path} does not define both Args and Policy")
    return module


def _script(checkpoint: dict[str, Any], chosen: Path | None, only_one: bool) -> Path:
    """A checkpoint gives a bare name, never a path. Among several, --script stands for its own."""
    ours = Path(__file__).parent / Path(checkpoint["script"]).name
    if chosen and (only_one or chosen.name == ours.name or not ours.is_file()):
        return chosen
    return ours


def _maze(checkpoint: dict[str, Any], args: Args) -> maze_env.Maze:
    settings = maze_env.maze_settings(checkpoint["args"])
    if args.env_id or args.tasks:
        settings |= dict.fromkeys(["min_distance", "max_distance", "step_limit"])
        settings["tasks"] = args.tasks
    else:
        splits = checkpoint["splits"].items()
        settings["tasks"] = {split: [maze_env.Task(*t) for t in tasks] for split, tasks in splits}
    return maze_env.Maze(args.env_id or checkpoint["walls"].numpy(), **settings)


def replay(path: Path, args: Args, only_one: bool = True) -> Result:
    checkpoint = maze_env.load(path, "checkpoint")
    script, maze = _script(checkpoint, args.script, only_one), _maze(checkpoint, args)
    module = _import(script)
    if maze_env.digest(script.read_bytes()) != checkpoint["script_hash"]:
        maze_env.note(f"{script.name} has changed since {path} was written")

    known = {field.name for field in fields(module.Args)}
    settings = {name: value for name, value in checkpoint["args"].items() if name in known}
    greedy = args.greedy and settings.get("use_gumbel", False)
    if greedy:
        settings["use_gumbel"] = False
    moves = gymnasium.spaces.Discrete(len(maze_env.MOVES))
    policy = module.Policy(module.Args(**settings), maze.observe.space, moves)
    try:
        policy.load_state_dict(checkpoint["policy"])
    except RuntimeError as error:
        shape = maze.observe.space.shape
        raise UserError(f"{path} does not fit {script.name}'s Policy for inputs {shape}") from error
    policy.to("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    episodes = maze_env.play(maze, policy, maze.splits[args.split], args.eval_epsilon)

    changes = {
        "greedy": greedy,
        f"eval-epsilon {args.eval_epsilon:g}": args.eval_epsilon,
        f"{args.split} split": args.split != "test",
        f"trained on {Path(checkpoint['env_id']).name}": args.env_id,
        f"tasks of {Path(args.tasks or '').name}": args.tasks,
    }
    finished = path.name == "best.pt" and path.with_name("test.json").exists()
    step = checkpoint["args"]["total_timesteps"] if finished else checkpoint["step"]
    result = {key: checkpoint[key] for key in ("format", "algorithm", "preset", "seed", "script")}
    result |= {"env_id": args.env_id or checkpoint["env_id"], "args": checkpoint["args"]}
    result |= {"step": step, "history": [], "source": str(path), **maze.hashes()}
    result |= {**maze_env.score(episodes), "episodes": [episode.to_json() for episode in episodes]}
    if any(changes.values()):
        result["replay"] = ", ".join(change for change, made in changes.items() if made)
    return maze_env.add_outcomes(result)


# The tables


def mean_and_interval(values: Sequence[float | None], digits: int) -> str:
    """The mean over the seeds, and half the width of its 95% interval (Student's t)."""
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    text = f"{fmean(known):.{digits}f}"
    if len(known) > 1:
        low, high = DescrStatsW(known).tconfint_mean()
        text += f" ± {(high - low) / 2:.{digits}f}"
    return text if len(known) == len(values) else f"{text} ({len(known)} of {len(values)} seeds)"


def _label(group: Group) -> list[str]:
    return [group.maze, group.method, group.preset, " ".join(map(str, group.runs))]


def _test_asr(run: Result) -> dict[int, float]:
    tests = {entry["step"]: entry["asr"] for entry in run["history"] if entry["split"] == "test"}
    return tests | {run["step"]: run["asr"]}


def asr_table(groups: list[Group]) -> Table:
    """The paper's Table 2."""
    curves = [[_test_asr(run) for run in group.runs.values()] for group in groups]
    steps = sorted({step for seeds in curves for curve in seeds for step in curve})
    rows = [
        _label(group)
        + [mean_and_interval([curve.get(step) for curve in seeds], 3) for step in steps]
        for group, seeds in zip(groups, curves, strict=True)
    ]
    return Table(
        "ASR by training step", ["Maze", "Method", "Preset", "Seeds", *map(str, steps)], rows
    )


def _first_step(runs: list[Result]) -> str:
    curves = [[entry for entry in run["history"] if entry["split"] == "val"] for run in runs]
    if not all(curves):
        return "–"
    firsts = [next((e["step"] for e in curve if e["asr"] > 0.9), None) for curve in curves]
    if None in firsts:  # a mean of the seeds that got there would flatter
        return ", ".join(str(first or f">{runs[0]['step']}") for first in firsts)
    return mean_and_interval(firsts, 0)


def score_table(groups: list[Group]) -> Table:
    """The paper's Table 3, with the final ASR."""
    rows = []
    for group in groups:
        runs = list(group.runs.values())
        digits = {"asr": 3, "per": 3, "sgf": 2}
        scores = [
            mean_and_interval([run[name] for run in runs], places)
            for name, places in digits.items()
        ]
        rows.append([*_label(group), str(runs[0]["step"]), *scores, _first_step(runs)])
    header = ["Maze", "Method", "Preset", "Seeds", "Steps", "ASR", "PER", "SGF"]
    return Table("Final scores", [*header, "First step with validation ASR > 0.9"], rows)


def mcnemar_test(b: int, c: int) -> tuple[float, float, float]:
    """Chi-squared without continuity correction, its p, and the exact binomial p (Appendix J)."""
    if b + c == 0:
        return 0.0, 1.0, 1.0
    counts = [[0, b], [c, 0]]
    approximate = mcnemar(counts, exact=False, correction=False)
    return approximate.statistic, approximate.pvalue, mcnemar(counts, exact=True).pvalue


def _pairs(first: Group, second: Group) -> list[tuple[Result, Result]]:
    """Seed against seed, since pooled episodes are not independent."""
    a, b = list(first.runs.values()), list(second.runs.values())
    both = f"{first.method} and {second.method} on {first.maze}"
    if a[0]["task_hash"] != b[0]["task_hash"]:
        maze_env.note(f"{both} played different tasks, and are not paired")
        return []
    if len(a) == len(b) == 1:
        return [(a[0], b[0])]
    if lone := sorted(first.runs.keys() ^ second.runs.keys()):
        maze_env.note(f"{both} do not share seeds {lone}, which are not paired")
    return [(run, second.runs[seed]) for seed, run in first.runs.items() if seed in second.runs]


def paired_counts(first: Group, second: Group) -> Iterator[tuple[Result, Result, list[int]]]:
    """Each pair of runs, with the tasks solved by both, only the first, only the second, none."""
    for a, b in _pairs(first, second):
        outcomes = list(map(str.__add__, a["successes"], b["successes"]))
        yield a, b, [outcomes.count(outcome) for outcome in ("11", "10", "01", "00")]


def mcnemar_table(groups: list[Group], reference: str) -> Table:
    name = reference.lower()
    chosen = [group for group in groups if group.method.lower() == name]
    chosen = chosen or [group for group in groups if group.algorithm.lower() == name]
    presets = len({group.preset for group in groups}) > 1
    rows = []
    for place, first in enumerate(chosen):
        for second in groups:
            if second.maze != first.maze or second in chosen[: place + 1]:
                continue
            names = [f"{g.method}, {g.preset}" if presets else g.method for g in (first, second)]
            for a, b, counts in paired_counts(first, second):
                chi2, *ps = mcnemar_test(counts[1], counts[2])
                seeds = " / ".join(dict.fromkeys(str(run["seed"]) for run in (a, b)))
                numbers = [*map(str, counts), f"{chi2:.4f}", *(f"{p:.3g}" for p in ps)]
                rows.append([first.maze, *names, seeds, *numbers])
    header = ["Maze", "A", "B", "Seed", "Both", "Only A", "Only B", "Neither", "χ²", "p", "Exact p"]
    return Table(f"McNemar's test of {reference} against the others", header, rows)


def collect(args: Args) -> list[Result]:
    changed = args.greedy or args.eval_epsilon or args.env_id or args.tasks or args.split != "test"
    paths, results = list(maze_env.find_results(args.paths)), []
    for path in paths:
        if path.suffix not in (".json", ".jsonl"):
            results.append(replay(path, args, len(paths) == 1))
        elif not (args.replay or args.script or changed):
            results += maze_env.read_results(path)
        elif path.suffix == ".json":
            results.append(replay(path.with_name("best.pt"), args, len(paths) == 1))
        else:
            maze_env.note(f"{path} has no checkpoints to replay, and is left out")
    if not results:
        raise UserError(f"found no finished run in {', '.join(map(str, args.paths)) or 'no path'}")
    return results


def main(args: Args) -> None:
    maze_env.check_ranges(args)
    torch.set_num_threads(1)
    results = collect(args)
    groups = maze_env.group_results(results)
    names = {name for group in groups for name in (group.algorithm, group.method)}
    if args.reference and args.reference.lower() not in map(str.lower, names):
        raise UserError(f"--reference {args.reference} is none of {'; '.join(sorted(names))}")
    for table in (
        asr_table(groups),
        score_table(groups),
        mcnemar_table(groups, args.reference or "GPS"),
    ):
        if table.rows:
            print(table._replace(title=table.title + maze_env.caveat(results)).render(args.format))
    if args.export:
        print(f"Saved {maze_env.export_results(results, args.export)}", file=sys.stderr)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for χ², on Windows
    with maze_env.short_errors():
        main(tyro.cli(Args))
