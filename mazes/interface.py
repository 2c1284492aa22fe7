"""The names that `maze_env` passes on. Everything else in this package is private to it."""

from .cliff import CliffEnv, World
from .errors import UserError, note, shell_line, short_errors
from .files import digest, load, new_run_dir, replacing, save
from .flags import Args, Count, Natural, NonNegative, Positive, Share, check_ranges
from .grid import MOVES
from .maze import MAZES, Maze, maze_settings
from .memory import check_sizes
from .observations import GRID_AGENT, GRID_GOAL
from .protocol import Run
from .results import (
    Group,
    Result,
    add_outcomes,
    caveat,
    export_results,
    find_results,
    group_results,
    read_results,
)
from .scoring import Episode, play, score
from .tables import Style, Table
from .tasks import SPLITS, Task, cell_index
from .video import frames, picture

__all__ = [
    # For the scripts
    "Args", "Count", "Natural", "NonNegative", "Positive", "Share", "check_ranges", "check_sizes",
    "Run", "UserError", "short_errors", "digest", "load", "save", "new_run_dir", "replacing",
    # The benchmark
    "GRID_AGENT", "GRID_GOAL", "MAZES", "MOVES", "SPLITS", "Maze", "Task", "CliffEnv", "World",
    "cell_index", "maze_settings", "picture", "play", "score",
    # For evaluate.py and experiments/
    "Group", "Result", "Style", "Table", "add_outcomes", "export_results", "find_results",
    "group_results", "read_results", "note", "shell_line", "Episode", "frames", "caveat",
]  # fmt: skip
