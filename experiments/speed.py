"""Measure the speed of the scripts on this machine. docs/speed.md explains each part.

Every measurement runs alone, in a process of its own, so keep the machine otherwise idle.
"""

import contextlib
import importlib
import io
import itertools
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from statistics import median
from types import ModuleType
from typing import Any, Literal, get_args
from unittest import mock

import torch
import torch.nn.functional as F
import tyro

import maze_env
from maze_env import Count, Table

Part = Literal["fast", "paper", "solve", "sb3", "long"]


@dataclass
class Args:
    """Print tables of speeds, each as the median of the repeats with their range."""

    parts: tuple[Part, ...] = get_args(Part)
    """what to measure"""
    repeats: Count = 3
    """runs of each measurement, with seeds 1, 2, ..."""
    steps: Count = 20_000
    """moves of a `fast` run that measures steps per second"""
    paper_steps: Count = 200
    """moves of a `paper` run; on a GPU, try 5000"""
    solve_steps: Count = 100_000
    """the most moves of a run that measures the time to an ASR; `long` makes ten times as many"""
    num_threads: Count = 1
    """CPU threads for torch"""
    cuda: bool = True
    """use CUDA if there is a device"""


@dataclass
class _Trace:
    """What a run did, with its clock started at the first move."""

    seconds: float = 0
    steps: int = 0
    curve: list[tuple[int, float, float, float]] = field(default_factory=list)  # see `mark`

    def mark(self, step: int, asr: float) -> None:
        self.curve.append((step, self.seconds, asr, _peak_megabytes()))

    def seconds_to(self, asr: float) -> float:
        return next((seconds for _, seconds, a, _ in self.curve if a >= asr), float("inf"))

    def best(self) -> float:
        return max(asr for _, _, asr, _ in self.curve)


def _peak_megabytes() -> float:
    if sys.platform == "win32":
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def _script(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}".replace("experiments.", ""))


def _train(name: str, flags: list[str]) -> _Trace:
    """A real run. Its clock includes validation, logs and saves, but not start-up or `finish`."""
    trace = _Trace()

    class TimedRun(maze_env.Run):
        def resume(self, **parts: Any) -> int:
            step = super().resume(**parts)
            self.start = time.perf_counter()
            return step

        def end_episode(self, step: int, *rest: Any) -> None:  # type: ignore[override]
            seen = len(self._history)
            super().end_episode(step, *rest)
            trace.seconds, trace.steps = time.perf_counter() - self.start, step
            for entry in self._history[seen:]:
                if entry["split"] == "val":
                    trace.mark(entry["step"], entry["asr"])

    script, quiet = _script(name), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(maze_env, "Run", TimedRun),
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
    ):
        script.train(script.parse_args([*flags, "--test-size", "1", "--run-dir", folder]))
    return trace


