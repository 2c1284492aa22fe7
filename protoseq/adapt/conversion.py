"""Turn an environment's own observations into one array, as its interface says."""

import math
from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from mazes import UserError

from .actions import action_number, own_action, space_of
from .layers import Internal
from .masks import MASK, MASK_KEYS, NOTHING_LEGAL, find_mask, legal_actions
from .measuring import DECLARED, Interface, name_of, parts_of

Reader = Callable[[np.ndarray], np.ndarray]


def _reader(part: dict[str, Any], keeps_bytes: bool) -> Reader:
    """With `keeps_bytes`, a photo stays a quarter of the size, and the network divides it."""
    if part["kind"] == "bits":
        return lambda value: value.astype(np.uint8).ravel()

    if part["kind"] == "one-hot":
        sizes = np.array(part["space"]["sizes"])
        offsets = sizes.cumsum() - sizes - part["space"]["starts"]
        total = sizes.sum()

        def one_hot(value: np.ndarray) -> np.ndarray:
            bits = np.zeros(total, np.uint8)
            bits[offsets + value.ravel().astype(int)] = 1
            return bits

        return one_hot

    if part["kind"] == "minigrid":  # its codes of object, colour and state get one-hot
        rows, starts = np.eye(21, dtype=np.uint8), [0, 11, 17]
        return lambda codes: rows[codes.astype(int) + starts].sum(2, dtype=np.uint8).ravel()

    if part["kind"] == "vector":
        centre, scale, loose = (np.array(part[key]) for key in ("centre", "scale", "loose"))
        any_loose = loose.any()

        def vector(value: np.ndarray) -> np.ndarray:
            scaled = (value.ravel() - centre) / scale
            if any_loose:
                scaled = np.where(loose, np.arcsinh(scaled), scaled)
            return scaled.astype(np.float32)

        return vector

    def image(value: np.ndarray) -> np.ndarray:
        if part["channels_last"]:
            value = np.moveaxis(value.reshape(part["space"]["shape"]), -1, -3)
        array: Any = np.array(value, np.uint8 if part["bytes"] else np.float32, order="C")
        array = array.reshape(-1, *part["sides"])
        if part["divisor"] != 1 and not (keeps_bytes and part["bytes"]):
            array = array / np.float32(part["divisor"])
        return np.arcsinh(array) if part.get("loose") else array

    return image


def _checker(part: dict[str, Any]) -> Callable[[np.ndarray], None]:
    """It refuses a value that the part's reader would turn into something else."""
    name, shape = name_of(part["path"]), tuple(part["space"]["shape"])
    is_whole = part["kind"] != "vector" and part.get("bytes", True)
    low: Any = 0
    high: Any = 1 if part["kind"] == "bits" else 255
    if part["kind"] == "one-hot":
        low = np.array(part["space"]["starts"])
        high = low + part["space"]["sizes"] - 1
    surely_fits = {"one-hot": (), "bits": (np.bool_,)}.get(part["kind"], (np.uint8, np.bool_))

    def check(value: np.ndarray) -> None:
        if value.shape != shape and not _same_but_for_ones(value.shape, shape, part["kind"]):
            raise UserError(f"{name} has the shape {value.shape}, but its space has {shape}")
        if value.dtype.type in surely_fits:
            return
        numbers = value.ravel()
        fits = np.isfinite(numbers)
        if not fits.all():
            advice = "give a finite number in its place, as numpy.nan_to_num does"
            raise UserError(f"{name} holds {numbers[~fits][0]}; {advice}")
        if (
            is_whole
            and not (fits := (low <= numbers) & (numbers <= high) & (numbers % 1 == 0)).all()
        ):
            cause = f"{name} holds {numbers[~fits][0]:g}, which its space does not allow"
            raise UserError(f"{cause}; declare the space that it has, with its dtype")

    return check


def _same_but_for_ones(given: tuple[int, ...], declared: tuple[int, ...], kind: str) -> bool:
    if kind != "image":
        return math.prod(given) == math.prod(declared)
    return [size for size in given if size != 1] == [size for size in declared if size != 1]


