"""The figures of the docs, from results and the shipped decoder. Nothing here trains."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from matplotlib.figure import Figure
from statsmodels.stats.weightstats import DescrStatsW
from tyro.conf import Positional

import maze_env
from maze_env import Result, UserError

from ._comparison import compare, read, validation_curve
from ._pool import outside_pool

if TYPE_CHECKING or __package__ == "experiments":
    import gps_pretrain_decoder as vae
else:  # installed from the wheel
    from .. import gps_pretrain_decoder as vae

_FIGURES, _RESULTS = Path("runs/figures"), Path("results")
_MAIN = (_RESULTS / "main.runs.jsonl",)
_ARROWS = "↑↓←→"


@contextmanager
def _panels(
    out: Path, count: int, columns: int, size: tuple[float, float], caveat: str = ""
) -> Iterator[list[Any]]:
    """`count` axes of `size` inches, saved with one legend for all of them."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((size[0] * columns, size[1] * rows + 0.4), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    if caveat:
        figure.suptitle(caveat)
    yield panels
    lines = {
        label: line for axes in panels for line, label in zip(*axes.get_legend_handles_labels())
    }
    if lines:
        across = max(
            1, min(len(lines), int(figure.get_figwidth() * 11 / (max(map(len, lines)) + 7)))
        )
        figure.legend(
            lines.values(), lines, loc="outside lower center", ncols=across, frameon=False
        )
    kind = out.suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--out must end in a picture's suffix, such as .png or .pdf, not {out}")
    with maze_env.replacing(out) as file:
        figure.savefig(file, format=kind, dpi=100, bbox_inches="tight")
    print(f"Wrote {out}")


def _text(words: str) -> str:
    return words.replace("$", r"\$")  # a pair of them would start a formula


def _band(runs: list[Result]) -> tuple[list[int], np.ndarray, np.ndarray, np.ndarray]:
    """The steps, the mean validation ASR, and the ends of its 95% interval over the seeds."""
    seeds = [validation_curve(run) for run in runs]
    values = np.array([list(curve.values()) for curve in seeds])
    mean = values.mean(0)
    low, high = DescrStatsW(values).tconfint_mean() if len(runs) > 1 else (mean, mean)
    return list(seeds[0]), mean, low.clip(0, 1), high.clip(0, 1)


def curves(paths: Positional[tuple[Path, ...]] = _MAIN, out: Path = _FIGURES / "main.png") -> None:
    """Validation ASR during training: the mean over the seeds, and its 95% interval.

    Args:
        paths: exports, run folders, or folders above them
        out: the picture to write
    """
    found = compare(read(paths))
    with _panels(out, len(found.mazes), 3, (3.7, 2.7), found.caveat) as panels:
        for maze, axes in zip(found.mazes, panels):
            for colour, method in enumerate(found.methods):
                if runs := found.runs(maze, method):
                    steps, mean, low, high = _band(runs)
                    thousands = np.array(steps) / 1000
                    axes.plot(thousands, mean, f"C{colour % 10}", label=_text(method))
                    axes.fill_between(thousands, low, high, fc=f"C{colour % 10}", alpha=0.13)
            axes.set(title=_text(maze), xlabel="Thousand moves", ylabel="Validation ASR")
            axes.set(xlim=0, ylim=(0, 1.02))


def mazes(out: Path = _FIGURES / "mazes.png") -> None:
    """The nine mazes, each with its first test task (Figure 2).

    Args:
        out: the picture to write
    """
    with _panels(out, len(maze_env.MAZES), 5, (2.1, 2.2)) as panels:
        for name, axes in zip(maze_env.MAZES, panels):
            maze = maze_env.Maze(name)
            start, goal, _ = maze.splits["test"][0]
            axes.imshow(maze_env.picture(maze.walls, start, goal, [start]))
            axes.set(title=name, xticks=[], yticks=[])


def episodes(
    paths: Positional[tuple[Path, ...]] = _MAIN,
    env_id: str = "16x16_rooms",
    out: Path = _FIGURES / "episodes.png",
) -> None:
    """A maze's first test task, played by each method's first seed, with its decisions in orange.

    Args:
        paths: exports, run folders, or folders above them
        env_id: the maze, or the map file, that the runs were trained on
        out: the picture to write
    """
    found, name = compare(read(paths)), Path(env_id).name
    played = {method: runs[0] for method in found.methods if (runs := found.runs(name, method))}
    if not played:
        raise UserError(f"there is no run on {name}; --env-id can be {', '.join(found.mazes)}")
    maze = maze_env.Maze(env_id)
    with _panels(out, len(played), 5, (2.2, 2.4), found.caveat) as panels:
        for (method, run), axes in zip(played.items(), panels):
            start, goal, distance, success, plans = map(
                run["example"].get, ("start", "goal", "distance", "success", "plans")
            )
            episode = maze_env.Episode(maze_env.Task(start, goal, distance), success, plans, 0)
            *_, last = maze_env.frames(maze, episode)
            axes.imshow(last)
            outcome = f"{sum(map(len, plans))} moves" if success else "failed"
            axes.set(title=_text(method), xticks=[], yticks=[])
            axes.set_xlabel(f"{len(plans)} decisions, {outcome}")


