"""The flags that all deep scripts share, and number types that know their range."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args

from tyro.constructors import PrimitiveConstructorSpec

from .errors import UserError


@dataclass(frozen=True)
class _Range:
    wording: str
    holds: Callable[[float], bool]


def _whole_number(words: list[str]) -> int:
    number = float(words[0])  # people type 1e6
    if not number.is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(words[0]) if words[0].isdigit() else int(number)


_INT = PrimitiveConstructorSpec[int](
    nargs=1,
    metavar="INT",
    instance_from_str=_whole_number,
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)
Count = Annotated[int, _INT, _Range("at least 1", lambda x: x >= 1)]
Natural = Annotated[int, _INT, _Range("from 0 to 4294967295", lambda x: 0 <= x < 2**32)]
Positive = Annotated[float, _Range("above 0 and finite", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[float, _Range("at least 0 and finite", lambda x: 0 <= x < math.inf)]
Share = Annotated[float, _Range("from 0 to 1", lambda x: 0 <= x <= 1)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _ranges(annotation: object) -> list[_Range]:
    if isinstance(annotation, _Range):
        return [annotation]
    return [found for part in get_args(annotation) for found in _ranges(part)]


def check_ranges(args: Any) -> None:
    """Refuse a dataclass of flags in which a number lies outside the range of its type."""
    for field in fields(args):
        value = getattr(args, field.name)
        for allowed in _ranges(field.type):
            if value == ():
                raise UserError(f"{flag(field.name)} needs at least one number")
            for number in value if isinstance(value, tuple | list) else [value]:
                if number is not None and not allowed.holds(number):
                    raise UserError(f"{flag(field.name)} must be {allowed.wording}, not {number}")


@dataclass
class Args:
    """The maze, the seed, and the run's length and folder."""

    env_id: str = "16x16_corridors"
    """a built-in maze, or the path of a map file"""
    preset: Literal["fast", "paper"] = "fast"
    """a set of defaults: `fast` takes minutes on a CPU, `paper` has the paper's CNNs"""
    seed: Natural = 1
    """seed of the training; the tasks never depend on it"""
    total_timesteps: Count | None = None
    """moves to train for (default: by maze and preset)"""
    exp_name: str | None = None
    """a name for the experiment (default: the script's)"""
    run_dir: str | None = None
    """the run's folder (default: a new one in runs/); a run that is there is resumed"""
    cuda: bool = True
    """train on CUDA if there is a device"""
    torch_deterministic: bool = True
    """use cuDNN's deterministic kernels"""
    num_threads: Count = 1
    """CPU threads for torch"""
    capture_video: bool = False
    """write a GIF of the first test episodes"""
    save_seconds: NonNegative = 30
    """time between two saves of resume.pt"""
    val_frequency: Count = 5000
    """moves between two validations"""
    test_frequency: Count = 100_000
    """moves between two test scores of the kept policy"""

    observation: Literal["compact", "grid"] = "compact"
    """a short vector for an MLP, or the paper's image for its CNN"""
    reward: Literal["max-level", "map-size"] = "max-level"
    """a move costs 1 / the longest task, or 1 / the map's cells (Appendix H)"""
    tasks: str | None = None
    """a Moving AI .scen file to take the tasks from"""
    min_distance: Count | None = None
    """shortest path of the easiest task (default: by maze)"""
    max_distance: Count | None = None
    """shortest path of the hardest task (default: by maze)"""
    step_limit: Count | None = None
    """moves before an episode is cut off (default: 2.5 x max-distance, at least 75)"""
    train_size: Count = 100
    """training tasks, or all where there are fewer"""
    val_size: Count = 100
    """validation tasks, or all where there are fewer"""
    test_size: Count = 1000
    """test tasks, or all where there are fewer"""
