"""How a command ends: with one line for a user's error, and with a way on after Ctrl-C."""

import atexit
import gc
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mazes import UserError, one_line_errors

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
def _torchs_errors() -> Iterator[None]:
    """Those that a user can mend."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(
            error
        ):
            raise
        raise UserError("out of memory; use a smaller buffer, batch, network or image") from error
    except ModuleNotFoundError as error:
        if error.name != "tensordict":
            raise
        raise UserError("--cuda-graphs needs: pip install tensordict") from error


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
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # and it would look through them again and again
    try:
        with one_line_errors(prints=args is None), _torchs_errors():
            yield
    except KeyboardInterrupt:
        message = "\nInterrupted."
        if args is not None and begun[before:]:
            command = sys.orig_argv + ([] if args.run_dir else ["--run-dir", str(begun[-1])])
            message += f" To resume:\n{shell_line(command)}"
        print(message, file=sys.stderr)
        sys.exit(130)
    finally:
        gc.set_threshold(*thresholds)
