"""Run scripts x mazes x seeds x flag values, on this machine's cores or on Slurm.

The same command again skips the finished runs and resumes the others.
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro
from tqdm import tqdm

import maze_env
from maze_env import Count, Natural, UserError


@dataclass
class Args:
    """Run every combination of scripts, mazes, seeds and flag values."""

    scripts: tuple[str, ...] = ("gps --use-gumbel",)
    """names or paths, each with flags of its own if needed: dqn "gps --use-gumbel" my_gps.py"""
    env_ids: tuple[str, ...] = ("16x16_corridors",)
    """mazes or map files; `all` is the paper's nine"""
    seeds: tuple[Natural, ...] = (1, 2, 3)
    """the seeds"""
    grid: tuple[str, ...] = ()
    """flags and their values: tau=0.01,0.005 "layers=512 32,512 128 32" use-gumbel=true,false"""
    out: Path = Path("runs/sweep")
    """the folder for the runs"""
    keep_resume: bool = False
    """keep the large resume.pt of finished runs, so that they can be extended"""
    num_threads: Count = 1
    """CPU threads per run"""
    workers: Count | None = None
    """runs at a time (default: as many as the cores allow; on Slurm, 256)"""
    launcher: Literal["cores", "slurm", "submitit-local"] = "cores"
    """where to run; submitit-local tries the Slurm path on this machine, with all runs at once"""
    partition: str | None = None
    """Slurm's partition"""
    gpus: Natural = 0
    """GPUs per Slurm job"""
    memory_gb: Count = 4
    """memory per Slurm job"""
    minutes: Count = 240
    """time limit per Slurm job; one that reaches it is requeued and resumes"""
    dry_run: bool = False
    """print the commands that are left to run, and run nothing"""


@dataclass
class _Job:
    command: list[str]
    folder: Path
    steps: float | None  # if the command sets the run's length
    keep_resume: bool

    def finished(self) -> bool:
        try:
            [result] = maze_env.read_results(self.folder / "test.json")
        except (OSError, UserError):
            return False
        usual = maze_env.run_length(result["env_id"], result["preset"])
        return result["step"] == (self.steps or usual)

    def tidy(self) -> None:
        if not self.keep_resume:
            (self.folder / "resume.pt").unlink(missing_ok=True)

    def __call__(self) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log.txt").open("a") as log:
            status = subprocess.run(self.command, stdout=log, stderr=log, check=False).returncode
        if done := status == 0 and (self.folder / "test.json").exists():
            self.tidy()
        return done

    def checkpoint(self) -> Any:
        """submitit calls this when Slurm pre-empts the job or its time is up."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _choices(entry: str) -> list[list[str]]:
    """'tau=0.1,0.2' is [['--tau', '0.1'], ['--tau', '0.2']]."""
    name, _, text = entry.partition("=")
    name, values = name.strip(" -").replace("_", "-"), [value.strip() for value in text.split(",")]
    if not name or not all(values):
        raise UserError(f"--grid takes flag=value,value,..., not {entry!r}")
    switches = {"true": [f"--{name}"], "false": [f"--no-{name}"]}
    return [switches.get(value.lower()) or [f"--{name}", *_words(value)] for value in values]


def _words(text: str) -> list[str]:
    """Split at spaces, but keep a file's path whole, and its backslashes."""
    try:
        return [text] if os.path.exists(text) else shlex.split(text.replace("\\", "\\\\"))
    except ValueError as error:
        raise UserError(f"cannot read {text!r}: {error}") from error


