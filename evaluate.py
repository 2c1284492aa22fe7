"""Runs in; tables, videos and loaded agents out.

python evaluate.py runs/                   # ASR, PER, SGF or returns, and the tests between methods
python evaluate.py RUN --video out.gif
agent = evaluate.load(RUN)
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
import tyro

import maze_env  # noqa: F401  # it registers the mazes
from mazes.errors import UserError, note, notes_once
from protoseq.harness import files, loading, replaying
from protoseq.harness.agents import Agent
from protoseq.harness.endings import short_errors
from protoseq.harness.ranges import Count, NonNegative, Share, check_ranges
from protoseq.reports import pairs, results, scores, statistics
from protoseq.reports.groups import Group, choose_methods, group_results, matching, unknown_method
from protoseq.reports.results import Result
from protoseq.reports.summary import summary_tables
from protoseq.reports.tables import Style, Table

_OF_THE_RUN = ["format", "algorithm", "preset", "seed", "script", "script_hash", "args", "defaults"]
_OF_THE_RUN += ["start", "start_hash", "env_hash", "exact_kwargs"]


@dataclass
class Args:
    """Print the comparison tables of runs. The flags from --replay on play best.pt again."""

    paths: tyro.conf.Positional[tuple[Path, ...]]
    """run folders, folders above them, test.json files, exports, checkpoints, or `shipped`"""
    format: Style = "markdown"
    """how the tables are printed"""
    reference: str | None = None
    """the method to test against the others; if None, it is GPS, else GPS+, else the first"""
    export: Path | None = None
    """also save a row per run as NAME.csv; or else as NAME.runs.jsonl, which this script reads"""
    replay: bool = False
    """play the checkpoints instead of reading test.json"""
    split: Literal["train", "val", "test"] = "test"
    """the episodes to score; `val` shows the stored scores, unless a flag asks for a replay"""
    greedy: bool = False
    """decode GPS by argmax instead of sampling"""
    eval_epsilon: Share = 0.0
    """the probability that a decision is replaced by one random move"""
    env_id: str | None = None
    """play on this environment, maze or map file instead of the checkpoint's own"""
    tasks: str | None = None
    """take the tasks from this Moving AI .scen file"""
    script: Path | None = None
    """the script that defines the Policy, if it does not lie beside this file"""
    cuda: bool = True
    """play on CUDA if the run was trained on it, and there is a device"""
    video: Path | None = None
    """film one run as this GIF, instead of printing tables"""
    start: tuple[int, int] | None = None
    """the row and column at which the video starts; if None, the map's mark, or test tasks"""
    goal: tuple[int, int] | None = None
    """the row and column of the video's goal"""
    methods: tuple[str, ...] = ()
    """the methods to show, in order; "GPS (tau=0.01)=Ours" renames one"""
    columns: bool = False
    """a table for each score, with the methods as columns and the best in bold"""
    interval: statistics.Interval = "t"
    """around a mean over seeds: 95% by Student's t, the standard error, or 95% by bootstrap"""
    merge_versions: bool = False
    """average runs of a script even if it or its environment was edited between them"""
    first_moves: Count | None = None
    """execute only this many moves of each plan, and then decide again"""
    info_keywords: tuple[str, ...] = ()
    """score these numbers of each episode's last `info`, instead of the run's own"""
    full: bool = False
    """the scores by training step, and a test for each seed, as in the other formats"""
    price: tuple[NonNegative, ...] | None = None
    """play GPS+ at each of these prices of a decision, instead of its own"""
    allow_edits: bool = False
    """play a checkpoint even if its script's Policy or its environment has been edited since"""


# Checkpoints


def _checkpoint(path: str | Path) -> Path:
    path = Path(path)
    if path == Path("shipped") and not path.exists():
        return loading.SHIPPED_AGENT
    if path.name == "test.json" or path.is_dir():
        path = (path if path.is_dir() else path.parent) / "best.pt"
        if not path.exists():
            raise UserError(f"{path.parent} is no run's folder, or that run has no best.pt yet")
    return path


