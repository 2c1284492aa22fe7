"""The figures of the docs, from results/ and the shipped decoder."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from tyro.conf import Positional

import maze_env
from maze_env import UserError
from protoseq import gps_pretrain_decoder as vae  # type: ignore[attr-defined]
from protoseq.reports import figures, statistics
from protoseq.reports.comparison import compare

from ._plot_findings import decisions, dial, difference, failures, lead, on_one_maze, slip
from ._plot_tabular import tabular, worlds
from ._pool import outside_pool, read

_FIGURES, _RESULTS = Path("runs/figures"), Path("results")
_MAIN = (_RESULTS / "main.runs.jsonl",)
_ARROWS = "↑↓←→"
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
    found = compare(read(paths), methods, merge_versions)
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
    found, seeds = on_one_maze(paths, env_id)
    played = {method: runs[0] for method, runs in seeds.items()}
    maze = maze_env.Maze(env_id)
    if any("seed" in run["example"] for run in played.values()):
        raise UserError("these runs slip or have wrappers; film one with evaluate.py --video")
    with _panels(out, len(played), 4, (2.2, 2.4), found.caveat) as panels:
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
        shares = [(outside_pool(run), row) for row, run in runs if "latent_size" in run["args"]]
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


_BY_THEMSELVES = (
    mazes,
    episodes,
    novelty,
    failures,
    lead,
    slip,
    dial,
    tabular,
    worlds,
    latent,
    decisions,
)


def everything(out: Path = _FIGURES) -> None:
    """Every figure of the docs, from results/.

    Args:
        out: the folder for the pictures
    """
    for name in ("main", "places", "hindsight", "replay", "train-size"):
        curves((_RESULTS / f"{name}.runs.jsonl",), out / f"{name}.png")
    for name in ("image", "control", "mujoco"):
        curves((_RESULTS / f"{name}.runs.jsonl",), out / f"{name}.png", interval="se")
    curves(
        (_RESULTS / "best-parts.runs.jsonl",), out / "best-parts.png", "train/asr", interval="se"
    )
    curves((_RESULTS / "unseen.runs.jsonl",), out / "unseen.png", "asr", interval="se")
    for name, two in (
        ("actor-size", ("512-128-32", "512-32")),
        ("reward", ("Max-level", "Map-size")),
    ):
        difference((_RESULTS / f"{name}.runs.jsonl",), out / f"{name}.png", two)
    tabular(out=out / "tabular-decisions.png", score="decisions")
    for draw in _BY_THEMSELVES:
        draw(out=out / f"{draw.__name__}.png")


if __name__ == "__main__":
    with maze_env.short_errors():
        commands = {draw.__name__: draw for draw in (curves, difference, *_BY_THEMSELVES)}
        tyro.extras.subcommand_cli_from_dict({"all": everything} | commands)
