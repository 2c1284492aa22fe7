"""The flags that all deep scripts share."""

import ast
import json
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from tyro.conf import Suppress
from tyro.constructors import PrimitiveConstructorSpec

from mazes import digest

from .observations import Axes
from .presets import FromPreset, default_of, in_script
from .ranges import Count, Natural, NonNegative, Share, at_most

# These say where and how a run is made and recorded, not what it learns. Files are told apart by
# their content, so the spelling of a path is among them.
BOOKKEEPING = {"run_dir", "cuda", "cuda_graphs", "num_threads", "torch_deterministic"}
BOOKKEEPING |= {"capture_video", "save_seconds", "track", "wandb_project_name", "wandb_entity"}
BOOKKEEPING |= {"env_id", "tasks", "decoder_path", "wall_symbols", "weights_from"}
MAZE_FLAGS = ["observation", "reward", "tasks", "min_distance", "max_distance", "train_size"]
MAZE_FLAGS += ["slip", "wall_symbols"]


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
_Episodes = Annotated[Count, at_most(1_000_000)]


class _Notes(metaclass=FromPreset):
    """What the harness notes about an `Args`. Slots keep it out of `vars(args)`."""

    __slots__ = ("_built_with", "_origin", "_maze", "_decoder")
    _built_with: tuple[str, bool]  # the preset, and whether it was named
    _origin: "Args"  # of a resolved copy: the caller's arguments
    _maze: tuple[dict[str, Any], Any]  # a maze that has been read, after the flags that mean it
    _decoder: Path  # one that was trained for this run, and is saved with it


@dataclass
class Args(_Notes):
    """The environment, the seed, and the run's length and folder."""

    env_id: str = "16x16_corridors"
    """a built-in maze, the path of a map file, or a Gymnasium id such as CartPole-v1"""
    preset: Literal["fast", "paper"] = "fast"
    """a set of defaults: `fast` takes minutes on a CPU, `paper` has the paper's CNNs"""
    seed: Natural = 1
    """seed of the training; the tasks never depend on it"""
    total_timesteps: Count | None = None
    """moves to train for; if None, environment and preset decide"""
    exp_name: str | None = None
    """a name for the experiment; if None, the script's"""
    run_dir: str | None = None
    """the run's folder, where a run that is there is resumed; if None, a new one in runs/"""
    weights_from: str | None = field(default=None, kw_only=True)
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

    observation: Literal["compact", "grid", "unmarked", "places"] = "compact"
    """mazes: a short vector, the paper's image, or just the places of agent and goal"""
    reward: Literal["max-level", "map-size"] = "max-level"
    """mazes: a move costs 1 / the longest task, or 1 / the map's cells (Appendix H)"""
    tasks: str | None = None
    """mazes: a Moving AI .scen file to take the tasks from"""
    min_distance: Count | None = None
    """mazes: shortest path of the easiest task; if None, the maze decides"""
    max_distance: Count | None = None
    """mazes: shortest path of the hardest task; if None, the maze decides"""
    step_limit: Count | None = None
    """moves before an episode is cut off; if None, the environment's own limit, or 1000"""
    train_size: _Episodes = 100
    """mazes: training tasks, or all where there are fewer"""
    val_size: _Episodes = 100
    """validation episodes; a maze may have fewer tasks"""
    test_size: _Episodes = 1000
    """test episodes; a maze may have fewer tasks"""
    slip: Share = 0.0
    """mazes: the probability that a random move replaces the chosen one"""
    wall_symbols: str | None = None
    """mazes: the symbols that are walls in the map file, where the file does not tell"""
    env_kwargs: Annotated[dict, _KEYWORDS] = field(default_factory=dict)
    """settings for gymnasium.make, such as is_slippery=False"""
    image_axes: Axes = field(default="guess", kw_only=True)
    """where an observed array has its channels; `flat` makes it a vector, without the CNN"""

    track: bool = False
    """mirror the logs to Weights & Biases (needs wandb)"""
    wandb_project_name: str = "protoseq"
    """the project in Weights & Biases"""
    wandb_entity: str | None = None
    """the team in Weights & Biases"""

    # Not a flag. `train` leaves a folder of its own choice here and in `run_dir`, so that the same
    # arguments start a new run the next time.
    chosen_dir: Suppress[str | None] = field(default=None, repr=False, compare=False, kw_only=True)


@dataclass
class DecoderArgs(Args):
    """Those of a script with a pretrained decoder."""

    decoder_path: str | None = None
    """a file from gps_pretrain_decoder.py; if None, the usual one for these actions"""
    sequence_length: Annotated[Count, at_most(100)] = 10
    """the most moves in a sequence, where no decoder is given"""

    # Not flags: `load_decoder` reads them from the decoder's file.
    latent_size: Suppress[int] = 16
    decoder_width: Suppress[int] = 16
    decoder_hash: Suppress[str] = ""


def shared(args: Args, name: str) -> Any:
    """A shared flag that is younger than the first release, whose copies may have a namesake.

    Such a copy has no `make_env` and applies its own --slip itself, so ours stays at its default.
    In any other script, declaring a shared flag again just changes its default.
    """
    ours = Args.__dataclass_fields__[name]
    redeclared = args.__dataclass_fields__[name] is not ours
    theirs = redeclared and not hasattr(args, "_origin") and not in_script(args, "make_env")
    return default_of(ours) if theirs else getattr(args, name)


def plain(value: Any) -> Any:
    """As JSON stores it, and `weights_only` loads it."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def exact_kwargs(keywords: dict[str, Any]) -> dict[str, str]:
    """Those that `plain` would change: each as a Python literal, or as '#' and a fingerprint."""
    found = {}
    for name, value in keywords.items():
        text = repr(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, os.PathLike) or text == repr(plain(value)):
            continue
        try:
            ast.literal_eval(text)
        except (ValueError, SyntaxError):
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                text = repr(pickle.dumps(value))  # the text of a large table leaves rows out
            text = f"#{digest(text.encode())}"
        found[name] = text
    return found
