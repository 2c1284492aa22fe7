"""Figures in one style, and the curves of logged scores."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mazes import UserError
from protoseq.harness.files import replacing
from protoseq.harness.scoring import INFO

from .results import Result, curve
from .scores import score as score_named
from .statistics import Interval, bounds

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"]
_DASHES = ["-", "--", ":", "-."]
_SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}


def style(place: int) -> dict[str, str]:
    """Of the line of the method at this place."""
    turn, colour = divmod(place, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


def literal(words: str) -> str:
    """A pair of $ would start a formula, and a legend hides what starts with _."""
    return " " * words.startswith("_") + words.replace("$", r"\$")


@contextmanager
def panels(
    out: Path, count: int, columns: int, size: tuple[float, float], title: str = ""
) -> Iterator[list[Any]]:
    """`count` axes of `size` inches, saved with one legend for all of them."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = min(count, columns)
    rows = math.ceil(count / columns)
    with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # TrueType, not Type 3
        figure = Figure((size[0] * columns, size[1] * rows + 0.4), layout="constrained")
        if (kind := out.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
            raise UserError(
                f"--out must end in a picture's suffix, such as .png or .pdf, not {out}"
            )
        made = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
        for axes in made:
            axes.set_prop_cycle(color=_COLOURS)
        if title:
            figure.suptitle(title, fontsize="medium", wrap=True)
        yield made
        lines = {
            name: line for axes in made for line, name in zip(*axes.get_legend_handles_labels())
        }
        if lines:
            room = int(figure.get_figwidth() * 11 / (max(map(len, lines)) + 7))
            across = max(1, min(len(lines), room))
            more_rows = (len(lines) - 1) // across  # of the legend, which must not squash the axes
            figure.set_figheight(figure.get_figheight() + 0.22 * more_rows)
            figure.legend(
                lines.values(), lines, loc="outside lower center", ncols=across, frameon=False
            )
        with replacing(out) as file:
            figure.savefig(file, format=kind, dpi=100, bbox_inches="tight")
    print(f"Wrote {out}")


def _logged(run: Result, tag: str) -> dict[int, float]:
    """From the run's history; or from the TensorBoard log beside its test.json."""
    split, _, name = tag.partition("/")
    if split in _SPLITS:
        return curve(run, INFO + name, split) or curve(run, name.lower(), split)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if Path(run["source"]).name != "test.json":
        raise UserError(f"{tag} is only in a run's own folder, not in {run['source']}")
    events = EventAccumulator(str(Path(run["source"]).parent), {"scalars": 0}).Reload()
    known = tag in events.Tags()["scalars"]
    return {event.step: event.value for event in events.Scalars(tag)} if known else {}


def band(runs: list[Result], tag: str, interval: Interval = "t") -> tuple[np.ndarray, ...]:
    """The steps at which every seed has a value, and there their mean, its ends, and each."""
    seeds = [_logged(run, tag) for run in runs]
    steps = sorted(set(seeds[0]).intersection(*seeds))
    values = np.array([[each[step] for step in steps] for each in seeds])
    low, high = bounds(values, interval)
    if score_named(tag.partition("/")[2]).share:
        low, high = low.clip(0, 1), high.clip(0, 1)
    return np.array(steps), values.mean(0), low, high, values


def draw_curves(
    runs: dict[str, dict[str, list[Result]]],
    methods: list[str],
    out: Path,
    score: str | None,
    interval: Interval,
    title: str,
    size: tuple[float, float],
    limits: dict[str, Any],
) -> None:
    """`runs` are by maze and by method. Without a `score`, each maze shows its main one."""
    with panels(out, len(runs), 3, size, title) as made:
        for (maze, by_method), axes in zip(runs.items(), made):
            tag = score or ("asr" if "per" in next(iter(by_method.values()))[0] else "return")
            split, name = tag.split("/", 1) if "/" in tag else ("val", tag)
            seen = []
            for method, seeds in by_method.items():
                steps, mean, low, high, every = band(seeds, f"{split}/{name}", interval)
                if len(steps):
                    look = style(methods.index(method))
                    marker = "o" if len(steps) < 4 else ""
                    axes.plot(steps / 1000, mean, label=literal(method), marker=marker, **look)
                    axes.fill_between(steps / 1000, low, high, fc=look["color"], alpha=0.13)
                    seen += [every.min(), every.max()]
            if seen and (margin := (max(seen) - min(seen)) / 20):  # few seeds' band is far wider
                axes.set(ylim=(min(seen) - margin, max(seen) + margin))
            label = f"{_SPLITS[split]}: {score_named(name).title}" if split in _SPLITS else tag
            axes.set(title=literal(maze), xlabel="Thousand moves", ylabel=literal(label), xlim=0)
            if split in _SPLITS and score_named(name).share:
                axes.set(ylim=(0, 1.02))
            axes.set(**{key: ends for key, ends in limits.items() if ends})
        if not any(axes.lines for axes in made):
            some = "val/asr, train/per, test/return, charts/episodic_return, losses/td_loss"
            raise UserError(
                f"no run here has logged {score or 'a curve'}; scores are such as {some}"
            )
