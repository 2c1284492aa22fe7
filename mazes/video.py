"""Pictures of mazes and episodes, drawn without a display."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from .files import replacing
from .grid import Cell, Walls
from .maze import Maze
from .scoring import Episode
from .tasks import cell_index


def picture(
    walls: Walls, start: Cell, goal: Cell, path: Sequence[Cell], decisions: Sequence[Cell] = ()
) -> Image.Image:
    """The agent (red) at the end of its `path` to the goal (green), and its decisions (orange)."""
    size = max(2, 384 // max(walls.shape))
    pixels = np.where(walls[..., None], (57, 65, 77), (247, 247, 242)).astype(np.uint8)
    image = Image.fromarray(pixels.repeat(size, axis=0).repeat(size, axis=1))
    pen = ImageDraw.Draw(image)

    def centre(cell: Cell) -> tuple[float, float]:
        return (cell[1] + 0.5) * size, (cell[0] + 0.5) * size

    def box(cell: Cell, radius: float) -> list[float]:
        x, y = centre(cell)
        return [x - radius * size, y - radius * size, x + radius * size, y + radius * size]

    pen.rectangle(box(start, 0.45), "#b5cdeb")
    pen.rectangle(box(goal, 0.45), "#3aa655")
    pen.line([centre(cell) for cell in path], "#3b73b9", max(1, size // 7), joint="curve")
    for cell in decisions:
        pen.ellipse(box(cell, 0.22), "#f39c12")
    pen.ellipse(box(path[-1], 0.33), "#d6403a")
    return image


def frames(maze: Maze, episode: Episode) -> Iterator[Image.Image]:
    """One picture before the first move, and one after each."""
    start, goal, _ = episode.task
    cell, path, decisions = cell_index(maze.walls, start), [start], []
    yield picture(maze.walls, start, goal, path)
    for plan in episode.plans:
        decisions.append(path[-1])
        for move in plan:
            cell = int(maze.successor[cell, int(move)])
            path.append(divmod(cell, maze.walls.shape[1]))
            yield picture(maze.walls, start, goal, path, decisions)


def write_gif(path: Path, maze: Maze, episodes: Sequence[Episode]) -> None:
    def images() -> Iterator[Image.Image]:
        for episode in episodes:
            for frame in frames(maze, episode):
                yield frame
            yield from [frame] * 6  # a pause at the end

    rest = images()
    with replacing(path) as file:
        next(rest).save(file, "GIF", save_all=True, append_images=rest, duration=110, loop=0)
