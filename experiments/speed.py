"""Measure the speed of the scripts on this machine. docs/speed.md explains each part.

Every run has a process of its own, so keep the machine idle.
"""

import json
import math
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Literal, NamedTuple, get_args

import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mazes import UserError, note
from protoseq import evaluate  # type: ignore[attr-defined]
from protoseq.harness.endings import shell_line, short_errors
from protoseq.harness.ranges import Count, check_ranges
from protoseq.reports.tables import Table

_OURS = Path(__file__).parents[1]
_SCRIPTS = ["gps.py --use-gumbel", "dqn.py", "dar.py", "temporl.py"]
_FILLING = 3000  # moves before `paper` is timed, since few different images would flatter it
_Part = Literal["whole", "calls", "fast", "paper", "solve", "sb3"]


@dataclass
class Args:
    """Print tables of speeds, each as the median of the repeats with their range."""

    parts: tuple[_Part, ...] = get_args(_Part)
    """what to measure"""
    commands: tuple[str, ...] = ()
    """scripts with flags, to be timed instead of each part's own; they may be another checkout's"""
    repeats: Count = 3
    """runs of each measurement, with seeds 1, 2, ..."""
    steps: Count = 20_000
    """moves of a `fast` run that measures steps per second"""
    paper_steps: Count = 150
    """timed moves of a `paper` run; on a GPU, try 5000"""
    solve_steps: Count = 100_000
    """moves of a run that measures the time to an ASR"""
    num_threads: Count = 1
    """CPU threads for torch"""
    cuda: bool = True
    """use CUDA if there is a device"""


class Mark(NamedTuple):
    """A validation. The clock starts at the first move."""

    step: int
    seconds: float
    score: float


def _run(script: Path, flags: list[str], folder: str) -> float:
    """The seconds that the whole process takes."""
    command = [sys.executable, str(script), *flags, "--run-dir", folder]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"{shell_line(command)} failed:\n{done.stderr}")
    return time.perf_counter() - began


def timed_run(script: Path, flags: list[str]) -> list[Mark]:
    """From its TensorBoard log."""
    with tempfile.TemporaryDirectory() as folder:
        _run(script, [*flags, "--test-size", "1"], folder)
        log = EventAccumulator(folder, {"scalars": 0}).Reload()
        events = log.Scalars("val/asr" if "val/asr" in log.Tags()["scalars"] else "val/return")
        return [Mark(e.step, e.wall_time - log.FirstEventTimestamp(), e.value) for e in events]


def _spread(values: list[float]) -> str:
    low, middle, high = (f"{value:.1f}" for value in (min(values), median(values), max(values)))
    return f"{middle} ({low} to {high})".replace("inf", "never")


def _rate(marks: list[Mark], after: int) -> float:
    """Moves per second, from the validation at step `after` or from the start."""
    start = next((mark.seconds for mark in marks if mark.step == after), 0)
    return (marks[-1].step - after) / (marks[-1].seconds - start)


def _turns(args: Args, commands: list[str], flags: str) -> Iterator[tuple[str, Path, list[str]]]:
    """Each command with its script and flags. They take turns, so that a slow spell hits all."""
    flags += f" --num-threads {args.num_threads} {'--cuda' if args.cuda else '--no-cuda'}"
    for seed in range(1, args.repeats + 1):
        for command in args.commands or commands:
            script, *words = shlex.split(f"{command} {flags} --seed {seed}")
            yield command, Path(script) if args.commands else _OURS / script, words


def _whole_table(args: Args) -> Table:
    seconds: dict[str, list[float]] = {}
    solved: dict[str, list[float]] = {}
    for command, script, flags in _turns(args, _SCRIPTS, ""):
        with tempfile.TemporaryDirectory() as folder:
            seconds.setdefault(command, []).append(_run(script, flags, folder))
            result = json.loads(Path(folder, "test.json").read_text())
        solved.setdefault(command, []).append(result.get("asr", math.nan))
    rows = [[name, _spread(seconds[name]), f"{fmean(solved[name]):.3f}"] for name in seconds]
    return Table("Whole commands", ["Command", "Seconds", "Mean test ASR"], rows)