def _job(script: str, env_id: str, seed: int, values: list[str], args: Args) -> _Job:
    name, *flags = _words(script) or [""]
    shipped = Path(__file__).parents[1] / f"{name.removesuffix('.py')}.py"
    path = next(
        (path for path in (Path(name), Path(f"{name}.py"), shipped) if path.is_file()), None
    )
    if path is None:
        raise UserError(f"there is no script {name!r}")
    flags = [part for word in flags + values for part in _flag_and_value(word)]
    if taken := {"--env-id", "--seed", "--run-dir", "--num-threads"}.intersection(flags):
        raise UserError(f"the sweep sets {min(taken)} itself; see its --help")

    # The run's length is no part of the folder's name, so that a longer sweep extends a run.
    named, steps = list(flags), None
    while "--total-timesteps" in named[:-1]:
        at = named.index("--total-timesteps")
        try:
            steps = float(named[at + 1])
        except ValueError:
            raise UserError(f"total-timesteps must be a number, not {named[at + 1]!r}") from None
        del named[at : at + 2]
    title = re.sub(r"[^\w.]+", "-", " ".join([f"{Path(env_id).stem}__{path.stem}", *named]))
    unique = maze_env.digest(repr([env_id, name.removesuffix(".py"), named]).encode())[:6]
    folder = args.out / f"{title[:120]}__{unique}__{seed}"

    command = [sys.executable, str(path), *flags, "--env-id", env_id, "--seed", str(seed)]
    command += ["--num-threads", str(args.num_threads), "--run-dir", str(folder)]
    return _Job(command, folder, steps, args.keep_resume)


def _flag_and_value(word: str) -> list[str]:
    if not word.startswith("--"):
        return [word]
    name, *value = word.split("=", 1)
    return [name.replace("_", "-"), *value]


def _jobs(args: Args) -> list[_Job]:
    mazes = [
        name for each in args.env_ids for name in (maze_env.MAZES if each == "all" else [each])
    ]
    grid = [sum(choice, []) for choice in itertools.product(*map(_choices, args.grid))]
    jobs: dict[Path, _Job] = {}
    for seed, maze, script, values in itertools.product(args.seeds, mazes, args.scripts, grid):
        job = _job(script, maze, seed, values, args)
        if jobs.setdefault(job.folder, job).steps != job.steps:
            raise UserError("give total-timesteps one value: a run is also scored on the way")
    return list(jobs.values())


def folders(args: Args) -> list[Path]:
    """Where the runs of a sweep lie."""
    return [job.folder for job in _jobs(args)]


def _on_cores(jobs: list[_Job], args: Args) -> Iterator[tuple[_Job, bool]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(args.workers or max(1, (cores or 1) // args.num_threads))
    try:
        futures = {pool.submit(job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more


def _on_submitit(jobs: list[_Job], args: Args) -> Iterator[tuple[_Job, bool]]:
    try:
        import submitit
    except ImportError:
        raise UserError(f"--launcher {args.launcher} needs: pip install submitit") from None
    cluster = args.launcher.removeprefix("submitit-")
    try:
        executor = submitit.AutoExecutor(args.out / "submitit", cluster, slurm_max_num_timeout=100)
    except RuntimeError as error:  # no Slurm here
        raise UserError(str(error)) from error
    executor.update_parameters(
        name="protoseq",
        timeout_min=args.minutes,
        cpus_per_task=args.num_threads,
        gpus_per_node=args.gpus,
        mem_gb=args.memory_gb,
        slurm_partition=args.partition,
        slurm_array_parallelism=args.workers or 256,
    )
    waiting = list(zip(executor.submit_array(jobs), jobs, strict=True))
    while waiting:
        time.sleep(1)
        for handle, job in [pair for pair in waiting if pair[0].done()]:
            waiting.remove((handle, job))
            yield job, handle.exception() is None and handle.result()


def main(args: Args) -> None:
    maze_env.check_ranges(args)
    jobs = _jobs(args)
    left = [job for job in jobs if not job.finished()]
    print(f"{len(jobs)} runs in {args.out}: {len(jobs) - len(left)} finished, {len(left)} to run")
    if args.dry_run:
        print(*(maze_env.shell_line(job.command) for job in left), sep="\n")
        return
    for job in jobs:
        if job.finished():
            job.tidy()

    launch = _on_cores if args.launcher == "cores" else _on_submitit
    outcomes = tqdm(launch(left, args), total=len(left), unit="run") if left else []
    failed = [job for job, done in outcomes if not done]
    for job in failed:
        log = job.folder / "log.txt"
        tail = log.read_text(errors="replace").splitlines()[-5:] if log.exists() else []
        print(f"\nFailed: {maze_env.shell_line(job.command)}", file=sys.stderr)
        print(f"Log: {log if tail else args.out / 'submitit'}", *tail, sep="\n  ", file=sys.stderr)
    if failed:
        raise UserError(f"{len(failed)} of {len(jobs)} runs failed; the same command retries them")


if __name__ == "__main__":
    with maze_env.short_errors():
        main(tyro.cli(Args))
