"""One run on any environment: its flags, scoring, protocol, files, resuming and video."""

from . import agents, environments, on_maze
from .actions import continuous, discrete
from .decoders import DECODER_PATH, load_decoder, load_pool
from .devices import as_cuda_graphs, prepare
from .errors import shell_line, short_errors
from .files import load, load_results, new_run_dir, replacing, save
from .flags import BOOKKEEPING, Args, DecoderArgs
from .memory import check_sizes, conv_stride
from .playing import Played
from .protocol import Run
from .ranges import (
    Count,
    Length,
    Natural,
    NonNegative,
    Positive,
    Share,
    Size,
    at_most,
    check_ranges,
)
from .resuming import SavedColumns
from .settings import read_preset, resolve, run_length

__all__ = [
    "Args", "BOOKKEEPING", "Count", "DECODER_PATH", "DecoderArgs", "Length", "Natural",
    "NonNegative", "Played", "Positive", "Run", "Share", "Size", "agents", "as_cuda_graphs",
    "at_most", "check_ranges", "check_sizes", "continuous", "conv_stride", "discrete",
    "environments", "load", "load_decoder", "load_pool", "load_results", "new_run_dir", "on_maze",
    "prepare", "read_preset", "replacing", "resolve", "run_length", "save", "shell_line",
    "short_errors", "SavedColumns",
]  # fmt: skip
