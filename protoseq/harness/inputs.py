"""From the observations that a user gives a loaded agent to those that its policy takes."""

from collections import OrderedDict
from collections.abc import Mapping
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, MultiBinary

from mazes import UserError
from protoseq.adapt.conversion import Conversion, Converted
from protoseq.adapt.layers import Internal, layers_above, outermost
from protoseq.adapt.masks import MASK, legal_actions, mask_bits, mask_in
from protoseq.adapt.trial import random_moves
from protoseq.randomness import own_randomness

from .identity import reshaping_wrappers

_REMEMBERED = 100_000


class Seen(NamedTuple):
    obs: np.ndarray  # as the policy takes it
    legal: np.ndarray | None


class Inputs:
    """With a `conversion`, it takes the environment's own observations, converts them, and passes
    them through the wrappers `above` that. Without one, it takes the policy's.

    Other wrappers, its `guards`, cannot be applied to an observation alone. Then it takes only
    observations that have come from an environment with those wrappers.
    """

    def __init__(self, space: Any, conversion: Conversion | None) -> None:
        self.space, self.conversion = space, conversion
        self.interface: Any = conversion.interface if conversion else {"masked": False}
        self.above: list[Any] = []
        self.guards: list[str] = []
        self._shown: OrderedDict[int, None] = OrderedDict()

    @classmethod
    def of(cls, env: gymnasium.Env) -> "Inputs":
        layer = outermost(env, Converted)
        inputs = cls(env.observation_space, layer.convert if layer else None)
        if layer and (outside := layers_above(layer, env)[::-1]):
            inputs.above = [one for one in outside if isinstance(one, gymnasium.ObservationWrapper)]
            if not inputs._follow_from_one_observation(env, layer):
                inputs.conversion, inputs.above = None, []
        others = [wrapper for wrapper in reshaping_wrappers(env) if wrapper not in inputs.above]
        inputs.guards = [type(wrapper).__name__ for wrapper in others]
        return inputs

    def _follow_from_one_observation(self, env: gymnasium.Env, layer: Converted) -> bool:
        """They are converted again afterwards, when a clock or a stack of frames has moved on."""
        with own_randomness():
            moves = islice(random_moves(env, 1), 20)
            trial = [(deepcopy(layer.own_obs), layer.legal, move.obs) for move in moves]
            try:
                return all(
                    np.array_equal(self._through_wrappers(layer.convert(own, legal)), seen)
                    for own, legal, seen in trial
                )
            except ValueError:  # one of them expects what another wrapper has made
                return False

    def _through_wrappers(self, obs: np.ndarray) -> np.ndarray:
        for wrapper in self.above:
            obs = wrapper.observation(obs)
        return obs

    def view(self, env: gymnasium.Env) -> gymnasium.Env:
        """The environment, with the observations that `read` takes."""
        return _View(env, self) if self.conversion or self.guards else env

    def remember(self, obs: np.ndarray) -> None:
        key = hash(np.asarray(obs, self.space.dtype).tobytes())
        self._shown[key] = None
        self._shown.move_to_end(key)
        if len(self._shown) > _REMEMBERED:
            self._shown.popitem(last=False)

    def read(self, obs: Any, masks: Any) -> tuple[list[Seen], bool]:
        """One observation or a batch of them; and whether it was a batch."""
        try:
            if self.conversion:
                batch, is_batch = self._converted(self.conversion, obs, masks)
            else:
                batch, is_batch = self._as_they_are(np.asarray(obs, self.space.dtype))
        except UserError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise UserError("this is no observation of the agent's environment") from error
        for seen in batch if self.guards else ():
            if hash(seen.obs.tobytes()) not in self._shown:
                cause = f"this agent was trained through {', '.join(self.guards)}"
                raise UserError(f"{cause}, so it takes only observations from agent.make_env()")
        return batch, is_batch

    def _as_they_are(self, obs: np.ndarray) -> tuple[list[Seen], bool]:
        is_batch = obs.shape != self.space.shape
        if is_batch and obs.shape[1:] != self.space.shape:
            raise UserError(f"the agent takes observations of shape {self.space.shape}")
        rows = obs if is_batch else [obs]
        if not self.interface["masked"]:
            return [Seen(row, None) for row in rows], is_batch
        count = np.prod(self.interface["actions"]["sizes"])
        numbers = [row[:, 0, 0] if row.ndim == 3 else row.ravel() for row in rows]
        return [Seen(row, last[-count:] > 0) for row, last in zip(rows, numbers)], is_batch

    def _converted(self, conversion: Conversion, obs: Any, masks: Any) -> tuple[list[Seen], bool]:
        if self.interface["masked"]:
            inside = mask_in(obs)
            masks = inside if masks is None else masks
            if masks is None:
                raise UserError("this agent was trained with a mask; give it as action_masks")
            if inside is not None and self.interface["mask_is_apart"] and isinstance(obs, Mapping):
                obs = obs["observation"]
        values = conversion.values_in(obs)
        is_batch = values[0].ndim > len(self.interface["parts"][0]["space"]["shape"])
        if not is_batch:
            return [self._seen(conversion, values, masks)], False
        masks = [None] * len(values[0]) if masks is None else masks
        rows = zip(zip(*values), masks, strict=True)
        return [self._seen(conversion, list(map(np.asarray, r)), mask) for r, mask in rows], True

    def _seen(self, conversion: Conversion, values: list[np.ndarray], mask: Any) -> Seen:
        legal = legal_actions(self.interface, mask) if self.interface["masked"] else None
        obs = self._through_wrappers(conversion.join(values, legal))
        if obs.shape != self.space.shape:
            raise UserError("this is no observation of the agent's environment")
        return Seen(obs.astype(self.space.dtype, copy=False), legal)


class _View(Internal):
    """Gives the observations from before their conversion, and any mask beside them."""

    def __init__(self, env: gymnasium.Env, inputs: Inputs) -> None:
        super().__init__(env)
        self._inputs = inputs
        self._layer = layer = outermost(env, Converted) if inputs.conversion else None
        self._adds_mask = layer and layer.interface["masked"] and layer.interface["mask_is_apart"]
        if layer:
            self.observation_space = layer.env.observation_space
        if layer and self._adds_mask:
            bits = MultiBinary(sum(layer.interface["actions"]["sizes"]))
            self.observation_space = Dict({"observation": self.observation_space, MASK: bits})

    def _shown(self, seen: np.ndarray) -> Any:
        if self._inputs.guards:
            self._inputs.remember(seen)
        if not (layer := self._layer):
            return seen
        if not self._adds_mask:
            return layer.own_obs
        bits = mask_bits(layer.interface, layer.own_mask).astype(np.int8)
        return {"observation": layer.own_obs, MASK: bits}

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**keywords)
        return self._shown(obs), info

    def step(self, action: Any) -> tuple:
        obs, *outcome = self.env.step(action)
        return self._shown(obs), *outcome
