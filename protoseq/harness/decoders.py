"""Find and read the decoder that suits an environment, or have it trained."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from mazes import UserError, digest, note
from protoseq.adapt.making import family

from . import files
from .ranges import flag
from .settings import is_given

DECODER_PATH = Path(__file__).parents[1] / "pretrained" / "decoder.pt"  # the mazes' own
_MOST_ACTIONS = 256
_USUAL_SIZE = 16  # of a proto-sequence and of the narrow layers, until a file states its own
_LEAST_EXACT_MATCH = 0.5


class Decoder(NamedTuple):
    """The content of a file from gps_pretrain_decoder.py."""

    weights: dict[str, Tensor]
    pool: list[list[int]]  # the sequences that it was trained on, padded with EOS
    sizes: dict[str, int]  # latent_size, sequence_length and decoder_width
    exact_match: float  # the share of the pool that it can reproduce
    path: str | None  # unless it is the usual one
    fingerprint: str
    trained_for_run: bytes  # the file, if nobody else keeps it

    def load_into(self, network: nn.Module) -> None:
        name = self.path or "the usual decoder"
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:
            advice = "pretrain one with the same make_decoder, and give it as --decoder-path"
            raise UserError(f"{name} does not fit this script's make_decoder; {advice}") from error
        if self.exact_match >= _LEAST_EXACT_MATCH:
            return
        cause = f"{name} reproduces only {self.exact_match:.0%} of its pool"
        if not self.path:
            raise UserError(f"{cause}; lower --sequence-length, or give a --decoder-path")
        note(f"{cause}, so the actor cannot make most of those sequences")


def load_decoder(args: Any, action_space: Any) -> Decoder:
    """That of --decoder-path; or else the run's own, or the usual one for these actions."""
    decoder = _find(args, int(action_space.n))
    for name, stated in decoder.sizes.items():
        asked = getattr(args, name, stated)
        is_edited = name != "sequence_length" and asked != _USUAL_SIZE
        if asked != stated and (is_edited or is_given(args, name)):
            source = decoder.path or "the usual decoder"
            cause = f"{source} is a decoder for {flag(name)} {stated}, not {asked}"
            raise UserError(f"{cause}; gps_pretrain_decoder.py makes others, for --decoder-path")
    return decoder


def _find(args: Any, actions: int) -> Decoder:
    own = Path(args.run_dir or "", "decoder.pt")
    has_own = bool(args.run_dir) and own.exists()
    if args.decoder_path:
        return _read(Path(args.decoder_path), actions, args.decoder_path)
    if has_own and not _is_usual(own):  # somebody has put it there, so the tables name it
        return _read(own, actions, str(own))
    if has_own and len((decoder := _read(own, actions)).pool[0]) == args.sequence_length:
        return decoder

    on_maze = actions == 4 and family(args.env_id) == "maze"
    name = "decoder" if on_maze else f"decoder_{actions}"
    if args.sequence_length == 10 and (shipped := DECODER_PATH.with_stem(name)).exists():
        return _read(shipped, actions)._replace(trained_for_run=b"")
    return _cached(name, actions, args.sequence_length)


def _is_usual(path: Path) -> bool:
    theirs = files.load(path, "decoder")["args"]
    theirs["steps"] = theirs["steps"] or 8000
    usual = files.load(DECODER_PATH, "decoder")["args"] | {"sequences": None, "width": None}
    free = {"output", "cuda", "num_threads", "num_actions", "sequence_length"}
    return all(theirs.get(name, usual[name]) == usual[name] for name in usual.keys() - free)


def _read(path: Path, actions: int, given: str | None = None) -> Decoder:
    file, content = files.load(path, "decoder"), path.read_bytes()
    if file["num_actions"] != actions:
        raise UserError(f"{path} is a decoder for {file['num_actions']} actions, not {actions}")
    return Decoder(
        weights=file["decoder"],
        pool=file["pool"].tolist(),
        sizes=file["sizes"],
        exact_match=file.get("exact_match", 1.0),  # files before format 5 do not say
        path=given,
        fingerprint=digest(content),
        trained_for_run=b"" if given else content,
    )


def _cached(name: str, actions: int, length: int) -> Decoder:
    """It is trained in a process and a folder of its own, away from the run's seeds."""
    if actions > _MOST_ACTIONS:
        advice = "dqn.py, dar.py and temporl.py need none"
        raise UserError(f"a decoder has at most {_MOST_ACTIONS} actions, not {actions}; {advice}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "protoseq")
    path = cache / f"{name}_length_{length}.pt"
    with suppress(UserError, OSError):
        if "exact_match" in files.load(path, "decoder"):  # or an earlier release has cached it
            return _read(path, actions)

    note(f"training a decoder for {actions} actions, which later runs find in {cache}")
    script = find_spec("protoseq.gps_pretrain_decoder")
    assert script and script.origin
    command = [sys.executable, script.origin, f"--sequence-length={length}", "--no-cuda"]
    command += ["--output=decoder.pt", *[f"--num-actions={actions}"] * (name != "decoder")]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UserError(done.stderr.strip().removeprefix("error: "))
        decoder = _read(Path(folder, "decoder.pt"), actions)
    with suppress(UserError), files.replacing(path) as file:  # the run keeps a copy in any case
        file.write(decoder.trained_for_run)
    return decoder
