"""Between an environment's own observations and actions, and a policy's.

A policy sees one array: an image [channels, height, width], or a vector. It counts discrete actions
from 0 and pads with EOS, their number; the combinations of a MultiDiscrete or MultiBinary count as
one action each. It gives continuous actions as flat vectors within ±1, and pads with NaN.

An *interface* says in plain values how that is done for one environment. It is measured once, when
a run begins, and its checkpoints hold it, so a network's inputs and outputs keep their meaning.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from torch import Tensor, nn

from mazes import UserError

from .wrappers import Ours, outermost

MOST_ACTIONS = 64  # that are numbered, or given a decoder, without being asked
MASK = "action_mask"
DECLARED = "declared"  # stands for the interface of a stored run that has none: no trial, no mask
_NO_BOUND = 1e6  # people write the largest float, or a very large number, for "unbounded"
Interface = dict[str, Any]

# --- Actions ---


def signature(space: Any) -> dict[str, list]:
    """What two spaces must share to mean the same. A Box's bounds are no part of it."""
    if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return {"shape": list(space.shape or ())}
    sizes = space.nvec if isinstance(space, MultiDiscrete) else space.n
    sizes = np.full(space.shape, 2) if isinstance(space, MultiBinary) else sizes
    starts = np.zeros_like(sizes) + getattr(space, "start", 0)
    lists = {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(starts).tolist()}
    return {"shape": list(space.shape or ()), **lists}


def policy_space(space: Space) -> Any:
    if isinstance(space, Box):
        return Box(-1, 1, (space.low.size,), np.float32)
    if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return space
    count = math.prod(signature(space)["sizes"])
    if count > MOST_ACTIONS and not isinstance(space, Discrete):
        raise UserError(f"{space} has {count} combinations, and at most {MOST_ACTIONS} work")
    return Discrete(count)


def own_action(space: Any, action: Any) -> Any:
    if isinstance(space, Discrete):
        return int(action) + int(space.start)
    if not isinstance(space, Box):
        parts = np.reshape(np.unravel_index(action, signature(space)["sizes"]), space.shape)
        return (parts + getattr(space, "start", 0)).astype(space.dtype)
    if np.isnan(action).any():
        raise UserError("an action is not finite; the checkpoints are from before")
    scaled = space.low + (np.reshape(action, space.shape) + 1) / 2 * (space.high - space.low)
    return np.asarray(scaled.clip(space.low, space.high), space.dtype)


def action_number(actions: dict[str, list], action: Any) -> int:
    """The reverse of `own_action`, for the discrete `actions` of this signature."""
    parts = np.ravel(action).astype(int) - actions["starts"]
    return int(np.ravel_multi_index(tuple(parts), actions["sizes"]))


def own_plans(space: Any, padded: np.ndarray) -> list[list[Any]]:
    """The environment's actions in each row of a policy's output."""
    if isinstance(space, Box):
        ended = np.isnan(padded).any(2) if padded.ndim == 3 else None
    else:
        eos = space.n if isinstance(space, Discrete) else policy_space(space).n
        valid = padded.ndim == 2 and padded.min() >= 0 and padded.max() <= eos
        ended = padded == eos if valid else None
    if ended is None or ended[:, 0].any():
        raise ValueError("a Policy must return [B, L] moves padded with EOS, at least one each")
    lengths = (ended.cumsum(1) == 0).sum(1).tolist()
    if not isinstance(space, Discrete):
        return [[own_action(space, a) for a in row[:n]] for row, n in zip(padded, lengths)]
    return [row[:n] for row, n in zip((padded + int(space.start)).tolist(), lengths)]


# --- Masks of legal actions ---


def find_mask(env: gymnasium.Env, obs: Any, info: dict[str, Any]) -> Any:
    for holder in obs, info:
        if isinstance(holder, Mapping) and (key := {MASK, f"{MASK}s"} & holder.keys()):
            return holder[min(key)]
    return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else None


def mask_bits(actions: dict[str, list], mask: Any) -> np.ndarray:
    """A bit for each value of each part of an action. No mask allows everything."""
    count = sum(actions["sizes"])
    if mask is None:
        return np.ones(count, bool)
    bits = np.hstack(mask if isinstance(mask, tuple) else [np.ravel(mask)]).astype(bool)
    if len(bits) != count:
        raise UserError(f"an action mask has {len(bits)} entries, but {count} are needed")
    return bits


