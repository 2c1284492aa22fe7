"""Turn any observation into one array: an image [channels, height, width], or a vector."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import getitem
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Space
from torch import nn

from mazes import UserError

_NUMERIC = Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_NO_BOUND = 1e6  # people write the largest float, or a very large number, for "unbounded"
_Path = tuple[Any, ...]  # the keys that lead to a part of the observation
_Convert = Callable[[Any], np.ndarray]
Axes = Literal["guess", "channels-first", "channels-last", "flat"]


def _parts(space: Space, path: _Path = ()) -> Iterator[tuple[_Path, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(part, (*path, key))
    else:
        yield path, space


def _is_text(space: Space) -> bool:
    return isinstance(space, spaces.Text) or type(space).__name__ == "MissionSpace"


def left_out(space: Space) -> list[str]:
    return ["/".join(map(str, path)) for path, part in _parts(space) if _is_text(part)]


def has_wide_bounds(space: Space) -> bool:
    boxes = [part for _, part in _parts(space) if isinstance(part, Box)]
    return any(((box.high >= 1000) & (box.high < _NO_BOUND)).any() for box in boxes)


def describe_input(space: Any) -> str:
    if len(space.shape) == 3:
        return f"an image of shape {space.shape}, channels first, for the CNN"
    return f"a vector of shape {space.shape}{', flattened' * (len(space.shape) > 1)}, for the MLP"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _image(space: Space, axes: Axes) -> _Convert | None:
    """How to put the channels first; or None, if this is no image of at least 4x4."""
    shape = space.shape or ()
    fewest_axes = 3 if axes == "guess" and space.dtype != np.uint8 else 2
    if not isinstance(space, Box) or len(shape) < fewest_axes or axes == "flat":
        return None
    channels_last = len(shape) > 2 and (
        shape[-1] <= shape[-3] if axes == "guess" else axes == "channels-last"
    )
    sides = shape[-3:-1] if channels_last else shape[-2:]
    if min(sides) < 4:
        return None
    dtype = np.uint8 if space.dtype in (np.uint8, np.bool_) else np.float32

    def convert(image: Any) -> np.ndarray:
        if (given := np.shape(image)) != shape and _squeezed(given) != _squeezed(shape):
            raise UserError(f"an observation has the shape {given}, but its space has {shape}")
        image = np.moveaxis(image, -1, -3) if channels_last else image
        return np.array(image, dtype, order="C").reshape(-1, *sides)

    return convert


def _vector(space: Space) -> _Convert:
    """Discrete values become one-hot. Bounded numbers are centred, and brought near ±1."""
    if not isinstance(space, Box):
        return lambda value: np.array(spaces.flatten(space, value), np.uint8)
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    bounded = (low > -_NO_BOUND) & (high < _NO_BOUND) & (low < high)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    middle, half = (low + high) / 2, (high - low) / 2
    half = np.where((half > 1) & (half <= 10), 1, half)  # such bounds are mostly safety margins
    return lambda value: ((np.ravel(value) - middle) / half).astype(np.float32)


def _flat(space: Space, is_minigrid: bool) -> _Convert:
    """For `flat`: bits stay bits, and MiniGrid's codes of object, colour and state get one-hot."""
    if space.dtype == np.bool_:
        return lambda value: np.ravel(value).astype(np.uint8)
    if is_minigrid and (shape := space.shape or ())[2:] == (3,) and shape[0] <= 25:
        one_hot, starts = np.eye(21, dtype=np.uint8), [0, 11, 17]
        return lambda codes: one_hot[codes.astype(int) + starts].sum(2, dtype=np.uint8).ravel()
    return _vector(space)


def as_array(env: gymnasium.Env, axes: Axes) -> gymnasium.Env:
    """Beside an image, every other number becomes a channel of its own, the same in each cell."""
    parts = [(path, part) for path, part in _parts(env.observation_space) if not _is_text(part)]
    if not parts or not all(isinstance(part, _NUMERIC) for _, part in parts):
        kinds = "Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of those"
        raise UserError(f"the observations must be {kinds}, not {env.observation_space}")
    samples = {path: np.zeros(p.shape) if isinstance(p, Box) else p.sample() for path, p in parts}
    pictures = {path: convert for path, part in parts if (convert := _image(part, axes))}
    sides = {convert(samples[path]).shape[1:] for path, convert in pictures.items()}
    if len(sides) > 1:
        raise UserError(f"the observation has images of several sizes, {sorted(sides)}; keep one")
    is_minigrid = "mission" in left_out(env.observation_space)
    vector = partial(_flat, is_minigrid=is_minigrid) if axes == "flat" else _vector
    converters = {path: pictures.get(path) or vector(part) for path, part in parts}

    def channels(array: np.ndarray) -> np.ndarray:
        if array.ndim == 1:
            return np.broadcast_to(array[:, None, None], (len(array), *min(sides)))
        is_photo = array.dtype == np.uint8 and min(array.shape[1:]) > 16
        return array / np.float32(255) if is_photo else array  # or it would drown the numbers

    def join(values: list[Any]) -> np.ndarray:
        arrays = [convert(value) for convert, value in zip(converters.values(), values)]
        if len(arrays) == 1:
            return arrays[0]
        return np.concatenate(list(map(channels, arrays)) if pictures else arrays)

    example = join(list(samples.values()))
    low, high = (0, 255) if example.dtype == np.uint8 else (-np.inf, np.inf)
    space: Any = Box(low, high, example.shape, example.dtype.type)
    space.holds_codes = not all(isinstance(p, Box) and p.high.max() == 255 for _, p in parts)
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: join([reduce(getitem, path, obs) for path in converters]), space
    )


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
