"""Stable-Baselines3's TD3, put through our protocol as the control of the `continuous` experiment.

It cannot be resumed or replayed: an unfinished run's folder must be deleted.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

if not __package__:  # a sweep runs this file by its path, one folder below maze_env
    sys.path.append(str(Path(__file__).parents[1]))

import maze_env
from maze_env import Count, Natural, Positive, Share, Size


@dataclass
class _Args(maze_env.Args):
    """The networks and the number of updates are by default those of gps_continuous_action.py."""

    preset: Literal["control"] = "control"  # type: ignore[assignment]
    val_frequency: Count = 10_000
    val_size: Count = 20
    test_size: Count = 100
    layers: tuple[Size, ...] = (128, 128)
    learning_rate: Positive = 1e-3
    batch_size: Size = 128
    learning_starts: Natural = 10_000
    train_frequency: Count = 8
    tau: Share = 0.05
    gamma: Share = 0.99
    noise: Positive = 0.1
    correlated_noise: bool = False
    """Ornstein-Uhlenbeck noise instead of Gaussian"""


class _Greedy(nn.Module):
    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(obs)[:, None]


def _train(args: _Args) -> maze_env.Result:
    from stable_baselines3 import TD3
    from stable_baselines3.common import noise

    args = maze_env.resolve(args)
    env = maze_env.continuous(maze_env.make(args))
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)
    kind = noise.OrnsteinUhlenbeckActionNoise if args.correlated_noise else noise.NormalActionNoise
    same = ["learning_rate", "learning_starts", "batch_size", "tau", "gamma", "seed"]
    model = TD3(
        "MlpPolicy",
        env,
        **{name: getattr(args, name) for name in same},
        train_freq=args.train_frequency,
        action_noise=kind(
            np.zeros(env.action_space.shape), np.full(env.action_space.shape, args.noise)
        ),
        policy_kwargs={"net_arch": list(args.layers)},
        device="auto" if args.cuda else "cpu",
    )
    run = maze_env.Run(args, env, "TD3", _Greedy(model.actor), maze_env.make)
    if 0 < (step := run.resume()) < run.total_timesteps:
        raise maze_env.UserError(f"this run cannot be resumed; delete {run.dir}")
    writer = SummaryWriter(run.dir)

    def after_step(*_: Any) -> bool:
        run.end_episode(model.num_timesteps, {}, writer)
        return True

    if not step:
        model.learn(run.total_timesteps, callback=after_step)
    return run.finish(run.total_timesteps, writer)


if __name__ == "__main__":
    with maze_env.short_errors():
        _train(tyro.cli(_Args))
