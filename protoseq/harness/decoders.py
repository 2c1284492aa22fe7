"""Find and read the decoder that suits an environment, or have it trained."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from torch import Tensor, nn

from mazes import UserError, digest, note

from . import files
from .environments import family
from .spaces import MOST_ACTIONS

DECODER_PATH = Path(__file__).parents[1] / "pretrained" / "decoder.pt"  # the mazes' own


class Decoder(NamedTuple):
    """The content of a file from gps_pretrain_decoder.py."""

    weights: dict[str, Tensor]
    pool: list[list[int]]  # the sequences that it was trained on, padded with EOS
    settings: dict[str, Any]  # for `args`: its sizes, and which file it is
    trained_for_run: bytes  # that file, if nobody else keeps it

    def load_into(self, network: nn.Module) -> None:
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:
            name = self.settings["decoder_path"] or "the usual decoder"
            advice = "pretrain one with the same make_decoder, and give it as --decoder-path"
            raise UserError(f"{name} does not fit this script's make_decoder; {advice}") from error


def load_decoder(args: Any, env: gymnasium.Env) -> Decoder:
    """That of --decoder-path; or else the run's own, or the usual one for the actions of `env`."""
    actions, length = int(env.action_space.n), args.sequence_length  # type: ignore[attr-defined]
    on_maze = actions == 4 and (args.maze is not None or family(args.env_id) == "maze")
    name, path = "decoder" if on_maze else f"decoder_{actions}", args.decoder_path
    own = Path(args.run_dir or "", "decoder.pt")
    if not path and args.run_dir and own.exists() and not _is_usual(own):
        path = str(own)  # somebody has put it there, so the tables name it
    if path:
        usual = args.presets.get(args.preset, {}).get("sequence_length", type(args).sequence_length)
        decoder = _read(Path(path), actions, path)
        if length not in (usual, stated := decoder.settings["sequence_length"]):
            raise UserError(f"{path} is a decoder for --sequence-length {stated}, not {length}")
        return decoder
    if args.run_dir and own.exists() and len(_read(own, actions).pool[0]) == length:
        return _read(own, actions)
    if length == 10 and (shipped := DECODER_PATH.with_stem(name)).exists():
        return _read(shipped, actions)._replace(trained_for_run=b"")
    return _cached(name, actions, length)


def _is_usual(path: Path) -> bool:
    file = files.load(path, "decoder")
    usual = files.load(DECODER_PATH, "decoder")["args"] | {"sequences": None, "width": None}
    free = {"output", "cuda", "num_threads", "num_actions", "sequence_length"}
    return all(file["args"].get(name, usual[name]) == usual[name] for name in usual.keys() - free)


def _read(path: Path, actions: int, given: str | None = None) -> Decoder:
    file, content = files.load(path, "decoder"), path.read_bytes()
    if file["num_actions"] != actions:
        raise UserError(f"{path} is a decoder for {file['num_actions']} actions, not {actions}")
    settings = file["sizes"] | {"decoder_path": given, "decoder_hash": digest(content)}
    return Decoder(file["decoder"], file["pool"].tolist(), settings, b"" if given else content)


def _cached(name: str, actions: int, length: int) -> Decoder:
    """It is trained in a process and a folder of its own, away from the run's seeds."""
    if actions > MOST_ACTIONS:
        advice = "see --env-id of gps_pretrain_decoder.py, and --decoder-path"
        raise UserError(f"{actions} actions are more than {MOST_ACTIONS}; {advice}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "protoseq")
    path = cache / f"{name}_length_{length}.pt"
    with suppress(UserError, OSError):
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
