"""Failures that the user can mend, reported in one line."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A bad flag or file, or anything else that the user can mend. The message names the cause."""


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Exit with one line instead of a traceback."""
    try:
        yield
    except BrokenPipeError:  # the output went to `head`, which has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (UserError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory; use smaller sizes. {error}")
