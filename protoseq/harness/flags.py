"""The flags that the deep scripts share, and how a preset fills them in."""

import argparse
import signal
import sys
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from tyro.conf import Suppress

from mazes import UserError

from .handover import hand_over
from .ranges import Count, Keywords, Natural, NonNegative, Share, at_most, flag

# These say where and how a run is made and recorded, not what it learns. Files are told apart by
# their content, so the spelling of a path is among them.
BOOKKEEPING = {"run_dir", "cuda", "cuda_graphs", "num_threads", "torch_deterministic", "eval_envs"}
BOOKKEEPING |= {"capture_video", "save_seconds", "track", "wandb_project_name", "wandb_entity"}
BOOKKEEPING |= {"env_id", "tasks", "decoder_path", "wall_symbols", "weights_from", "info_keywords"}
_FIRST = "env_id", "use_gumbel", "price", "seed", "total_timesteps", "run_dir", "capture_video"
_Episodes = Annotated[Count, at_most(1_000_000)]


def default_of(setting: Field) -> Any:
    return setting.default if setting.default_factory is MISSING else setting.default_factory()


def stored_fields(args: Any) -> list[Field]:
    """Those that a run's files list under `args`."""
    return [setting for setting in fields(args) if not setting.metadata.get("unlisted")]


def as_field(setting: Field, value: Any) -> Any:
    """A value from a file, where every tuple has become a list."""
    return tuple(value) if isinstance(default_of(setting), tuple) else value


def _unlisted(default: Any = None) -> Any:
    return field(default=default, repr=False, compare=False, metadata={"unlisted": True})


class Origin(NamedTuple):
    """Where the values of some arguments came from."""

    preset: str
    given: Collection[str]  # the names that the user gave; the others are the preset's


class _FromPreset(type):
    """`Args(preset="paper", seed=2)` is the preset `paper` with another seed."""

    def __call__(cls, *values: Any, **keywords: Any) -> Any:
        args = super().__call__(*values, **keywords)
        if args.origin is not None:  # they are a copy of other arguments
            return args
        given = {setting.name for setting in fields(args)[: len(values)]} | keywords.keys()
        if args.presets and "preset" not in given:
            args.preset = args.usual_preset(args.env_id)
        if args.presets and args.preset not in args.presets:
            raise UserError(f"there is no preset {args.preset!r}, only {', '.join(args.presets)}")
        for name, value in args.presets.get(args.preset, {}).items():
            if name not in given:
                setattr(args, name, value)
        args.origin = Origin(args.preset, frozenset(given))
        return args


@dataclass
class RunArgs(metaclass=_FromPreset):
    """How a run is scored and recorded. A script shows the first six, with its own defaults."""

    env_id: str = "16x16_corridors"
    preset: str = "fast"
    seed: Natural = 1
    total_timesteps: Count | None = None
    num_envs: Annotated[Count, at_most(1024)] | None = None
    cuda: bool = True

    exp_name: str | None = None
    """a name for the experiment; if None, the script's"""
    run_dir: str | None = None
    """the run's folder, where a run that is there is resumed; if None, a new one in runs/"""
    weights_from: str | None = None
    """another run's folder or best.pt, whose networks this one begins with"""
    torch_deterministic: bool = True
    """use cuDNN's deterministic kernels"""
    num_threads: Annotated[Count, at_most(1024)] = 1
    """CPU threads for torch"""
    capture_video: bool = False
    """write a GIF of the first test episodes"""
    save_seconds: NonNegative = 30
    """time between two saves of resume.pt"""
    val_frequency: Count = 10_000
    """moves between two validations"""
    test_frequency: Count = 100_000
    """moves between two test scores of the kept policy"""
    val_size: _Episodes = 100
    """validation episodes; a maze may have fewer tasks"""
    test_size: Annotated[Natural, at_most(1_000_000)] = 1000
    """test episodes, or 0 for no test; a maze may have fewer tasks"""
    eval_envs: Annotated[Natural, at_most(1024)] = 8
    """copies of the environment that are scored on; with 0, the training's own is"""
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

    # No flags. A run's usual length on an easy maze, on any other, and on the hardest:
    run_lengths: Suppress[tuple[int, int, int]] = _unlisted((100_000, 300_000, 1_500_000))
    origin: Suppress[Any] = _unlisted()

    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    usual_preset: ClassVar[Any] = None

    @classmethod
    def use_presets(cls, presets: dict[str, Any], usual_preset: Callable[[str], str]) -> None:
        """`usual_preset` takes an environment's id, and is asked where no preset is named."""
        cls.presets, cls.usual_preset = presets, staticmethod(usual_preset)

    @classmethod
    def for_flags(cls, argv: list[str] | None) -> tuple[Self, list[str]]:
        """The defaults of the preset that these flags ask for, and the flags."""
        is_command = argv is None
        if argv is None:  # a notebook's command line is its kernel's
            argv = [] if Path(sys.argv[0]).stem.endswith("kernel_launcher") else sys.argv[1:]
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--preset", nargs="?")
        parser.add_argument("--env-id", "--env_id", nargs="?")
        parser.add_argument("--run-dir", "--run_dir", nargs="?")
        found, _ = parser.parse_known_args(argv)
        if is_command and found.run_dir:
            hand_over(Path(found.run_dir), argv)

        preset = found.preset if found.preset in cls.presets else None  # or tyro will object
        known: dict[str, Any] = {"env_id": found.env_id, "preset": preset}
        defaults = cls(**{name: value for name, value in known.items() if value})
        defaults.origin = Origin(defaults.preset, _names_in(argv))
        if {"-h", "--help"} & set(argv):
            # The process is about to exit, and `--help | head` should end without a traceback.
            if sys.platform != "win32" and {"-h", "--help"} & set(sys.orig_argv):
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            first = [name for name in _FIRST if hasattr(cls, name)] + ["preset"] * bool(cls.presets)
            print(f"The flags to begin with: {', '.join(map(flag, first))}\n")
        return defaults, argv


def _names_in(argv: list[str]) -> frozenset[str]:
    words = [word[2:].partition("=")[0] for word in argv if word.startswith("--")]
    return frozenset(word.replace("-", "_").removeprefix("no_") for word in words)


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
