"""Stable-Baselines3's TD3, put through our protocol as the control of the `continuous` experiment.

It cannot be resumed or replayed: an unfinished run's folder must be deleted.
"""

import sys
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
import tyro
from torch import Tensor, nn

if not __package__:  # a sweep runs this file by its path, one folder below maze_env
    sys.path.append(str(Path(__file__).parents[1]))

import maze_env
from maze_env import Count, Natural, Positive, Share, Size
from protoseq import gps_continuous_action as ours  # type: ignore[attr-defined]


@dataclass
class _Args(maze_env.EnvArgs):
    """The presets have the networks and the schedule of those of gps_continuous_action.py."""

    preset: Literal["control", "mujoco"] = "control"
    val_frequency: Count = 10_000
    val_size: Count = 20
    test_size: Count = 100
    normalize_moves: Natural = 0
    layers: tuple[Size, ...] = (128, 128)
    learning_rate: Positive = 1e-3
    batch_size: Size = 128
    learning_starts: Natural = 1000
    train_frequency: Count = 8
    tau: Share = 1 - 0.95**2
    """TD3 moves its targets at every second update, and we at each"""
    gamma: Share = 0.99
    noise: Positive = 0.1
    correlated_noise: bool = False
    """Ornstein-Uhlenbeck noise instead of Gaussian"""
    hold: Count = 1
    """moves for which an action is held; the discount and the schedule still count moves"""


PRESETS = {
    "control": {"total_timesteps": 100_000},
    "mujoco": {"normalize_moves": 5000, "train_frequency": 2, "tau": 1 - 0.99**2},
}
_Args.use_presets(PRESETS, lambda env_id: "control")


class _Held(gymnasium.Wrapper):
    """One step makes several moves, and earns their discounted rewards."""

    def __init__(self, env: gymnasium.Env, args: _Args) -> None:
        super().__init__(env)
        self.hold, self.gamma, self.moves = args.hold, args.gamma, 0

    def step(self, action: Any) -> tuple:
        total = 0.0
        for move in range(self.hold):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += self.gamma**move * float(reward)
            self.moves += 1
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class _Greedy(nn.Module):
    def __init__(self, actor: nn.Module, hold: int) -> None:
        super().__init__()
        self.actor, self.hold = actor, hold

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(obs)[:, None].repeat(1, self.hold, 1)


def _train(args: _Args) -> dict[str, Any]:
    from stable_baselines3 import TD3
    from stable_baselines3.common import noise

    with maze_env.Run(args, ours.make_env, __file__, continuous=True) as run:
        args, [env] = run.args, run.envs
        torch.set_num_threads(args.num_threads)
        torch.set_flush_denormal(True)
        kind = (
            noise.OrnsteinUhlenbeckActionNoise if args.correlated_noise else noise.NormalActionNoise
        )
        updates = Fraction(args.hold, args.train_frequency)  # per decision
        model = TD3(
            "MlpPolicy",
            held := _Held(env, args),
            **{
                name: getattr(args, name) for name in ["learning_rate", "batch_size", "tau", "seed"]
            },
            gamma=args.gamma**args.hold,
            learning_starts=args.learning_starts // args.hold,
            gradient_steps=updates.numerator,
            train_freq=updates.denominator,
            action_noise=kind(
                np.zeros(env.action_space.shape), np.full(env.action_space.shape, args.noise)
            ),
            policy_kwargs={"net_arch": list(args.layers), "optimizer_kwargs": {"fused": True}},
            device="auto" if args.cuda else "cpu",
        )
        policy = _Greedy(model.actor_target, args.hold)
        if 0 < (step := run.start(args, "TD3", policy, {})) < run.total_timesteps:
            raise maze_env.UserError(f"this run cannot be resumed; delete {run.dir}")

        def after_step(*_: Any) -> bool:
            run.score_and_save(held.moves, {})
            return held.moves < run.total_timesteps

        if not step:
            model.learn(run.total_timesteps, callback=after_step)
        return run.finish(run.total_timesteps)


if __name__ == "__main__":
    preset, argv = _Args.for_flags(None)
    with maze_env.short_errors(args := tyro.cli(_Args, args=argv, default=preset)):
        _train(args)
