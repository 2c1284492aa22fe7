"""Timed runs of our scripts, and of the DQNs that `experiments.speed` compares them with."""

import contextlib
import importlib
import io
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import maze_env


@dataclass
class Trace:
    """What a run did, with its clock started at the first move."""

    seconds: float = 0
    steps: int = 0
    curve: list[tuple[int, float, float, float]] = field(default_factory=list)  # see `mark`

    def mark(self, step: int, score: float) -> None:
        self.curve.append((step, self.seconds, score, _peak_megabytes()))

    def seconds_to(self, goal: float) -> float:
        return next((seconds for _, seconds, score, _ in self.curve if score >= goal), math.inf)

    def best(self) -> float:
        return max(score for _, _, score, _ in self.curve)


def _peak_megabytes() -> float:
    if sys.platform == "win32":
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def _script(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}".replace("experiments.", ""))


class _GoalReached(Exception):
    pass


@contextlib.contextmanager
def _timed(trace: Trace, goal: float) -> Iterator[str]:
    """Trace a `maze_env.Run` in the folder given, and end it when its validation reaches `goal`.

    The clock includes validation, logs and saves, but not start-up or `finish`.
    """

    class TimedRun(maze_env.Run):
        def resume(self, **parts: Any) -> int:
            step = super().resume(**parts)
            self.start = time.perf_counter()
            return step

        def end_episode(self, step: int, losses: Any, writer: SummaryWriter) -> None:
            seen = len(self._history)
            super().end_episode(step, losses, writer)
            trace.seconds, trace.steps = time.perf_counter() - self.start, step
            for entry in self._history[seen:]:
                if entry["split"] == "val":
                    trace.mark(entry["step"], entry["asr"] if "asr" in entry else entry["return"])
                    if trace.best() >= goal:
                        writer.close()
                        self._lock.close()
                        raise _GoalReached

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(maze_env, "Run", TimedRun),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(_GoalReached),
    ):
        yield folder


def train(name: str, flags: list[str], goal: float = math.inf) -> Trace:
    """A real run of one of our scripts."""
    script, trace = _script(name), Trace()
    with _timed(trace, goal) as folder:
        script.train(script.parse_args([*flags, "--test-size", "1", "--run-dir", folder]))
    return trace


def train_in(checkout: Path, flags: list[str]) -> Trace:
    """A run of another checkout's gps.py, timed by that checkout's own benchmark."""
    code = "import json, sys; from experiments.speed import _train; "
    code += "print(json.dumps(vars(_train('gps', sys.argv[1:]))))"
    printed = subprocess.check_output([sys.executable, "-c", code, *flags], cwd=checkout)
    return Trace(**json.loads(printed))


class _Greedy(nn.Module):
    """The best moves of Stable-Baselines3's DQN."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: Tensor) -> Tensor:
        return self.network(obs).argmax(1, keepdim=True)


class _GreedyJax(nn.Module):
    """The same for SBX. JAX compiles anew for each size of batch, so we use few sizes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.predict, self.place = model.predict, nn.Buffer(torch.zeros(0))

    def forward(self, obs: Tensor) -> Tensor:
        padded = np.resize(obs.numpy(), (4 ** math.ceil(math.log(len(obs), 4)), obs.shape[1]))
        return torch.tensor(self.predict(padded, deterministic=True)[0][: len(obs), None]).long()


