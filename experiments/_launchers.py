"""Run a sweep's jobs on this machine's cores, or on Slurm. No job outlives its sweep."""

import logging
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mazes import UserError, digest

from ._jobs import Job

_JOBS_PER_CARD = 4  # more would only wait for each other, and each takes its memory
_ARRAY_SIZE = 1000  # Slurm's default limit is 1001
_POLL_SECONDS = 5  # between two questions to Slurm


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """SIGTERM, and the SIGHUP of a closed terminal, stop a sweep as Ctrl-C does."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in numbers if is_main and signal.getsignal(n) == signal.SIG_DFL]  # not nohup
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _cards(workers: int) -> list[str]:
    """For each worker, its CUDA_VISIBLE_DEVICES. Those that find no room on a card get none."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible.split(",") if visible else list(map(str, range(count))))[:count]
    return (names * _JOBS_PER_CARD + ["-1" if names else ""] * workers)[:workers]


def on_cores(jobs: list[Job], args: Any) -> Generator[tuple[Job, bool], None, None]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = args.workers or max(1, (cores or 1) // args.num_threads)
    free = _cards(workers)
    starting, stopped = threading.Lock(), threading.Event()

    def run(job: Job) -> tuple[Job, bool]:
        with starting:
            if stopped.is_set():
                return job, False
            job.start(gpu := free.pop(0))
        done = job.wait()
        free.insert(0, gpu)  # the next job takes the place of this one
        return job, done

    with ThreadPoolExecutor(workers) as pool:
        try:
            yield from (end.result() for end in as_completed([pool.submit(run, j) for j in jobs]))
        finally:
            with starting:
                stopped.set()
            for job in jobs:
                job.stop()


def job_name(out: Path) -> str:
    """All jobs of the sweeps in one folder have this name, and no other job has."""
    return f"protoseq-{digest(bytes(out.resolve()))[:8]}"


def _queued(name: str) -> set[str] | None:
    """The ids of the jobs with this name that wait or run; None if Slurm does not answer.

    squeue works on every cluster. submitit asks sacct, which needs accounting.
    """
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--name={name}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return set(answer.stdout.split()) if answer.returncode == 0 else None


def _executor(args: Any, name: str, arrays: int) -> Any:
    try:
        import submitit
    except ImportError:
        raise UserError(f"--launcher {args.launcher} needs: pip install submitit") from None
    logging.getLogger("submitit").setLevel(logging.ERROR)
    cluster = args.launcher.removeprefix("submitit-")
    executor = submitit.AutoExecutor(args.out / "submitit", cluster, slurm_max_num_timeout=100)
    executor.update_parameters(
        name=name,
        timeout_min=args.minutes,
        cpus_per_task=args.num_threads,
        gpus_per_node=args.gpus,
        mem_gb=args.memory_gb,
        slurm_partition=args.partition,
        slurm_array_parallelism=max(1, (args.workers or 256) // arrays),
        slurm_signal_delay_s=min(90, 10 * args.minutes),  # the warning before the time is up
        slurm_additional_parameters={"requeue": True},  # a pre-emption may come without a warning
    )
    return executor


def on_submitit(jobs: list[Job], args: Any) -> Generator[tuple[Job, bool], None, None]:
    on_slurm = args.launcher == "slurm"
    name = job_name(args.out)
    if on_slurm and not shutil.which("sbatch"):
        raise UserError("--launcher slurm needs Slurm, and there is no sbatch on this machine")
    if on_slurm and _queued(name):  # their sweep was killed outright, or is still waiting for them
        advice = f"wait for them, or run: scancel --name {name}"
        raise UserError(f"Slurm still has jobs of a sweep in {args.out}; {advice}")

    arrays = [jobs[k : k + _ARRAY_SIZE] for k in range(0, len(jobs), _ARRAY_SIZE)]
    executor, waiting = _executor(args, name, len(arrays)), dict[str, Any]()
    try:
        try:
            for array in arrays:
                handles = executor.submit_array(array)
                waiting |= {h.job_id: (h, job) for h, job in zip(handles, array)}
        except RuntimeError as error:
            raise UserError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error
        while waiting:
            time.sleep(_POLL_SECONDS if on_slurm else 1)
            alive = _queued(name) if on_slurm else {i for i in waiting if not waiting[i][0].done()}
            for ended in waiting.keys() - alive if alive is not None else ():
                _, job = waiting.pop(ended)
                yield job, job.finished()
    finally:
        if on_slurm:
            subprocess.run(["scancel", f"--name={name}"], check=False)
            for _ in range(60):  # so that the same command can follow at once
                if not _queued(name):
                    break
                time.sleep(1)
        else:
            for handle, _ in waiting.values():
                handle.cancel(check=False)
