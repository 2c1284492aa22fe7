"""Between an environment's own actions and a policy's."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from mazes import UserError

MOST_ACTIONS = 10_000
Signature = dict[str, list]


class MaskedDiscrete(Discrete):
    """A policy's actions, where each of its observations ends with the mask of the legal ones."""


def signature(space: Any) -> Signature:
    """What two spaces must share to mean the same. A Box's bounds are no part of it."""
    shape = list(space.shape or ())
    if isinstance(space, MultiBinary):
        sizes = np.full(space.shape, 2)
    elif isinstance(space, MultiDiscrete):
        sizes = space.nvec
    elif isinstance(space, Discrete):
        sizes = np.array(space.n)
    else:
        return {"shape": shape}
    starts = np.zeros_like(sizes) + getattr(space, "start", 0)
    return {"shape": shape, "sizes": sizes.ravel().tolist(), "starts": starts.ravel().tolist()}


def space_of(actions: Signature, bounds: list | None, dtype: Any) -> Space:
    """A space that has this signature, and for a Box these bounds."""
    if bounds:
        low, high = np.array(bounds, dtype)
        return Box(low, high, dtype=dtype)
    sizes, starts = (np.reshape(actions[key], actions["shape"]) for key in ("sizes", "starts"))
    if not actions["shape"]:
        return Discrete(int(sizes), start=int(starts))
    return MultiDiscrete(sizes, dtype, start=starts)


def check_actions(space: Space) -> None:
    """Refuse actions that no script can take."""
    if isinstance(space, Box) and not np.issubdtype(space.dtype, np.floating):
        advice = "declare them as MultiDiscrete(high - low + 1, start=low)"
        raise UserError(f"the actions are a Box of whole numbers; {advice}")
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        kinds = "Discrete, MultiDiscrete, MultiBinary or a Box"
        raise UserError(f"the actions must be {kinds}, not {space}")
    count = math.prod(signature(space).get("sizes", []))
    if count > MOST_ACTIONS:
        raise UserError(f"{space} has {count} actions, and at most {MOST_ACTIONS} work")


def policy_space(space: Space, masked: bool = False) -> Any:
    """The same actions as a policy gives them."""
    if isinstance(space, Box):
        return Box(-1, 1, (space.low.size,), np.float32)
    count = math.prod(signature(space)["sizes"])
    return MaskedDiscrete(count) if masked else Discrete(count)


def own_action(space: Any, action: Any) -> Any:
    """A policy's action as one of this `space`."""
    if isinstance(space, Discrete):
        return int(action) + int(space.start)
    if not isinstance(space, Box):
        parts = np.reshape(np.unravel_index(action, signature(space)["sizes"]), space.shape)
        return (parts + getattr(space, "start", 0)).astype(space.dtype)
    if np.isnan(action).any():
        raise UserError("an action is not finite; the checkpoints are from before")
    share = (np.reshape(action, space.shape) + 1) / 2
    scaled = space.low + share * (space.high - space.low)
    return np.asarray(scaled.clip(space.low, space.high), space.dtype)


def action_number(actions: Signature, action: Any) -> int:
    """The reverse of `own_action`, for the discrete `actions` of this signature."""
    parts = np.ravel(action).astype(int) - actions["starts"]
    return int(np.ravel_multi_index(tuple(parts), actions["sizes"]))


def own_plans(space: Any, padded: Any) -> list[list[Any]]:
    """The environment's actions in each row of a policy's output, which is a tensor."""
    wrong = "a Policy must return [B, L] moves padded with EOS, at least one each"
    if padded.ndim != (3 if isinstance(space, Box) else 2):
        raise ValueError(wrong)
    if isinstance(space, Box):
        rows = padded.cpu().numpy()
        has_ended = np.isnan(rows).any(2).cumsum(1) > 0
        plans = [row[~ended] for row, ended in zip(rows, has_ended)]
    else:
        eos = int(space.n if isinstance(space, Discrete) else policy_space(space).n)
        plans = [row[: row.index(eos)] if eos in row else row for row in padded.tolist()]
        if not all(plan and 0 <= min(plan) <= max(plan) < eos for plan in plans):
            raise ValueError(wrong)
        if isinstance(space, Discrete) and not space.start:
            return plans
    if not all(map(len, plans)):
        raise ValueError(wrong)
    return [[own_action(space, action) for action in plan] for plan in plans]
