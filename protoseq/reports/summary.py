"""The short tables that evaluate.py prints by default. Those of scores.py are for --full."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from .comparison import Comparison, arrange, short_names
from .groups import Group, matching
from .pairs import pair_tables, tested, wins
from .scores import cell, kinds, known, mean, moves_of, overall, score
from .statistics import INTERVALS, Interval, bounds, decimals
from .tables import Table


def summary_tables(
    groups: list[Group], reference: str, interval: Interval, renamed: bool
) -> Iterator[Table]:
    for some, names, _ in kinds(groups):
        found = arrange(some, short_names(some, renamed))
        methods = found.methods or found.replays
        for name in names if len(found.mazes) > 1 else ():
            title = f"{score(name).title}: mean over the seeds ± its {INTERVALS[interval]}"
            yield from _split(found.table(title, methods, partial(_short, found, name, interval)))
        yield _by_method(found, names[:3] if len(found.mazes) > 1 else names, interval)

        if sum(len(group.runs) for group in some) <= 20:  # then each seed has room for its p
            yield from pair_tables(some, reference)
        else:
            for name in tested(some):
                yield from _split(_wins(found, methods, reference, name))


def _short(found: Comparison, name: str, interval: Interval, maze: str, method: str) -> str:
    values = known(runs := found.runs(maze, method), name)
    if len(values) < 2:
        return mean(runs, name)
    low, high = bounds(np.array(values), interval)
    half = float(high - low) / 2
    digits = 3 if score(name).share else decimals(half, 2, 1)
    return f"{mean(runs, name)}±{half:.{digits}f}"


def _by_method(found: Comparison, names: list[str], interval: Interval) -> Table:
    def span(numbers: list[int]) -> str:
        return "–".join(map(str, dict.fromkeys([min(numbers), max(numbers)])))

    [maze, *others], rows = found.mazes, []
    for method in found.methods + found.replays:
        own = [group for (_, name), group in found.groups.items() if name == method]
        runs = [run for group in own for run in group.runs.values()]
        moves = list(map(moves_of, runs))
        presets = ", ".join(dict.fromkeys(group.preset for group in own))
        rows.append([method, presets, span([len(group.runs) for group in own]), span(moves)])
        for name in names:
            rows[-1].append(overall(found, method, name) if others else cell(runs, name, interval))
    title = f"Scores on {maze}: mean over the seeds, with its {INTERVALS[interval]}"
    if others:
        place = "maze" if "per" in names else "environment"
        title = f"Interquartile mean across {len(found.mazes)} {place}s, with its 95% interval"
        title += "; returns run from 0, the worst run, to 1" if "return" in names else ""
    header = ["Method", "Preset", "Seeds", "Moves", *(score(name).title for name in names)]
    return Table(title, header, rows)


def _wins(found: Comparison, methods: list[str], reference: str, name: str) -> Table:
    """On each maze, the first method that fits `reference` is tested against the others."""
    chosen = {g.maze: g for g in reversed(matching(list(found.groups.values()), reference))}
    rivals = {key: g for key, g in found.groups.items() if chosen.get(g.maze, g) is not g}
    others = [method for method in methods if any(each == method for _, each in rivals)]
    test = "McNemar's" if name == "asr" else "Wilcoxon's"
    return found.table(
        f"{score(name).title}: seeds on which {reference} has more : less, by {test} p below 0.05",
        others,
        lambda *key: wins(chosen[key[0]], rivals[key], name) if key in rivals else "–",
    )


def _split(table: Table) -> Iterator[Table]:
    """Into tables that each fit 120 columns."""
    first, *columns = zip(table.header, *table.rows)
    parts: list[list[tuple[str, ...]]] = []
    for column in columns:
        if not parts or sum(3 + max(map(len, each)) for each in (*parts[-1], column)) >= 120:
            parts.append([first])
        parts[-1].append(column)
    for part in parts:
        header, *rows = map(list, zip(*part))
        yield Table(table.title, header, rows)
