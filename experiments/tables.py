"""The tables of the README and the results page: a row per maze, a column per method."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import tyro

from mazes import MAZES
from protoseq.harness.endings import short_errors
from protoseq.reports import pairs, statistics
from protoseq.reports.comparison import Comparison, compare
from protoseq.reports.groups import Group
from protoseq.reports.results import Result, curve, read_all
from protoseq.reports.scores import cell, mean
from protoseq.reports.tables import Style, Table

from ._pool import random_floor
from ._published import BY_STEP, PUBLISHED

_MAZE_SCORES = "asr", "per", "sgf"
# From DQN to GPS, one change at a time. Each part is the difference between two neighbours.
_LADDER = "DQN", "DQN-seq", "DQN-seq, ε 0.1", "GPS"
_PARTS = "Exploring by sequences", "Noise at test time", "Learning from sequences"


@dataclass
class Args:
    """Print the scores of runs side by side, with the paper's in brackets."""

    paths: tyro.conf.Positional[tuple[Path, ...]] = (Path("results/main.runs.jsonl"),)
    """exports, run folders, or folders above them"""
    format: Style = "markdown"
    """how the tables are printed"""


def tables(results: list[Result]) -> list[Table]:
    made = []
    for on_maze, make in (True, _maze_tables), (False, _return_tables):
        if some := [result for result in results if ("per" in result) == on_maze]:
            found = compare(some)
            for table in make(found):
                if table.rows and len(table.header) > 1:
                    made.append(table._replace(title=table.title + found.caveat))
    return made


# --- Beyond the mazes ---


def _return(value: float) -> str:
    return f"{value:.{statistics.decimals(value, 1)}f}"


def _return_and_length(group: Group) -> str:
    average = fmean(run["return"] for run in group.results)
    return f"{_return(average)} ({mean(group.results, 'moves_per_decision', 1)})"


def _each_return(group: Group) -> str:
    return ", ".join(_return(run["return"]) for run in group.results)


def _return_tables(found: Comparison) -> Iterator[Table]:
    yield found.by_maze("Mean test return (moves per decision)", _return_and_length, found.methods)
    yield found.by_maze(
        "Replays: test return (moves per decision)", _return_and_length, found.replays
    )
    yield found.by_maze("Test return of each seed", _each_return, found.methods)


# --- On the mazes ---


def _label(group: Group) -> str:
    return group.first.get("label", group.method)


def _beside_the_papers(form: Callable, name: str, group: Group) -> str:
    """Its final figure, which says nothing about a run on its image that is cut short."""
    theirs = PUBLISHED.get((name, _label(group), group.maze)) if group.preset != "image" else None
    return form(group.results, name) + (f" ({theirs:.2f})" if theirs else "")


def _all_scores(group: Group) -> str:
    return " / ".join(mean(group.results, name) for name in _MAZE_SCORES)


def _in_short(group: Group) -> str:
    return f"{mean(group.results, 'asr')} ({mean(group.results, 'sgf', 1)})"


def _speed(group: Group) -> str:
    curves = [curve(run, "asr") for run in group.results]
    return cell([{"asr": fmean(one.values()) if one else None} for one in curves], "asr")


def _novelty(group: Group) -> str:
    shares = [run.get("outside_pool") for run in group.results]
    return statistics.mean_and_interval(shares, 2, share=True)


def _wins(found: Comparison, group: Group) -> str:
    first = found.groups.get((group.maze, found.labels[0]))
    return pairs.wins(first, group) if first else "–"


def _maze_tables(found: Comparison) -> Iterator[Table]:
    methods, (reference, *others) = found.methods, found.labels
    means = found.pivot(partial(_beside_the_papers, mean, "asr"), methods)
    means["Random"] = [
        f"{random_floor(maze):.2f}" if maze in MAZES else "–" for maze in found.mazes
    ]
    yield Table.of("Test ASR", means.reset_index(names="Maze"))
    for name in _MAZE_SCORES:
        title = f"Test {name.upper()}, with 95% intervals"
        yield found.by_maze(title, partial(_beside_the_papers, cell, name), methods)
    yield found.by_maze("Mean validation ASR over the run", _speed, methods)
    yield found.by_maze("All scores: test ASR / PER / SGF", _all_scores, methods)
    yield found.by_maze("Replays: test ASR / PER / SGF", _all_scores, found.replays)
    title = f"Seeds that {reference} wins : loses (McNemar, exact p < 0.05)"
    yield found.by_maze(title, partial(_wins, found), others)
    decoded = [m for (_, m), group in found.groups.items() if "latent_size" in group.first["args"]]
    yield found.by_maze("Sequences outside the pool", _novelty, list(dict.fromkeys(decoded)))
    if len(found.mazes) == 1:
        yield _by_method(found)
    if set(_LADDER) <= set(found.labels):
        yield _lead(found)
    if {"GPS", "GPS+", "DQN"} <= set(methods):
        yield _headline(found)
    if all(run["preset"] == "image" for run in found.everything()):
        yield from _on_the_image(found)


