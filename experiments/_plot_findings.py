"""The figures that answer one experiment's question. They are commands of `experiments.plot`."""

from pathlib import Path

import numpy as np
from tyro.conf import Positional

import maze_env
from maze_env import UserError
from protoseq.reports import figures, statistics
from protoseq.reports.comparison import Comparison, compare
from protoseq.reports.results import curve

from ._findings import PARTS, by_slip, lead_parts
from ._pool import read

_FIGURES, _RESULTS = Path("runs/figures"), Path("results")
_panels, _text = figures.panels, figures.literal


def difference(
    paths: Positional[tuple[Path, ...]] = (_RESULTS / "reward.runs.jsonl",),
    out: Path = _FIGURES / "difference.png",
    methods: tuple[str, ...] = (),
) -> None:
    """One method's validation ASR less another's, during training (Figures 4 and 6).

    Args:
        paths: exports, run folders, or folders above them
        out: the picture to write
        methods: the two methods; the second is subtracted from the first
    """
    found = compare(read(paths), methods)
    if len(found.methods) != 2:
        raise UserError(f"--methods must name two of {'; '.join(found.methods)}")
    gaps = {}
    for maze in found.mazes:
        a, b = (
            {run["seed"]: curve(run, "asr") for run in found.runs(maze, method)}
            for method in found.methods
        )
        pairs = [(a[seed], b[seed]) for seed in a if seed in b]
        curves = [curve for pair in pairs for curve in pair]
        if pairs and (steps := sorted(set(curves[0]).intersection(*curves))):
            gaps[maze] = steps, np.array([[x[s] - y[s] for s in steps] for x, y in pairs])
    if not gaps:
        raise UserError("the two methods have no maze and seed with an ASR in common")
    title = f"{' less '.join(map(_text, found.methods))}, with its 95% interval{found.caveat}"
    with _panels(out, len(gaps), 3, (3.7, 2.7), title) as panels:
        for (maze, (steps, values)), axes in zip(gaps.items(), panels):
            thousands = np.array(steps) / 1000
            axes.axhline(0, color="0.6", linewidth=1)
            axes.plot(thousands, values.mean(0))
            axes.fill_between(thousands, *statistics.bounds(values, "t"), alpha=0.13)
            axes.set(title=_text(maze), xlabel="Thousand moves", ylabel="Δ validation ASR")
            axes.set(xlim=0, ylim=(-1, 1))


def on_one_maze(paths: tuple[Path, ...], env_id: str) -> tuple[Comparison, dict[str, list]]:
    found, name = compare(read(paths)), Path(env_id).name
    played = {method: runs for method in found.methods if (runs := found.runs(name, method))}
    if not played or "example" not in found.on(name)[0]:
        raise UserError(f"there is no run on {name}; --env-id can be {', '.join(found.mazes)}")
    return found, played


def failures(
    paths: Positional[tuple[Path, ...]] = (_RESULTS / "main.runs.jsonl",),
    env_id: str = "16x16_obstacles_25",
    out: Path = _FIGURES / "failures.png",
) -> None:
    """For each goal, the share of its test tasks that a method fails, over all seeds.

    Args:
        paths: exports, run folders, or folders above them
        env_id: the maze, or the map file, that the runs were trained on
        out: the picture to write
    """
    found, played = on_one_maze(paths, env_id)
    with _panels(out, len(played), 4, (2.4, 2.5), found.caveat) as panels:
        for (method, runs), axes in zip(played.items(), panels):
            maze = maze_env.Maze(env_id, **maze_env.maze_settings(runs[0]["args"]))
            if maze.hashes()["maze_hash"] != runs[0]["maze_hash"]:
                raise UserError(f"{method} was tested on other tasks than {env_id} has now")
            axes.imshow(maze.walls, cmap="Greys", vmax=2)
            shown = axes.imshow(_failed_share(maze, runs), cmap="YlOrRd", vmin=0, vmax=1)
            axes.set(title=_text(method), xticks=[], yticks=[])
        axes.figure.colorbar(shown, ax=panels, label="Share of the goal's tasks failed", shrink=0.7)


def _failed_share(maze: maze_env.Maze, runs: list[maze_env.Result]) -> np.ndarray:
    """By cell; NaN where no test task has its goal."""
    tried, failed = np.zeros((2, *maze.walls.shape))
    for run in runs:
        for task, success in zip(sorted(maze.splits["test"]), run["successes"], strict=True):
            tried[task.goal] += 1
            failed[task.goal] += success == "0"
    return failed / np.where(tried, tried, np.nan)


