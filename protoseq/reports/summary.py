"""The short tables that evaluate.py prints by default. Those of scores.py are for --full."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from .comparison import Comparison, short_names
from .groups import Group, matching
from .pairs import pair_tables, tested, wins
from .scores import cell, kinds, known, mean, moves_of, overall, score, span
from .statistics import INTERVALS, Interval, bounds, decimals
from .tables import Table

_MOST_RUNS_WITH_A_P = 20  # with more, a table counts the seeds that each side wins


def summary_tables(
    groups: list[Group], reference: str, interval: Interval, renamed: bool
) -> Iterator[Table]:
    for some, names in kinds(groups):
        found = Comparison(some, short_names(some, renamed))
        methods = found.methods or found.replays
        for name in names if len(found.mazes) > 1 else ():
            title = f"{score(name).title}: mean over the seeds ± its {INTERVALS[interval]}"
            yield from _split(found.by_maze(title, partial(_short, name, interval), methods))
        yield _by_method(found, names, interval)

        if len(found.everything()) <= _MOST_RUNS_WITH_A_P:
            yield from pair_tables(some, reference)
        else:
            for name in tested(some):
                yield from _split(_wins(found, methods, reference, name))


def _short(name: str, interval: Interval, group: Group) -> str:
    values = known(group.results, name)
    if len(values) < 2:
        return mean(group.results, name)
    low, high = bounds(np.array(values), interval)
    half = float(high - low) / 2
    digits = 3 if score(name).share else decimals(half, 2, 1)
    return f"{mean(group.results, name)}±{half:.{digits}f}"


def _on_one_maze(name: str, interval: Interval, groups: list[Group]) -> str:
    return cell(groups[0].results, name, interval)


def _by_method(found: Comparison, names: list[str], interval: Interval) -> Table:
    columns: dict[str, Callable[[list[Group]], str]] = {
        "Preset": lambda groups: ", ".join(dict.fromkeys(group.preset for group in groups)),
        "Seeds": lambda groups: span([len(group.runs) for group in groups]),
        "Moves": lambda groups: span([moves_of(run) for group in groups for run in group.results]),
    }
    if len(found.mazes) == 1:
        title = f"Scores on {found.mazes[0]}: mean over the seeds, with its {INTERVALS[interval]}"
        columns |= {score(name).title: partial(_on_one_maze, name, interval) for name in names}
    else:
        title = f"Interquartile mean across {len(found.mazes)} {found.place.lower()}s"
        title += ", with its 95% interval"
        title += "; returns run from 0, the worst run, to 1" if "return" in names else ""
        columns |= {score(name).title: partial(overall, found, name) for name in names[:3]}
    return found.by_method(title, columns)


def _wins(found: Comparison, methods: list[str], reference: str, name: str) -> Table:
    """On each maze, the first method that fits `reference` is tested against the others."""
    fitting = matching(list(found.groups.values()), reference)
    chosen = {group.maze: group for group in reversed(fitting)}

    def is_rival(group: Group) -> bool:
        return chosen.get(group.maze, group) is not group

    def tally(group: Group) -> str:
        return wins(chosen[group.maze], group, name) if is_rival(group) else "–"

    rivals = {method for (_, method), group in found.groups.items() if is_rival(group)}
    test = "McNemar's" if name == "asr" else "Wilcoxon's"
    title = (
        f"{score(name).title}: seeds on which {reference} has more : less, by {test} p below 0.05"
    )
    return found.by_maze(title, tally, [method for method in methods if method in rivals])


def _split(table: Table) -> Iterator[Table]:
    """Into tables that each fit 120 columns."""
    first, *columns = zip(table.header, *table.rows)
    parts: list[list[tuple[str, ...]]] = []
    for column in columns:
        if not parts or sum(3 + max(map(len, cells)) for cells in (*parts[-1], column)) >= 120:
            parts.append([first])
        parts[-1].append(column)
    for part in parts:
        header, *rows = map(list, zip(*part))
        yield Table(table.title, header, rows)
