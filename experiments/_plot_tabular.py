"""The figures of "Towards TempoRL: Learning When to Act", as commands of `experiments.plot`."""

from pathlib import Path
from typing import Literal, get_args

import numpy as np
from tyro.conf import Positional

import maze_env
from maze_env import UserError
from protoseq import temporl_tabular  # type: ignore[attr-defined]
from protoseq.reports import figures

_FIGURES, _RESULTS = Path("runs/figures"), Path("results")
_panels = figures.panels


def _label(skip: int) -> str:
    return f"TempoRL, skips up to {skip}" if skip > 1 else "Q-learning"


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
                axes.semilogx(ends, means, label=_label(skip))
            limits = (-1.05, 1.05) if score == "return" else (0, 105)
            axes.set(title=title, xlabel="Episodes", ylabel=score.capitalize(), ylim=limits)


def _greedy_path(world: maze_env.World, skip: int) -> tuple[list[int], list[int]]:
    """The cells that a newly trained agent visits, and those at which it decides."""
    trained = temporl_tabular.train(temporl_tabular.Args(world, "log", skip))
    env = maze_env.CliffEnv(world)
    path, decisions = [env.reset()[0]], []
    while True:
        decisions.append(cell := path[-1])
        move = int(trained.q[cell].argmax())
        for _ in range(skip - trained.skip_q[cell, move, ::-1].argmax()):  # the longest of the best
            cell, _, terminated, truncated, _ = env.step(move)
            path.append(cell)
            if terminated or truncated:
                return path, decisions


def worlds(out: Path = _FIGURES / "worlds.png") -> None:
    """The cliff worlds, and where each agent decides (Figure 2). It trains for a few seconds.

    Args:
        out: the picture to write
    """
    names = get_args(maze_env.World)
    with _panels(out, len(names), 3, (3.7, 2.4)) as panels:
        for world, axes in zip(names, panels):
            env = maze_env.CliffEnv(world, "ansi")
            env.reset()
            cells = np.array([list(row) for row in env.render().split()])
            axes.imshow(cells == "X", cmap="Greys", vmax=1.5)
            for skip, size in (1, 11), (7, 5):
                path, decisions = (
                    np.divmod(each, cells.shape[1])[::-1] for each in _greedy_path(world, skip)
                )
                [line] = axes.plot(*path, linewidth=1)
                look = {"color": line.get_color(), "markersize": size}
                axes.plot(*decisions, "o", label=_label(skip), **look)
            for name, symbol in ("S", "A"), ("G", "G"):
                axes.text(*np.argwhere(cells == symbol)[0, ::-1] + (0.2, -0.2), name)
            axes.set(title=world, xticks=[], yticks=[])
