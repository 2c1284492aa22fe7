"""What resume.pt needs beyond `state_dict`s, and the rules for reusing a run's folder."""

import random
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from .errors import UserError
from .flags import flag

_MAY_CHANGE = {"total_timesteps", "run_dir", "cuda", "cuda_graphs", "num_threads"}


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
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])
        for generator, saved in zip(self._generators(), state["env"], strict=True):
            generator.state = saved


def restore(parts: dict[str, Any], states: dict[str, Any], path: Path) -> None:
    try:
        for name, part in parts.items():
            if isinstance(part, torch.optim.Optimizer):  # `capturable` belongs to the device
                for saved, group in zip(states[name]["param_groups"], part.param_groups):
                    saved["capturable"] = group.get("capturable", False)
            part.load_state_dict(states[name])
    except (KeyError, RuntimeError, ValueError) as error:
        raise UserError(f"the {name} in {path} does not fit the script as it is now") from error


def check_same_run(saved: dict[str, Any], wanted: dict[str, Any], folder: Path) -> None:
    """Refuse, by name, every difference between the run in a folder and the one asked for."""
    old, new = saved["args"], wanted["args"]
    if saved["script"] != wanted["script"]:
        differences = [f"it was made by {saved['script']}"]
    else:
        differences = [
            f"{flag(name)} was {old.get(name)}, not {new.get(name)}"
            for name in old | new
            if name not in _MAY_CHANGE and old.get(name) != new.get(name)
        ]
    if not differences and saved["maze_hash"] != wanted["maze_hash"]:
        differences = ["its map or its tasks have changed"]
    if differences:
        raise UserError(
            f"{folder} holds another run ({'; '.join(differences)}); use a new --run-dir"
        )
