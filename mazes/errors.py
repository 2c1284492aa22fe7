"""Failures that the user can mend, reported in one line."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_said: list[set[str]] = []  # within `notes_once`


class UserError(ValueError):
    """A bad flag or file, or anything else that the user can mend. The message names the cause."""


def note(message: str) -> None:
    if not any(message in said for said in _said):
        print(f"note: {message}", file=sys.stderr)
    for said in _said:
        said.add(message)


@contextmanager
def notes_once() -> Iterator[None]:
    _said.append(set())
    try:
        yield
    finally:
        _said.pop()


@contextmanager
def one_line_errors(prints: bool = True) -> Iterator[None]:
    """Exit with one line instead of a traceback.

    In a command that only reads files and `prints`, that goes for the system's errors too. In a
    run they may come from an environment, whose author needs the traceback.
    """
    try:
        try:
            yield
        finally:
            print(end="", flush=True)  # so that a closed pipe shows here, not while Python exits
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if not prints:
            raise
        if isinstance(error, BrokenPipeError):  # the output went to `head`, which has read enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory; use smaller sizes. {error}")
