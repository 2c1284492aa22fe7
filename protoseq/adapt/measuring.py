"""Work out an environment's interface, from its spaces and the observations of a trial."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from mazes import UserError

from .actions import signature
from .masks import MASK_KEYS

Interface = dict[str, Any]
DECLARED = "declared"  # stands for the interface of a stored run that has none: no trial, no mask
_NO_BOUND = 1e6  # people write the largest float, or a very large number, for "unbounded"
_MOST_ONE_HOT = 1_000_000
_HIGHEST_CODE = 20  # an image with larger values holds brightness or depth, and no codes


def parts_of(space: Space, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """The spaces inside a Dict or Tuple, each after the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(part, (*path, key))
    else:
        yield path, space


def name_of(path: Iterable) -> str:
    return "/".join(map(str, ["observation", *path]))


def _without_outliers(values: np.ndarray) -> np.ndarray:
    """The different values, but none that lies far from all others, as a 999 for "unknown" does."""
    different = np.unique(values)
    distances = np.abs(different - np.quantile(values, 0.5, method="lower"))
    if not distances.any():
        return different
    near = np.quantile(distances[distances > 0], 0.25, method="lower")
    return different[distances <= 30 * near]


def _as_image(space: Box, axes: str, seen: list | None) -> dict[str, Any] | None:
    """None, if this is no image of at least 4x4."""
    shape = space.shape
    fewest_axes = 3 if axes == "guess" and space.dtype != np.uint8 else 2
    if axes == "flat" or len(shape) < fewest_axes:
        return None
    if len(shape) == 2:
        channels_last = False
    elif axes == "guess":
        channels_last = shape[-1] <= shape[-3]
    else:
        channels_last = axes == "channels-last"
    sides = shape[-3:-1] if channels_last else shape[-2:]
    if min(sides) < 4:
        return None

    is_bytes = space.dtype in (np.uint8, np.bool_)
    largest = max(float(np.abs(image).max()) for image in seen) if seen else None
    divisor, loose = 1.0, False
    if is_bytes and min(sides) > 16 and (largest is None or largest > _HIGHEST_CODE):
        divisor = 255.0
    elif seen and largest and largest > _HIGHEST_CODE:
        divisor = largest
        if not is_bytes:
            stride = 1 + np.size(seen[0]) // 10_000
            sample = np.nan_to_num(np.concatenate([np.ravel(image)[::stride] for image in seen]))
            usual = float(np.abs(_without_outliers(sample.astype(float))).max())
            if loose := 0 < usual < largest / 10:
                divisor = usual
    layout = {"channels_last": channels_last, "sides": list(sides), "bytes": is_bytes}
    return {"kind": "image", **layout, "divisor": divisor, "loose": loose}


def _as_vector(space: Box, seen: list | None) -> dict[str, Any]:
    """Bounded numbers are centred, and brought near ±1. Where that would leave the values of the
    trial too close together or too large, a number is *loose*: its usual values set the scale, and
    asinh tames any beyond them.
    """
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    bounded = (low > -_NO_BOUND) & (high < _NO_BOUND) & (low < high)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    centre, scale = (low + high) / 2, (high - low) / 2
    scale = np.where((scale > 1) & (scale <= 10), 1, scale)  # such bounds are mostly safety margins
    loose = np.zeros(len(scale), bool)

    fitting = [np.ravel(obs) for obs in seen or () if np.size(obs) == len(scale)]
    values = np.nan_to_num(np.array(fitting, float), posinf=0, neginf=0)
    for k, column in enumerate(values.T):
        is_wide = scale[k] > 10
        too_large = np.abs(column - centre[k]).max() > 100 * scale[k]
        if not (is_wide or too_large or 0 < np.ptp(column) / 2 < scale[k] / 1000):
            continue
        usual = _without_outliers(column)
        half_range = np.ptp(usual) / 2 or 1.0
        if too_large or not is_wide or half_range < scale[k] / 50:
            loose[k], centre[k], scale[k] = True, (usual[0] + usual[-1]) / 2, half_range
    numbers = {"centre": centre.tolist(), "scale": scale.tolist(), "loose": loose.tolist()}
    return {"kind": "vector", **numbers}


