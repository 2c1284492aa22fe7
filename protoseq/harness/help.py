"""The first screen of a script's --help, above tyro's list of every flag."""

from typing import Any

_FIRST = {
    "env_id": "a maze such as 16x16_rooms, a map file, or a Gymnasium id",
    "use_gumbel": "sample the sequences (GPS) instead of taking the likeliest",
    "preset": "a set of defaults; any other flag wins over it",
    "seed": "the seed of the training",
    "total_timesteps": "moves to train for",
    "run_dir": "the run's folder; a run that is there is resumed",
    "learning_rate": "the learning rate of the values",
    "gamma": "the discount",
    "sequence_length": "the most moves in a sequence",
    "capture_video": "write a GIF of the first test episodes",
}


def first_flags(args: Any, has_presets: bool) -> str:
    """The flags that most runs need, of those that this script has."""
    lines = [
        f"  --{name.replace('_', '-'):<18}{meaning}"
        for name, meaning in _FIRST.items()
        if (has_presets if name == "preset" else hasattr(args, name))
    ]
    return "\n".join(["The flags to begin with (all others follow):", *lines, ""])
