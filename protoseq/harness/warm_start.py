"""Begin a run with another's networks (--weights-from)."""

from pathlib import Path
from typing import Any

from torch import nn

from mazes import UserError, digest, note

from . import files
from .flags import BOOKKEEPING


def read_source(name: str) -> dict[str, Any]:
    """The checkpoint that --weights-from names."""
    path = Path(name, "best.pt") if Path(name).is_dir() else Path(name)
    source = files.load(path, "checkpoint")
    if "critic" not in source and source["stored_format"] < 3 and path.with_stem("resume").exists():
        parts = files.load(path.with_stem("resume"), "resume")["parts"]
        source["critic"] = parts.get("target_critic")
    return source


def check_source(source: dict[str, Any], header: dict[str, Any], policy: nn.Module) -> None:
    """Refuse a checkpoint whose weights do not fit this run's policy, or mean something else."""
    theirs, ours = source["args"], header["args"]
    name = ours["weights_from"]
    _check_shapes(name, source["policy"], policy)
    if "latent_size" in theirs and theirs["decoder_hash"] != ours.get("decoder_hash"):
        raise UserError(f"the actor of {name} was trained for another decoder; see --decoder-path")
    on_mazes = "maze_hash" in source and "maze_hash" in header
    if on_mazes and theirs["observation"] != ours["observation"]:
        raise UserError(f"{name} was trained on --observation {theirs['observation']}")


def _check_shapes(name: str, weights: dict[str, Any], network: nn.Module) -> None:
    theirs = {key: tuple(value.shape) for key, value in weights.items()}
    ours = {key: tuple(value.shape) for key, value in network.state_dict().items()}
    if wrong := [key for key in ours | theirs if theirs.get(key) != ours.get(key)]:
        there, here = (shapes.get(wrong[0], "missing") for shapes in (theirs, ours))
        advice = "the script, the observations, the actions and the layers must be alike"
        raise UserError(f"{wrong[0]} is {there} in {name}, and {here} here; {advice}")


def origin(source: dict[str, Any]) -> dict[str, str]:
    """How tables name the source. It is the same for all seeds of one method."""
    settings = {k: v for k, v in source["args"].items() if k not in {"seed", *BOOKKEEPING}}
    if not source["args"].get("decoder_path"):  # the usual one differs a little between processors
        settings.pop("decoder_hash", None)
    weights = b"".join(tensor.numpy().tobytes() for tensor in source["policy"].values())
    return {
        "start_weights": digest(weights),
        "start": f"{source['algorithm']} on {Path(source['env_id']).name}",
        "start_hash": digest(repr([sorted(settings.items()), source.get("start_hash")]).encode()),
    }


def load_networks(name: str, source: dict[str, Any], parts: dict[str, Any]) -> None:
    """The online networks and their targets alike get the kept policy and its critic."""
    for part, network in parts.items():
        kind = part.removeprefix("target_")
        if isinstance(network, nn.Module) and source.get(kind):
            _check_shapes(name, source[kind], network)
            network.load_state_dict(source[kind])
        elif isinstance(network, nn.Module) and part == kind:
            note(f"{name} holds no {part}, so that starts anew")