def _how_to_convert(space: Any, axes: str, seen: list | None, is_minigrid: bool) -> dict[str, Any]:
    if isinstance(space, MultiBinary) or (axes == "flat" and space.dtype == np.bool_):
        return {"kind": "bits"}
    if isinstance(space, Discrete | MultiDiscrete):
        if (count := sum(signature(space)["sizes"])) > _MOST_ONE_HOT:
            advice = "declare it as a Box, or as several smaller numbers"
            raise UserError(f"the observation has {count} values, too many for one-hot; {advice}")
        return {"kind": "one-hot"}
    if axes == "flat" and is_minigrid and space.shape[2:] == (3,) and space.shape[0] <= 25:
        return {"kind": "minigrid"}
    return _as_image(space, axes, seen) or _as_vector(space, seen)


def measure(env: gymnasium.Env, axes: str, seen: list | None, masked: bool) -> Interface:
    """`seen` has the observations of a trial. Without one, the declared bounds are trusted."""
    kinds = "Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of those"
    unusable = UserError(f"the observations must be {kinds}, not {env.observation_space}")
    declared = dict(parts_of(env.observation_space))
    parts: list[dict[str, Any]] = []
    for path, space in declared.items():
        values = [reduce(getitem, path, obs) for obs in seen] if seen else None
        if isinstance(space, spaces.Text) or type(space).__name__ == "MissionSpace":
            if len(set(values or ())) > 1:
                cause = f"{name_of(path)} is text that changes, which we cannot read"
                advice = "pass maze_env.make a wrapper that turns it into numbers, or drops it"
                raise UserError(f"{cause}; {advice}")
        elif not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise unusable
        elif not (masked and len(path) == 1 and path[0] in MASK_KEYS):
            how = _how_to_convert(space, axes, values, is_minigrid=("mission",) in declared)
            described = {"path": list(path), "space": signature(space), "dtype": str(space.dtype)}
            parts.append(described | how)
    if not parts:
        raise unusable
    if len(sides := {tuple(part["sides"]) for part in parts if "sides" in part}) > 1:
        raise UserError(f"the observation has images of several sizes, {sorted(sides)}; keep one")

    actions: Any = env.action_space
    bounds = [actions.low.tolist(), actions.high.tolist()] if isinstance(actions, Box) else None
    first = parts[0]
    is_photo = first.get("divisor") == 255 and declared[*first["path"]].high.max() == 255
    return {
        "parts": parts,
        "holds_codes": not is_photo,
        "actions": signature(actions),
        "bounds": bounds,
        "action_dtype": str(actions.dtype),
        "masked": masked,
    }


def check_fit(theirs: Interface, ours: Interface, who: str) -> None:
    """Refuse an environment on which a trained network's inputs or outputs would mean something
    else. The order of a Dict and the bounds of an observation may differ.
    """

    def meanings(interface: Interface) -> dict[str, Any]:
        parts = {name_of(part["path"]): part["space"] for part in interface["parts"]}
        parts["the action"] = interface["actions"]
        parts["the mask of actions"] = interface["masked"]
        return parts

    there, here = meanings(theirs), meanings(ours)
    for name in there | here:
        if there.get(name) != here.get(name):
            both = f"{there.get(name, 'missing')} in {who}, and {here.get(name, 'missing')} here"
            raise UserError(f"{name} is {both}")
    if theirs["bounds"]:
        (low, high), (least, most) = np.array(theirs["bounds"]), np.array(ours["bounds"])
        if (low < least).any() or (high > most).any():
            raise UserError(f"{who} acts from {low} to {high}, beyond the actions' bounds here")
