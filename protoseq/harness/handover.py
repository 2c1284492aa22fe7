"""A run of the earlier GPS+ goes on in the file that keeps that design, from its old command."""

import runpy
import sys
from pathlib import Path

from .files import stored_run
from .upgrade import EARLIER_GPS_PLUS

EARLIER_SCRIPT = Path(__file__).parents[1] / EARLIER_GPS_PLUS


def hand_over(folder: Path, argv: list[str]) -> None:
    """If the folder holds such a run, continue it with these flags, and exit."""
    is_there = Path(sys.argv[0]).name == EARLIER_GPS_PLUS
    if not is_there and stored_run(folder).get("script") == EARLIER_GPS_PLUS:
        sys.argv[1:] = argv
        runpy.run_path(str(EARLIER_SCRIPT), run_name="__main__")
        sys.exit()
