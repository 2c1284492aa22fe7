"""Play a policy on many tasks at once, and score the episodes."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .grid import MOVES
from .maze import Maze
from .tasks import Task, cell_index

_EVALUATION_SEED = 0
_BATCH_NUMBERS = 250_000  # in one batch of observations: bounds the memory of a CNN


class Episode(NamedTuple):
    task: Task
    success: bool
    plans: list[str]  # the moves executed after each call of the policy
    total_reward: float

    def to_json(self) -> dict[str, Any]:
        return {**self.task._asdict(), "success": self.success, "plans": self.plans}


def play(maze: Maze, policy: nn.Module, tasks: Sequence[Task], epsilon: float = 0) -> list[Episode]:
    """One episode per task. With probability `epsilon`, a decision is one random move instead.

    `policy` maps observations to moves [B, L], padded with EOS. The random numbers are always the
    same, and torch's streams are left as they were.
    """
    device = next(policy.parameters(), torch.empty(0)).device
    size = max(1, _BATCH_NUMBERS // int(np.prod(maze.observe.space.shape)))
    rng, training = np.random.default_rng(_EVALUATION_SEED), policy.training
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        torch.default_generator.manual_seed(_EVALUATION_SEED)
        if device.type == "cuda":
            torch.cuda.manual_seed(_EVALUATION_SEED)
        policy.eval()
        batches = [tasks[first : first + size] for first in range(0, len(tasks), size)]
        episodes = [
            e for batch in batches for e in _play(maze, policy, batch, epsilon, rng, device)
        ]
        policy.train(training)
    return episodes


def _play(
    maze: Maze,
    policy: nn.Module,
    tasks: Sequence[Task],
    epsilon: float,
    rng: np.random.Generator,
    device: torch.device,
) -> list[Episode]:
    eos = len(MOVES)
    start = np.array([cell_index(maze.walls, task.start) for task in tasks])
    goal = np.array([cell_index(maze.walls, task.goal) for task in tasks])
    cell, steps, returns = start.copy(), np.zeros(len(tasks), int), np.zeros(len(tasks))
    plans: list[list[str]] = [[] for _ in tasks]

    def playing(who: np.ndarray) -> np.ndarray:
        return (cell[who] != goal[who]) & (steps[who] < maze.step_limit)

    live = np.arange(len(tasks))
    while len(live := live[playing(live)]):
        obs = torch.as_tensor(maze.observe(cell[live], goal[live], start[live]), device=device)
        moves = policy(obs).cpu().numpy().copy()
        if moves.ndim != 2 or moves.min() < 0 or moves.max() > eos or (moves[:, 0] == eos).any():
            raise ValueError("a Policy must return [B, L] moves padded with EOS, at least one each")
        if epsilon:
            random = rng.random(len(live)) < epsilon
            moves[random] = eos
            moves[random, 0] = rng.integers(eos, size=random.sum())

        before, rows = steps[live], np.arange(len(live))
        for column in moves.T:
            rows = rows[(column[rows] != eos) & playing(live[rows])]
            if not len(rows):
                break
            who = live[rows]
            next_cell = maze.successor[cell[who], column[rows]]
            returns[who] += maze.reward(cell[who], next_cell, goal[who])
            cell[who] = next_cell
            steps[who] += 1

        digits, length = (moves + ord("0")).astype(np.uint8).tobytes().decode(), moves.shape[1]
        for row, (k, count) in enumerate(zip(live.tolist(), (steps[live] - before).tolist())):
            plans[k].append(digits[row * length : row * length + count])
    return list(map(Episode, tasks, (cell == goal).tolist(), plans, returns.tolist()))


def score(episodes: Sequence[Episode]) -> dict[str, Any]:
    """ASR over all episodes; PER and SGF over the successful ones, or None where there are none."""
    solved = [episode for episode in episodes if episode.success]
    return {
        "asr": len(solved) / len(episodes),
        "per": fmean(e.task.distance / sum(map(len, e.plans)) for e in solved) if solved else None,
        "sgf": fmean(len(e.plans) for e in solved) if solved else None,
    }


def describe(scores: dict[str, Any]) -> str:
    if scores["per"] is None:
        return "ASR 0.000, PER -, SGF -"
    return f"ASR {scores['asr']:.3f}, PER {scores['per']:.3f}, SGF {scores['sgf']:.2f}"