def _calls_table(args: Args) -> Table:
    """What a loaded agent's decisions cost, one at a time and for a whole episode."""
    torch.set_num_threads(args.num_threads)
    rows = []
    commands = ["dqn.py", "gps.py --use-gumbel", "gps_plus.py"]
    for command, script, flags in _turns(replace(args, repeats=1), commands, ""):
        with tempfile.TemporaryDirectory() as folder:
            _run(script, flags, folder)
            agent = evaluate.load(folder, script)
            episodes = json.loads(Path(folder, "test.json").read_text())["episodes"]
        obs, _ = agent.make_env().reset(seed=0)
        call = 1000 * min(timeit.repeat(partial(agent.plan, obs), number=1000, repeat=args.repeats))
        decisions = fmean(len(episode["plans"]) for episode in episodes)
        rows.append([command, f"{call:.0f}", f"{decisions:.1f}", f"{call * decisions:.0f}"])
    header = ["Command", "µs per plan", "Decisions per episode", "µs per episode"]
    return Table("Calls of a loaded agent", header, rows)


def _table(
    args: Args, title: str, commands: list[str], flags: str, solve: bool = False, after: int = 0
) -> Table:
    runs: dict[str, list[list[Mark]]] = {}
    for command, script, words in _turns(args, commands, flags):
        runs.setdefault(command, []).append(timed_run(script, words))
    rows = []
    for command, seeds in runs.items():
        solved = [min((m.seconds for m in s if m.score > 0.9799), default=math.inf) for s in seeds]
        rows.append([command, _spread([_rate(marks, after) for marks in seeds])])
        rows[-1] += [_spread(solved)] * solve
    return Table(title, ["Command", "Moves per second", *["Seconds to ASR 0.98"] * solve], rows)


def _tables(args: Args) -> Iterator[Table]:
    length = f"--total-timesteps {args.solve_steps}"
    if "whole" in args.parts:
        yield _whole_table(args)
    if "calls" in args.parts:
        yield _calls_table(args)
    if "fast" in args.parts:
        flags = f"--total-timesteps {args.steps} --exploration-steps {args.steps // 6 + 1}"
        yield _table(
            args, "Preset fast", [*_SCRIPTS, "gps_her.py --use-gumbel", "dqn_her.py"], flags
        )
    for maze in ("16x16", "24x24") if "paper" in args.parts else ():
        flags = f"--preset paper --env-id {maze} --total-timesteps {_FILLING + args.paper_steps}"
        flags += f" --learning-starts {_FILLING} --val-frequency {_FILLING} --val-size 1"
        flags += " --step-limit 30 --save-seconds 1000"
        yield _table(args, f"Preset paper on {maze}", _SCRIPTS, flags, after=_FILLING)
    if "solve" in args.parts:
        yield _table(args, "GPS on 16x16_corridors", _SCRIPTS[:1], length, solve=True)
    if "sb3" in args.parts:
        libraries = [name for name in ("stable_baselines3", "sbx") if find_spec(name)]
        if len(libraries) < 2:
            note("to compare with both libraries: pip install stable-baselines3 sbx-rl")
        others = [f"experiments/_sb3_dqn.py --library {name}" for name in libraries]
        yield _table(args, "DQN on 16x16_corridors", ["dqn.py", *others], length, solve=True)


def main(args: Args) -> None:
    check_ranges(args)
    device = torch.cuda.get_device_name() if args.cuda and torch.cuda.is_available() else "the CPU"
    print(f"torch {torch.__version__} on {device}, {args.num_threads} thread(s)\n")
    for table in _tables(args):
        print(table.render(), flush=True)


if __name__ == "__main__":
    with short_errors():
        main(tyro.cli(Args))
