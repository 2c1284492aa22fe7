"""Tabular Q-learning and TempoRL, from "Towards TempoRL: Learning When to Act".

TempoRL learns two tables: Q(s, a) says which move to make, and Q(s, j | a) how often to repeat it.
With a longest skip of one move it is Q-learning.
"""

import csv
import io
import multiprocessing
import random
import signal
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, get_args

import numpy as np
import tyro
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import maze_env
from maze_env import Count, Length, Natural, Share, at_most

Schedule = Literal["linear", "log", "constant"]


@dataclass
class Args:
    """Train one agent, or all those of one of the paper's tables."""

    world: maze_env.World = "cliff"
    """the grid world"""
    schedule: Schedule = "linear"
    """epsilon over the episodes: linear from 1 to 0, logarithmic from 1 to 1e-5, or 0.1"""
    max_skip: Length = 7
    """J, the most moves per decision; 1 is Q-learning"""
    table: Literal[1, 2] | None = None
    """1: both agents on every world and schedule; 2: J from 1 to 16 on ZigZag"""
    seed: Natural = 1
    """the first seed"""
    num_seeds: Annotated[Count, at_most(10_000)] | None = None
    """seeds to average over; if None, 100 for Table 1, 10 for Table 2, else 1"""
    episodes: Annotated[Count, at_most(10**7)] = 10_000
    """training episodes; a greedy one follows each"""
    learning_rate: Share = 0.5
    """alpha"""
    gamma: Share = 0.99
    """the discount per move"""
    workers: Annotated[Count, at_most(1024)] | None = None
    """processes; if None, one per core"""
    csv: str | None = None
    """also save the rows to this file"""


def epsilons(schedule: Schedule, episodes: int) -> list[float]:
    return {
        "linear": np.linspace(1, 0, episodes),
        "log": np.geomspace(1, 1e-5, episodes),
        "constant": np.full(episodes, 0.1),
    }[schedule].tolist()


def epsilon_greedy(values: list[float], epsilon: float) -> int:
    """A random index with probability epsilon, else the best one, with ties broken at random."""
    if epsilon and random.random() < epsilon:
        return int(random.random() * len(values))
    best = max(values)
    if values.count(best) == 1:
        return values.index(best)
    return random.choice([index for index, value in enumerate(values) if value == best])


class Agent:
    """The tables are lists: for one value at a time, they are several times faster than arrays."""

    def __init__(self, states: int, moves: int, args: Args) -> None:
        self.q = [[0.0] * moves for _ in range(states)]  # [state][move]
        self.skip_q = [[[0.0] * args.max_skip for _ in row] for row in self.q]  # ...[length - 1]
        self.alpha, self.gamma, self.max_skip = args.learning_rate, args.gamma, args.max_skip

    def learn(
        self, states: list[int], move: int, rewards: list[float], next_state: int, terminated: bool
    ) -> None:
        """Learn from the latest move of a skip, which has left `states` and earned `rewards`."""
        alpha, gamma = self.alpha, self.gamma
        target = 0.0 if terminated else max(self.q[next_state])
        values = self.q[states[-1]]
        values[move] += alpha * (rewards[-1] + gamma * target - values[move])
        if self.max_skip == 1:
            return

        # Every shorter skip that ends here has been observed too (Figure 1).
        for length in range(1, len(states) + 1):
            target = rewards[-length] + gamma * target
            values = self.skip_q[states[-length]][move]
            values[length - 1] += alpha * (target - values[length - 1])
            if terminated:  # any longer skip would have ended in the same way
                for longer in range(length, self.max_skip):
                    values[longer] += alpha * (target - values[longer])

    def train_episode(self, env: maze_env.CliffEnv, epsilon: float) -> None:
        state, _ = env.reset()
        while True:
            move = epsilon_greedy(self.q[state], epsilon)
            skip = epsilon_greedy(self.skip_q[state][move], epsilon) if self.max_skip > 1 else 0
            states, rewards = [], []
            for _ in range(skip + 1):
                states.append(state)
                state, reward, terminated, truncated, _ = env.step(move)
                rewards.append(reward)
                self.learn(states, move, rewards, state, terminated)
                if terminated or truncated:
                    return

    def greedy_episode(self, env: maze_env.CliffEnv) -> tuple[float, int]:
        """The return and the number of decisions. Of equally good skips, it takes the longest."""
        state, _ = env.reset()
        decisions = 0
        while True:
            decisions += 1
            move = epsilon_greedy(self.q[state], 0)
            values = self.skip_q[state][move]
            for _ in range(self.max_skip - values[::-1].index(max(values))):
                state, reward, terminated, truncated, _ = env.step(move)
                if terminated or truncated:
                    return reward, decisions  # only the last move pays