class Conversion:
    """Gives an observation as one array, with the mask last. It needs no environment.

    Beside an image, every other number becomes a channel of its own, the same in each cell.
    """

    def __init__(self, interface: Interface) -> None:
        self.interface, parts = interface, interface["parts"]
        keeps_bytes = len(parts) == 1 and not interface["masked"]
        self._readers = [_reader(part, keeps_bytes) for part in parts]
        self._checks = [_checker(part) for part in parts if interface.get("checked")]
        self._sides = next((part["sides"] for part in parts if "sides" in part), None)

        declared = [part["space"] for part in parts]
        values = [np.resize(space.get("starts", 0), space["shape"]) for space in declared]
        example = self.join(values, legal_actions(interface, None) if interface["masked"] else None)
        low, high = (0, 255) if example.dtype == np.uint8 else (-np.inf, np.inf)
        space: Any = Box(low, high, example.shape, example.dtype.type)
        space.holds_codes = interface["holds_codes"]
        self.space = space

    def values_in(self, obs: Any) -> list[np.ndarray]:
        """The parts of an observation, or of a batch, that the policy sees."""
        return [np.asarray(reduce(getitem, part["path"], obs)) for part in self.interface["parts"]]

    def join(self, values: list[np.ndarray], legal: np.ndarray | None) -> np.ndarray:
        for check, value in zip(self._checks, values):
            check(value)
        arrays = [read(value) for read, value in zip(self._readers, values)]
        if legal is not None:
            arrays.append(legal.astype(np.uint8))
        if len(arrays) == 1:
            return arrays[0]
        if sides := self._sides:
            arrays = [x if x.ndim > 1 else np.tile(x[:, None, None], sides) for x in arrays]
        return np.concatenate(arrays)

    def __call__(self, obs: Any, legal: np.ndarray | None) -> np.ndarray:
        return self.join(self.values_in(obs), legal)


def next_legal(space: Any, number: int, legal: np.ndarray) -> Any:
    """What runs before format 5 made in place of an illegal action: the next that is legal."""
    return own_action(space, (number + np.roll(legal, -number).argmax()) % len(legal))


class Converted(Internal):
    """Gives each observation as one array, and lets no illegal action pass.

    `made` is the environment as `gymnasium.make` gave it, beneath the script's wrappers.
    """

    stored_as = "TransformObservation"
    replaces_moves = False  # only in the replay of a stored run that was trained so

    def __init__(self, env: gymnasium.Env, interface: Interface, made: gymnasium.Env) -> None:
        super().__init__(env)
        declared = dict(parts_of(env.observation_space))
        parts = [  # runs before format 5 call bits one-hot
            part | {"kind": "bits"} if isinstance(declared[*part["path"]], MultiBinary) else part
            for part in interface["parts"]
        ]
        mask_is_apart = not any((key,) in declared for key in MASK_KEYS)
        self.interface: Interface = interface | {"parts": parts, "mask_is_apart": mask_is_apart}
        self.made = made
        self.convert = Conversion(self.interface)
        self.observation_space = self.convert.space
        if interface["bounds"]:
            dtype = env.action_space.dtype
            self.action_space = space_of(interface["actions"], interface["bounds"], dtype)
        self.legal: np.ndarray | None = None  # a bit for each of a policy's actions
        self.own_obs: Any = None
        self.own_mask: Any = None

    def is_legal(self, action: Any) -> bool:
        return self.legal is None or self.legal[action_number(self.interface["actions"], action)]

    def _see(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        self.own_obs = obs
        if self.interface["masked"]:
            self.own_mask = find_mask(self.env, obs, info)
            self.legal = legal_actions(self.interface, self.own_mask)
        elif MASK in info and not self.interface["bounds"] and DECLARED not in self.interface:
            raise UserError(f"{MASK} came late in an episode; put it into the info of every reset")
        return self.convert(obs, self.legal)

    def reset(self, **keywords: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**keywords)
        return self._see(obs, info), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        if self.legal is not None and not self.is_legal(action):
            if not self.legal.any():
                raise UserError(NOTHING_LEGAL)
            if not self.replaces_moves:
                advice = "choose among maze_env.legal_moves, or ask env.is_legal"
                raise UserError(f"the action mask forbids the action {action}; {advice}")
            number = action_number(self.interface["actions"], action)
            action = next_legal(self.action_space, number, self.legal)
        self.executed = action
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._see(obs, info), reward, terminated, truncated, info


class StackAsChannels(Internal, gymnasium.ObservationWrapper):
    """A stack of images [frames, channels, height, width] as one image, so that a CNN gets it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        stack = env.observation_space
        low, high = self.observation(stack.low), self.observation(stack.high)
        space: Any = Box(low, high, dtype=stack.dtype)
        space.holds_codes = getattr(env.env.observation_space, "holds_codes", False)
        self.observation_space = space

    def observation(self, stack: np.ndarray) -> np.ndarray:
        return np.reshape(stack, (-1, *np.shape(stack)[-2:]))


def is_photo(space: Any) -> bool:
    """Whether these images hold brightness as bytes. Up to 16x16, and codes, are left alone."""
    has_all_bytes = space.dtype == np.uint8 and space.high.max() == 255
    return has_all_bytes and min(space.shape[1:]) > 16 and not getattr(space, "holds_codes", False)
