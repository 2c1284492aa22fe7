"""Test one method against the others, episode by episode and seed against seed."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mazes import note

from .comparison import names_of
from .groups import Group, matching
from .results import Result
from .statistics import holm, mcnemar_test, wilcoxon_test
from .tables import Table

_MOST_REFERENCES = 3  # on one maze; all against all would grow with the square of a grid


def _pairs(first: Group, second: Group) -> list[tuple[Result, Result]]:
    """Seed against seed, since pooled episodes are not independent."""
    both = f"{first.method} and {second.method} on {first.maze}"
    if first.first["task_hash"] != second.first["task_hash"]:
        note(f"{both} played different tasks, and are not paired")
        return []
    if len(first.runs) == len(second.runs) == 1:
        return [(first.first, second.first)]
    if lone := sorted(first.runs.keys() ^ second.runs.keys()):
        note(f"{both} do not share seeds {lone}, which are not paired")
    return [(run, second.runs[seed]) for seed, run in first.runs.items() if seed in second.runs]


def _counts(a: Result, b: Result) -> list[int]:
    first, second = int(a["successes"], 2), int(b["successes"], 2)
    counts = [bits.bit_count() for bits in (first & second, first & ~second, second & ~first)]
    return [*counts, len(a["successes"]) - sum(counts)]


def paired_counts(first: Group, second: Group) -> Iterator[tuple[Result, Result, list[int]]]:
    """Each pair of runs, with the tasks solved by both, only the first, only the second, none."""
    for a, b in _pairs(first, second):
        yield a, b, _counts(a, b)


def _comparisons(groups: list[Group], reference: str) -> Iterator[tuple[list[str], Result, Result]]:
    """Each pair of runs, after the first cells of its row."""
    names = {id(group): name for group, name in zip(groups, names_of(groups))}
    by_maze = defaultdict(list)
    for group in groups:
        by_maze[group.maze].append(group)
    for maze, here in by_maze.items():
        chosen = matching(here, reference)
        if not chosen and len(here) > 1:
            note(f"{maze} has no {reference} to test the others against; see --reference")
        if len(chosen) > _MOST_REFERENCES:
            some = f"{len(chosen)} methods on {maze} are {reference}"
            note(f"{some}; only {chosen[0].method} is tested against the others; see --reference")
            chosen = chosen[:1]
        done = set()
        for first in chosen:
            done.add(id(first))
            for second in (group for group in here if id(group) not in done):
                for a, b in _pairs(first, second):
                    seeds = " / ".join(dict.fromkeys(str(run["seed"]) for run in (a, b)))
                    yield [maze, names[id(first)], names[id(second)], seeds], a, b


def wins(first: Group, second: Group) -> str:
    """The seeds on which each of the two is ahead with a p below 0.05, as 'first : second'."""
    leads = []
    for a, b in (pairs := _pairs(first, second)):
        if "successes" in a and "successes" in b:
            _, only_a, only_b, _ = _counts(a, b)
            lead, p = only_a - only_b, mcnemar_test(only_a, only_b)[2]
        else:
            differences = np.subtract(a["returns"], b["returns"])
            lead, p = differences.mean(), wilcoxon_test(differences)
        leads += [lead > 0] if p < 0.05 else []
    return f"{sum(leads)} : {len(leads) - sum(leads)}" if pairs else "–"


def _with_holm(rows: list[list[str]], ps: list[float]) -> list[list[str]]:
    return [[*row, f"{p:.3g}", f"{q:.3g}"] for row, p, q in zip(rows, ps, holm(ps), strict=True)]


def pair_tables(groups: list[Group], reference: str) -> tuple[Table, Table]:
    """McNemar's test where both runs have successes, and Wilcoxon's on the returns elsewhere."""
    counted, exact, compared, ranked = [], [], [], []
    for row, a, b in _comparisons(groups, reference):
        if "successes" in a and "successes" in b:
            counts = _counts(a, b)
            chi2, p, exact_p = mcnemar_test(counts[1], counts[2])
            counted.append([*row, *map(str, counts), f"{chi2:.4f}", f"{p:.3g}"])
            exact.append(exact_p)
        else:
            differences = np.subtract(a["returns"], b["returns"])
            means = [f"{x:.2f}" for x in (a["return"], b["return"], differences.mean())]
            compared.append([*row, *means])
            ranked.append(wilcoxon_test(differences))
    against = f"of {reference} against the others; Holm's p corrects for all rows"
    first = ["A", "B", "Seed"]
    return Table(
        f"McNemar's test {against}",
        ["Maze", *first, "Both", "Only A", "Only B", "Neither", "χ²", "p", "Exact p", "Holm's p"],
        _with_holm(counted, exact),
    ), Table(
        f"Wilcoxon's test on the episodes' returns, {against}",
        ["Environment", *first, "Return of A", "Return of B", "A – B", "p", "Holm's p"],
        _with_holm(compared, ranked),
    )
