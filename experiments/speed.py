"""Measure the speed of the scripts on this machine. docs/speed.md explains each part.

Every measurement runs alone, in a process of its own, so keep the machine otherwise idle.
"""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, Literal, get_args

import gymnasium
import torch
import tyro

import maze_env
from maze_env import Count, Table, UserError

from ._timing import floor, train_in, train_library, train_zoo
from ._timing import train as _train  # `--against` calls it by this name in any version

Part = Literal["fast", "paper", "solve", "sb3", "long", "zoo"]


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
    against: Path | None = None
    """a checkout of another version, whose time to ASR 0.98 is compared with this one's"""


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


def _installed(module: str, package: str) -> bool:
    if not (found := bool(find_spec(module))):
        maze_env.note(f"one comparison is left out; it needs: pip install {package}")
    return found


def _libraries(args: Args, length: str) -> Table:
    calls: dict[str, tuple[Callable, list]] = {"dqn.py": (_train, ["dqn", length])}
    calls["Stable-Baselines3"] = train_library, ["stable_baselines3", length]
    if _installed("sbx", "sbx-rl"):
        calls["SBX"] = train_library, ["sbx", length]
    rows = [
        [
            name,
            _spread([t.steps / t.seconds for t in traces]),
            _spread([t.best() for t in traces], 2),
            _spread([t.seconds_to(t.best()) for t in traces], 1),
        ]
        for name, traces in zip(calls, _repeat(args, *calls.values()), strict=True)
    ]
    header = ["DQN", "Steps per second", "Best validation ASR", "Seconds to it"]
    return Table("DQN on 16x16_corridors", header, rows)


def _zoo(args: Args) -> Table:
    rows = []
    for env_id in "CartPole-v1", "Acrobot-v1", "MountainCar-v0":
        goal = gymnasium.spec(env_id).reward_threshold
        assert goal is not None
        flags = f"--env-id {env_id} --val-frequency 5000 --val-size 20"
        flags += f" --total-timesteps {args.solve_steps * 3 // 2}"
        ours, theirs = partial(_train, goal=goal), partial(train_zoo, goal=goal)
        calls = [(ours, ["dqn", flags]), (ours, ["gps", f"{flags} --use-gumbel"])]
        runs = _repeat(args, *calls, (theirs, [flags]))
        times = [_spread([t.seconds_to(goal) for t in traces], 1) for traces in runs]
        rows.append([env_id, f"{goal:g}", *times])
    header = ["Task", "Threshold", "dqn.py", "gps.py --use-gumbel", "Stable-Baselines3"]
    return Table("Seconds to Gymnasium's reward threshold", header, rows)


def _versions(args: Args, length: str) -> Table:
    ours, flags = partial(_train, goal=0.98), f"--use-gumbel {length}"
    calls: dict[str, tuple[Callable, list]] = {
        "fast, in the other version": (train_in, [args.against, flags]),
        "fast": (ours, ["gps", flags]),
        "best": (ours, ["gps", f"{flags} --preset best"]),
    }
    rows = [
        [name, _spread([t.seconds_to(0.98) for t in traces], 1)]
        for name, traces in zip(calls, _repeat(args, *calls.values()), strict=True)
    ]
    return Table("gps.py on 16x16_corridors", ["Preset", "Seconds to validation ASR 0.98"], rows)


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
        [runs] = _repeat(args, (floor, [f"--use-gumbel {length}"]))
        rows = [
            ["Seconds to validation ASR 0.98", _spread([t.seconds_to(0.98) for t, _ in runs], 1)],
            ["Seconds of training", _spread([t.seconds for t, _ in runs], 1)],
            ["Seconds of the floor", _spread([least for _, least in runs], 1)],
            ["Training / floor", _spread([t.seconds / least for t, least in runs], 2)],
        ]
        yield Table("gps.py --use-gumbel on 16x16_corridors", ["Measure", "Value"], rows)
    if "sb3" in args.parts and _installed("stable_baselines3", "stable-baselines3"):
        yield _libraries(args, length)
    if "zoo" in args.parts and _installed("rl_zoo3", "rl_zoo3"):
        yield _zoo(args)
    if args.against:
        yield _versions(args, length)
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
    if args.against and not (args.against / "experiments" / "speed.py").is_file():
        raise UserError(f"--against needs a checkout of this project, and {args.against} is none")
    device = torch.cuda.get_device_name() if args.cuda and torch.cuda.is_available() else "the CPU"
    print(f"torch {torch.__version__} on {device}, {args.num_threads} thread(s)\n")
    for table in _tables(args):
        print(table.render(), flush=True)


if __name__ == "__main__":
    with maze_env.short_errors():
        main(tyro.cli(Args))
