"""Find and read the pretrained decoder that suits an environment."""

from pathlib import Path
from typing import Any

from torch import Tensor

from mazes import UserError, digest
from protoseq import CHECKOUT

from . import files, on_maze

DECODER_PATH = Path(__file__).parents[1] / "pretrained" / "decoder.pt"  # the mazes' own


def _shipped(args: Any, num_actions: int) -> Path:
    in_maze = on_maze.is_maze(args) or args.env_id.endswith("RandomMaze-v0")
    own = in_maze and num_actions == 4
    return DECODER_PATH if own else DECODER_PATH.with_stem(f"decoder_{num_actions}")


def load_decoder(args: Any, num_actions: int) -> tuple[dict[str, Tensor], list[list[int]]]:
    """The decoder's weights and its pool of sequences. Its sizes go into `args`."""
    path = Path(args.decoder_path or _shipped(args, num_actions))
    if not args.decoder_path and not path.exists():
        script = "gps_pretrain_decoder.py" if CHECKOUT else "-m protoseq.gps_pretrain_decoder"
        raise UserError(
            f"no decoder is shipped for {num_actions} actions; run `python {script} --num-actions "
            f"{num_actions} --output {path.name}`, then add --decoder-path {path.name}"
        )
    file = files.load(path, "decoder")
    weights, length = file["decoder"], file["pool"].shape[1]
    first, *_, last = weights.values()
    if len(last) != length * (num_actions + 1):
        raise UserError(f"{path} is no decoder for {num_actions} actions")
    args.decoder_width, args.latent_size = first.shape
    args.sequence_length, args.decoder_hash = length, digest(path.read_bytes())
    return weights, file["pool"].tolist()


def load_pool(args: Any, num_actions: int) -> list[list[int]]:
    """The sequences that GPS explores with on this environment, padded with EOS."""
    path = _shipped(args, num_actions)
    if not path.exists():
        raise UserError(f"a pool of sequences is shipped for 2 to 8 actions, not for {num_actions}")
    return files.load(path, "decoder")["pool"].tolist()
