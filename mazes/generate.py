"""Print a maze of any size.

python -m mazes.generate rooms --size 32 --seed 1 > my_rooms.txt
"""

import tyro

from .errors import one_line_errors
from .layout import Kind, generate
from .maps import draw


def _main(kind: Kind, /, size: int = 16, seed: int = 0, share: float = 0.15) -> None:
    """Print a maze.

    Args:
        kind: the kind of maze
        size: its height and width, border included
        seed: the same seed gives the same maze
        share: the share of inner cells that are obstacles (for `obstacles`)
    """
    print(draw(generate(kind, size, seed, share)))


if __name__ == "__main__":
    with one_line_errors():
        tyro.cli(_main)
