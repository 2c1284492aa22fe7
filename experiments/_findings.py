"""The tables that answer one experiment's question. Each is empty unless its runs are there."""

from itertools import pairwise

import numpy as np

from protoseq.reports import statistics
from protoseq.reports.comparison import Comparison
from protoseq.reports.results import Result
from protoseq.reports.scores import mean
from protoseq.reports.tables import Table

from ._published import PUBLISHED

MAZE_SCORES = "asr", "per", "sgf"
# From DQN to GPS, one change at a time. Each part is the difference between two neighbours.
_LADDER = ("DQN", "DQN-seq", "DQN-seq, ε 0.1", "GPS")
_PARTS = ("Exploring by sequences", "Noise at test time", "Learning from sequences")


def findings(found: Comparison) -> list[Table]:
    by_method = [_by_method(found, place) for place in found.mazes if len(found.mazes) <= 2]
    return [_headline(found), _lead(found), _slip(found), *by_method]


def _headline(found: Comparison) -> Table:
    methods, rows = ["GPS+", "GPS", "DQN-seq", "DQN"], []
    for maze in found.mazes:
        runs = [found.runs(maze, method) for method in methods]
        if all(runs) and ("asr", "GPS", maze) in PUBLISHED:
            ours = [f"{mean(seeds, 'asr')} ({mean(seeds, 'sgf')})" for seeds in runs]
            asr, sgf = (PUBLISHED[score, "GPS", maze] for score in ("asr", "sgf"))
            rows.append([maze, *ours, f"{asr:.2f} ({sgf:.2f})"])
    return Table("In short: test ASR (SGF)", ["Maze", *methods, "The paper's GPS"], rows)


def _lead_parts(found: Comparison) -> dict[str, list[list[float]]]:
    """By maze, what each of `_PARTS` adds to the test ASR, for each seed that all methods have."""
    parts = {}
    for maze in found.mazes:
        rungs = [
            {run["seed"]: run["asr"] for run in found.runs(maze, each) if "asr" in run}
            for each in _LADDER
        ]
        if seeds := sorted(set(rungs[0]).intersection(*rungs)):
            parts[maze] = [[b[seed] - a[seed] for seed in seeds] for a, b in pairwise(rungs)]
    return parts


def _lead(found: Comparison) -> Table:
    def signed(values: list[float]) -> str:
        low, high = statistics.bounds(np.array(values), "t")
        return f"{np.mean(values):+.3f}" + f" ± {(high - low) / 2:.3f}" * (len(values) > 1)

    rows = [
        [maze, mean(found.runs(maze, "DQN"), "asr"), *map(signed, parts)]
        + [mean(found.runs(maze, "GPS"), "asr")]
        for maze, parts in _lead_parts(found).items()
    ]
    return Table("From DQN's test ASR to GPS's", ["Maze", "DQN", *_PARTS, "GPS"], rows)


def _by_slip(found: Comparison) -> dict[tuple[str, str], dict[float, list[Result]]]:
    """The runs of the experiment `slip`, by maze and method, and then by --slip."""
    runs: dict[tuple[str, str], dict[float, list[Result]]] = {}
    for maze in found.mazes:
        for label in found.methods:
            method, marked, _ = label.partition(", slip ")
            if marked and (seeds := found.runs(maze, label)):
                runs.setdefault((maze, method), {})[seeds[0]["args"]["slip"]] = seeds
    return runs


def _slip(found: Comparison) -> Table:
    def scores(runs: list[Result]) -> str:
        return f"{mean(runs, 'asr')} / {mean(runs, 'sgf')} / {mean(runs, 'moves_per_decision', 1)}"

    runs = _by_slip(found)
    slips = sorted(set().union(*runs.values()))
    rows = [[*key, *(scores(each.get(slip, [])) for slip in slips)] for key, each in runs.items()]
    header = ["Maze", "Method", *(f"Slip {slip:g}" for slip in slips)]
    return Table("By slip: test ASR / SGF / moves per decision", header, rows)


def _by_method(found: Comparison, place: str) -> Table:
    """Many methods on one maze or environment are easier to read as rows."""
    runs = {each: found.runs(place, each) for each in found.methods + found.replays}
    runs = {each: seeds for each, seeds in runs.items() if seeds and "asr" in seeds[0]}
    scores = [score for score in MAZE_SCORES if any(score in seeds[0] for seeds in runs.values())]
    rows = [
        [method, ", ".join(f"{run['asr']:.3f}" for run in seeds)]
        + [*(mean(seeds, score) for score in scores), mean(seeds, "moves_per_decision", 1)]
        for method, seeds in runs.items()
    ]
    header = ["Method", "ASR of each seed", *map(str.upper, scores), "Moves per decision"]
    return Table(f"By method: test scores on {place}", header, rows)
