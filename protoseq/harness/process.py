"""What a run shares with its whole process: how it ends, its random streams, memory and cards."""

import atexit
import gc
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Space

from mazes import UserError, note, one_line_errors

EVALUATION_SEED = 0
begun: list[Path] = []  # the folders of the runs that this process has begun


def shell_line(words: list[str]) -> str:
    """The command as it is typed into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


@contextmanager
def ctrl_c_afterwards() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. torch.save would turn it into an error, or a crash."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no KeyboardInterrupt can be raised here
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


@contextmanager
def short_errors(args: Any = None) -> Iterator[None]:
    """Around a whole command: exit with one line instead of a traceback.

    Given a run's `args`, Ctrl-C says how to go on, and --no-cuda hides the cards. Each step of Adam
    would otherwise start CUDA on one.
    """
    before = len(begun)
    if args is not None and not args.cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    atexit.register(gc.freeze)  # or Python would collect all of torch's objects before it exits
    try:
        with one_line_errors(prints=args is None):
            yield
    except KeyboardInterrupt:
        message = "\nInterrupted."
        if args is not None and begun[before:]:
            command = sys.orig_argv + ([] if args.run_dir else ["--run-dir", str(begun[-1])])
            message += f" To resume:\n{shell_line(command)}"
        print(message, file=sys.stderr)
        sys.exit(130)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def own_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Always the same global random numbers inside, and the streams as they were afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    on_gpu = device is not None and device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        seed_globals(EVALUATION_SEED)
        torch.default_generator.manual_seed(EVALUATION_SEED)
        if on_gpu:
            torch.cuda.manual_seed(EVALUATION_SEED)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def check_buffer(size: int, batch_size: int, space: Space, buffers: int = 1) -> None:
    """Refuse replay buffers that cannot work, before Unix lends them more memory than it has."""
    if batch_size > size:
        raise UserError(f"--batch-size {batch_size} is larger than --buffer-size {size}")
    needed = size * (buffers * space.sample().nbytes * 2 + 100)  # obs, next_obs and the rest
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if 2 * needed > memory:  # with its copy, while resume.pt is written
            cause = f"the buffer needs about {2 * needed / 1e9:,.0f} GB, more than this machine has"
            raise UserError(f"{cause}; lower --buffer-size")
    if needed > 2e9:
        note(f"the buffer will grow to {needed / 1e9:.0f} GB, and resume.pt too; see --buffer-size")


def note_unused_card() -> None:
    """Call it when a run wanted CUDA and got the CPU."""
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cause = f"is built for CUDA {torch.version.cuda}, and finds no card with a driver for that"
        cause = cause if torch.version.cuda else "is built without CUDA"
        note(f"the GPU goes unused: torch {torch.__version__} {cause}; see pytorch.org/get-started")


def as_cuda_graphs(*updates: Callable) -> list[Any]:
    try:
        from tensordict.nn import CudaGraphModule
    except ImportError:
        raise UserError("--cuda-graphs needs: pip install tensordict") from None
    return [CudaGraphModule(update) for update in updates]