def numbered_mask(actions: dict[str, list], mask: Any) -> np.ndarray:
    """A bit for each of a policy's actions."""
    parts = np.split(mask_bits(actions, mask), np.cumsum(actions["sizes"])[:-1])
    return reduce(np.multiply.outer, parts).ravel()


def while_legal(env: gymnasium.Env, plan: Iterable, number: Callable = int) -> Iterator[Any]:
    """The moves of a plan, as they are made, until the next is illegal. The first always comes:
    if it is illegal, the environment makes the next legal move in its place.
    """
    layer = outermost(env, Converted)
    for made, move in enumerate(plan):
        if made and layer and layer.mask is not None and not layer.mask[number(move)]:
            return
        yield move


def legal_moves(obs: Tensor, args: Any, count: int) -> Tensor:
    """[B, count]: which moves the masks in these observations allow; all, if there are none."""
    if not args.interface or not args.interface["masked"]:
        return obs.new_ones(len(obs), count, dtype=torch.bool)
    return (obs[:, -count:, 0, 0] if obs.ndim == 4 else obs.flatten(1)[:, -count:]) > 0


# --- Observations ---


def parts_of(space: Space, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """The spaces inside a Dict or Tuple, each after the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(part, (*path, key))
    else:
        yield path, space


def is_text(space: Space) -> bool:
    return isinstance(space, spaces.Text) or type(space).__name__ == "MissionSpace"


def _name(path: Iterable) -> str:
    return "/".join(map(str, ["observation", *path]))


def _as_image(space: Box, axes: str, seen: np.ndarray | None) -> dict[str, Any] | None:
    """None, if this is no image of at least 4x4."""
    shape, is_bytes = space.shape, space.dtype in (np.uint8, np.bool_)
    if axes == "flat" or len(shape) < (3 if axes == "guess" and space.dtype != np.uint8 else 2):
        return None
    last = len(shape) > 2 and (shape[-1] <= shape[-3] if axes == "guess" else "last" in axes)
    sides = shape[-3:-1] if last else shape[-2:]
    if min(sides) < 4:
        return None
    top = None if seen is None else float(np.abs(seen).max())
    is_photo = is_bytes and min(sides) > 16 and (top is None or top > 20)  # and not codes
    divisor = 255.0 if is_photo else top if top and top > 20 else 1.0
    layout = {"channels_last": last, "sides": list(sides), "bytes": is_bytes}
    return {"kind": "image", **layout, "divisor": divisor}


def _as_vector(space: Box, seen: np.ndarray | None) -> dict[str, Any]:
    """Bounded numbers are centred, and brought near ±1. Where that would leave the values of the
    trial too close together or too large, those set the scale, and asinh tames any beyond them.
    """
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    bounded = (low > -_NO_BOUND) & (high < _NO_BOUND) & (low < high)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    centre, scale = (low + high) / 2, (high - low) / 2
    scale = np.where((scale > 1) & (scale <= 10), 1, scale)  # such bounds are mostly safety margins
    loose = np.zeros(len(scale), bool)
    if seen is not None:
        values = np.nan_to_num(seen.reshape(len(seen), len(scale)), posinf=0, neginf=0)
        middle, half = (values.max(0) + values.min(0)) / 2, np.ptp(values, axis=0) / 2
        half = np.where(half > 0, half, 1)
        loose = half < scale / np.where(scale > 10, 50, 1000)
        loose |= np.abs(values - centre).max(0) > 100 * scale
        centre, scale = np.where(loose, middle, centre), np.where(loose, half, scale)
    numbers = {"centre": centre.tolist(), "scale": scale.tolist(), "loose": loose.tolist()}
    return {"kind": "vector", **numbers}


def measure(env: gymnasium.Env, axes: str, seen: list | None, masked: bool) -> Interface:
    """`seen` has the observations of a trial. Without one, the declared bounds are trusted."""
    everything, parts = dict(parts_of(env.observation_space)), list[dict[str, Any]]()
    is_minigrid = ("mission",) in everything
    for path, space in everything.items():
        values = seen and [reduce(getitem, path, obs) for obs in seen]
        if is_text(space) and len(set(values or ())) > 1:
            advice = "pass maze_env.make a wrapper that turns it into numbers, or drops it"
            raise UserError(f"{_name(path)} is text that changes, which we cannot read; {advice}")
        if is_text(space) or (masked and path in [(MASK,), (f"{MASK}s",)]):
            continue
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            parts = []
            break
        if not isinstance(space, Box):
            how: dict[str, Any] = {"kind": "one-hot"}
        elif axes == "flat" and space.dtype == np.bool_:
            how = {"kind": "bits"}
        elif axes == "flat" and is_minigrid and space.shape[2:] == (3,) and space.shape[0] <= 25:
            how = {"kind": "minigrid"}
        else:
            numbers = np.array(values, float) if values else None
            how = _as_image(space, axes, numbers) or _as_vector(space, numbers)
        parts.append({"path": list(path), "space": signature(space), **how})
    if not parts:
        kinds = "Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of those"
        raise UserError(f"the observations must be {kinds}, not {env.observation_space}")
    if len(sides := {tuple(part["sides"]) for part in parts if "sides" in part}) > 1:
        raise UserError(f"the observation has images of several sizes, {sorted(sides)}; keep one")

    own: Any = env.action_space
    bounds = [own.low.tolist(), own.high.tolist()] if isinstance(own, Box) else None
    is_photo = parts[0].get("divisor") == 255 and everything[*parts[0]["path"]].high.max() == 255
    actions = {"actions": signature(own), "bounds": bounds, "masked": masked}
    return {"parts": parts, "holds_codes": not is_photo, **actions}


def check_fit(theirs: Interface, ours: Interface, who: str) -> None:
    """Refuse an environment on which a trained network's inputs or outputs would mean something
    else. The order of a Dict and the bounds of an observation may differ.
    """
    there, here = (
        {_name(part["path"]): part["space"] for part in each["parts"]}
        | {"the action": each["actions"], "the mask of actions": each["masked"]}
        for each in (theirs, ours)
    )
    for name in there | here:
        if there.get(name) != here.get(name):
            both = f"{there.get(name, 'missing')} in {who}, and {here.get(name, 'missing')} here"
            raise UserError(f"{name} is {both}")
    if theirs["bounds"]:
        (low, high), (least, most) = np.array(theirs["bounds"]), np.array(ours["bounds"])
        if (low < least).any() or (high > most).any():
            raise UserError(f"{who} acts from {low} to {high}, beyond the actions' bounds here")


def _converter(part: dict[str, Any], space: Any, alone: bool) -> Callable[[Any], np.ndarray]:
    if part["kind"] == "one-hot":
        return lambda value: np.array(spaces.flatten(space, value), np.uint8)
    if part["kind"] == "bits":
        return lambda value: np.array(value, np.uint8).ravel()
    if part["kind"] == "minigrid":  # its codes of object, colour and state get one-hot
        one_hot, starts = np.eye(21, dtype=np.uint8), [0, 11, 17]
        return lambda codes: one_hot[codes.astype(int) + starts].sum(2, dtype=np.uint8).ravel()
    if part["kind"] == "vector":
        centre, scale, loose = (np.array(part[key]) for key in ("centre", "scale", "loose"))
        tame = (lambda x: np.where(loose, np.arcsinh(x), x)) if loose.any() else (lambda x: x)
        return lambda value: np.asarray(tame((np.ravel(value) - centre) / scale), np.float32)

    def image(value: Any) -> np.ndarray:
        if (given := np.shape(value)) != space.shape and _squeezed(given) != _squeezed(space.shape):
            raise UserError(
                f"an observation has the shape {given}, but its space has {space.shape}"
            )
        value = np.moveaxis(value, -1, -3) if part["channels_last"] else value
        kind = np.uint8 if part["bytes"] else np.float32
        array: Any = np.array(value, kind, order="C").reshape(-1, *part["sides"])
        stays = part["divisor"] == 1 or (alone and part["bytes"])  # then `scale_pixels` divides
        return array if stays else array / np.float32(part["divisor"])

    return image


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class Converted(Ours):
    """Gives each observation as one array, with the mask last, and lets no illegal action pass.

    Beside an image, every other number becomes a channel of its own, the same in each cell.
    """

    stored_as = "TransformObservation"

    def __init__(self, env: gymnasium.Env, interface: Interface) -> None:
        super().__init__(env)
        self.interface, self.mask = interface, None
        parts, own = interface["parts"], dict(parts_of(env.observation_space))
        alone = len(parts) == 1 and not interface["masked"]
        self._converters = {
            (*part["path"],): _converter(part, own[*part["path"]], alone) for part in parts
        }
        self._sides = next((part["sides"] for part in parts if "sides" in part), None)
        if interface["bounds"]:
            kind: Any = env.action_space.dtype
            self.action_space = Box(*np.array(interface["bounds"], kind), dtype=kind)

        zeros = {path: np.zeros(own[path].shape, int) for path in self._converters}
        zeros |= {path: own[path].start for path in zeros if hasattr(own[path], "start")}
        mask = numbered_mask(interface["actions"], None) if interface["masked"] else None
        example = self._join(zeros.values(), mask)
        low, high = (0, 255) if example.dtype == np.uint8 else (-np.inf, np.inf)
        space: Any = Box(low, high, example.shape, example.dtype.type)
        space.holds_codes = interface["holds_codes"]
        self.observation_space = space

    def _join(self, values: Iterable, mask: np.ndarray | None) -> np.ndarray:
        arrays = [convert(value) for convert, value in zip(self._converters.values(), values)]
        arrays += [] if mask is None else [mask.astype(np.uint8)]
        if len(arrays) == 1:
            return arrays[0]
        if sides := self._sides:
            arrays = [x if x.ndim > 1 else np.tile(x[:, None, None], sides) for x in arrays]
        return np.concatenate(arrays)

    def convert(self, obs: Any, mask: np.ndarray | None) -> np.ndarray:
        return self._join([reduce(getitem, path, obs) for path in self._converters], mask)

    def _see(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        self.own_obs = obs
        if self.interface["masked"]:
            self.own_mask = find_mask(self.env, obs, info)
            self.mask = numbered_mask(self.interface["actions"], self.own_mask)  # type: ignore[assignment]
        elif (
            MASK in info and "sizes" in self.interface["actions"] and DECLARED not in self.interface
        ):
            raise UserError(f"{MASK} came late in an episode; put it into the info of every reset")
        return self.convert(obs, self.mask)

    def number(self, action: Any) -> int:
        return action_number(self.interface["actions"], action)

    def legal(self, action: Any, mask: np.ndarray | None) -> Any:
        """This action; or if it is illegal the next legal one, with the first after the last."""
        if mask is None or mask[number := self.number(action)]:
            return action
        if not mask.any():
            raise UserError("the action mask allows nothing, though the episode has not ended")
        return own_action(self.action_space, (number + np.roll(mask, -number).argmax()) % len(mask))

    def reset(self, **keywords: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**keywords)
        return self._see(obs, info), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.executed = self.legal(action, self.mask)
        obs, reward, terminated, truncated, info = self.env.step(self.executed)
        return self._see(obs, info), reward, terminated, truncated, info


# --- Pictures, for a script's CNN ---


def conv_stride(space: Any) -> int:
    """1 for a grid, where every cell counts, as in the paper; 2 for a picture of many pixels."""
    is_grid = space.dtype == np.uint8 and space.high.max() < 255
    return 1 if is_grid or min(space.shape[1:]) < 32 else 2


def scale_pixels(cnn: nn.Module, space: Any) -> nn.Module:
    """Let `cnn` see a picture's bytes as 0 to 1. Codes, and images up to 16x16, are left alone.

    The factor is saved with the weights. A checkpoint without one was trained on 0 to 255.
    """
    bytes_ = space.dtype == np.uint8 and space.high.max() == 255
    if bytes_ and min(space.shape[1:]) > 16 and not getattr(space, "holds_codes", False):
        cnn.register_buffer("scale", torch.tensor(1 / 255))
        cnn.register_forward_pre_hook(lambda module, inputs: inputs[0] * module.scale)
        cnn.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: state.setdefault(f"{prefix}scale", torch.tensor(1.0))
        )
    return cnn
