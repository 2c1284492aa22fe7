"""Results arranged by maze and method, for the tables and the plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import maze_env
from maze_env import Group, Result, UserError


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
    files = maze_env.find_results(paths)
    results = [result for file in files for result in maze_env.read_results(file)]
    if not results:
        raise UserError(f"found no finished run in {', '.join(map(str, paths)) or 'no path'}")
    return results


def compare(results: list[Result]) -> Comparison:
    """Methods keep the labels and the order of their experiment, unless two would share a label."""
    groups = maze_env.group_results(results)
    firsts = [next(iter(group.runs.values())) for group in groups]
    labels = [run.get("label", group.method) for run, group in zip(firsts, groups)]
    if len({(group.maze, label) for group, label in zip(groups, labels)}) < len(groups):
        labels = [group.method for group in groups]
    if len({group.preset for group in groups}) > 1:
        labels = [f"{label}, {group.preset}" for label, group in zip(labels, groups)]

    in_order = sorted(zip(firsts, labels), key=lambda pair: results.index(pair[0]))
    replayed = {label: "replay" in run for run, label in in_order}
    return Comparison(
        list(dict.fromkeys(group.maze for group in groups)),
        [label for label in replayed if not replayed[label]],
        [label for label in replayed if replayed[label]],
        {(group.maze, label): group for group, label in zip(groups, labels)},
        maze_env.caveat(results),
    )


def validation_curve(run: Result) -> dict[int, float]:
    return {entry["step"]: entry["asr"] for entry in run["history"] if entry["split"] == "val"}
