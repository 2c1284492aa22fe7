"""The state of a run's parts in plain values and tensors, and the way back.

A part gives its `state_dict`. Of one that has none, such as a replay buffer, every attribute is
saved, so that nothing a user adds to it is lost.
"""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from mazes import Maze, UserError
from protoseq.adapt.carried import carried_state, legacy_state, restore_carried

_PLAIN = bool, int, float, str, bytes, type(None)
_NO_STATE = torch.device, torch.dtype, Space, gymnasium.Env, Maze


class RandomStreams:
    """Every source of randomness that a script may draw from."""

    def __init__(self, envs: Sequence[gymnasium.Env]) -> None:
        self._envs = envs

    @staticmethod
    def _generators(env: gymnasium.Env) -> list[np.random.BitGenerator]:
        return [env.np_random.bit_generator, env.action_space.np_random.bit_generator]

    def state_dict(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": legacy_state(np.random),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            "envs": [[source.state for source in self._generators(env)] for env in self._envs],
            "carried": [carried_state(env) for env in self._envs],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env, states, carried in zip(self._envs, state["envs"], state["carried"], strict=True):
            for generator, saved in zip(self._generators(env), states, strict=True):
                generator.state = saved
            restore_carried(env, carried)
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])


def states_of(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: _packed(part, name, is_attribute=True) for name, part in parts.items()}


def restore(parts: dict[str, Any], states: dict[str, Any], path: Path) -> None:
    for name, part in parts.items():
        if name not in states and not hasattr(part, "state_dict"):  # a new buffer starts empty
            continue
        try:
            if isinstance(part, torch.optim.Optimizer):  # `capturable` belongs to the device
                for saved, group in zip(states[name]["param_groups"], part.param_groups):
                    saved["capturable"] = group.get("capturable", False)
            restored = _unpacked(states[name], part)
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(f"the {name} in {path} does not fit the script as it is now") from error
        if restored is not part:
            advice = "keep it in a dict, or as an attribute of the buffer"
            raise UserError(f"{name} cannot be restored in place; {advice}")


def completed(network: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Before format 3, a photo had no `scale`: its bytes were seen as they are."""
    scales = [name for name in network.state_dict() if name.endswith(("trunk.scale", ".0.scale"))]
    return dict.fromkeys(scales, torch.tensor(1.0)) | weights


def _packed(value: Any, name: str, is_attribute: bool = False) -> Any:
    """Any other object is saved only as an attribute, where the script makes it again."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor | np.ndarray):
        return _packed_array(value)
    if type(value) in (list, tuple, set, deque):
        items = [_packed(item, name) for item in value]
        return items if isinstance(value, deque) else type(value)(items)
    if isinstance(value, dict):
        return {_packed(key, name): _packed(item, name) for key, item in value.items()}
    if is_attribute and isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if is_attribute and hasattr(value, "state_dict"):
        return value.state_dict()
    if is_attribute and hasattr(value, "__dict__") and not isinstance(value, Sequence):
        return {
            key: _packed(item, f"{name}.{key}", is_attribute=True)
            for key, item in vars(value).items()
            if _is_state(item)
        }
    cause = f"{name} holds a {type(value).__name__}, which resume.pt cannot"
    raise UserError(f"{cause}; use arrays, or write state_dict and load_state_dict")


def _is_state(value: Any) -> bool:
    is_settings = is_dataclass(value) and hasattr(value, "env_id")
    is_function = callable(value) and not hasattr(value, "state_dict")
    return not (is_settings or is_function or isinstance(value, _NO_STATE))


def _packed_array(value: Tensor | np.ndarray) -> dict[str, Any]:
    """Without the rows of zeros at its end, which is most of a young buffer."""
    array = filled = torch.as_tensor(value).detach()
    if array.ndim and array.numel() and not array[-1].any():
        used = array.reshape(len(array), -1).any(1).nonzero()
        count = int(used[-1]) + 1 if len(used) else 0
        filled = array[:count].to("cpu", copy=True)  # a slice would be saved with all its rows
    return {"filled": filled, "shape": list(array.shape), "numpy": isinstance(value, np.ndarray)}


def _unpacked(saved: Any, current: Any) -> Any:
    """`current` is what the script has made anew. It is filled in place, wherever that can be."""
    if isinstance(current, nn.Module):
        current.load_state_dict(completed(current, saved))
    elif hasattr(current, "load_state_dict"):
        current.load_state_dict(saved)
    elif isinstance(current, np.random.Generator):
        current.bit_generator.state = saved
    elif isinstance(saved, dict) and saved.keys() == {"filled", "shape", "numpy"}:
        return _unpacked_array(current, **saved)
    elif isinstance(saved, dict) and isinstance(current, dict):
        items = {key: _unpacked(item, current.get(key)) for key, item in saved.items()}
        current.clear()
        dict.update(current, items)
    elif isinstance(saved, dict) and hasattr(current, "__dict__"):
        for key, item in saved.items():
            setattr(current, key, _unpacked(item, getattr(current, key, None)))
    elif isinstance(saved, dict):
        return _unpacked(saved, {})
    elif isinstance(saved, list | tuple):
        before = list(current) if isinstance(current, list | tuple) else []
        before += [None] * (len(saved) - len(before))
        restored = [_unpacked(item, old) for item, old in zip(saved, before)]
        if not isinstance(current, list | deque):
            return type(saved)(restored)
        current.clear()
        current.extend(restored)
    else:
        return saved
    return current


def _unpacked_array(current: Any, filled: Tensor, shape: list[int] | None, numpy: bool) -> Any:
    """A `shape` of None, from before format 5, stands for that of the `current` array."""
    is_array = isinstance(current, Tensor | np.ndarray)
    fits = is_array and shape in (None, list(current.shape))
    if not fits:
        device = current.device if isinstance(current, Tensor) else "cpu"
        current = filled.new_empty(shape or (), device=device)
        current = current.numpy() if numpy else current
    array = torch.as_tensor(current).detach()
    if array.ndim:
        array[: len(filled)], array[len(filled) :] = filled, 0
    else:
        array.copy_(filled)
    return current
