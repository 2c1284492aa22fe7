"""Two measurements against the decoder's pool: what chance achieves, and what GPS adds to it."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

import maze_env
from protoseq.harness.copies import Copies
from protoseq.harness.decoders import DECODER_PATH
from protoseq.harness.files import load
from protoseq.harness.problem import on_maze
from protoseq.harness.scoring import ByTasks
from protoseq.reports.results import Result


def _pool(path: str | Path | None = None) -> Tensor:
    return load(Path(path or DECODER_PATH), "decoder")["pool"].long()


class _RandomSequences(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pool = _pool()

    def forward(self, obs: Tensor) -> Tensor:
        return self.pool[torch.randint(len(self.pool), (len(obs),))]


@cache
def random_floor(name: str) -> float:
    """The test ASR of sequences drawn blindly from the pool, on one of the paper's mazes."""
    with Copies(on_maze(maze_env.Args(name), maze_env.make)) as copies:
        scoring = ByTasks(copies)
        return scoring.scores(scoring.play(_RandomSequences(), scoring.episodes("test"), {}))["asr"]


def outside_pool(result: Result) -> float | None:
    """The share of a GPS run's test sequences that its decoder was not trained on (Section 5).

    An episode's last sequence is left out, since the goal or the step limit may have cut it.
    """
    if "episodes" not in result or "latent_size" not in result["args"] or "per" not in result:
        return result.get("outside_pool")
    own = Path(result.get("source", ""), "..", "decoder.pt").resolve()
    path = result["args"]["decoder_path"] or (own if own.exists() else DECODER_PATH)
    if not Path(path).exists():
        return None
    eos, pool = len(maze_env.MOVES), _pool(path).tolist()
    known = {"".join(str(token) for token in tokens if token != eos) for tokens in pool}
    plans = [plan for episode in result["episodes"] for plan in episode["plans"][:-1]]
    return sum(plan not in known for plan in plans) / len(plans) if plans else None
