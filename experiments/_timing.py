"""Time a script from outside: its TensorBoard log says when each validation ended."""

import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maze_env import UserError, shell_line
from protoseq import gps  # type: ignore[attr-defined]


class Mark(NamedTuple):
    """A validation. The clock starts at the first move."""

    step: int
    seconds: float
    score: float


def _marks(log: EventAccumulator) -> list[Mark]:
    tags = log.Reload().Tags()["scalars"]
    tag = "val/asr" if "val/asr" in tags else "val/return"
    events = log.Scalars(tag) if tag in tags else []
    return [Mark(e.step, e.wall_time - log.FirstEventTimestamp(), e.value) for e in events]


def seconds_to(goal: float, marks: list[Mark]) -> float:
    reached = (mark.seconds for mark in marks if mark.score >= goal - 1e-6)  # the log has float32
    return next(reached, math.inf)


def timed_run(script: Path, flags: list[str], goal: float = math.inf) -> list[Mark]:
    """A real run in a process of its own, which is ended once its validation reaches `goal`."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, str(script), *flags, "--test-size", "1", "--run-dir", folder]
        log = EventAccumulator(folder, {"scalars": 0})
        process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while process.poll() is None and seconds_to(goal, _marks(log)) == math.inf:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
            if process.poll():
                output.seek(0)
                raise UserError(f"{shell_line(command)} failed:\n{output.read()}")
        finally:
            process.terminate()
            process.wait()
        return _marks(log)


def actor_calls(args: Any) -> Counter[int]:
    """By batch size, how often a run of gps.py calls an actor without a gradient."""
    calls = Counter[int]()

    def count(module: torch.nn.Module, inputs: tuple) -> None:
        if isinstance(module, gps.Actor) and not torch.is_grad_enabled():
            calls[len(inputs[0])] += 1

    hook = torch.nn.modules.module.register_module_forward_pre_hook(count)
    with hook, tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        gps.train(replace(args, run_dir=folder, test_size=1))
    return calls


def floor(flags: list[str]) -> float:
    """The seconds of a run's network and optimiser calls alone, repeated on fixed tensors."""
    args = gps.parse_args(flags)
    calls, env = actor_calls(args), gps.make_env(args)
    spaces = env.observation_space, env.action_space
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    policy, critic = gps.Policy(args, *spaces).to(device), gps.Critic(args, *spaces).to(device)
    obs = torch.stack([torch.as_tensor(env.reset()[0]) for _ in range(max(calls))]).to(device)
    batch, weights = obs[: args.batch_size], list(policy.actor.parameters())
    action = policy.one_hot(batch).detach()
    actor_adam = torch.optim.Adam(weights, fused=True)
    critic_adam = torch.optim.Adam(critic.parameters(), fused=True)

    start = time.perf_counter()
    with torch.inference_mode():  # acting, validating, and the target actor of each update
        for size in calls.elements():
            policy.tokens(obs[:size])
    for update in range((args.total_timesteps - args.learning_starts) // args.train_frequency):
        with torch.no_grad():
            target = critic(batch, action) / 2
        critic_adam.zero_grad()
        torch.nn.functional.mse_loss(critic(batch, action), target).backward()
        critic_adam.step()
        if update % args.policy_frequency == 0:
            actor_adam.zero_grad()
            gps.actor_loss(batch, policy, critic).backward(inputs=weights)
            actor_adam.step()
    weights[0].sum().item()  # wait for the device
    return time.perf_counter() - start
