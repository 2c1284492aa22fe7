"""How a command ends when it cannot go on."""

import atexit
import gc
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mazes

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
def short_errors(args: object = None) -> Iterator[None]:
    """Exit with one line instead of a traceback. Given a run's `args`, Ctrl-C says how to go on."""
    named, before = getattr(args, "run_dir", None), len(begun)
    atexit.register(gc.freeze)  # or Python would collect all of torch's objects before it exits
    try:
        with mazes.one_line_errors():
            yield
    except KeyboardInterrupt:
        message = "\nInterrupted."
        if args is not None and begun[before:]:
            command = sys.orig_argv + ([] if named else ["--run-dir", str(begun[-1])])
            message += f" To resume:\n{shell_line(command)}"
        print(message, file=sys.stderr)
        sys.exit(130)
