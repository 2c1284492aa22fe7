"""Test one method against the others, episode by episode and seed against seed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from mazes import note

from .comparison import names_of
from .groups import Group, matching
from .results import Result
from .scores import kinds, mean, score, scores_of
from .statistics import holm, mcnemar_test, wilcoxon_test
from .tables import Table

_MOST_REFERENCES = 3  # on one maze; all against all would grow with the square of a grid
_MCNEMAR = ["Both", "Only A", "Only B", "Neither", "Chi-squared", "p", "Exact p", "Holm's p"]
_WILCOXON = ["Mean of A", "Mean of B", "A – B", "Higher by ranks", "p", "Holm's p"]


def _pairs(first: Group, second: Group) -> list[tuple[Result, Result]]:
    """Seed against seed, since pooled episodes are not independent."""
    both = f"{first.method} and {second.method} on {first.maze}"
    if first.first["task_hash"] != second.first["task_hash"]:
        note(f"{both} played different tasks, and are not paired")
        return []
    untrained = any(len(side.runs) == 1 and not side.first["step"] for side in (first, second))
    if untrained or len(first.runs) == len(second.runs) == 1:
        return [(a, b) for a in first.runs.values() for b in second.runs.values()]
    if lone := sorted(first.runs.keys() ^ second.runs.keys()):
        note(f"{both} do not share seeds {lone}, which are not paired")
    return [(run, second.runs[seed]) for seed, run in first.runs.items() if seed in second.runs]


def _counts(a: Result, b: Result) -> list[int]:
    first, second = int(a["successes"], 2), int(b["successes"], 2)
    counts = [bits.bit_count() for bits in (first & second, first & ~second, second & ~first)]
    return [*counts, len(a["successes"]) - sum(counts)]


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


def _values(run: Result, name: str) -> Any:
    """A score of each episode, if the run has it."""
    keys = {"asr": "successes", "return": "returns"}
    return run.get(keys[name]) if name in keys else run.get("infos", {}).get(name)


def tested(groups: list[Group]) -> list[str]:
    """The scores that are known episode by episode."""
    return [name for name in scores_of(groups) if any(_values(g.first, name) for g in groups)]


def wins(first: Group, second: Group, name: str = "asr") -> str:
    """The seeds on which each of the two has more, with a p below 0.05, as 'first : second'."""
    sides = []
    pairs = [(a, b) for a, b in _pairs(first, second) if _values(a, name) and _values(b, name)]
    for a, b in pairs:
        if name == "asr":
            _, only_a, only_b, _ = _counts(a, b)
            side, p = only_a - only_b, mcnemar_test(only_a, only_b)[2]
        else:
            side, p = wilcoxon_test(np.subtract(_values(a, name), _values(b, name)))
        sides += [side > 0] if p < 0.05 else []
    return f"{sum(sides)} : {len(sides) - sum(sides)}" if pairs else "–"


def _with_holm(rows: list[list[str]], ps: list[float]) -> list[list[str]]:
    return [[*row, f"{p:.3g}", f"{q:.3g}"] for row, p, q in zip(rows, ps, holm(ps), strict=True)]


def pair_tables(groups: list[Group], reference: str) -> Iterator[Table]:
    """McNemar's test on the episodes' successes, and Wilcoxon's on each of their numbers."""
    against = f"of {reference} against the others; Holm's p corrects for all rows"
    for some, names in kinds(groups):
        place = "Maze" if "per" in names else "Environment"
        pairs, first = list(_comparisons(some, reference)), [place, "A", "B", "Seed"]
        for name in tested(some):
            both = [(row, a, b) for row, a, b in pairs if _values(a, name) and _values(b, name)]
            if name == "asr":
                yield Table(f"McNemar's test {against}", first + _MCNEMAR, _mcnemar_rows(both))
            else:
                title = f"{score(name).title} by episode: Wilcoxon's test {against}"
                yield Table(title, first + _WILCOXON, _wilcoxon_rows(both, name))


def _mcnemar_rows(pairs: list[tuple]) -> list[list[str]]:
    rows, exact = [], []
    for row, a, b in pairs:
        counts = _counts(a, b)
        chi2, p, exact_p = mcnemar_test(counts[1], counts[2])
        rows.append([*row, *map(str, counts), f"{chi2:.4f}", f"{p:.3g}"])
        exact.append(exact_p)
    return _with_holm(rows, exact)


def _wilcoxon_rows(pairs: list[tuple], name: str) -> list[list[str]]:
    rows, ps = [], []
    for row, a, b in pairs:
        differences = np.subtract(_values(a, name), _values(b, name))
        side, p = wilcoxon_test(differences)
        means = [mean([run], name) for run in (a, b, {name: differences.mean()})]
        rows.append([*row, *means, "B–A"[side + 1]])
        ps.append(p)
    return _with_holm(rows, ps)
