"""Run folders and their files: written whole or not at all, and checked when read."""

import errno
import itertools
import json
import os
import pickle
import re
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import torch

from mazes import UserError, read_text

from .endings import ctrl_c_afterwards
from .upgrade import FORMAT, upgrade


class InUse(UserError):
    """The file is as it was, and a later attempt may succeed."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a run's folder, where its file system has locks.

    filelock's marker files are no way out elsewhere: a job that is killed would leave one behind.
    """
    lock = filelock.FileLock(folder.absolute() / ".lock", fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise UserError(f"cannot write {folder}: {error}") from error
    try:
        yield
    finally:
        lock.release(force=True)


def new_run_dir(*parts: object) -> Path:
    """Make runs/{part}__{part}__{time}, which no other run can have."""
    stem = "__".join(re.sub(r"[^\w.+-]", "_", str(part)) for part in parts)
    for second in itertools.count(int(time.time())):
        folder = Path("runs", f"{stem}__{second}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"cannot write {folder}: {error}") from error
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
        for _ in range(20):  # Windows refuses while another program reads the file
            with suppress(PermissionError):
                temporary.replace(path)
                return
            time.sleep(0.05)
        raise InUse(f"cannot write {path}: another program has it open, or it is read-only")
    except (OSError, RuntimeError) as error:  # torch.save wraps a full disk in a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise UserError(f"cannot write {path}: {cause}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def save(path: str | Path, kind: str, content: dict[str, Any]) -> None:
    with ctrl_c_afterwards(), replacing(path) as file:
        torch.save({"format": FORMAT, "kind": kind, **content}, file)


def save_result(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    """Write test.json, and return what it holds."""
    text = json.dumps({"format": FORMAT, **result})
    with replacing(folder / "test.json") as file:
        file.write(text.encode())
    return json.loads(text)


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
        OSError,
    ) as error:
        raise UserError(f"{path} is damaged, or is not a {kind} file") from error
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise UserError(f"{path} is not a {kind} file")
    return upgrade(path, content) | {"stored_format": content["format"]}


_RESULT_KEYS = {"algorithm": str, "preset": str, "env_id": str, "seed": int, "step": int}
_RESULT_KEYS |= {"args": dict, "history": list}


def load_results(path: Path) -> list[dict[str, Any]]:
    """The one result of a test.json, or the many of an export."""
    damaged = UserError(f"{path} is damaged, or is not the result of a run")
    if path.name == "test.json" and path.with_name("resume.pt").exists():
        damaged = UserError(f"{path} is damaged; the run's own command writes it again")
    try:
        text = read_text(path)
        documents = text.splitlines() if path.suffix == ".jsonl" else [text]
        results = [json.loads(document) for document in documents if document.strip()]
    except ValueError as error:
        raise damaged from error
    if not results or not all(isinstance(run, dict) and "format" in run for run in results):
        raise damaged
    results = [upgrade(path, result) for result in results]
    for result in results:
        whole = all(isinstance(result.get(key), kind) for key, kind in _RESULT_KEYS.items())
        if not whole or result.keys().isdisjoint(["asr", "return", "val"]):
            raise damaged
    return results


def result_format(path: Path) -> int:
    """That in which a test.json was written, which `load_results` hides."""
    return json.loads(read_text(path))["format"]


def stored_run(folder: Path) -> dict[str, Any]:
    """What the run in a folder says about itself; nothing, if there is none."""
    if not (folder / "resume.pt").exists() and not (folder / "test.json").exists():
        return {}
    for name, kind in ("best.pt", "checkpoint"), ("resume.pt", "resume"):
        with suppress(UserError):  # whoever cannot do without a file reports its damage
            return load(folder / name, kind)
    with suppress(UserError):
        return load_results(folder / "test.json")[0]
    return {}