def _agent(path: Path, args: Args, price: float | None, **more: Any) -> Agent:
    flags = "allow_edits", "env_id", "tasks", "cuda", "first_moves", "info_keywords"
    keywords = {name: getattr(args, name) for name in flags}
    return loading.load_agent(path, args.script, price=price, **keywords, **more)


def load(
    run_or_checkpoint: str | Path,
    script: str | Path | ModuleType | None = None,
    env_id: str | None = None,
    cuda: bool = True,
    env_kwargs: dict | None = None,
    first_moves: int | None = None,
    price: float | None = None,
    allow_edits: bool = False,
) -> Agent:
    """The kept policy of a run, with `plan`, `predict`, `make_env` and `export`.

    The keywords are those of the flags.
    """
    args = Args((), env_id=env_id, cuda=cuda, first_moves=first_moves, allow_edits=allow_edits)
    args.script = Path(script) if isinstance(script, str) else script  # type: ignore[assignment]
    args.price = None if price is None else (price,)
    check_ranges(args)
    agent = _agent(_checkpoint(run_or_checkpoint), args, price, env_kwargs=env_kwargs)
    if args.price and not loading.has_a_dial(agent.checkpoint):
        raise UserError(f"{agent.checkpoint['algorithm']} has no price to turn after training")
    return agent


def score(
    function: Callable[[Any], Any], name: str, like: Agent, out: str | Path, seed: int = 1
) -> Result:
    """Play a function from an observation to an action on the test episodes of a loaded agent.

    The result goes into the folder `out`, where the tables find it as the method `name`. If another
    function, seed or environment is there, it goes into a folder below.
    """
    if any(Path(out).glob("*.pt")):
        raise UserError(f"{out} holds a trained run; give the function a folder of its own")
    result = replaying.score_function(like, function)
    result |= {"algorithm": name, "preset": "none", "seed": seed, "step": 0, "history": []}
    return files.save_result(results.folder_for(result, Path(out)), result)


def _finished_result(checkpoint: dict[str, Any], path: Path) -> Result | None:
    """The test.json beside a checkpoint, if it is that checkpoint's."""
    with suppress(OSError, UserError):
        [finished] = files.load_results(path.with_name("test.json"))
        if path.name == "best.pt" and finished["best_step"] == checkpoint["step"]:
            return finished
    return None


def _differences(stored: Result, replayed: Result) -> str:
    return "; ".join(
        f"{name} {replayed[name]:.5g}, not {stored[name]:.5g}"
        for name in ("return", "asr")
        if name in stored.keys() & replayed.keys()
        and not math.isclose(stored[name], replayed[name], rel_tol=1e-4)
    )


def replay(path: Path, args: Args, only_one: bool = True, price: float | None = None) -> Result:
    agent = _agent(path, args, price, only_one=only_one)
    checkpoint = agent.checkpoint
    greedy = args.greedy and checkpoint["args"].get("use_gumbel", False)
    moved = args.env_id and ("walls" in checkpoint or args.env_id != checkpoint["env_id"])
    changes = {
        "greedy": greedy,
        f"eval-epsilon {args.eval_epsilon:g}": args.eval_epsilon,
        f"first {args.first_moves} moves": args.first_moves,
        f"at price {price or 0:g}": price is not None and loading.has_a_dial(checkpoint),
        f"trained on {Path(checkpoint['env_id']).name}": moved,
        f"tasks of {Path(args.tasks or '').name}": args.tasks,
        "edited code": checkpoint["edited"],
    }
    finished = _finished_result(checkpoint, path)
    result = {key: checkpoint[key] for key in _OF_THE_RUN if key in checkpoint}
    result["step"] = (finished or checkpoint)["step"]
    result |= {"env_id": args.env_id or checkpoint["env_id"], "history": [], "source": str(path)}
    result |= replaying.score_agent(agent, args.split, greedy, args.eval_epsilon)
    if args.split != "test":
        result["split"] = args.split
    if any(changes.values()):
        result["replay"] = ", ".join(change for change, made in changes.items() if made)
    elif finished and args.split == "test" and (differences := _differences(finished, result)):
        note(f"the replay of {path} differs from its test.json: {differences}")
    if moved:
        result.pop("env_hash", None)
    if moved or args.tasks:
        result["trained_on"] = checkpoint.get("maze_hash", checkpoint["env_id"])
    return results.add_outcomes(result)


