"""What resume.pt needs beyond `state_dict`s, and the rules for reusing a run's folder."""

import random
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from mazes import UserError

from .flags import BOOKKEEPING, plain
from .ranges import flag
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
    elif bool(old["weights_from"]) != bool(new["weights_from"]):
        differences = [f"--weights-from was {old['weights_from']}, not {new['weights_from']}"]
    elif not differences and saved["exact_kwargs"] not in (None, wanted["exact_kwargs"]):
        differences = ["its --env-kwargs had other values"]
    elif saved["defaults"] is not None and saved["wrappers"] != wanted["wrappers"]:
        differences = [f"its wrappers were {saved['wrappers']}, not {wanted['wrappers']}"]
    if differences:
        raise UserError(
            f"{folder} holds another run ({'; '.join(differences)}); use a new --run-dir"
        )