def latent(unseen: str = "11311", out: Path = _FIGURES / "latent.png") -> None:
    """A t-SNE of the pool's embeddings, and of one sequence outside it (Figure 5).

    Args:
        unseen: the sequence, as digits: 0 up, 1 down, 2 left, 3 right
        out: the picture to write
    """
    try:
        from sklearn.manifold import TSNE
    except ImportError:
        raise UserError("the t-SNE needs: pip install scikit-learn") from None
    file = maze_env.load(maze_env.DECODER_PATH, "decoder")
    pool = file["pool"].tolist()
    length = len(pool[0])
    if not 0 < len(unseen) <= length or set(unseen) - set("0123"):
        raise UserError(f"--unseen takes 1 to {length} digits from 0 to 3, not {unseen!r}")
    tokens = [*map(int, unseen), *[vae.EOS] * (length - len(unseen))]
    if tokens in pool:
        raise UserError(f"{unseen} is in the pool; an unseen sequence turns twice, or turns back")

    sequences = torch.tensor([*pool, tokens])
    encoder = vae.make_encoder(file["args"]["latent_size"], length, vae.TOKENS)
    encoder.load_state_dict(file["encoder"])
    means = encoder(F.one_hot(sequences, vae.TOKENS).float()).chunk(2, dim=1)[0].detach()
    nearest = (means[:-1] - means[-1]).norm(dim=1).argsort()[:3].tolist()
    points = TSNE(random_state=0).fit_transform(means.numpy())

    def arrows(*rows: int) -> str:
        moves = [[move for move in sequences[row] if move != vae.EOS] for row in rows]
        return ",  ".join("".join(_ARROWS[move] for move in each) for each in moves)

    with _panels(out, 1, 1, (7, 5.2)) as [axes]:
        dots = axes.scatter(*points[:-1].T, c=(sequences[:-1] != vae.EOS).sum(1), s=22)
        axes.scatter(*points[-1], c="red", marker="*", s=220, label=f"Unseen: {arrows(-1)}")
        label = f"Nearest in the latent space: {arrows(*nearest)}"
        axes.scatter(*points[nearest].T, fc="none", ec="red", s=90, label=label)
        axes.figure.colorbar(dots, label="Moves")
        axes.set(title="The decoder's latent space (t-SNE)", xticks=[], yticks=[])


def novelty(
    paths: Positional[tuple[Path, ...]] = _MAIN, out: Path = _FIGURES / "novelty.png"
) -> None:
    """The share of generated sequences outside the decoder's pool, a dot per seed (Section 5).

    Args:
        paths: exports, run folders, or folders above them
        out: the picture to write
    """
    found, dots = compare(read(paths)), {}
    for method in found.methods + found.controls:
        runs = [(row, run) for row, m in enumerate(found.mazes) for run in found.runs(m, method)]
        shares = [(outside_pool(run), row) for row, run in runs if "decoder_path" in run["args"]]
        if known := [dot for dot in shares if dot[0] is not None]:
            dots[method] = known
    if not dots:
        raise UserError("these results hold no sequences of GPS")
    with _panels(out, 1, 1, (7.5, 1 + 0.4 * len(found.mazes)), found.caveat) as [axes]:
        for place, (method, known) in enumerate(dots.items(), 1):
            share, row = np.array(known).T
            axes.scatter(share, row + place / (len(dots) + 1) - 0.5, s=14, label=_text(method))
        for border in range(1, len(found.mazes)):
            axes.axhline(border - 0.5, color="0.9")
        axes.set_yticks(range(len(found.mazes)), map(_text, found.mazes))
        axes.set(xlabel="Share of test sequences outside the pool")
        axes.invert_yaxis()


def tabular(
    path: Positional[Path] = _RESULTS / "tabular_curves.npz", out: Path = _FIGURES / "tabular.png"
) -> None:
    """Tabular Q-learning and TempoRL: the greedy episode's return, over seeds and growing windows.

    Args:
        path: the curves.npz of a run of temporl_tabular.py
        out: the picture to write
    """
    settings: dict[str, dict[int, np.ndarray]] = {}
    try:
        for name, (returns, _) in np.load(path).items():
            world, schedule, skip = name.split("_")
            settings.setdefault(f"{world}, {schedule} ε", {})[int(skip)] = returns
    except (ValueError, AttributeError, EOFError):
        raise UserError(f"{path} is not a curves.npz of temporl_tabular.py") from None
    with _panels(out, len(settings), 3, (3.7, 2.4)) as panels:
        for (title, by_skip), axes in zip(settings.items(), panels):
            for skip, returns in by_skip.items():
                label = f"TempoRL, skips up to {skip}" if skip > 1 else "Q-learning"
                ends = np.unique(np.geomspace(1, len(returns), 50).round().astype(int))
                means = [part.mean() for part in np.split(returns, ends[:-1])]
                axes.semilogx(ends, means, label=label)
            axes.set(title=title, xlabel="Episodes", ylabel="Return", ylim=(-1.05, 1.05))


def everything(out: Path = _FIGURES) -> None:
    """Every figure of the docs, from results/.

    Args:
        out: the folder for the pictures
    """
    for name in ("main", "hindsight", "replay", "actor-size", "reward", "train-size"):
        curves((_RESULTS / f"{name}.runs.jsonl",), out / f"{name}.png")
    for draw in (mazes, episodes, novelty, tabular, latent):
        draw(out=out / f"{draw.__name__}.png")


if __name__ == "__main__":
    _ONE = (curves, mazes, episodes, latent, novelty, tabular)
    with maze_env.short_errors():
        tyro.extras.subcommand_cli_from_dict({"all": everything} | {f.__name__: f for f in _ONE})
