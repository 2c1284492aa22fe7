"""The tables of the README and the results page: a row per maze, a column per method."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import tyro

from mazes import MAZES
from protoseq.harness.process import short_errors
from protoseq.reports import pairs, scores, statistics
from protoseq.reports.comparison import Comparison, compare
from protoseq.reports.results import Result, curve, read_all
from protoseq.reports.scores import cell, mean
from protoseq.reports.tables import Style, Table

from ._findings import MAZE_SCORES, findings
from ._pool import random_floor
from ._published import PUBLISHED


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
            for table in make(found) + findings(found):
                if table.rows and len(table.header) > 1:
                    made.append(table._replace(title=table.title + found.caveat))
    return made


def _return_tables(found: Comparison) -> list[Table]:
    def number(value: float) -> str:
        return f"{value:.{statistics.decimals(value, 1)}f}"

    def returns(*key: str) -> str:
        average = fmean(run["return"] for run in found.runs(*key))
        return f"{number(average)} ({mean(found.runs(*key), 'moves_per_decision', 1)})"

    def each_seed(*key: str) -> str:
        return ", ".join(number(run["return"]) for run in found.runs(*key))

    cells = {
        "Mean test return (moves per decision)": returns,
        "Test return of each seed": each_seed,
    }
    if scores.known(found.everything(), "asr"):
        cells["Test ASR, with 95% intervals"] = lambda *key: cell(found.runs(*key), "asr")
    return [found.table(title, found.methods + found.replays, cells[title]) for title in cells]


def _maze_tables(found: Comparison) -> list[Table]:
    def score(form: Callable, name: str, maze: str, method: str) -> str:
        value = PUBLISHED.get((name, method, maze))
        return form(found.runs(maze, method), name) + (f" ({value:.2f})" if value else "")

    def all_scores(*key: str) -> str:
        return " / ".join(mean(found.runs(*key), name) for name in MAZE_SCORES)

    def speed(*key: str) -> str:
        curves = [curve(run, "asr") for run in found.runs(*key)]
        return cell([{"asr": fmean(c.values()) if c else None} for c in curves], "asr")

    def novelty(*key: str) -> str:
        shares = [run.get("outside_pool") for run in found.runs(*key)]
        return statistics.mean_and_interval(shares, 2, share=True)

    def wins(maze: str, method: str) -> str:
        first = found.groups.get((maze, reference))
        return pairs.wins(first, found.groups[maze, method]) if first else "–"

    table, methods = found.table, found.methods
    reference, *others = everything = methods + found.replays
    decoded = {m for (_, m), group in found.groups.items() if "latent_size" in group.first["args"]}
    overview = table("Test ASR", methods, partial(score, mean, "asr"))
    overview.header.append("Random")
    for maze, row in zip(found.mazes, overview.rows):
        row.append(f"{random_floor(maze):.2f}" if maze in MAZES else "–")
    return [
        overview,
        *(
            table(f"Test {name.upper()}, with 95% intervals", methods, partial(score, cell, name))
            for name in MAZE_SCORES
        ),
        table("Mean validation ASR over the run", methods, speed),
        table("All scores: test ASR / PER / SGF", methods, all_scores),
        table("Replays: test ASR / PER / SGF", found.replays, all_scores),
        table(f"Seeds that {reference} wins : loses (McNemar, exact p < 0.05)", others, wins),
        table("Sequences outside the pool", [m for m in everything if m in decoded], novelty),
    ]


def main(args: Args) -> None:
    for table in tables(read_all(args.paths)):
        print(table.render(args.format))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for ±, on Windows
    with short_errors():
        main(tyro.cli(Args))
