"""Two measurements against the decoder's pool: what chance achieves, and what GPS adds to it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

import maze_env
from maze_env import Result, UserError
from protoseq.reports.results import without_episodes


def _pool(path: str | Path | None = None) -> Tensor:
    return maze_env.load(Path(path or maze_env.DECODER_PATH), "decoder")["pool"].long()


class _RandomSequences(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pool = _pool()

    def forward(self, obs: Tensor) -> Tensor:
        return self.pool[torch.randint(len(self.pool), (len(obs),))]


@cache
def random_floor(name: str) -> float:
    """The test ASR of sequences drawn blindly from the pool, on one of the paper's mazes."""
    maze = maze_env.Maze(name)
    return maze_env.score(maze_env.play(maze, _RandomSequences(), maze.splits["test"]))["asr"]


def outside_pool(result: Result) -> float | None:
    """The share of a GPS run's test sequences that its decoder was not trained on (Section 5).

    An episode's last sequence is left out, since the goal or the step limit may have cut it.
    """
    if "episodes" not in result or "latent_size" not in result["args"] or "per" not in result:
        return result.get("outside_pool")
    own = Path(result.get("source", ""), "..", "decoder.pt").resolve()
    path = result["args"]["decoder_path"] or (own if own.exists() else maze_env.DECODER_PATH)
    if not Path(path).exists():
        return None
    eos, pool = len(maze_env.MOVES), _pool(path).tolist()
    known = {"".join(str(token) for token in tokens if token != eos) for tokens in pool}
    plans = [plan for episode in result["episodes"] for plan in episode["plans"][:-1]]
    return sum(plan not in known for plan in plans) / len(plans) if plans else None


def read(paths: Sequence[Path]) -> list[Result]:
    """The results under `paths`, each with that share in place of its episodes."""
    results = [
        without_episodes(result | {"outside_pool": outside_pool(result)})
        for file in maze_env.find_results(paths)
        for result in maze_env.read_results(file)
    ]
    if not results:
        raise UserError(f"found no finished run in {', '.join(map(str, paths)) or 'no path'}")
    return results
