"""The flags that the deep scripts share, their ranges, and how a preset fills them in."""

import argparse
import ast
import json
import math
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_type_hints

from tyro.conf import Suppress
from tyro.constructors import PrimitiveConstructorSpec

from mazes import UserError

# These say where and how a run is made and recorded, not what it learns. Files are told apart by
# their content, so the spelling of a path is among them.
BOOKKEEPING = {"run_dir", "cuda", "cuda_graphs", "num_threads", "torch_deterministic"}
BOOKKEEPING |= {"capture_video", "save_seconds", "track", "wandb_project_name", "wandb_entity"}
BOOKKEEPING |= {"env_id", "tasks", "decoder_path", "wall_symbols", "weights_from", "info_keywords"}
_FIRST = "env_id", "use_gumbel", "price", "seed", "total_timesteps", "run_dir", "capture_video"

# --- Numbers that know their range ---


@dataclass(frozen=True)
class _Range:
    wording: str
    holds: Callable[[float], bool]


def _whole_number(words: list[str]) -> int:
    if words[0].isdigit():
        return int(words[0])
    number = float(words[0])  # people type 1e6
    if not number.is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(number)


_INT = PrimitiveConstructorSpec[int](
    nargs=1,
    metavar="INT",
    instance_from_str=_whole_number,
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)


def at_most(limit: int) -> _Range:
    return _Range(f"at most {limit}", lambda x: x <= limit)


Count = Annotated[int, _INT, _Range("at least 1", lambda x: x >= 1), at_most(10**12)]
Size = Annotated[Count, at_most(100_000)]  # of a layer or a batch
Length = Annotated[Count, at_most(1000)]  # of a sequence, or of a list of them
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
    for name, annotation in get_type_hints(type(args), include_extras=True).items():
        for allowed in _ranges(annotation):
            value = getattr(args, name)
            if value == ():
                raise UserError(f"{flag(name)} needs at least one number")
            for number in value if isinstance(value, tuple | list) else [value]:
                if number is not None and not allowed.holds(number):
                    raise UserError(f"{flag(name)} must be {allowed.wording}, not {number}")


def _keywords(words: list[str]) -> dict[str, Any]:
    def value(text: str) -> Any:
        for read in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError):
                return read(text)
        return text

    if len(words) == 1 and isinstance(whole := value(words[0]), dict):
        return whole
    if not all("=" in word for word in words):
        raise ValueError("expected name=value, such as is_slippery=False")
    return {name: value(text) for name, text in (word.split("=", 1) for word in words)}


_KEYWORDS = PrimitiveConstructorSpec[dict](
    nargs="*",
    metavar="NAME=VALUE ...",
    instance_from_str=_keywords,
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda keywords: [f"{name}={value!r}" for name, value in keywords.items()],
)
Keywords = Annotated[dict, _KEYWORDS]
_Episodes = Annotated[Count, at_most(1_000_000)]

# --- The shared flags ---


def default_of(each: Field) -> Any:
    return each.default if each.default_factory is MISSING else each.default_factory()


def stored_fields(args: Any) -> list[Field]:
    """Those that a run's files list under `args`."""
    return [each for each in fields(args) if not each.metadata.get("derived")]


def _derived(default: Any = None) -> Any:
    return field(default=default, repr=False, compare=False, metadata={"derived": True})


class _FromPreset(type):
    """`Args(preset="paper", seed=2)` is the preset `paper` with another seed."""

    def __call__(cls, *values: Any, **keywords: Any) -> Any:
        args = super().__call__(*values, **keywords)
        if args.built_with is None:  # and not copied from other arguments
            given = {*(each.name for each in fields(args)[: len(values)]), *keywords}
            if args.presets and "preset" not in given:
                args.preset = args.usual_preset(args.env_id)
            if args.presets and args.preset not in args.presets:
                names = ", ".join(args.presets)
                raise UserError(f"there is no preset {args.preset!r}, only {names}")
            for name, value in args.presets.get(args.preset, {}).items():
                if name not in given:
                    setattr(args, name, value)
            args.built_with = args.preset, "preset" in given
        return args


