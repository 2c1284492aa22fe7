"""Measure the speed of the scripts on this machine. docs/speed.md explains each part.

Every measurement runs alone, in a process of its own, so keep the machine otherwise idle.
"""

import math
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Literal, get_args

import gymnasium
import torch
import tyro

import maze_env
from maze_env import Count, Table, UserError

from ._timing import Mark, floor, seconds_to, timed_run

_OURS = Path(__file__).parents[1]
_GPS, _LIBRARY = "gps.py --use-gumbel", "experiments/_sb3_dqn.py --library"
_Runs = dict[str, list[list[Mark]]]  # by name and seed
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


def _flags(args: Args, words: str, seed: int) -> list[str]:
    device = "--cuda" if args.cuda else "--no-cuda"
    return [*shlex.split(words), device, f"--num-threads={args.num_threads}", f"--seed={seed}"]


def _repeat(args: Args, commands: dict[str, str], flags: str, goal: float = math.inf) -> _Runs:
    """The commands take turns, so that a slow spell hits all alike."""
    runs: _Runs = {name: [] for name in commands}
    for seed in range(1, args.repeats + 1):
        for name, command in commands.items():
            script, *words = _flags(args, f"{command} {flags}", seed)
            runs[name].append(timed_run(_OURS / script, words, goal))
    return runs


def _spread(values: list[float], digits: int = 1) -> str:
    low, middle, high = (f"{v:.{digits}f}" for v in (min(values), median(values), max(values)))
    return f"{middle} ({low} to {high})".replace("inf", "never")


def _best(marks: list[Mark]) -> float:
    return max(mark.score for mark in marks)


_RATE, _SOLVED = "Steps per second", "Seconds to validation ASR 0.98"
_CELLS: dict[str, Callable[[list[list[Mark]]], str]] = {
    _RATE: lambda seeds: _spread([marks[-1].step / marks[-1].seconds for marks in seeds]),
    _SOLVED: lambda seeds: _spread([seconds_to(0.98, marks) for marks in seeds]),
    "Best validation ASR": lambda seeds: _spread(list(map(_best, seeds)), 2),
    "Seconds to it": lambda seeds: _spread([seconds_to(_best(marks), marks) for marks in seeds]),
}


def _table(title: str, runs: _Runs, *columns: str) -> Table:
    rows = [[name, *(_CELLS[column](seeds) for column in columns)] for name, seeds in runs.items()]
    return Table(title, ["Command", *columns], rows)


def _installed(module: str, package: str) -> bool:
    if not (found := bool(find_spec(module))):
        maze_env.note(f"one comparison is left out; it needs: pip install {package}")
    return found


def _solve(args: Args, length: str) -> Table:
    runs = _repeat(args, {_GPS: _GPS}, length)[_GPS]
    floors = [floor(_flags(args, f"--use-gumbel {length}", seed + 1)) for seed in range(len(runs))]
    seconds = [marks[-1].seconds for marks in runs]
    rows = [
        [_SOLVED, _CELLS[_SOLVED](runs)],
        ["Seconds of training", _spread(seconds)],
        ["Seconds of the floor", _spread(floors)],
        ["Training / floor", _spread([a / b for a, b in zip(seconds, floors)], 2)],
    ]
    return Table(f"{_GPS} on 16x16_corridors", ["Measure", "Value"], rows)


def _zoo(args: Args) -> Table:
    commands, rows = {"dqn.py": "dqn.py", _GPS: _GPS, "Stable-Baselines3": f"{_LIBRARY} zoo"}, []
    flags = f"--val-frequency 5000 --val-size 20 --total-timesteps {args.solve_steps * 3 // 2}"
    for env_id in "CartPole-v1", "Acrobot-v1", "MountainCar-v0":
        goal = gymnasium.spec(env_id).reward_threshold
        assert goal is not None
        runs = _repeat(args, commands, f"--env-id {env_id} {flags} --save-seconds 10", goal)
        times = [_spread([seconds_to(goal, marks) for marks in seeds]) for seeds in runs.values()]
        rows.append([env_id, f"{goal:g}", *times])
    return Table("Seconds to Gymnasium's reward threshold", ["Task", "Threshold", *commands], rows)


def _long(args: Args) -> Table:
    """This part runs first, since the system tells only the greatest peak of all runs so far."""
    title = "One long run of gps.py"
    for steps in args.solve_steps, 10 * args.solve_steps:
        flags = _flags(args, f"--use-gumbel --total-timesteps {steps}", 1)
        marks = timed_run(_OURS / "gps.py", flags)
        if sys.platform == "linux":
            import resource

            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
            title += f"; a peak of {peak / 1000:.0f} MB in {steps} moves"
    tenths = [Mark(0, 0, 0), *(mark for mark in marks if mark.step % args.solve_steps == 0)]
    rows = [
        [str(b.step), f"{1000 * (b.seconds - a.seconds) / (b.step - a.step):.3f}"]
        for a, b in pairwise(tenths)
    ]
    return Table(title, ["Up to step", "ms per step"], rows)


def _tables(args: Args) -> Iterator[Table]:
    scripts = {each: each for each in (_GPS, "dqn.py", "dar.py", "temporl.py")}
    length = f"--total-timesteps {args.solve_steps}"
    if "long" in args.parts:
        yield _long(args)
    if "fast" in args.parts:
        commands = scripts | {each: each for each in ("gps_her.py --use-gumbel", "dqn_her.py")}
        flags = f"--total-timesteps {args.steps} --exploration-steps {args.steps // 6 + 1}"
        yield _table("Preset fast", _repeat(args, commands, flags), _RATE)
    if "paper" in args.parts:
        flags = f"--preset paper --env-id 8x8 --total-timesteps {args.paper_steps}"
        flags += " --learning-starts 0 --exploration-steps 1 --train-size 5 --val-size 1"
        yield _table("Preset paper", _repeat(args, scripts, flags), _RATE)
    if "solve" in args.parts:
        yield _solve(args, length)
    if "sb3" in args.parts and _installed("stable_baselines3", "stable-baselines3"):
        commands = {"dqn.py": "dqn.py", "Stable-Baselines3": f"{_LIBRARY} stable_baselines3"}
        commands |= {"SBX": f"{_LIBRARY} sbx"} if _installed("sbx", "sbx-rl") else {}
        runs = _repeat(args, commands, length)
        yield _table("DQN on 16x16_corridors", runs, _RATE, "Best validation ASR", "Seconds to it")
    if "zoo" in args.parts and _installed("rl_zoo3", "rl_zoo3"):
        yield _zoo(args)
    if args.against:
        other = shlex.join([str(args.against.resolve() / "gps.py"), "--use-gumbel"])
        commands = {
            "fast, in the other version": other,
            "fast": _GPS,
            "best": "gps.py --preset best",
        }
        yield _table("gps.py on 16x16_corridors", _repeat(args, commands, length, 0.98), _SOLVED)


def main(args: Args) -> None:
    maze_env.check_ranges(args)
    if args.against and not (args.against / "gps.py").is_file():
        raise UserError(f"--against needs a checkout of this project, and {args.against} is none")
    device = torch.cuda.get_device_name() if args.cuda and torch.cuda.is_available() else "the CPU"
    print(f"torch {torch.__version__} on {device}, {args.num_threads} thread(s)\n")
    for table in _tables(args):
        print(table.render(), flush=True)


if __name__ == "__main__":
    with maze_env.short_errors():
        main(tyro.cli(Args))
