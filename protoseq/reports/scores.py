"""The tables of scores: a row for each group, or a column for each method."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from mazes import note
from protoseq.harness.files import replacing
from protoseq.harness.scoring import INFO

from .comparison import Cell, Comparison, names_of, short_names
from .groups import Group
from .results import Result, curve
from .statistics import INTERVALS, Interval, decimals, interquartile_mean, mean_and_interval
from .tables import Bold, Table, as_csv


class Score(NamedTuple):
    title: str
    digits: int
    best: int  # 1 if more is better, -1 if less is
    share: bool = False


_SCORES = {
    "asr": Score("ASR", 3, 1, share=True),
    "per": Score("PER", 3, 1, share=True),
    "sgf": Score("SGF", 2, -1),
    "return": Score("Return", 2, 1),
    "moves_per_decision": Score("Moves per decision", 2, 1),
}


def score(name: str) -> Score:
    """Of a user's own, we do not know which way is better."""
    return _SCORES.get(name) or Score(name.removeprefix(INFO), 2, 0)


def scores_of(groups: list[Group]) -> list[str]:
    """Those that any of these runs has. The main one comes first."""
    found = {name: None for group in groups for run in group.runs.values() for name in run}
    usual = ["asr", "per", "sgf"] if "per" in groups[0].first else ["return"]
    names = [
        *usual,
        "moves_per_decision",
        "asr",
        *(name for name in found if name.startswith(INFO)),
    ]
    return [name for name in dict.fromkeys(names) if name in found]


def kinds(groups: list[Group]) -> Iterator[tuple[list[Group], list[str]]]:
    """The groups on mazes, then the others: each with the names of their scores."""
    for on_maze in True, False:
        if some := [group for group in groups if ("per" in group.first) == on_maze]:
            yield some, scores_of(some)


def known(runs: list[Result], name: str) -> list[float]:
    return [run[name] for run in runs if run.get(name) is not None]


def mean(runs: list[Result], name: str, digits: int = 0) -> str:
    if not (values := known(runs, name)):
        return "–"
    usual = score(name).digits if score(name).share else decimals(fmean(values), score(name).digits)
    return f"{fmean(values):.{digits or usual}f}"


def cell(runs: list[Result], name: str, interval: Interval = "t") -> str:
    values = [run.get(name) for run in runs]
    return mean_and_interval(values, score(name).digits, interval, score(name).share)


def moves_of(run: Result) -> int:
    """The run's length; or its true count, if its last episode took it over a tenth further."""
    return run["moves_made"] if run.get("moves_made", 0) > 1.1 * run["step"] else run["step"]


def _method(interval: Interval) -> str:
    return f"mean over the seeds, with its {INTERVALS[interval]}"


def score_cell(name: str, interval: Interval, group: Group) -> str:
    return cell(group.results, name, interval)


def _by_step(run: Result, name: str) -> dict[int, float]:
    return curve(run, name, "test") | {run["step"]: run[name]}


def _at_step(name: str, interval: Interval, step: int, group: Group) -> str:
    return cell([{name: _by_step(run, name).get(step)} for run in group.results], name, interval)


