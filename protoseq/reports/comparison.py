"""Groups arranged by maze and method. Each table with a column per method comes from here."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .groups import Group, choose_methods, group_results
from .results import Result, caveat
from .tables import Table


class Comparison(NamedTuple):
    mazes: list[str]
    methods: list[str]  # the trained ones
    replays: list[str]  # those played again with a change
    groups: dict[tuple[str, str], Group]  # by maze and method

    @property
    def caveat(self) -> str:
        return caveat(self.everything())

    def runs(self, maze: str, method: str) -> list[Result]:
        group = self.groups.get((maze, method))
        return list(group.runs.values()) if group else []

    def on(self, maze: str) -> list[Result]:
        return [run for method in self.methods + self.replays for run in self.runs(maze, method)]

    def everything(self) -> list[Result]:
        return [run for maze in self.mazes for run in self.on(maze)]

    def table(self, title: str, methods: list[str], cell: Callable[[str, str], str]) -> Table:
        """A row for each maze. `cell` takes a maze and a method that ran on it."""
        rows = [
            [maze, *(cell(maze, each) if self.runs(maze, each) else "–" for each in methods)]
            for maze in self.mazes
        ]
        place = "Maze" if "per" in self.everything()[0] else "Environment"
        return Table(title, [place, *methods], rows)


def names_of(groups: list[Group]) -> list[str]:
    """The methods' names, with their presets where those differ."""
    presets = defaultdict(set)
    for group in groups:
        presets[group.maze].add(group.preset)
    mixed = any(len(each) > 1 for each in presets.values())
    return [f"{group.method}, {group.preset}" if mixed else group.method for group in groups]


def arrange(groups: list[Group], labels: list[str], order: Sequence[str] = ()) -> Comparison:
    replayed = {label: "replay" in group.first for group, label in zip(groups, labels)}
    in_order = list(dict.fromkeys(order or labels))
    return Comparison(
        list(dict.fromkeys(group.maze for group in groups)),
        [label for label in in_order if not replayed[label]],
        [label for label in in_order if replayed[label]],
        {(group.maze, label): group for group, label in zip(groups, labels)},
    )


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
    return arrange(groups, labels, () if methods else as_given)
