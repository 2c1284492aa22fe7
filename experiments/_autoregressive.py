"""gps.py with the autoregressive decoder of docs/decoders.md.

It is run like gps.py; or after the word `pretrain`, like gps_pretrain_decoder.py.
"""

import sys
from pathlib import Path

import torch
import tyro
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1]))  # this file is run by its path, below maze_env

import maze_env
from protoseq import gps, gps_pretrain_decoder  # type: ignore[attr-defined]


class Autoregressive(nn.Module):
    """Each token's logits depend on the chances of the tokens before it."""

    def __init__(self, latent_size: int, length: int, tokens: int, width: int) -> None:
        super().__init__()
        self.length, self.tokens = length, tokens
        self.start = nn.Sequential(nn.Linear(latent_size, 2 * width), nn.LayerNorm(2 * width))
        self.cell, self.head = nn.GRUCell(tokens, 2 * width), nn.Linear(2 * width, tokens)

    def forward(self, latent: Tensor) -> Tensor:
        state, token, logits = self.start(latent), latent.new_zeros(len(latent), self.tokens), []
        for _ in range(self.length):
            state = self.cell(token, state)
            logits.append(self.head(state))
            token = logits[-1].softmax(1)
        return torch.stack(logits, dim=1)


if __name__ == "__main__":
    gps.make_decoder = gps_pretrain_decoder.make_decoder = Autoregressive
    gps.SCRIPT = __file__
    script = gps_pretrain_decoder if sys.argv[1:2] == ["pretrain"] else gps
    args = gps.parse_args() if script is gps else tyro.cli(script.Args, args=sys.argv[2:])
    with maze_env.short_errors(args):
        script.train(args)