def _by_method(found: Comparison) -> Table:
    """Many methods on one maze are easier to read as rows."""

    def each_seed(groups: list[Group]) -> str:
        return ", ".join(f"{run['asr']:.3f}" for run in groups[0].results)

    def score(name: str, digits: int, groups: list[Group]) -> str:
        return mean(groups[0].results, name, digits)

    columns: dict[str, Callable[[list[Group]], str]] = {"ASR of each seed": each_seed}
    columns |= {name.upper(): partial(score, name, 0) for name in _MAZE_SCORES}
    columns["Moves per decision"] = partial(score, "moves_per_decision", 1)
    return found.by_method(f"By method: test scores on {found.mazes[0]}", columns)


def _headline(found: Comparison) -> Table:
    ours = found.pivot(_in_short, ["GPS+", "GPS", "DQN"])
    ours["The paper's GPS"] = [
        f"{PUBLISHED['asr', 'GPS', maze]:.2f} ({PUBLISHED['sgf', 'GPS', maze]:.1f})"
        if maze in MAZES
        else "–"
        for maze in found.mazes
    ]
    return Table.of("In short: test ASR (SGF)", ours.reset_index(names="Maze"))


def _lead(found: Comparison) -> Table:
    """What each of `_PARTS` adds to the test ASR, over the seeds that all methods have."""

    def signed(values: pd.Series) -> str:
        low, high = statistics.bounds(np.array(values), "t")
        return f"{values.mean():+.3f}" + f" ± {(high - low) / 2:.3f}" * (len(values) > 1)

    runs = pd.DataFrame(
        {"Maze": maze, "method": method, "seed": run["seed"], "asr": run["asr"]}
        for (maze, method), group in found.groups.items()
        for run in group.results
    )
    asr = runs.pivot_table("asr", ["Maze", "seed"], "method", sort=False)[list(_LADDER)].dropna()
    parts = pd.DataFrame({part: asr[b] - asr[a] for part, (a, b) in zip(_PARTS, pairwise(_LADDER))})
    table = parts.groupby("Maze", sort=False).agg(signed)
    ends = asr.groupby("Maze", sort=False).mean().map("{:.3f}".format)
    table = pd.concat([ends["DQN"], table, ends["GPS"]], axis=1)
    return Table.of("From DQN's test ASR to GPS's", table.reset_index())


def _on_the_image(found: Comparison) -> Iterator[Table]:
    """The paper's Table 2. The controls have no namesake in it."""

    def column(method: str, step: int, papers: str = "") -> list[str]:
        cells = []
        for maze in found.mazes:
            by_step = [
                curve(r, "asr", "test") | {r["step"]: r["asr"]} for r in found.runs(maze, method)
            ]
            ours = [seed[step] for seed in by_step if step in seed]
            theirs = BY_STEP.get((papers, step, maze))
            text = f"{fmean(ours):.2f}" if ours else "–"
            cells.append(f"{text} ({theirs:.2f})" if ours and theirs is not None else text)
        return cells

    columns = {
        "Maze": found.mazes,
        "GPS, 100k": column("GPS", 100_000, "GPS"),
        "Greedy, 100k": column("GPS, greedy", 100_000, "GPS-D"),
        "DQN, 100k": column("DQN", 100_000),
        "DQN-seq, 100k": column("DQN-seq", 100_000),
        "GPS, 500k": column("GPS, continued", 500_000, "GPS"),
        "DQN, 500k": column("DQN", 500_000),
        "DQN-seq, 500k": column("DQN-seq", 500_000),
    }
    for step in 100_000, 500_000:
        theirs = [BY_STEP.get(("DQN", step, maze)) for maze in found.mazes]
        columns[f"The paper's DQN, {step // 1000}k"] = [f"{x:.2f}" if x else "–" for x in theirs]
    frame = pd.DataFrame({title: cells for title, cells in columns.items() if set(cells) != {"–"}})
    yield Table.of("On the paper's image: test ASR by moves, with the paper's in brackets", frame)
    short = frame.filter(regex="^(Maze|GPS|Greedy|DQN-seq)")
    yield Table.of("In short: test ASR on the paper's image", short)


def main(args: Args) -> None:
    for table in tables(read_all(args.paths)):
        print(table.render(args.format))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for ±, on Windows
    with short_errors():
        main(tyro.cli(Args))