def _replays(path: Path, args: Args, only_one: bool) -> Iterator[Result]:
    """One for each price, if the agent has one to turn."""
    for price in args.price or [None]:
        result = replay(path, args, only_one, price)
        yield result
        if not loading.has_a_dial(result):
            break


def _film(args: Args, out: Path) -> None:
    if len(args.paths) != 1 or out.suffix.lower() != ".gif" or len(args.price or ()) > 1:
        raise UserError("--video takes the name of a .gif file, and films one run at one price")
    agent = _agent(_checkpoint(args.paths[0]), args, args.price[0] if args.price else None)
    task = (args.start, args.goal) if args.start else None
    replaying.film(agent, out, task, args.split, args.greedy, args.eval_epsilon)
    print(f"Wrote {out}")


def _each_result(args: Args) -> Iterator[Result]:
    changes = args.greedy, args.eval_epsilon, args.env_id, args.tasks, args.first_moves, args.price
    is_tested_in_other_code = args.script and args.split == "test"
    plays = any([*changes, args.replay, args.info_keywords, is_tested_in_other_code])
    plays |= args.split == "train"
    given = [path if path.exists() else _checkpoint(path) for path in args.paths]
    paths, found = list(results.find_results(given)), False
    for path in paths:
        stored = path.suffix in (".json", ".jsonl")
        if stored and not plays:
            yield from results.read_results(path, args.split)
        elif stored and (path.suffix == ".jsonl" or not path.with_name("best.pt").exists()):
            note(f"{path} has no checkpoints to replay, and is left out")
            continue
        else:
            checkpoint = path.with_name("best.pt") if path.suffix == ".json" else path
            yield from _replays(checkpoint, args, only_one=len(paths) == 1)
        found = True
    if not found:
        raise UserError(f"found no finished run in {', '.join(map(str, args.paths)) or 'no path'}")


def collect(args: Args) -> list[Result]:
    return list(_each_result(args))


# The tables


def _tables(groups: list[Group], args: Args) -> Iterator[Table]:
    if args.reference and not matching(groups, args.reference):
        raise unknown_method("--reference", args.reference, groups)
    usual = [name for name in ("GPS", "GPS+") if any(g.algorithm == name for g in groups)]
    reference = args.reference or [*usual, groups[0].method][0]
    if args.columns:
        yield from scores.column_tables(groups, args.interval)
    elif args.full or args.format != "markdown":
        yield from scores.step_tables(groups, args.interval)
        yield from scores.final_tables(groups, args.interval)
    else:
        yield from summary_tables(groups, reference, args.interval, renamed=bool(args.methods))
        return
    yield from pairs.pair_tables(groups, reference)
    yield from scores.overall_tables(groups)


@notes_once()
def main(args: Args) -> None:
    check_ranges(args)
    torch.set_num_threads(1)
    if (args.start or args.goal) and not (args.start and args.goal and args.video):
        raise UserError("--start and --goal go together, and with --video")
    if args.video:
        return _film(args, args.video)
    runs = [results.without_episodes(result) for result in _each_result(args)]
    if not runs:
        raise UserError("these results hold no validation scores")
    groups = group_results(runs, args.merge_versions)
    groups = choose_methods(groups, args.methods)
    caveat = results.caveat(runs)
    for table in _tables(groups, args):
        if table.rows:
            print(table._replace(title=table.title + caveat).render(args.format))
    if args.export and args.export.suffix.lower() == ".csv":
        print(f"Saved {scores.export_csv(groups, args.export)}", file=sys.stderr)
    elif args.export:
        print(f"Saved {results.export_results(runs, args.export)}", file=sys.stderr)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for χ², on Windows
    with short_errors():
        main(tyro.cli(Args))