class Result(NamedTuple):
    returns: np.ndarray  # [episodes], of the greedy episodes
    decisions: np.ndarray  # [episodes]
    q: np.ndarray  # [states, moves]
    skip_q: np.ndarray  # [states, moves, max_skip]


def train(args: Args) -> Result:
    random.seed(args.seed)
    env = maze_env.CliffEnv(args.world)
    agent = Agent(env.observation_space.n, env.action_space.n, args)
    scores = []
    for epsilon in epsilons(args.schedule, args.episodes):
        agent.train_episode(env, epsilon)
        scores.append(agent.greedy_episode(env))
    returns, decisions = np.array(scores).T
    return Result(returns, decisions, np.array(agent.q), np.array(agent.skip_q))


def settings(args: Args) -> list[Args]:
    if args.table is None:
        return [args]
    worlds: tuple[maze_env.World, ...]
    worlds = get_args(maze_env.World) if args.table == 1 else ("zigzag",)
    skips = sorted({1, args.max_skip}) if args.table == 1 else range(1, 17)
    return [
        replace(args, world=world, schedule=schedule, max_skip=skip)
        for schedule in get_args(Schedule)
        for world in worlds
        for skip in skips
    ]


def speed_up(baseline: np.ndarray | None, returns: np.ndarray, level: float) -> str:
    """Q-learning's episodes until the mean return first reaches `level`, over this agent's."""
    if baseline is None or min(baseline.max(), returns.max()) < level:
        return "–"
    return f"{(np.argmax(baseline >= level) + 1) / (np.argmax(returns >= level) + 1):.1f}"


def main(args: Args) -> None:
    maze_env.check_ranges(args)
    seeds = range(args.seed, args.seed + (args.num_seeds or {None: 1, 1: 100, 2: 10}[args.table]))
    title = f"Table {args.table}" if args.table else args.world
    folder = maze_env.new_run_dir(title, "temporl_tabular", args.seed)
    jobs = [replace(setting, seed=seed) for setting in settings(args) for seed in seeds]

    rows, curves = [], {}
    with multiprocessing.Pool(args.workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        results = iter(tqdm(pool.imap(train, jobs), total=len(jobs), unit="run", disable=None))
        for each in settings(args):
            returns, decisions, q, skip_q = zip(*(next(results) for _ in seeds), strict=True)
            name = f"{each.world}_{each.schedule}_{each.max_skip}"
            curves[name] = curve = np.mean([returns, decisions], axis=1)  # [2, episodes]
            with SummaryWriter(folder / name) as writer:
                for episode in range(0, args.episodes, 10):
                    writer.add_scalar("charts/episodic_return", curve[0, episode], episode + 1)
                    writer.add_scalar("charts/decisions", curve[1, episode], episode + 1)
            np.savez_compressed(folder / name / "q_tables.npz", q=q, skip_q=skip_q)

            agent = "TempoRL" if each.max_skip > 1 else "Q-learning"
            row = [each.world, each.schedule, agent, str(each.max_skip)]
            row += [f"{(curve[0].mean() + 1) / 2:.3f}", f"{curve[1].mean():.1f}"]
            plain = curves.get(f"{each.world}_{each.schedule}_1")
            baseline = None if plain is None or plain is curve else plain[0]
            rows.append(row + [speed_up(baseline, curve[0], level) for level in (0.5, 1.0)])
    np.savez_compressed(folder / "curves.npz", **curves)

    columns = ["world", "schedule", "agent", "max_skip", "auc", "decisions"]
    header = [*columns, "speed-up to 0.5", "speed-up to 1.0"]
    print(maze_env.Table(f"{title}, mean of {len(seeds)} seeds", header, rows).render())
    print(f"Logs, curves and Q-tables are in {folder}")
    if args.csv:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(r[: len(columns)] for r in [header, *rows])
        with maze_env.replacing(args.csv) as file:
            file.write(text.getvalue().encode())


if __name__ == "__main__":
    with maze_env.short_errors():
        main(tyro.cli(Args))
