"""Run scripts x mazes x seeds x flag values, on this machine's cores or on Slurm.

The same command again skips the finished runs and resumes the others.
"""

import itertools
import os
import re
import shlex
import shutil
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tyro
from tqdm import tqdm

from mazes import MAZES, UserError, digest, note
from protoseq.harness.endings import shell_line, short_errors
from protoseq.harness.ranges import Count, Natural, check_ranges

from ._jobs import Job, maze_hash
from ._launchers import on_cores, on_submitit, signals_interrupt

_TEXT_FLAGS = "exp-name", "wall-symbols", "wandb-project-name", "wandb-entity"


@dataclass
class Args:
    """Run every combination of scripts, mazes, seeds and flag values."""

    scripts: tuple[str, ...] = ("gps --use-gumbel",)
    """names or paths, each with flags of its own if needed: dqn "gps --use-gumbel" my_gps.py"""
    env_ids: tuple[str, ...] = ("16x16_corridors",)
    """mazes, map files or Gymnasium ids; `all` is the paper's nine mazes"""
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
    """runs at a time; if None, as many as the cores allow, or 256 on Slurm"""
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
    stale: Literal["stop", "redo", "keep"] = "stop"
    """what to do about runs whose script, environment, map or decoder has been edited since"""


def _split(text: str, separators: str) -> list[str]:
    """As a shell does, but a backslash is a letter, as in Windows' paths."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace, lexer.whitespace_split = separators, True
    lexer.escape = lexer.commenters = ""
    try:
        return [word.strip() for word in lexer]
    except ValueError as error:
        raise UserError(f"cannot read {text!r}: {error}; put quotes around that value") from error


def _choices(entry: str) -> list[list[str]]:
    """'tau=0.1,0.2' is [['--tau', '0.1'], ['--tau', '0.2']]."""
    name, _, text = entry.partition("=")
    name, values = name.strip(" -").replace("_", "-"), _split(text, ",")
    if not name or not values or not all(values):
        raise UserError(f"--grid takes flag=value,value,..., not {entry!r}")
    return [_flag(name, value) for value in values]


def _flag(name: str, value: str) -> list[str]:
    """A value is one word, unless it is a switch, or a list of numbers or of name=value."""
    if name not in _TEXT_FLAGS and value.lower() in ("true", "false"):
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if name not in _TEXT_FLAGS and re.fullmatch(r"[-+\d.e ]+", value):
        return [f"--{name}", *value.split()]
    return [f"--{name}", *(re.split(r"\s+(?=\w+=)", value) if name == "env-kwargs" else [value])]


def _job(script: str, env_id: str, seed: int, values: list[str], args: Args) -> Job:
    name, *flags = [script] if os.path.exists(script) else _split(script, " \t") or [""]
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
    folder = args.out / _folder(env_id, name, named, seed)

    command = [sys.executable, str(path), *flags, "--env-id", env_id, "--seed", str(seed)]
    command += ["--num-threads", str(args.num_threads), "--run-dir", str(folder)]
    was_kept = (folder / "test.json").exists() and (folder / "resume.pt").exists()
    return Job(command, folder, steps, args.keep_resume or was_kept)


def _folder(env_id: str, script: str, flags: list[str], seed: int) -> str:
    script = script.removesuffix(".py")
    title = re.sub(r"[^\w.]+", "-", " ".join([f"{Path(env_id).stem}__{Path(script).name}", *flags]))
    return f"{title[:120]}__{digest(repr([env_id, script, flags]).encode())[:6]}__{seed}"


def _flag_and_value(word: str) -> list[str]:
    if not word.startswith("--"):
        return [word]
    name, *value = word.split("=", 1)
    return [name.replace("_", "-"), *value]


def _jobs(args: Args) -> list[Job]:
    mazes = [name for given in args.env_ids for name in (MAZES if given == "all" else [given])]
    grid = [sum(choice, []) for choice in itertools.product(*map(_choices, args.grid))]
    jobs: dict[Path, Job] = {}
    for seed, maze, script, values in itertools.product(args.seeds, mazes, args.scripts, grid):
        job = _job(script, maze, seed, values, args)
        if jobs.setdefault(job.folder, job).steps != job.steps:
            raise UserError("give total-timesteps one value: a run is also scored on the way")
    return list(jobs.values())


def folders(args: Args) -> list[Path]:
    """Where the runs of a sweep lie."""
    return [job.folder for job in _jobs(args)]


def _settle_stale(jobs: list[Job], args: Args) -> list[Job]:
    """Name the runs that today's files would not give. Return those that are to be done again."""
    maze_hash.cache_clear()  # the maps may have changed since the last sweep
    stale = [(job, files) for job in jobs if (files := job.edited())]
    for job, files in stale:
        note(f"{job.folder} is stale: {' and '.join(files)} changed since")
    if stale and args.stale == "stop":
        advice = "add --stale redo to run them again, or --stale keep to leave them as they are"
        if not args.dry_run:
            raise UserError(f"{len(stale)} runs are stale; {advice}")
        note(advice)
    return [job for job, _ in stale] if args.stale == "redo" else []


def _set_aside(job: Job, out: Path) -> None:
    """Beside the sweep's folder, where its tables do not find it."""
    aside = Path(f"{out.resolve()}-stale")
    aside.mkdir(exist_ok=True)
    places = (aside / f"{job.folder.name}__{number}" for number in itertools.count(1))
    place = shutil.move(job.folder, next(place for place in places if not place.exists()))
    note(f"moved {job.folder} to {place}")


def main(args: Args) -> None:
    run_all([args], args)


def run_all(sweeps: list[Args], args: Args) -> None:
    """The runs of several sweeps as one, seed by seed, in the way that `args` say."""
    check_ranges(args)
    seeds = dict.fromkeys(seed for one in sweeps for seed in one.seeds)
    by_seed = [replace(one, seeds=(seed,)) for seed in seeds for one in sweeps if seed in one.seeds]
    jobs = list({job.folder: job for one in by_seed for job in _jobs(one)}.values())
    redo = _settle_stale(jobs, args)
    left = [job for job in jobs if job in redo or not job.finished()]
    print(f"{len(jobs)} runs in {args.out}: {len(jobs) - len(left)} finished, {len(left)} to run")
    if args.dry_run:
        print(*(shell_line(job.command) for job in left), sep="\n")
        return
    for job in redo:
        _set_aside(job, args.out)

    failed = []
    if left:
        launch = on_cores if args.launcher == "cores" else on_submitit
        with signals_interrupt(), closing(launch(left, args)) as outcomes:
            failed = [job for job, done in tqdm(outcomes, total=len(left), unit="run") if not done]
    for job in failed:
        log = job.folder / "log.txt"
        tail = log.read_text(errors="replace").splitlines()[-5:] if log.exists() else []
        print(f"\nFailed: {shell_line(job.command)}", file=sys.stderr)
        print(f"Log: {log if tail else args.out / 'submitit'}", *tail, sep="\n  ", file=sys.stderr)
    if failed:
        raise UserError(f"{len(failed)} of {len(jobs)} runs failed; the same command retries them")


if __name__ == "__main__":
    with short_errors():
        main(tyro.cli(Args))
