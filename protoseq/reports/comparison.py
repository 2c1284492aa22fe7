"""Groups arranged by maze and method. Every table of scores is cut from one of these."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from .groups import Group, choose_methods, group_results
from .results import Result, caveat
from .tables import Table

Cell = Callable[[Group], str]


class Comparison:
    """Its `frame` has a row for each group, with the maze and the method's label."""

    def __init__(self, groups: list[Group], labels: list[str], order: Sequence[str] = ()) -> None:
        columns = {"maze": [group.maze for group in groups], "method": labels, "group": groups}
        self.frame = pd.DataFrame(columns, dtype=object)
        self.groups = {(group.maze, label): group for group, label in zip(groups, labels)}
        self.mazes: list[str] = list(self.frame.maze.unique())
        self.place = "Maze" if "per" in groups[0].first else "Environment"
        is_replay = {label: "replay" in group.first for group, label in zip(groups, labels)}
        self.labels = list(dict.fromkeys(order or labels))
        self.methods = [label for label in self.labels if not is_replay[label]]  # the trained ones
        self.replays = [label for label in self.labels if is_replay[label]]

    @property
    def caveat(self) -> str:
        return caveat(self.everything())

    def runs(self, maze: str, method: str) -> list[Result]:
        group = self.groups.get((maze, method))
        return group.results if group else []

    def on(self, maze: str) -> list[Result]:
        return [run for label in self.labels for run in self.runs(maze, label)]

    def everything(self) -> list[Result]:
        return [run for maze in self.mazes for run in self.on(maze)]

    def pivot(self, cell: Cell, methods: list[str]) -> pd.DataFrame:
        """A row for each maze, and a column for each of these methods."""
        chosen = self.frame[self.frame.method.isin(methods)]
        cells = pd.Series(list(map(cell, chosen.group)), chosen.index, dtype=object)
        wide = chosen.assign(cell=cells).pivot(index="maze", columns="method", values="cell")
        return wide.reindex(index=self.mazes, columns=methods).astype(object).fillna("–")

    def by_maze(self, title: str, cell: Cell, methods: list[str]) -> Table:
        wide = self.pivot(cell, methods)
        return Table.of(title, wide.reset_index(names=self.place, allow_duplicates=True))

    def by_method(self, title: str, columns: dict[str, Callable[[list[Group]], str]]) -> Table:
        """A row for each method. A column's function takes that method's groups on all mazes."""
        groups = self.frame.groupby("method", sort=False).group.agg(list)
        groups = groups.reindex(self.methods + self.replays)
        cells = pd.DataFrame({name: groups.map(column) for name, column in columns.items()})
        return Table.of(title, cells.reset_index(names="Method", allow_duplicates=True))

    def by_group(self, title: str, columns: dict[str, Cell]) -> Table:
        """A row for each method on each maze, with its preset and its seeds."""
        first: dict[str, Cell] = {
            self.place: lambda group: group.maze,
            "Method": lambda group: group.method,
            "Preset": lambda group: group.preset,
            "Seeds": lambda group: " ".join(map(str, group.runs)),
        }
        cells = {name: self.frame.group.map(column) for name, column in (first | columns).items()}
        return Table.of(title, pd.DataFrame(cells))


def names_of(groups: list[Group]) -> list[str]:
    """The methods' names, with their presets where those differ."""
    presets = defaultdict(set)
    for group in groups:
        presets[group.maze].add(group.preset)
    mixed = any(len(found) > 1 for found in presets.values())
    return [f"{group.method}, {group.preset}" if mixed else group.method for group in groups]


def short_names(groups: list[Group], renamed: bool = False) -> list[str]:
    """The labels of their experiment; or else their names without the run's length and the preset,
    as far as those are not needed to tell the methods on a maze apart.
    """
    length = r" \(total_timesteps=\d+\)|total_timesteps=\d+, |, total_timesteps=\d+"
    choices: list[list[Any]] = [] if renamed else [[group.first.get("label") for group in groups]]
    for names in [group.method for group in groups], names_of(groups):
        choices.append([re.sub(length, "", name) for name in names])
    for names in choices:
        if None not in names and len({(g.maze, n) for g, n in zip(groups, names)}) == len(groups):
            return names
    return names_of(groups)


def compare(
    results: list[Result], methods: Sequence[str] = (), merge_versions: bool = False
) -> Comparison:
    """Methods keep the labels and the order of their experiment, unless two would share a label."""
    groups = choose_methods(group_results(results, merge_versions), methods)
    labelled = not methods and all("label" in group.first for group in groups)
    labels = short_names(groups) if labelled else names_of(groups)
    label_of = {id(group.first): label for group, label in zip(groups, labels)}
    as_given = [label_of[id(result)] for result in results if id(result) in label_of]
    return Comparison(groups, labels, () if methods else as_given)
