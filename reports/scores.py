"""The tables of scores: a row for each group, or a column for each method."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from ._below import note
from .groups import Group
from .results import Result, curve
from .statistics import INTERVALS, Interval, interquartile_mean, mean_and_interval
from .tables import Bold, Table


class Score(NamedTuple):
    title: str
    digits: int
    best: int  # 1 if more is better, -1 if less is
    share: bool = False


SCORES = {
    "asr": Score("ASR", 3, 1, share=True),
    "per": Score("PER", 3, 1, share=True),
    "sgf": Score("SGF", 2, -1),
    "return": Score("Return", 2, 1),
    "moves_per_decision": Score("Moves per decision", 2, 1),
}


def _scores_of(group: Group) -> list[str]:
    """The main one comes first."""
    if "per" in group.first:
        return ["asr", "per", "sgf"]
    return ["return", "moves_per_decision", *["asr"] * any("asr" in r for r in group.runs.values())]


def _kinds(groups: list[Group]) -> Iterator[tuple[list[Group], list[str], list[str]]]:
    """The groups on mazes, then the others: each with their scores and their first columns."""
    for place, on_maze in ("Maze", True), ("Environment", False):
        if some := [group for group in groups if ("per" in group.first) == on_maze]:
            yield some, max(map(_scores_of, some), key=len), [place, "Method", "Preset", "Seeds"]


def cell(values: list[float | None], name: str, interval: Interval = "t") -> str:
    return mean_and_interval(values, SCORES[name].digits, interval, SCORES[name].share)


def _label(group: Group) -> list[str]:
    return [group.maze, group.method, group.preset, " ".join(map(str, group.runs))]


def _method(interval: Interval) -> str:
    return f"mean over the seeds, with its {INTERVALS[interval]}"


def step_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """The paper's Table 2."""
    for some, (name, *_), header in _kinds(groups):
        curves = [
            [curve(run, name, "test") | {run["step"]: run[name]} for run in group.runs.values()]
            for group in some
        ]
        steps = sorted({step for seeds in curves for each in seeds for step in each})
        if len(steps) > 20:  # runs of many lengths; their final scores have a table of their own
            note(f"the table by training step shows 20 of its {len(steps)} steps")
            steps = [steps[k * (len(steps) - 1) // 19] for k in range(20)]
        rows = [
            _label(group) + [cell([c.get(step) for c in seeds], name, interval) for step in steps]
            for group, seeds in zip(some, curves, strict=True)
        ]
        title = f"{SCORES[name].title} by training step: {_method(interval)}"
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
    for some, names, header in _kinds(groups):
        header += ["Steps", *(SCORES[name].title for name in names)]
        header += ["First step with validation ASR > 0.9"] * ("per" in names)
        rows = []
        for group in some:
            runs = list(group.runs.values())
            rows.append([*_label(group), str(runs[0]["step"])])
            rows[-1] += [cell([run.get(name) for run in runs], name, interval) for name in names]
            rows[-1] += [_first_step(runs, interval)] if "per" in names else []
        title = "Final scores" if "per" in names else "Final returns"
        yield Table(f"{title}: {_method(interval)}", header, rows)


def names_of(groups: list[Group]) -> list[str]:
    """The methods' names, with their presets where those differ."""
    presets = defaultdict(set)
    for group in groups:
        presets[group.maze].add(group.preset)
    mixed = any(len(each) > 1 for each in presets.values())
    return [f"{group.method}, {group.preset}" if mixed else group.method for group in groups]


def _known(group: Group, name: str) -> list[float]:
    return [run[name] for run in group.runs.values() if run.get(name) is not None]


def _by_method(groups: list[Group]) -> dict[str, dict[str, Group]]:
    found: dict[str, dict[str, Group]] = defaultdict(dict)
    for name, group in zip(names_of(groups), groups):
        found[name][group.maze] = group
    return found


def column_tables(groups: list[Group], interval: Interval = "t") -> Iterator[Table]:
    """A table for each score, with a column for each method and the best of each row in bold."""
    for some, names, (place, *_) in _kinds(groups):
        methods = _by_method(some)
        for name in names:
            score, rows = SCORES[name], []
            for maze in dict.fromkeys(group.maze for group in some):
                row = [by_maze.get(maze) for by_maze in methods.values()]
                means = [
                    score.best * round(fmean(known), score.digits) if known else None
                    for known in (_known(group, name) if group else [] for group in row)
                ]
                best = max((mean for mean in means if mean is not None), default=0)
                rows.append([maze])
                for group, mean in zip(row, means):
                    values = [run.get(name) for run in group.runs.values()] if group else []
                    rows[-1].append((Bold if mean == best else str)(cell(values, name, interval)))
            presets = ", ".join(dict.fromkeys(group.preset for group in some))
            title = f"{score.title} under preset {presets}: {_method(interval)}; the best in bold"
            yield Table(title, [place, *methods], rows)


def overall_tables(groups: list[Group]) -> Iterator[Table]:
    """The interquartile mean across mazes or environments, of the methods that ran on all."""
    for some, names, (place, *_) in _kinds(groups):
        mazes, methods = {group.maze for group in some}, _by_method(some)
        if len(mazes) < 2:
            continue
        if partial := [name for name in methods if len(methods[name]) < len(mazes)]:
            listed = "; ".join(partial[:5]) + "; ..." * (len(partial) > 5)
            note(f"the interquartile mean leaves out what did not run everywhere: {listed}")
        scaled = _scaled_returns(some) if "return" in names else None
        rows = []
        for method in (name for name in methods if name not in partial):
            rows.append([method])
            for name in names:
                strata = [
                    scaled[id(group)] if scaled and name == "return" else _known(group, name)
                    for group in methods[method].values()
                ]
                digits = SCORES[name].digits
                text = "{0:.{3}f} [{1:.{3}f}, {2:.{3}f}]"
                rows[-1].append(
                    text.format(*interquartile_mean(strata), digits) if all(strata) else "–"
                )
        title = f"Interquartile mean across {len(mazes)} {place.lower()}s"
        title += ", with its 95% stratified bootstrap interval"
        title += "; returns run from 0, the worst run here, to 1, the best" if scaled else ""
        yield Table(title, ["Method", *(SCORES[name].title for name in names)], rows)


def _scaled_returns(groups: list[Group]) -> dict[int, list[float]]:
    """Returns of different environments cannot be pooled as they are."""
    everything: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        everything[group.maze] += _known(group, "return")
    ends = {maze: (min(returns), max(returns)) for maze, returns in everything.items()}
    return {
        id(group): [
            (x - low) / (high - low) if high > low else 1.0 for x in _known(group, "return")
        ]
        for group in groups
        for low, high in [ends[group.maze]]
    }