def step_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """The paper's Table 2."""
    for some, (name, *_) in kinds(groups):
        found = Comparison(some, names_of(some))
        steps = sorted({step for run in found.everything() for step in _by_step(run, name)})
        if len(steps) > 20:  # runs of many lengths; their final scores have a table of their own
            note(f"the table by training step shows 20 of its {len(steps)} steps")
            steps = [steps[k * (len(steps) - 1) // 19] for k in range(20)]
        title = f"{score(name).title} by training step: {_method(interval)}"
        yield found.by_group(title, {str(k): partial(_at_step, name, interval, k) for k in steps})


def _first_step(interval: Interval, group: Group) -> str:
    curves = [curve(run, "asr") for run in group.results]
    if not all(curves):
        return "–"
    firsts = [next((step for step, asr in one.items() if asr > 0.9), None) for one in curves]
    if None in firsts:  # a mean of the seeds that got there would flatter
        return ", ".join(str(first or f">{group.first['step']}") for first in firsts)
    return mean_and_interval(firsts, 0, interval)


def span(numbers: list[int]) -> str:
    low, high = min(numbers), max(numbers)
    if low == high:
        return f"{low}"
    in_thousands = low % 1000 == high % 1000 == 0
    return f"{low // 1000}k–{high // 1000}k" if in_thousands else f"{low}–{high}"


def final_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """The paper's Table 3, with the final ASR."""
    for some, names in kinds(groups):
        columns: dict[str, Cell] = {"Steps": lambda group: span(list(map(moves_of, group.results)))}
        columns |= {score(name).title: partial(score_cell, name, interval) for name in names}
        if "per" in names:
            columns["First step with validation ASR > 0.9"] = partial(_first_step, interval)
        title = f"Final {'scores' if 'per' in names else 'returns'}: {_method(interval)}"
        yield Comparison(some, names_of(some)).by_group(title, columns)


def _rank(group: Group, name: str) -> float | None:
    """Its mean as it is printed, so that the greatest is best; None, if that cannot be said."""
    runs = group.results
    too_few = name in ("per", "sgf") and fmean(known(runs, "asr")) < 0.5  # they count solved tasks
    if too_few or not known(runs, name) or not score(name).best:
        return None
    return score(name).best * float(mean(runs, name))


def _ranked_cells(found: Comparison, name: str, interval: Interval) -> Cell:
    """A cell is bold if all methods on its maze had the same test, and none a better mean."""
    best = {}
    for maze, groups in found.frame.groupby("maze", sort=False).group:
        if len({run["task_hash"] for run in found.on(str(maze))}) > 1:
            note(f"the methods on {maze} played different tasks, and are not ranked")
            continue
        ranks = [rank for group in groups if (rank := _rank(group, name)) is not None]
        best[maze] = max(ranks, default=math.nan)

    def ranked(group: Group) -> str:
        text = score_cell(name, interval, group)
        return Bold(text) if _rank(group, name) == best.get(group.maze, math.nan) else text

    return ranked


def column_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """A table for each score, with a column for each method and the best of each row in bold."""
    for some, names in kinds(groups):
        found = Comparison(some, names_of(some))
        presets = ", ".join(dict.fromkeys(group.preset for group in some))
        for name in names:
            title = f"{score(name).title} under preset {presets}: {_method(interval)}"
            cells = _ranked_cells(found, name, interval)
            yield found.by_maze(f"{title}; the best in bold", cells, found.labels)


def overall_tables(groups: list[Group]) -> Iterator[Table]:
    """The interquartile mean across mazes or environments, of the methods that ran on all."""
    for some, names in kinds(groups):
        found = Comparison(some, names_of(some))
        if len(found.mazes) < 2:
            continue
        counts = found.frame.method.value_counts(sort=False)
        if left := list(counts.index[counts < len(found.mazes)]):
            listed = "; ".join(left[:5]) + "; ..." * (len(left) > 5)
            note(f"the interquartile mean leaves out what did not run everywhere: {listed}")
        title = f"Interquartile mean across {len(found.mazes)} {found.place.lower()}s"
        title += ", with its 95% stratified bootstrap interval"
        if "return" in names:
            title += "; returns run from 0, the worst run here, to 1, the best"
        table = found.by_method(title, {score(n).title: partial(overall, found, n) for n in names})
        yield table._replace(rows=[row for row in table.rows if row[0] not in left])


def overall(found: Comparison, name: str, groups: list[Group]) -> str:
    """The interquartile mean of one method's groups, if it has one on each maze."""
    strata = [known(group.results, name) for group in groups]
    if len(strata) < len(found.mazes) or not all(strata):
        return "–"
    if name == "return":  # those of different environments cannot be pooled as they are
        everyones = [known(found.on(group.maze), name) for group in groups]
        strata = [_rescaled(own, min(all_), max(all_)) for own, all_ in zip(strata, everyones)]
    middle, low, high = (f"{x:.{score(name).digits}f}" for x in interquartile_mean(strata))
    return middle if low == "nan" else f"{middle} [{low}, {high}]"


def _rescaled(values: list[float], low: float, high: float) -> list[float]:
    return [(value - low) / (high - low) if high > low else 1.0 for value in values]


def export_csv(groups: list[Group], path: Path) -> Path:
    """A row for each run, with plain numbers for its scores, and then its flags."""
    usual = ["asr", "per", "sgf", "return", "moves_per_decision", "cut", "best_step"]
    runs, flags = [], []
    for group, method in zip(groups, short_names(groups, renamed=True)):
        names = [*usual, *scores_of([group])]
        for run in group.results:
            row = {"env": group.maze, "method": method, "algorithm": group.algorithm}
            row |= {"preset": group.preset, "seed": run["seed"], "steps": run["step"]}
            row |= {"split": run.get("split", "test"), "source": run["source"]}
            runs.append(row | {name: run[name] for name in names if name in run})
            flags.append(run["args"])
    frame = pd.DataFrame(runs, dtype=object)
    short = {
        name: name.removeprefix(INFO) for name in frame if name.removeprefix(INFO) not in frame
    }
    frame = frame.rename(columns=short).join(pd.DataFrame(flags, dtype=object).add_prefix("args/"))
    table = Table.of("", frame.where(frame.notna(), None))
    with replacing(path) as file:
        file.write(as_csv([table.header, *table.rows]).encode())
    return path
