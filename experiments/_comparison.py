"""Results arranged by maze and method, for the tables and the plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import maze_env
from maze_env import Group, Result, UserError
from maze_env import _reports as reports

from ._pool import outside_pool


class Comparison(NamedTuple):
    mazes: list[str]
    methods: list[str]  # the trained ones
    controls: list[str]  # their replays
    groups: dict[tuple[str, str], Group]  # by maze and method
    caveat: str

    def runs(self, maze: str, method: str) -> list[Result]:
        group = self.groups.get((maze, method))
        return list(group.runs.values()) if group else []


def read(paths: Sequence[Path]) -> list[Result]:
    results = [
        reports.without_episodes(result | {"outside_pool": outside_pool(result)})
        for file in maze_env.find_results(paths)
        for result in maze_env.read_results(file)
    ]
    if not results:
        raise UserError(f"found no finished run in {', '.join(map(str, paths)) or 'no path'}")
    return results


def compare(
    results: list[Result], methods: Sequence[str] = (), merge_versions: bool = False
) -> Comparison:
    """Methods keep the labels and the order of their experiment, unless two would share a label."""
    groups = reports.choose_methods(maze_env.group_results(results, merge_versions), methods)
    labels: list[Any] = [group.method if methods else group.first.get("label") for group in groups]
    if None in labels or len({(g.maze, label) for g, label in zip(groups, labels)}) < len(groups):
        labels = reports.scores.names_of(groups)

    place = {id(result): place for place, result in enumerate(results)}
    in_order = [(group.first, label) for group, label in zip(groups, labels)]
    if not methods:
        in_order.sort(key=lambda pair: place[id(pair[0])])
    replayed = {label: "replay" in run for run, label in in_order}
    return Comparison(
        list(dict.fromkeys(group.maze for group in groups)),
        [label for label in replayed if not replayed[label]],
        [label for label in replayed if replayed[label]],
        {(group.maze, label): group for group, label in zip(groups, labels)},
        maze_env.caveat(results),
    )