@dataclass
class RunArgs(metaclass=_FromPreset):
    """The environment, the seed, and the run's length and folder."""

    env_id: str = "16x16_corridors"
    """a built-in maze, the path of a map file, or a Gymnasium id such as CartPole-v1"""
    preset: str = "fast"
    """a set of defaults; any other flag wins over it"""
    seed: Natural = 1
    """seed of the training; the tasks never depend on it"""
    total_timesteps: Count | None = None
    """moves to train for; if None, environment and preset decide"""
    exp_name: str | None = None
    """a name for the experiment; if None, the script's"""
    run_dir: str | None = None
    """the run's folder, where a run that is there is resumed; if None, a new one in runs/"""
    weights_from: str | None = None
    """another run's folder or best.pt, whose networks this one begins with"""
    cuda: bool = True
    """train on CUDA if there is a device"""
    torch_deterministic: bool = True
    """use cuDNN's deterministic kernels"""
    num_threads: Annotated[Count, at_most(1024)] = 1
    """CPU threads for torch"""
    capture_video: bool = False
    """write a GIF of the first test episodes"""
    save_seconds: NonNegative = 30
    """time between two saves of resume.pt"""
    val_frequency: Count = 5000
    """moves between two validations"""
    test_frequency: Count = 100_000
    """moves between two test scores of the kept policy"""
    val_size: _Episodes = 100
    """validation episodes; a maze may have fewer tasks"""
    test_size: _Episodes = 1000
    """test episodes; a maze may have fewer tasks"""
    step_limit: Count | None = None
    """moves before an episode is cut off; if None, the environment decides"""
    info_keywords: tuple[str, ...] = ()
    """numbers in an episode's last `info`, to be kept as scores"""
    track: bool = False
    """mirror the logs to Weights & Biases (needs wandb)"""
    wandb_project_name: str = "protoseq"
    """the project in Weights & Biases"""
    wandb_entity: str | None = None
    """the team in Weights & Biases"""

    # The rest are no flags. The default run length on the four easy mazes, and elsewhere:
    run_lengths: Suppress[tuple[int, int]] = _derived((100_000, 300_000))
    # The preset whose values these are, and whether it was named:
    built_with: Suppress[Any] = _derived()
    # From `resolve`: the maze, once it is read; or how any other environment is converted.
    maze: Suppress[Any] = _derived()
    interface: Suppress[Any] = _derived()

    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    usual_preset: ClassVar[Any] = None

    @classmethod
    def use_presets(cls, presets: dict[str, Any], usual_preset: Callable[[str], str]) -> None:
        """`usual_preset` takes an environment's id, and is asked where no preset is named."""
        cls.presets, cls.usual_preset = presets, staticmethod(usual_preset)

    @classmethod
    def for_flags(cls, argv: list[str] | None) -> tuple[Self, list[str]]:
        """The defaults of the preset that these flags ask for, and the flags."""
        if argv is None:  # a notebook's command line is its kernel's
            argv = [] if Path(sys.argv[0]).stem.endswith("kernel_launcher") else sys.argv[1:]
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--preset", nargs="?")
        parser.add_argument("--env-id", "--env_id", nargs="?")
        given, _ = parser.parse_known_args(argv)
        preset = given.preset if given.preset in cls.presets else None  # or tyro will object
        known: dict[str, Any] = {"env_id": given.env_id, "preset": preset}
        defaults = cls(**{name: value for name, value in known.items() if value})
        if {"-h", "--help"} & set(argv):
            # The process is about to exit, and `--help | head` should end without a traceback.
            if sys.platform != "win32" and {"-h", "--help"} & set(sys.orig_argv):
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            first = [name for name in _FIRST if hasattr(cls, name)] + ["preset"] * bool(cls.presets)
            print(f"The flags to begin with: {', '.join(map(flag, first))}\n")
        return defaults, argv


@dataclass
class MazeArgs(RunArgs):
    """Those of a script that takes our mazes."""

    observation: Literal["compact", "grid", "unmarked", "local", "places", "encodings"] = "compact"
    """mazes: a short vector; the paper's image, without its start, or 7x7 of it; or two places"""
    reward: Literal["max-level", "map-size"] = "max-level"
    """mazes: a move costs 1 / the longest task, or 1 / the map's cells (Appendix H)"""
    tasks: str | None = None
    """mazes: a Moving AI .scen file to take the tasks from"""
    min_distance: Count | None = None
    """mazes: shortest path of the easiest task; if None, the maze decides"""
    max_distance: Count | None = None
    """mazes: shortest path of the hardest task; if None, the maze decides"""
    train_size: _Episodes = 100
    """mazes: training tasks, or all where there are fewer"""
    slip: Share = 0.0
    """mazes: the probability that a random move replaces the chosen one"""
    wall_symbols: str | None = None
    """mazes: the symbols that are walls in the map file, where the file does not tell"""


@dataclass
class EnvArgs(RunArgs):
    """Those of a script that takes Gymnasium's environments."""

    env_kwargs: Keywords = field(default_factory=dict)
    """settings for gymnasium.make, such as is_slippery=False"""
    image_axes: Literal["guess", "channels-first", "channels-last", "flat"] = "guess"
    """where an observed array has its channels; `flat` makes it a vector, without the CNN"""


@dataclass
class Args(EnvArgs, MazeArgs):
    """Those of a script that takes both."""


@dataclass
class DecoderArgs(RunArgs):
    """Those of a script with a pretrained decoder."""

    decoder_path: str | None = None
    """a file from gps_pretrain_decoder.py; if None, the usual one for these actions"""
    sequence_length: Annotated[Count, at_most(100)] = 10
    """the most moves in a sequence, where no decoder is given"""

    # No flags: the decoder's file states them.
    latent_size: Suppress[int] = 16
    decoder_width: Suppress[int] = 16
    decoder_hash: Suppress[str] = ""
