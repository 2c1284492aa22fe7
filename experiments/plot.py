"""Figures of runs, and those of the docs."""

import re
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from tyro.conf import Positional

from mazes import MAZES, Maze, UserError, picture
from protoseq.harness.endings import short_errors
from protoseq.reports import figures, statistics
from protoseq.reports.comparison import compare
from protoseq.reports.results import read_all

_FIGURES, _RESULTS = Path("runs/figures"), Path("results")
_MAIN = (_RESULTS / "main.runs.jsonl",)
_CLASSIC = (_RESULTS / "classic.runs.jsonl",)
_OFFSET = "offset points"
_panels, _text = figures.panels, figures.literal


def curves(
    paths: Positional[tuple[Path, ...]] = _MAIN,
    out: Path = _FIGURES / "main.png",
    score: str | None = None,
    methods: tuple[str, ...] = (),
    interval: statistics.Interval = "t",
    merge_versions: bool = False,
    title: str | None = None,
    size: tuple[float, float] = (3.7, 2.7),
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
) -> None:
    """A logged score during training: the mean over the seeds, and its interval.

    Args:
        paths: exports, run folders, or folders above them
        out: the picture to write, such as curves.png or curves.pdf
        score: such as sgf, train/asr or losses/td_loss; if None, validation ASR or return
        methods: the methods to show, in order; "GPS (tau=0.01)=Ours" renames one
        interval: 95% by Student's t, the standard error, or 95% by bootstrap
        merge_versions: average runs of a script even if it was edited between them
        title: above the panels; if None, what the bands are
        size: the width and height of a panel, in inches
        xlim: the ends of the horizontal axis, in thousands of moves
        ylim: the ends of the vertical axis; if None, those of the seeds' values
    """
    found = compare(read_all(paths), methods, merge_versions)
    if not found.methods:
        raise UserError("these results are replays, which have no curves")
    runs = {
        maze: trained
        for maze in found.mazes
        if (trained := {m: seeds for m in found.methods if (seeds := found.runs(maze, m))})
    }
    if min(size) <= 0:
        raise UserError("--size takes a width and a height above 0")
    usual = f"Mean over the seeds, with its {statistics.INTERVALS[interval]}"
    title = _text(usual if title is None else title) + found.caveat
    limits = {"xlim": xlim, "ylim": ylim}
    figures.draw_curves(runs, found.methods, out, score, interval, title, size, limits)


def mazes(out: Path = _FIGURES / "mazes.png") -> None:
    """The nine mazes, each with its first test task (Figure 2).

    Args:
        out: the picture to write
    """
    with _panels(out, len(MAZES), 5, (2.1, 2.2)) as panels:
        for name, axes in zip(MAZES, panels):
            maze = Maze(name)
            start, goal, _ = maze.splits["test"][0]
            axes.imshow(picture(maze.walls, start, goal, [start]))
            axes.set(title=name, xticks=[], yticks=[])


def decisions(
    paths: Positional[tuple[Path, ...]] = _CLASSIC,
    env_id: tuple[str, ...] = ("Acrobot-v1", "LunarLander-v3"),
    out: Path = _FIGURES / "decisions.png",
) -> None:
    """Test return against the decisions that it takes. A line joins the means of an algorithm's
    variants, and each small dot is a seed.

    Args:
        paths: exports, run folders, or folders above them
        env_id: the environments that the runs were trained on
        out: the picture to write
    """
    found = compare(read_all(paths))
    if missing := [name for name in env_id if name not in found.mazes]:
        raise UserError(
            f"there is no run on {missing[0]}; --env-id can be {', '.join(found.mazes)}"
        )
    families: dict[str, list[str]] = {}
    for method in found.labels:
        families.setdefault(re.split(r", | \(", method)[0], []).append(method)
    with _panels(out, len(env_id), 3, (4.2, 3.4), found.caveat) as panels:
        for name, axes in zip(env_id, panels):
            for place, (family, methods) in enumerate(families.items()):
                look, means = figures.style(place), []
                named: list[float] = []  # where the labels stand, so that none covers another
                for method in (label for label in methods if found.runs(name, label)):
                    runs = found.runs(name, method)
                    points = [(100 / run["moves_per_decision"], run["return"]) for run in runs]
                    axes.scatter(*np.transpose(points), s=8, alpha=0.5, color=look["color"])
                    means.append(tuple(np.mean(points, 0)))
                    variant = _text(method.removeprefix(family).strip(", ()"))
                    if variant and all(abs(means[-1][0] - other) > 5 for other in named):
                        named.append(means[-1][0])
                        axes.annotate(variant, means[-1], (2, -11), textcoords=_OFFSET, size=8)
                if means:
                    axes.plot(*np.transpose(sorted(means)), marker="o", label=_text(family), **look)
            axes.set(title=_text(name), xlabel="Decisions per 100 moves", ylabel="Test return")
            axes.set(xlim=(0, 118))


def tabular(
    path: Positional[Path] = _RESULTS / "tabular_curves.npz",
    out: Path = _FIGURES / "tabular.png",
    score: Literal["return", "decisions"] = "return",
) -> None:
    """Tabular Q-learning and TempoRL: the greedy episodes, over seeds and growing windows.

    Args:
        path: the curves.npz of a run of temporl_tabular.py
        out: the picture to write
        score: the return (Figure 3a) or the number of decisions (Figure 3b)
    """
    settings: dict[str, dict[int, np.ndarray]] = {}
    try:
        for name, (returns, decisions) in np.load(path).items():
            world, schedule, skip = name.split("_")
            curve = returns if score == "return" else decisions
            settings.setdefault(f"{world}, {schedule} ε", {})[int(skip)] = curve
    except (ValueError, AttributeError, EOFError):
        raise UserError(f"{path} is not a curves.npz of temporl_tabular.py") from None
    with _panels(out, len(settings), 3, (3.7, 2.4)) as panels:
        for (title, by_skip), axes in zip(settings.items(), panels):
            for skip, curve in by_skip.items():
                ends = np.unique(np.geomspace(1, len(curve), 50).round().astype(int))
                means = [part.mean() for part in np.split(curve, ends[:-1])]
                axes.semilogx(
                    ends, means, label=f"TempoRL, up to {skip}" if skip > 1 else "Q-learning"
                )
            limits = (-1.05, 1.05) if score == "return" else (0, 105)
            axes.set(title=title, xlabel="Episodes", ylabel=score.capitalize(), ylim=limits)


def everything(out: Path = _FIGURES) -> None:
    """Every figure of the docs, from results/.

    Args:
        out: the folder for the pictures
    """
    for name in "main", "replay":
        curves((_RESULTS / f"{name}.runs.jsonl",), out / f"{name}.png")
    curves((_RESULTS / "image.runs.jsonl",), out / "image.png", title="On the paper's image")
    for draw in mazes, tabular, decisions:
        draw(out=out / f"{draw.__name__}.png")


if __name__ == "__main__":
    with short_errors():
        draws = curves, decisions, mazes, tabular
        commands = {"all": everything} | {draw.__name__: draw for draw in draws}
        tyro.extras.subcommand_cli_from_dict(commands)  # type: ignore[arg-type]
