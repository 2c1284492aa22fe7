"""Masks of legal actions: where an environment keeps them, and where a policy finds them."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Space
from torch import Tensor

from mazes import UserError

from .actions import MaskedDiscrete

MASK = "action_mask"
MASK_KEYS = MASK, "action_masks"
NOTHING_LEGAL = "the action mask allows nothing, though the episode has not ended"


def legal_moves(obs: Tensor, action_space: Space) -> Tensor | None:
    """[B, moves]: which moves are legal in these observations; None, if there are no masks.

    Where none is, as at an episode's end, all count as legal, so that a maximum stays finite.
    """
    if not isinstance(action_space, MaskedDiscrete):
        return None
    numbers = obs[:, :, 0, 0] if obs.ndim == 4 else obs.flatten(1)
    legal = numbers[:, -int(action_space.n) :] > 0
    return legal | ~legal.any(1, keepdim=True)


def mask_in(holder: Any) -> Any:
    """The mask in an observation or an `info`, or None."""
    keys = [key for key in MASK_KEYS if isinstance(holder, Mapping) and key in holder]
    return holder[keys[0]] if keys else None


def find_mask(env: gymnasium.Env, obs: Any, info: dict[str, Any]) -> Any:
    for holder in obs, info:
        if (mask := mask_in(holder)) is not None:
            return mask
    for name in "action_masks", "own_mask":  # the second is that of a converted observation
        if env.has_wrapper_attr(name):
            mask = env.get_wrapper_attr(name)
            return mask() if callable(mask) else mask
    return None


def mask_entries(mask: Any) -> np.ndarray:
    """As one flat array, also where each part of an action has a mask of its own."""
    has_parts = isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0])
    return np.concatenate([np.ravel(part) for part in mask]) if has_parts else np.ravel(mask)


def is_additive(mask: Any) -> bool:
    """Such a mask is meant to be added to logits: 0 is legal, and -inf or -1e9 is not."""
    return mask is not None and bool((mask_entries(mask) < 0).any())


def mask_bits(interface: dict[str, Any], mask: Any) -> np.ndarray:
    """A bit for each value of each part of an action. No mask allows everything."""
    count = sum(interface["actions"]["sizes"])
    if mask is None:
        return np.ones(count, bool)
    entries = mask_entries(mask)
    if len(entries) != count:
        raise UserError(f"an action mask has {len(entries)} entries, but {count} are needed")
    if interface.get("additive_masks") and (entries <= 0).all():
        return entries == 0
    bits = entries != 0
    if interface.get("checked") and (entries != bits).any():
        raise UserError(f"an action mask is {entries}; give 1 for a legal action, and 0 for others")
    return bits


def legal_actions(interface: dict[str, Any], mask: Any) -> np.ndarray:
    """A bit for each of a policy's actions."""
    ends = np.cumsum(interface["actions"]["sizes"])
    parts = np.split(mask_bits(interface, mask), ends[:-1])
    return reduce(np.multiply.outer, parts).ravel()
