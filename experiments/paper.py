"""The paper's experiments and ours, as named sweeps: train what is missing, then print the tables.

They share one folder, so a run that several of them need is made once.
"""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
import tyro

from mazes import MAZES, UserError
from protoseq import evaluate  # type: ignore[attr-defined]
from protoseq.harness.endings import short_errors
from protoseq.harness.ranges import Natural
from protoseq.reports.results import Result, export_results, read_results, without_episodes

from . import sweep
from ._catalogue import EXPERIMENTS, FLAGS_BY_ENVIRONMENT, OF_THE_PAPER, Method
from ._pool import outside_pool
from .tables import tables

_Name = tyro.extras.literal_type_from_choices(EXPERIMENTS)
_Runs = list[tuple[Method, sweep.Args]]


@dataclass(kw_only=True)
class Args(sweep.Args):
    """Run one of the paper's experiments, or what is left of it, and print its tables."""

    name: tyro.conf.Positional[_Name]  # type: ignore[valid-type]
    """the experiment"""
    preset: Literal["fast", "paper"] = "fast"
    """the scripts' preset; `paper` takes hours for each run"""
    export: Path | None = None
    """also save the results, in short, as NAME.runs.jsonl"""
    scripts: tyro.conf.Suppress[tuple[str, ...]] = ()
    env_ids: tuple[str, ...] = ()
    """mazes or map files, or `all` for the paper's nine; if empty, the experiment's"""
    seeds: tuple[Natural, ...] = ()
    """if empty, the experiment's"""
    out: Path = Path("runs/paper")
    """the folder for the runs"""


def _runs(args: Args) -> Iterator[tuple[Method, sweep.Args]]:
    """The experiment as a sweep for each method and environment."""
    methods = EXPERIMENTS[args.name]
    if args.preset == "paper" and args.name not in OF_THE_PAPER:
        raise UserError(f"the experiment {args.name} has no preset `paper`")
    asked = [name for given in args.env_ids for name in (MAZES if given == "all" else [given])]
    for method in methods:
        if args.preset == "paper" and method.label == "GPS+":  # it has presets of its own
            continue
        namesakes = [other for other in methods if other.label == method.label]
        known = {name for other in methods for name in other.env_ids}
        own = [name for name in asked if name in method.env_ids]
        own += [name for name in asked if name not in known and method is namesakes[0]]
        for env_id in own if asked else method.env_ids:
            name, *flags = method.script.split()
            words = [name, *FLAGS_BY_ENVIRONMENT.get(env_id, "").split(), *flags]
            words += ["--preset paper"] * (args.preset == "paper")
            chosen = {"env_ids": (env_id,), "seeds": args.seeds or method.seeds}
            yield method, replace(args, scripts=(" ".join(words),), **chosen)  # type: ignore[arg-type]


def _train(runs: _Runs, args: Args) -> None:
    """A longer run goes on from a copy of its shorter one, whose own checkpoint is replayed."""
    longer = [(method, one) for method, one in runs if method.continues]
    shorter = {(method.label, one.env_ids): one for method, one in runs if not method.continues}
    for method, one in longer:
        shorter[method.continues, one.env_ids].keep_resume = True
    sweep.run_all(list(shorter.values()), args)
    for method, one in [] if args.dry_run else longer:
        starts = sweep.folders(replace(shorter[method.continues, one.env_ids], seeds=one.seeds))
        for start, folder in zip(starts, sweep.folders(one), strict=True):
            if not folder.exists() and (start / "resume.pt").exists():
                shutil.copytree(start, folder)
    if longer:
        sweep.run_all([one for _, one in longer], args)


def _results(method: Method, folder: Path) -> list[Result]:
    """A run's result, and its replays."""
    results = [read_results(folder / "test.json")[0] | {"label": method.label}]
    for name, flags in method.replays.items():
        [replayed] = evaluate.collect(evaluate.Args((folder,), **flags))
        results.append(replayed | {"label": f"{method.label}, {name}"})
    return [without_episodes(run | {"outside_pool": outside_pool(run)}) for run in results]


def main(args: Args) -> None:
    runs = list(_runs(args))
    _train(runs, args)
    if args.dry_run:
        return

    torch.set_num_threads(1)
    folders = [(method, folder) for method, one in runs for folder in sweep.folders(one)]
    results = [result for method, folder in folders for result in _results(method, folder)]
    for table in tables(results):
        print(table.render())
    if args.export:
        print(f"Saved {export_results(results, args.export)}", file=sys.stderr)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for ±, on Windows
    with short_errors():
        main(tyro.cli(Args))
