"""Failures that the user can mend, reported in one line."""

import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A bad flag or file, or a run that cannot go on. The message names the cause."""


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def shell_line(words: list[str]) -> str:
    """The command as it is typed into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


@contextmanager
def short_errors(args: object = None) -> Iterator[None]:
    """Exit with one line instead of a traceback. Given a run's `args`, Ctrl-C says how to go on."""
    started_with = getattr(args, "run_dir", None)
    try:
        yield
    except (UserError, OSError, MemoryError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        message = "\nInterrupted."
        if run_dir := getattr(args, "run_dir", None):
            command = sys.orig_argv + ([] if started_with else ["--run-dir", run_dir])
            message += f" To resume:\n{shell_line(command)}"
        print(message, file=sys.stderr)
        sys.exit(130)
