"""Continue a run from its resume.pt, or begin one with another's networks (--weights-from)."""

import random
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from mazes import UserError, digest, note

from .flags import BOOKKEEPING, flag
from .identity import plain
from .settings import read_source
from .sparse_cnn import swap_layout
from .wrappers import restore_wrappers, wrapper_state

_MAY_CHANGE = BOOKKEEPING | {"total_timesteps", "exp_name", "val_frequency", "test_frequency"}


class SavedColumns:
    """Lets `Run.resume` store a replay buffer whose `columns` are filled from the first row on."""

    columns: list[torch.Tensor]
    added: int

    def state_dict(self) -> dict[str, Any]:  # without a copy, a slice is saved with all rows
        filled = [x[: self.added].clone() if self.added < len(x) else x for x in self.columns]
        return {"added": self.added, "columns": filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        for column, saved in zip(self.columns, state["columns"], strict=True):
            column[: len(saved)] = saved


class RandomStreams:
    """Every source of randomness that a script may draw from."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env

    def _generators(self) -> list[np.random.BitGenerator]:
        return [self._env.np_random.bit_generator, self._env.action_space.np_random.bit_generator]

    def state_dict(self) -> dict[str, Any]:
        numpy: Any = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            "env": [generator.state for generator in self._generators()],
            "wrappers": wrapper_state(self._env),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])
        for generator, saved in zip(self._generators(), state["env"], strict=True):
            generator.state = saved
        restore_wrappers(self._env, state["wrappers"])


def states_of(parts: dict[str, Any]) -> dict[str, Any]:
    states = {name: part.state_dict() for name, part in parts.items()}
    for name, part in parts.items():
        if isinstance(part, torch.optim.Optimizer):
            states[name] = swap_layout(part, states[name])
    return states


def restore(parts: dict[str, Any], states: dict[str, Any], path: Path) -> None:
    try:
        for name, part in parts.items():
            if isinstance(part, torch.optim.Optimizer):  # `capturable` belongs to the device
                for saved, group in zip(states[name]["param_groups"], part.param_groups):
                    saved["capturable"] = group.get("capturable", False)
                states[name] = swap_layout(part, states[name])
            if name in states or not isinstance(part, SavedColumns):  # a new buffer starts empty
                part.load_state_dict(states[name])
    except (KeyError, RuntimeError, ValueError) as error:
        raise UserError(f"the {name} in {path} does not fit the script as it is now") from error


def check_same_run(saved: dict[str, Any], wanted: dict[str, Any], folder: Path) -> None:
    """Refuse, by name, every difference between the run in a folder and the one asked for.

    A flag that only one of them has must be at its default there.
    """
    old = wanted["args"] | wanted["defaults"] | plain(saved["args"])
    new = wanted["args"]
    if saved["defaults"] is not None:
        new = saved["args"] | saved["defaults"] | new
    differences = [
        f"{flag(name)} was {old[name]}, not {new[name]}"
        for name in new
        if name not in _MAY_CHANGE and old[name] != new[name]
    ]
    if saved["script"] != wanted["script"]:
        differences = [f"it was made by {saved['script']}"]
    elif saved["env_id"] != wanted["env_id"] and "maze_hash" not in saved.keys() & wanted.keys():
        differences = [f"--env-id was {saved['env_id']}, not {wanted['env_id']}"]
    elif saved.get("walls_hash") != wanted.get("walls_hash"):
        differences = [f"its map or its tasks have changed; it was trained on {saved['env_id']}"]
    elif not differences and saved.get("maze_hash") != wanted.get("maze_hash"):
        differences = ["its map or its tasks have changed"]
    elif not _same_start(saved, old.get("weights_from"), new["weights_from"]):
        differences = [f"--weights-from was {old.get('weights_from')}, not {new['weights_from']}"]
    elif not differences and saved["exact_kwargs"] not in (None, wanted["exact_kwargs"]):
        differences = ["its --env-kwargs had other values"]
    elif saved["defaults"] is not None and saved["wrappers"] != wanted["wrappers"]:
        differences = [f"its wrappers were {saved['wrappers']}, not {wanted['wrappers']}"]
    if differences:
        raise UserError(
            f"{folder} holds another run ({'; '.join(differences)}); use a new --run-dir"
        )


def _same_start(saved: dict[str, Any], old: str | None, new: str | None) -> bool:
    """The source may have been deleted since, or moved."""
    if not old or not new or Path(old).resolve() == Path(new).resolve():
        return bool(old) == bool(new)
    return saved.get("start_weights") == origin(read_source(new))["start_weights"]


# --- Warm starts ---


def check_source(name: str, source: dict[str, Any], args: Any, policy: nn.Module) -> None:
    """Refuse a checkpoint whose weights do not fit this run's policy, or mean something else."""
    _check_shapes(name, source["policy"], policy)
    theirs = source["args"]
    if "latent_size" in theirs and theirs["decoder_hash"] != getattr(args, "decoder_hash", None):
        raise UserError(f"the actor of {name} was trained for another decoder; see --decoder-path")
    if "maze_hash" in source and args.maze and theirs["observation"] != args.observation:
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
    weights = b"".join(each.numpy().tobytes() for each in source["policy"].values())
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