def lead(
    paths: Positional[tuple[Path, ...]] = (_RESULTS / "main.runs.jsonl",),
    out: Path = _FIGURES / "lead.png",
) -> None:
    """GPS's lead over DQN in test ASR, in three parts: their means, and a dot per seed.

    Args:
        paths: the export of the experiment `lead`
        out: the picture to write
    """
    parts = lead_parts(compare(read(paths)))
    if not parts:
        raise UserError("this figure needs the export of the experiment `lead`")
    with _panels(out, 1, 1, (8, 1 + 0.5 * len(parts))) as [axes]:
        for place, name in enumerate(PARTS):
            rows = np.arange(len(parts)) + (place - 1) / 4
            values = [each[place] for each in parts.values()]
            axes.barh(rows, list(map(np.mean, values)), 0.24, label=name)
            for row, seeds in zip(rows, values):
                axes.plot(seeds, [row] * len(seeds), "k.", markersize=3)
        axes.axvline(0, color="0.6", linewidth=1)
        axes.set_yticks(range(len(parts)), map(_text, parts))
        axes.set(xlabel="What it adds to the test ASR")
        axes.invert_yaxis()


def slip(
    paths: Positional[tuple[Path, ...]] = (_RESULTS / "slip.runs.jsonl",),
    out: Path = _FIGURES / "slip.png",
) -> None:
    """Success, decisions and the length of sequences against --slip.

    Args:
        paths: the export of the experiment `slip`
        out: the picture to write
    """
    runs = by_slip(compare(read(paths)))
    if not runs:
        raise UserError("this figure needs the export of the experiment `slip`")
    mazes, methods = (list(dict.fromkeys(names)) for names in zip(*runs))
    scores = {"asr": "ASR", "sgf": "Decisions (SGF)", "moves_per_decision": "Moves per decision"}
    title = "Test scores: the mean over the seeds, with its standard error"
    with _panels(out, 3 * len(mazes), 3, (3.4, 2.5), title) as panels:
        for (maze, method), each in runs.items():
            for (score, label), axes in zip(scores.items(), panels[3 * mazes.index(maze) :]):
                values = [np.array([run[score] for run in seeds], float) for seeds in each.values()]
                low, high = np.array([statistics.bounds(v, "se") for v in values]).T
                look = figures.style(methods.index(method))
                axes.plot(list(each), (low + high) / 2, marker="o", label=method, **look)
                axes.fill_between(list(each), low, high, fc=look["color"], alpha=0.13)
                axes.set(title=_text(maze), xlabel="Slip", ylabel=label, xticks=list(each))


def dial(
    paths: Positional[tuple[Path, ...]] = (_RESULTS / "dial.runs.jsonl",),
    out: Path = _FIGURES / "dial.png",
) -> None:
    """Return against decisions, where only the first k moves of each plan are executed.

    Args:
        paths: the export of the experiment `dial`
        out: the picture to write
    """
    found = compare(read(paths))
    if not any(", first " in label for label in found.controls):
        raise UserError("this figure needs the export of the experiment `dial`")
    with _panels(out, 1, 1, (6, 3.4), "Means over the seeds, with k beside the points") as [axes]:
        for method in found.methods:
            cuts = [found.runs(found.mazes[0], m) for m in found.controls if f"{method}," in m]
            points = [np.mean([(run["sgf"], run["return"]) for run in runs], 0) for runs in cuts]
            axes.plot(*np.transpose(points), marker="o", label=_text(method))
            for k in 1, 2, 3, len(points):
                axes.annotate(k, points[k - 1], (0, 6), textcoords="offset points", ha="center")
        axes.margins(0.1)
        axes.set(xlabel="Decisions (SGF)", ylabel="Test return")


def decisions(
    paths: Positional[tuple[Path, ...]] = (
        _RESULTS / "mujoco.runs.jsonl",
        _RESULTS / "hopper.runs.jsonl",
    ),
    env_id: str = "Hopper-v5",
    out: Path = _FIGURES / "decisions.png",
) -> None:
    """Test return against the decisions that it takes, a dot per seed.

    Args:
        paths: exports, run folders, or folders above them
        env_id: the environment that the runs were trained on
        out: the picture to write
    """
    found = compare(read(paths))
    if env_id not in found.mazes:
        raise UserError(f"there is no run on {env_id}; --env-id can be {', '.join(found.mazes)}")
    with _panels(out, 1, 1, (6, 3.6), _text(env_id) + found.caveat) as [axes]:
        for method in found.methods:
            if runs := found.runs(env_id, method):
                points = [(100 / run["moves_per_decision"], run["return"]) for run in runs]
                axes.scatter(*np.transpose(points), label=_text(method))
        axes.set(xlabel="Decisions per 100 moves", ylabel="Test return", xlim=(0, 105))