def _train_sb3(flags: list[str]) -> _Trace:
    """Stable-Baselines3's DQN with the settings of dqn.py, and the same validations."""
    from stable_baselines3 import DQN

    args = _script("dqn").parse_args(flags)
    env, trace = maze_env.make(args), _Trace()
    maze = env.get_wrapper_attr("maze")
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)
    same = ["learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "seed"]
    model = DQN(
        "MlpPolicy",
        env,
        **{name: getattr(args, name) for name in same},
        train_freq=args.train_frequency,
        target_update_interval=args.target_network_frequency,
        exploration_fraction=args.exploration_steps / args.total_timesteps,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        policy_kwargs={
            "net_arch": list(args.layers),
            "activation_fn": lambda: torch.nn.LeakyReLU(0.1),
        },
        device="auto" if args.cuda else "cpu",
    )

    class Greedy(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = model.q_net_target

        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return self.network(obs).argmax(1, keepdim=True)

    def after_step(*_: Any) -> bool:
        trace.steps = model.num_timesteps
        if trace.steps % args.val_frequency == 0 or trace.steps == args.total_timesteps:
            maze_env.play(maze, Greedy(), maze.splits["train"])
            asr = maze_env.score(maze_env.play(maze, Greedy(), maze.splits["val"]))["asr"]
            trace.seconds = time.perf_counter() - start
            trace.mark(trace.steps, asr)
        return True

    start = time.perf_counter()
    model.learn(args.total_timesteps, callback=after_step)
    return trace


def _floor(flags: list[str]) -> tuple[_Trace, float]:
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
        trace = _train("gps", flags)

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


def _repeat(args: Args, *calls: tuple[Callable, list], repeats: int = 0) -> list[list[Any]]:
    """Each call's results by seed. The calls take turns, so that a slow spell hits all alike."""
    shared = ["--num-threads", str(args.num_threads), "--cuda" if args.cuda else "--no-cuda"]
    results: list[list[Any]] = [[] for _ in calls]
    for seed in range(1, (repeats or args.repeats) + 1):
        for result, (function, (*name, flags)) in zip(results, calls, strict=True):
            words = [*flags.split(), *shared, f"--seed={seed}"]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result.append(process.submit(function, *name, words).result())
    return results


def _spread(values: list[float], digits: int = 0) -> str:
    low, middle, high = (f"{v:.{digits}f}" for v in (min(values), median(values), max(values)))
    return f"{middle} ({low} to {high})".replace("inf", "never")


def _rates(args: Args, preset: str, names: list[str], flags: str) -> Table:
    calls = [(_train, [n, f"{flags} --use-gumbel" if "gps" in n else flags]) for n in names]
    rows = [
        [f"{name}.py", _spread([t.steps / t.seconds for t in traces], int(preset == "paper"))]
        for name, traces in zip(names, _repeat(args, *calls), strict=True)
    ]
    return Table(f"Steps per second, preset {preset}", ["Script", "Steps per second"], rows)


def _tables(args: Args) -> Iterator[Table]:
    names, length = ["gps", "dqn", "dar", "temporl"], f"--total-timesteps {args.solve_steps}"
    if "fast" in args.parts:
        flags = f"--total-timesteps {args.steps} --exploration-steps {args.steps // 6 + 1}"
        yield _rates(args, "fast", [*names, "gps_her", "dqn_her"], flags)
    if "paper" in args.parts:
        flags = f"--preset paper --env-id 8x8 --total-timesteps {args.paper_steps}"
        flags += " --learning-starts 0 --exploration-steps 1 --train-size 5 --val-size 1"
        yield _rates(args, "paper", names, flags)
    if "solve" in args.parts:
        [runs] = _repeat(args, (_floor, [f"--use-gumbel {length}"]))
        rows = [
            ["Seconds to validation ASR 0.98", _spread([t.seconds_to(0.98) for t, _ in runs], 1)],
            ["Seconds of training", _spread([t.seconds for t, _ in runs], 1)],
            ["Seconds of the floor", _spread([floor for _, floor in runs], 1)],
            ["Training / floor", _spread([t.seconds / floor for t, floor in runs], 2)],
        ]
        yield Table("gps.py --use-gumbel on 16x16_corridors", ["Measure", "Value"], rows)
    if "sb3" in args.parts and not find_spec("stable_baselines3"):
        maze_env.note("the comparison with Stable-Baselines3 needs: pip install stable-baselines3")
    elif "sb3" in args.parts:
        both = _repeat(args, (_train, ["dqn", length]), (_train_sb3, [length]))
        rows = [
            [
                name,
                _spread([t.steps / t.seconds for t in traces]),
                _spread([t.best() for t in traces], 2),
                _spread([t.seconds_to(t.best()) for t in traces], 1),
            ]
            for name, traces in zip(["dqn.py", "Stable-Baselines3"], both, strict=True)
        ]
        header = ["DQN", "Steps per second", "Best validation ASR", "Seconds to it"]
        yield Table("DQN on 16x16_corridors", header, rows)
    if "long" in args.parts:
        flags = f"--use-gumbel --total-timesteps {10 * args.solve_steps}"
        [[trace]] = _repeat(args, (_train, ["gps", flags]), repeats=1)
        marks = [(0, 0.0, 0.0, 0.0), *(m for m in trace.curve if m[0] % args.solve_steps == 0)]
        rows = [
            [str(b[0]), f"{1000 * (b[1] - a[1]) / (b[0] - a[0]):.3f}", f"{b[3]:.0f}"]
            for a, b in itertools.pairwise(marks)
        ]
        yield Table("One long run of gps.py", ["Up to step", "ms per step", "Peak MB"], rows)


def main(args: Args) -> None:
    maze_env.check_ranges(args)
    device = torch.cuda.get_device_name() if args.cuda and torch.cuda.is_available() else "the CPU"
    print(f"torch {torch.__version__} on {device}, {args.num_threads} thread(s)\n")
    for table in _tables(args):
        print(table.render(), flush=True)


if __name__ == "__main__":
    with maze_env.short_errors():
        main(tyro.cli(Args))
