"""The worlds: layouts, map formats, tasks, observations, pictures and cliffs. No torch here."""

from .cliff import CliffEnv, World
from .errors import UserError, note, one_line_errors
from .grid import MOVES, Cell
from .maze import EASY_MAZES, HARDEST_MAZE, MAZES, Maze, is_maze, maze_settings
from .pictures import picture
from .random_mazes import RandomMazes
from .tasks import SPLITS, Task, cell_index
from .text import digest, read_text
