"""dqn.py with the positional encodings of agent and goal beside its CNN, as GPS's actor has them.

This is the control that the paper lacks. It is run like dqn.py, with --preset paper.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1]))  # this file is run by its path, below maze_env

import maze_env
from protoseq import dqn, gps  # type: ignore[attr-defined]

Args, make_env = dqn.Args, dqn.make_env


class Policy(dqn.Policy):
    def __init__(self, args: Any, observation_space: Any, action_space: Any) -> None:
        super().__init__(args, observation_space, action_space)
        self.positions = nn.Buffer(gps.positional_encoding(observation_space.shape[1:], 128))
        _, features = dqn.make_trunk(observation_space)
        self.mlp = dqn.make_mlp(features + 2 * 128, *args.layers, self.num_actions)

    def q_values(self, obs: Tensor) -> Tensor:
        objects = obs[:, 0].flatten(1)
        agent = (objects == maze_env.GRID_AGENT).float() @ self.positions
        goal = (objects == maze_env.GRID_GOAL).float() @ self.positions
        return self.mlp(torch.cat([self.trunk(obs.float()), agent, goal], dim=1))


if __name__ == "__main__":
    dqn.Policy, dqn.SCRIPT = Policy, __file__
    with maze_env.short_errors(args := dqn.parse_args()):
        dqn.train(args)
