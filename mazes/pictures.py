"""The picture of a maze, drawn without a display."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from .grid import Cell, Walls


def picture(
    walls: Walls, start: Cell, goal: Cell, path: Sequence[Cell], decisions: Sequence[Cell] = ()
) -> Image.Image:
    """The agent (red) at the end of its `path` to the goal (green), and its decisions (orange)."""
    size = 2 * max(1, 192 // max(walls.shape))  # even, since video players need even sides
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
