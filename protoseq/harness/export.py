"""An agent as one file of torch.export or ONNX, with its conversions inside."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import NormalizeObservation
from torch import Tensor, nn

from mazes import UserError

from .files import replacing
from .inputs import Inputs


class _Vector(nn.Module):
    def __init__(self, part: dict[str, Any]) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.tensor(part["centre"], dtype=torch.float64))
        self.scale = nn.Buffer(torch.tensor(part["scale"], dtype=torch.float64))
        self.loose = nn.Buffer(torch.tensor(part["loose"]))

    def forward(self, obs: Tensor) -> Tensor:
        scaled = ((obs.double().reshape(-1) - self.centre) / self.scale).float()
        return torch.where(self.loose, scaled.asinh(), scaled)


class _Image(nn.Module):
    def __init__(self, part: dict[str, Any]) -> None:
        super().__init__()
        self.part = part

    def forward(self, obs: Tensor) -> Tensor:
        image = obs.movedim(-1, -3) if self.part["channels_last"] else obs
        image = image.reshape(-1, *self.part["sides"]).float()
        if not self.part["bytes"]:  # the network divides those itself
            image = image / self.part["divisor"]
        return image.asinh() if self.part.get("loose") else image


class _Normalized(nn.Module):
    def __init__(self, wrapper: NormalizeObservation) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(wrapper.obs_rms.mean))
        self.spread = nn.Buffer(torch.tensor(np.sqrt(wrapper.obs_rms.var + wrapper.epsilon)))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.spread).float()


class _Planner(nn.Module):
    """From the environment's own observation to its own actions [L], and the plan's length."""

    def __init__(self, steps: list[nn.Module], policy: nn.Module, space: Any, longest: int | None):
        super().__init__()
        self.convert, self.policy, self.longest = nn.Sequential(*steps), policy, longest
        self.is_discrete, self.shape = isinstance(space, Discrete), space.shape
        if self.is_discrete:
            self.eos, self.start = int(space.n), int(space.start)
        else:
            self.low, self.high = (
                nn.Buffer(torch.tensor(space.low)),
                nn.Buffer(torch.tensor(space.high)),
            )

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        padded = self.policy(self.convert(obs)[None])[0, : self.longest]
        if self.is_discrete:
            ended, actions = padded == self.eos, padded + self.start
        else:
            ended, share = padded[:, 0].isnan(), (padded.reshape(-1, *self.shape) + 1) / 2
            actions = (self.low + share * (self.high - self.low)).clamp(self.low, self.high)
        return actions, (ended.long().cumsum(0) == 0).long().sum()


def _refuse(what: str) -> UserError:
    return UserError(f"an agent with {what} cannot be exported; use agent.plan")


def _conversion(inputs: Inputs) -> tuple[list[nn.Module], Tensor]:
    """The steps from the environment's observation to the policy's, and an example of the first."""
    others = [
        type(one).__name__ for one in inputs.above if not isinstance(one, NormalizeObservation)
    ]
    if wrappers := inputs.guards + others:
        raise _refuse(f"the wrapper {wrappers[0]}")
    if inputs.interface["masked"]:
        raise _refuse("action masks")
    if not inputs.conversion:  # a maze
        return [], torch.from_numpy(np.zeros(inputs.space.shape, inputs.space.dtype))

    part, *more = inputs.interface["parts"]
    if more or part["path"]:
        raise _refuse("a Dict or Tuple as observation")
    if "sizes" in part["space"]:
        raise _refuse("a Discrete, MultiDiscrete or MultiBinary observation")
    first = {"vector": _Vector, "image": _Image}.get(part["kind"])
    steps = [first(part) if first else nn.Flatten(0), *map(_Normalized, inputs.above)]
    dtype = np.dtype(part.get("dtype", "uint8" if part.get("bytes") else "float32"))
    return steps, torch.from_numpy(np.zeros(part["space"]["shape"], dtype))


def write(path: Path, policy: nn.Module, inputs: Inputs, space: Any, longest: int | None) -> None:
    is_onnx = path.suffix.lower() == ".onnx"
    if not is_onnx and path.suffix.lower() != ".pt2":
        raise UserError(f"an export's name must end in .pt2 or .onnx, not {path.name}")
    if is_onnx and not find_spec("onnxscript"):
        raise UserError("an export to ONNX needs: pip install onnx onnxscript")
    if hasattr(policy, "initial_state"):
        raise _refuse("a memory")
    if not isinstance(space, Discrete | Box):
        raise _refuse("MultiDiscrete or MultiBinary actions")

    steps, example = _conversion(inputs)
    planner = _Planner(steps, copy.deepcopy(policy).cpu(), space, longest)
    program = torch.export.export(planner.eval().requires_grad_(False), (example,))
    with replacing(path) as file:
        if is_onnx:
            names = {"input_names": ["observation"], "output_names": ["actions", "length"]}
            model: Any = torch.onnx.export(program, verbose=False, **names)  # type: ignore[arg-type]
            file.write(model.model_proto.SerializeToString())
        else:
            torch.export.save(program, file)
