"""Find and read the decoder that suits an environment, or have it trained."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from mazes import UserError, digest, note

from . import files, on_maze
from .actions import MOST_ACTIONS
from .presets import presets_of

DECODER_PATH = Path(__file__).parents[1] / "pretrained" / "decoder.pt"  # the mazes' own


def _usual(args: Any, num_actions: int, length: int) -> Path:
    """The decoder that the run was begun with, or a shipped one, or one that is trained now."""
    own = Path(args.run_dir or "", "decoder.pt")
    if args.run_dir and own.exists() and files.load(own, "decoder")["pool"].shape[1] == length:
        return own
    in_maze = on_maze.is_maze(args) or args.env_id.endswith("RandomMaze-v0")
    name = "decoder" if in_maze and num_actions == 4 else f"decoder_{num_actions}"
    if length == 10 and (shipped := DECODER_PATH.with_stem(name)).exists():
        return shipped
    if num_actions > MOST_ACTIONS:
        advice = "see --num-actions of gps_pretrain_decoder.py, and --decoder-path"
        raise UserError(f"{num_actions} actions are more than {MOST_ACTIONS}; {advice}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "protoseq")
    if not (path := cache / f"{name}_length_{length}.pt").exists():
        note(f"training a decoder for {num_actions} actions once, into {path}")
        flags = [] if name == "decoder" else [f"--num-actions={num_actions}"]
        _train(path, [*flags, f"--sequence-length={length}"])
    return path


def _train(path: Path, flags: list[str]) -> None:
    """In a process and a folder of its own, away from the run's seeds and from other jobs."""
    script = find_spec("protoseq.gps_pretrain_decoder")
    assert script and script.origin
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        command = [sys.executable, script.origin, *flags, "--no-cuda", "--output=decoder.pt"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UserError(done.stderr.strip().removeprefix("error: "))
        Path(folder, "decoder.pt").replace(path)


def _read(args: Any, num_actions: int, length: int) -> tuple[dict[str, Any], str]:
    """A decoder file's content and its fingerprint."""
    given = getattr(args, "decoder_path", None)
    path = Path(given or _usual(args, num_actions, length))
    file = files.load(path, "decoder")
    *_, last = file["decoder"].values()
    if len(last) != file["pool"].shape[1] * (num_actions + 1):
        raise UserError(f"{path} is no decoder for {num_actions} actions")
    if not given and path.parent != DECODER_PATH.parent:
        args._decoder = path
    return file, digest(path.read_bytes())


def load_decoder(args: Any, num_actions: int) -> tuple[dict[str, Tensor], list[list[int]]]:
    """The decoder's weights and its pool of sequences. Its sizes go into `args`."""
    file, args.decoder_hash = _read(args, num_actions, args.sequence_length)
    length, usual = file["pool"].shape[1], presets_of(args).get(args.preset, type(args))
    if args.sequence_length not in (length, usual.sequence_length):
        note(f"--sequence-length {args.sequence_length} gives way to the decoder's, {length}")
    args.decoder_width, args.latent_size = next(iter(file["decoder"].values())).shape
    args.sequence_length = length
    return file["decoder"], file["pool"].tolist()


def load_pool(args: Any, num_actions: int, length: int = 10) -> list[list[int]]:
    """The sequences that GPS explores with, padded with EOS."""
    file, fingerprint = _read(args, num_actions, length)
    if getattr(args, "decoder_path", None):
        args.decoder_hash = fingerprint
    return file["pool"].tolist()
