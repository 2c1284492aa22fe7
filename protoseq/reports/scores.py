"""The tables of scores: a row for each group, or a column for each method."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from mazes import note
from protoseq.harness.files import replacing
from protoseq.harness.scoring import INFO

from .comparison import Comparison, arrange, names_of, short_names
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


def kinds(groups: list[Group]) -> Iterator[tuple[list[Group], list[str], list[str]]]:
    """The groups on mazes, then the others: each with their scores and their first columns."""
    for place, on_maze in ("Maze", True), ("Environment", False):
        if some := [group for group in groups if ("per" in group.first) == on_maze]:
            yield some, scores_of(some), [place, "Method", "Preset", "Seeds"]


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


def _label(group: Group) -> list[str]:
    return [group.maze, group.method, group.preset, " ".join(map(str, group.runs))]


def _method(interval: Interval) -> str:
    return f"mean over the seeds, with its {INTERVALS[interval]}"


def step_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """The paper's Table 2."""
    for some, (name, *_), header in kinds(groups):
        curves = [
            [curve(run, name, "test") | {run["step"]: run[name]} for run in group.runs.values()]
            for group in some
        ]
        steps = sorted({step for seeds in curves for each in seeds for step in each})
        if len(steps) > 20:  # runs of many lengths; their final scores have a table of their own
            note(f"the table by training step shows 20 of its {len(steps)} steps")
            steps = [steps[k * (len(steps) - 1) // 19] for k in range(20)]
        rows = []
        for group, seeds in zip(some, curves, strict=True):
            at_steps = [[{name: each.get(step)} for each in seeds] for step in steps]
            rows.append(_label(group) + [cell(runs, name, interval) for runs in at_steps])
        title = f"{score(name).title} by training step: {_method(interval)}"
        yield Table(title, [*header, *map(str, steps)], rows)


def _first_step(runs: list[Result], interval: Interval) -> str:
    curves = [curve(run, "asr") for run in runs]
    if not all(curves):
        return "–"
    firsts = [next((step for step in each if each[step] > 0.9), None) for each in curves]
    if None in firsts:  # a mean of the seeds that got there would flatter
        return ", ".join(str(first or f">{runs[0]['step']}") for first in firsts)
    return mean_and_interval(firsts, 0, interval)


def final_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """The paper's Table 3, with the final ASR."""
    for some, names, header in kinds(groups):
        header += ["Steps", *(score(name).title for name in names)]
        header += ["First step with validation ASR > 0.9"] * ("per" in names)
        rows = []
        for group in some:
            runs = list(group.runs.values())
            rows.append([*_label(group), str(max(map(moves_of, runs)))])
            rows[-1] += [cell(runs, name, interval) for name in names]
            rows[-1] += [_first_step(runs, interval)] if "per" in names else []
        title = "Final scores" if "per" in names else "Final returns"
        yield Table(f"{title}: {_method(interval)}", header, rows)


def _ranked(found: Comparison, name: str, interval: Interval, maze: str, method: str) -> str:
    """A cell, in bold if all methods on this maze had the same test, and none a better mean."""
    means = {}
    for each in found.methods + found.replays:
        runs = found.runs(maze, each)
        too_few = name in ("per", "sgf") and runs and fmean(known(runs, "asr")) < 0.5
        if known(runs, name) and score(name).best and not too_few:  # those count solved tasks only
            means[each] = score(name).best * float(mean(runs, name))
    text = cell(found.runs(maze, method), name, interval)
    if len({run["task_hash"] for run in found.on(maze)}) > 1:
        note(f"the methods on {maze} played different tasks, and are not ranked")
        return text
    return Bold(text) if method in means and means[method] == max(means.values()) else text


def column_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """A table for each score, with a column for each method and the best of each row in bold."""
    for some, names, _ in kinds(groups):
        found, methods = arrange(some, names_of(some)), list(dict.fromkeys(names_of(some)))
        presets = ", ".join(dict.fromkeys(group.preset for group in some))
        for name in names:
            title = f"{score(name).title} under preset {presets}: {_method(interval)}"
            cells = partial(_ranked, found, name, interval)
            yield found.table(f"{title}; the best in bold", methods, cells)


def overall_tables(groups: list[Group]) -> Iterator[Table]:
    """The interquartile mean across mazes or environments, of the methods that ran on all."""
    for some, names, (place, *_) in kinds(groups):
        found, methods = arrange(some, names_of(some)), list(dict.fromkeys(names_of(some)))
        if len(found.mazes) < 2:
            continue
        whole = [each for each in methods if all(found.runs(maze, each) for maze in found.mazes)]
        if left := [each for each in methods if each not in whole]:
            listed = "; ".join(left[:5]) + "; ..." * (len(left) > 5)
            note(f"the interquartile mean leaves out what did not run everywhere: {listed}")
        title = f"Interquartile mean across {len(found.mazes)} {place.lower()}s"
        title += ", with its 95% stratified bootstrap interval"
        if "return" in names:
            title += "; returns run from 0, the worst run here, to 1, the best"
        rows = [[each, *(overall(found, each, name) for name in names)] for each in whole]
        yield Table(title, ["Method", *(score(name).title for name in names)], rows)


def overall(found: Comparison, method: str, name: str) -> str:
    strata = []
    for maze in found.mazes:
        values = known(found.runs(maze, method), name)
        if (
            values and name == "return"
        ):  # those of different environments cannot be pooled as they are
            low, high = min(known(found.on(maze), name)), max(known(found.on(maze), name))
            values = [(x - low) / (high - low) if high > low else 1.0 for x in values]
        strata.append(values)
    if not all(strata):
        return "–"
    text = "{0:.{3}f} [{1:.{3}f}, {2:.{3}f}]"
    return text.format(*interquartile_mean(strata), score(name).digits).replace(" [nan, nan]", "")


def export_csv(groups: list[Group], path: Path) -> Path:
    """A row for each run, with plain numbers for its scores, and then its flags."""
    scores = ["asr", "per", "sgf", "return", "moves_per_decision", "cut", "best_step"]
    rows = [
        {"env": group.maze, "method": method, "algorithm": group.algorithm, "preset": group.preset}
        | {"seed": run["seed"], "steps": run["step"]}
        | {name: run[name] for name in [*scores, *scores_of([group])] if name in run}
        | {"source": run["source"], **{f"args/{name}": x for name, x in run["args"].items()}}
        for group, method in zip(groups, short_names(groups, renamed=True))
        for run in group.runs.values()
    ]
    columns = sorted({name: 0 for row in rows for name in row}, key=lambda x: x.startswith("args/"))
    header = [x if x.removeprefix(INFO) in columns else x.removeprefix(INFO) for x in columns]
    with replacing(path) as file:
        file.write(as_csv([header, *([row.get(x) for x in columns] for row in rows)]).encode())
    return path
