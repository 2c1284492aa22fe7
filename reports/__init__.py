"""Many runs: finding and grouping their results, and the statistics, tables and figures."""

from . import figures, pairs, scores, statistics
from .groups import Group, choose_methods, group_results, matching, unknown_method
from .results import (
    Result,
    add_outcomes,
    caveat,
    curve,
    export_results,
    find_results,
    read_results,
    without_episodes,
)
from .statistics import Interval
from .tables import Bold, Style, Table

__all__ = [
    "Bold", "Group", "Interval", "Result", "Style", "Table", "add_outcomes", "caveat",
    "choose_methods", "curve", "export_results", "figures", "find_results", "group_results",
    "matching", "pairs", "read_results", "scores", "statistics", "unknown_method",
    "without_episodes",
]  # fmt: skip
