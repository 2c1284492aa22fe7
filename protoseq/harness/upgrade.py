"""The one place that knows how stored files have changed. Every reader passes through it."""

from pathlib import Path
from typing import Any

from mazes import UserError

FORMAT = 3  # of checkpoints, decoder files, test.json and exports


def upgrade(path: str | Path, content: dict[str, Any]) -> dict[str, Any]:
    """Give the content of a stored file today's form. The file itself is left as it is.

    A flag that a stored run lacks is not filled in here, since it may be a user's own: whoever
    reads it takes the flag's default (see `presets.default_of` and a result's `defaults`).
    """
    if content.get("format") not in range(1, FORMAT + 1):
        found = content.get("format")
        raise UserError(f"{path} has format {found}; this version reads formats 1 to {FORMAT}")
    if content["format"] == 1 and "algorithm" in content:
        # Format 1 was scored on the bare maze, and knew no flag beyond those in its `args`.
        content |= {"wrappers": [], "defaults": None}
        if "walls" in content:
            content |= {"marked": None, "statistics": {}}
        if "parts" in content:
            content["parts"]["random streams"]["wrappers"] = {}
            content["best"] = content["best"] and content["best"] | {"statistics": {}}
    if content["format"] <= 2 and "algorithm" in content:
        content["exact_kwargs"] = None  # unknown
        if content.get("best"):  # it may have been scored by a normalised reward
            content["best"]["merit"] = None
    return content | {"format": FORMAT}
