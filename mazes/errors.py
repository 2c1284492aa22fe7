"""Failures that the user can mend, reported in one line."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium

_said: list[set[str]] = []  # within `notes_once`
_PLUMBING = "gymnasium.core", "gymnasium.wrappers", "protoseq.harness"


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


def raised_by_environment(error: BaseException) -> bool:
    """Whether it comes from a user's environment or wrapper, whose author needs the traceback."""
    return any(
        isinstance(frame.f_locals.get("self"), gymnasium.Env)
        and not frame.f_globals["__name__"].startswith(_PLUMBING)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


@contextmanager
def _flushed() -> Iterator[None]:
    """So that a closed pipe shows here, and not while Python exits."""
    try:
        yield
    except SystemExit:  # as after --help
        print(end="", flush=True)
        raise
    print(end="", flush=True)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Exit with one line instead of a traceback."""
    try:
        with _flushed():
            yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except (OSError, ModuleNotFoundError) as error:
        if raised_by_environment(error):
            raise
        if isinstance(error, BrokenPipeError):  # the output went to `head`, which has read enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory; use smaller sizes. {error}")
