"""The DQN of Stable-Baselines3 or SBX, put through our protocol for `experiments.speed`.

It has the settings of dqn.py, and like it is validated on its target network.
"""

import importlib
import math
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch import Tensor, nn

if not __package__:  # this file is run by its path, one folder below maze_env
    sys.path.append(str(Path(__file__).parents[1]))

import maze_env
from protoseq import dqn  # type: ignore[attr-defined]


@dataclass
class _Args(dqn.Args):
    library: Literal["stable_baselines3", "sbx"] = "stable_baselines3"


class _Greedy(nn.Module):
    def __init__(self, model: Any, library: str) -> None:
        super().__init__()
        self.place = nn.Parameter(torch.zeros(0))  # it tells the harness the device
        self.q_values = lambda obs: _target_values(model, library, obs)  # no copy of the model

    def forward(self, obs: Tensor) -> Tensor:
        return self.q_values(obs).argmax(1, keepdim=True)


def _target_values(model: Any, library: str, obs: Tensor) -> Tensor:
    if library != "sbx":
        return model.q_net_target(obs.to(model.device))
    # JAX compiles anew for each size of batch, so we use few sizes.
    padded = np.resize(obs.numpy(), (4 ** math.ceil(math.log(len(obs), 4)), obs.shape[1]))
    values = model.policy.qf.apply(model.policy.qf_state.target_params, padded)
    return torch.tensor(np.array(values))[: len(obs)]


def _our_settings(args: Any) -> dict[str, Any]:
    activation: Any = partial(nn.LeakyReLU, 0.1)
    if args.library == "sbx":
        activation = partial(importlib.import_module("jax.nn").leaky_relu, negative_slope=0.1)
    same = ["learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma"]
    return {name: getattr(args, name) for name in same} | {
        "policy": "MlpPolicy",
        "train_freq": max(1, args.train_frequency // args.num_envs),  # in steps of all of them
        "gradient_steps": max(1, args.num_envs // args.train_frequency),
        "target_update_interval": args.target_network_frequency,
        "exploration_fraction": args.exploration_steps / args.total_timesteps,
        "exploration_initial_eps": args.start_e,
        "exploration_final_eps": args.end_e,
        "policy_kwargs": {"net_arch": list(args.layers), "activation_fn": activation},
    }


def _train(args: Any) -> dict[str, Any]:
    from stable_baselines3.common.vec_env import DummyVecEnv

    with maze_env.Run(args, maze_env.make, __file__) as run:
        args = run.args
        torch.set_num_threads(args.num_threads)
        torch.set_flush_denormal(True)
        envs = DummyVecEnv([lambda env=env: env for env in run.envs])  # type: ignore[misc]
        library = importlib.import_module(args.library)
        device = "auto" if args.cuda else "cpu"
        model = library.DQN(env=envs, seed=args.seed, device=device, **_our_settings(args))
        run.start(args, args.library, _Greedy(model, args.library), {})

        def after_step(*_: Any) -> bool:
            run.score_and_save(model.num_timesteps, {})
            return True

        model.learn(run.total_timesteps, callback=after_step)
        return run.finish(run.total_timesteps)


if __name__ == "__main__":
    with maze_env.short_errors(args := tyro.cli(_Args)):
        _train(args)
