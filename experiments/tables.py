"""The tables of the README and the results page: a row per maze, a column per method."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import tyro

import maze_env
from maze_env import Result, Table
from maze_env import _reports as reports

from ._comparison import compare, read
from ._findings import DIGITS, findings, mean
from ._pool import outside_pool, random_floor
from ._published import PUBLISHED

_interval = reports.statistics.mean_and_interval


@dataclass
class Args:
    """Print the scores of runs side by side, with the paper's in brackets."""

    paths: tyro.conf.Positional[tuple[Path, ...]] = (Path("results/main.runs.jsonl"),)
    """exports, run folders, or folders above them"""
    format: maze_env.Style = "markdown"
    """how the tables are printed"""


def tables(results: list[Result]) -> list[Table]:
    on_mazes = [result for result in results if "per" in result]
    elsewhere = [result for result in results if "per" not in result]
    return (_maze_tables(on_mazes) if on_mazes else []) + (
        _return_tables(elsewhere) if elsewhere else []
    )


def _return_tables(results: list[Result]) -> list[Table]:
    found = compare(results)
    methods = found.methods + found.controls

    def table(title: str, cell: Callable[[list[Result]], str]) -> Table:
        rows = [
            [env, *(cell(runs) if (runs := found.runs(env, m)) else "–" for m in methods)]
            for env in found.mazes
        ]
        return Table(title, ["Environment", *methods], rows)

    def number(value: float) -> str:
        return f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}"

    def returns(runs: list[Result]) -> str:
        decisions = fmean(run["moves_per_decision"] for run in runs)
        return f"{number(fmean(run['return'] for run in runs))} ({decisions:.1f})"

    def successes(runs: list[Result]) -> str:
        return reports.scores.cell([run.get("asr") for run in runs], "asr")

    return [
        table("Mean test return (moves per decision)", returns),
        table(
            "Test return of each seed", lambda runs: ", ".join(number(r["return"]) for r in runs)
        ),
        *[table("Test ASR, with 95% intervals", successes)] * any("asr" in r for r in results),
        *findings(found),
    ]


def _maze_tables(results: list[Result]) -> list[Table]:
    found = compare(results)

    def table(title: str, methods: list[str], cell: Callable[[str, str], str]) -> Table:
        rows = [
            [maze, *(cell(maze, each) if found.runs(maze, each) else "–" for each in methods)]
            for maze in found.mazes
        ]
        return Table(title + maze_env.caveat(results), ["Maze", *methods], rows)

    def published(name: str, maze: str, method: str) -> str:
        value = PUBLISHED.get((name, method, maze))
        return f" ({value:.2f})" if value else ""

    def headline(maze: str, method: str) -> str:
        return mean(found.runs(maze, method), "asr") + published("asr", maze, method)

    def score(name: str, maze: str, method: str) -> str:
        values = [run[name] for run in found.runs(maze, method)]
        return reports.scores.cell(values, name) + published(name, maze, method)

    def all_scores(maze: str, method: str) -> str:
        return " / ".join(mean(found.runs(maze, method), name) for name in DIGITS)

    def speed(maze: str, method: str) -> str:
        curves = [reports.curve(run, "asr") for run in found.runs(maze, method)]
        return reports.scores.cell([fmean(c.values()) if c else None for c in curves], "asr")

    def novelty(maze: str, method: str) -> str:
        return _interval(list(map(outside_pool, found.runs(maze, method))), 2, share=True)

    def wins(maze: str, method: str) -> str:
        first, second = found.groups.get((maze, reference)), found.groups[maze, method]
        counts = (
            [counts for *_, counts in reports.pairs.paired_counts(first, second)] if first else []
        )
        leads = [b > c for _, b, c, _ in counts if reports.statistics.mcnemar_test(b, c)[2] < 0.05]
        return f"{sum(leads)} : {len(leads) - sum(leads)}" if counts else "–"

    reference, *others = everything = found.methods + found.controls
    decoded = {m for (maze, m) in found.groups if "decoder_path" in found.runs(maze, m)[0]["args"]}
    overview = table("Test ASR", found.methods, headline)
    overview.header.append("Random")
    for maze, row in zip(found.mazes, overview.rows):
        row.append(f"{random_floor(maze):.2f}" if maze in maze_env.MAZES else "–")
    made = [
        overview,
        *(
            table(f"Test {name.upper()}, with 95% intervals", found.methods, partial(score, name))
            for name in DIGITS
        ),
        table("Mean validation ASR over the run", found.methods, speed),
        table("All scores: test ASR / PER / SGF", found.methods, all_scores),
        table("Controls: test ASR / PER / SGF", found.controls, all_scores),
        table(f"Seeds that {reference} wins : loses (McNemar, exact p < 0.05)", others, wins),
        table("Sequences outside the pool", [m for m in everything if m in decoded], novelty),
    ]
    return [each for each in made if len(each.header) > 1] + findings(found)


def main(args: Args) -> None:
    for table in tables(read(args.paths)):
        print(table.render(args.format))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for ±, on Windows
    with maze_env.short_errors():
        main(tyro.cli(Args))
