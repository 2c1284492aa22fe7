"""Run folders and their files: written whole or not at all, and checked when read."""

import hashlib
import itertools
import os
import pickle
import re
import sys
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from .errors import UserError

FORMAT = 1  # of checkpoints, decoder files and test.json


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def lock(folder: Path) -> IO[str]:
    """Keep other processes out of a run's folder, until the returned file is closed."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("a")
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(f"another process is training in {folder}") from None
    return file


def new_run_dir(*parts: object) -> Path:
    """Make runs/{part}__{part}__{time}, which no other run can have."""
    stem = "__".join(re.sub(r"[^\w.+-]", "_", str(part)) for part in parts)
    for second in itertools.count(int(time.time())):
        folder = Path("runs", f"{stem}__{second}")
        folder.parent.mkdir(exist_ok=True)
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def replacing(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that takes the place of `path` once it is complete."""
    temporary = Path(f"{path}.tmp")
    try:
        temporary.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps a full disk in a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise UserError(f"cannot write {path}: {cause}") from error
    finally:
        if temporary.is_file():
            temporary.unlink()


def save(path: str | Path, kind: str, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"format": FORMAT, "kind": kind, **content}, file)


def load(path: str | Path, kind: str) -> dict[str, Any]:
    """Read what `save` wrote as this `kind` of file. It never runs code from the file."""
    if not Path(path).is_file():
        raise UserError(f"there is no {kind} file at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        ValueError,
    ) as error:
        raise UserError(f"{path} is damaged, or is not a {kind} file") from error
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise UserError(f"{path} is not a {kind} file")
    check_format(path, content)
    return content


def check_format(path: str | Path, content: dict[str, Any]) -> None:
    if content["format"] != FORMAT:
        raise UserError(f"{path} has format {content['format']}; this version reads {FORMAT}")


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as plain text in UTF-8") from error