def train_library(library: str, flags: list[str]) -> Trace:
    """The DQN of `stable_baselines3` or `sbx`, with the settings and validations of dqn.py."""
    args = _script("dqn").parse_args(flags)
    env, trace = maze_env.make(args), Trace()
    maze = env.get_wrapper_attr("maze")
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)
    activation: Any = partial(nn.LeakyReLU, 0.1)
    if library == "sbx":
        activation = partial(importlib.import_module("jax.nn").leaky_relu, negative_slope=0.1)
    same = ["learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "seed"]
    model = importlib.import_module(library).DQN(
        "MlpPolicy",
        env,
        **{name: getattr(args, name) for name in same},
        train_freq=args.train_frequency,
        target_update_interval=args.target_network_frequency,
        exploration_fraction=args.exploration_steps / args.total_timesteps,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        policy_kwargs={"net_arch": list(args.layers), "activation_fn": activation},
        device="auto" if args.cuda else "cpu",
    )
    policy = _GreedyJax(model) if library == "sbx" else _Greedy(model.q_net_target)

    def after_step(*_: Any) -> bool:
        trace.steps = model.num_timesteps
        if trace.steps % args.val_frequency == 0 or trace.steps == args.total_timesteps:
            maze_env.play(maze, policy, maze.splits["train"])
            asr = maze_env.score(maze_env.play(maze, policy, maze.splits["val"]))["asr"]
            trace.seconds = time.perf_counter() - start
            trace.mark(trace.steps, asr)
        return True

    start = time.perf_counter()
    model.learn(args.total_timesteps, callback=after_step)
    return trace


def train_zoo(flags: list[str], goal: float) -> Trace:
    """Stable-Baselines3's DQN with its Zoo's settings for the task, validated as dqn.py is."""
    import yaml
    from stable_baselines3 import DQN

    args, trace = _script("dqn").parse_args([*flags, "--test-size", "1"]), Trace()
    zoo = find_spec("rl_zoo3")  # not imported, since only this file of it is needed
    assert zoo and zoo.origin
    file = Path(zoo.origin).parent / "hyperparams" / "dqn.yml"
    settings = yaml.safe_load(file.read_bytes())[args.env_id]
    settings["policy_kwargs"] = eval(settings["policy_kwargs"])  # the Zoo writes it as Python
    settings["exploration_fraction"] *= settings.pop("n_timesteps") / args.total_timesteps
    env = maze_env.make(args)
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)
    model = DQN(env=env, seed=args.seed, device="auto" if args.cuda else "cpu", **settings)

    def after_step(*_: Any) -> bool:
        run.end_episode(model.num_timesteps, {}, writer)
        return True

    with _timed(trace, goal) as folder, SummaryWriter(folder) as writer:
        policy = _Greedy(model.q_net)
        run = maze_env.Run(replace(args, run_dir=folder), env, "SB3", policy, maze_env.make)
        run.resume()
        model.learn(args.total_timesteps, callback=after_step)
        run.finish(args.total_timesteps, writer)
    return trace


def floor(flags: list[str]) -> tuple[Trace, float]:
    """A run of gps.py, and the seconds of its network and optimiser calls alone.

    The run counts its calls of the policy. As many are then made again, with as many updates, on
    fixed tensors: no environment, buffer, target update, log or file.
    """
    gps = _script("gps")
    args, tokens, sizes = gps.parse_args(flags), gps.Policy.tokens, Counter[int]()

    def counted(policy: Any, obs: torch.Tensor, samples: int = 1) -> torch.Tensor:
        sizes[len(obs)] += 1
        return tokens(policy, obs, samples)

    with mock.patch.object(gps.Policy, "tokens", counted):
        trace = train("gps", flags)

    env = maze_env.make(args)
    spaces = env.observation_space, env.action_space
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    policy, critic = gps.Policy(args, *spaces).to(device), gps.Critic(args, *spaces).to(device)
    obs = torch.stack([torch.as_tensor(env.reset()[0]) for _ in range(max(sizes))]).to(device)
    batch, target = obs[: args.batch_size], torch.zeros(args.batch_size, device=device)
    action = policy.one_hot(batch).detach()
    weights = list(policy.actor.parameters())
    actor_adam = torch.optim.Adam(weights, fused=True)
    critic_adam = torch.optim.Adam(critic.parameters(), fused=True)
    first, last = (s // args.train_frequency for s in (args.learning_starts, trace.steps))

    start = time.perf_counter()
    with torch.inference_mode():  # acting, validating, and the target actor of each update
        for size, calls in sizes.items():
            rows = obs[:size]
            for _ in range(calls):
                policy.tokens(rows)
    for update in range(first + 1, last + 1):
        with torch.no_grad():  # the target critic
            critic(batch, action)
        critic_adam.zero_grad()
        F.mse_loss(critic(batch, action), target).backward()
        critic_adam.step()
        if update % args.policy_frequency == 0:
            actor_adam.zero_grad()
            gps.actor_loss(batch, policy, critic).backward(inputs=weights)
            actor_adam.step()
    weights[0].sum().item()  # wait for the device
    return trace, time.perf_counter() - start
