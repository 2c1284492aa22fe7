"""DQN with hindsight goals: dqn.py's `fast` preset, with the same help as gps_her.py.

Visited cells become goals, and some of them are test goals, so this is not the paper's protocol.

B is the batch. docs/scripts.md sets the baselines side by side.
"""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.optim import Adam

import maze_env
from maze_env import Count, Length, Natural, NonNegative, Positive, Share, Size

# --- Settings ---

SCRIPT = globals().get("__file__")  # a notebook has none


@dataclass
class Args(maze_env.MazeArgs):
    """Train DQN with hindsight goals on a maze."""

    env_id: str = "16x16_corridors"
    """a built-in maze, or the path of a map file"""
    preset: tyro.conf.Suppress[Literal["fast"]] = "fast"
    seed: Natural = 1
    """seed of the training; the tasks never depend on it"""
    total_timesteps: Count | None = None
    """moves to train for; if None, the maze decides"""
    num_envs: Length | None = None
    """episodes that are played side by side; if None, 16"""
    cuda: bool = True
    """train on CUDA if there is a device"""
    observation: tyro.conf.Suppress[Literal["compact"]] = "compact"
    val_size: Count = 500
    """validation tasks; 100 cannot tell policies apart that solve nearly all"""
    val_frequency: Count = 10_000
    """moves between two validations"""

    layers: tuple[Size, ...] = (256, 256, 128)
    """the hidden layers"""
    learning_rate: Positive = 2e-3
    """Adam's learning rate"""
    weight_decay: NonNegative = 0.0
    """Adam's weight decay"""
    decay_steps: Count = 300_000
    """moves over which the learning rate falls to a tenth"""
    gamma: Share = 0.99
    """the discount per move"""
    clamp_targets: bool = True
    """keep TD targets at or below 1, the best return in a maze"""
    future_share: Share = 0.2
    """the share of a batch whose goal is a cell that the episode visited later"""
    random_share: Share = 0.7
    """the share of a batch whose goal is a cell that any episode visited"""
    nearness: NonNegative = 2.0
    """how strongly those cells are drawn from near the agent; at 0 all are alike"""
    buffer_size: Count = 1_000_000
    """transitions in the replay buffer"""
    batch_size: Size = 256
    """transitions per update"""
    learning_starts: Natural = 1000
    """moves before the first update"""
    train_frequency: Count = 16
    """moves per update"""
    tau: Share = 0.05
    """how far the target network moves at each of its updates"""
    target_network_frequency: Count = 16
    """moves per update of the target network"""
    start_e: Share = 1.0
    """epsilon at the start"""
    end_e: Share = 0.1
    """epsilon at the end"""
    exploration_steps: Count = 8000
    """moves from start-e to end-e"""


def make_env(args: Args) -> gymnasium.Env:
    """The maze or the Gymnasium environment, with each observation turned into one array.

    Wrappers go here: the agent is trained, scored and filmed on what this returns.
    """
    return maze_env.make(args)


# --- The network ---


def make_mlp(*sizes: int, norm: bool = False) -> nn.Sequential:
    """`sizes` are those of the input, the hidden layers and the output."""
    layers: list[nn.Module] = []
    for inputs, outputs in zip(sizes, sizes[1:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(nn.LeakyReLU(0.1, inplace=True))
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class Policy(nn.Module):
    """The Q-network, with one output per move."""

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.num_actions = int(action_space.n)
        self.mlp = make_mlp(observation_space.shape[0], *args.layers, self.num_actions)

    def q_values(self, obs: Tensor) -> Tensor:
        return self.mlp(obs)

    def forward(self, obs: Tensor) -> Tensor:
        """[B, 1]: the best move."""
        return self.q_values(obs).argmax(1, keepdim=True)


# --- The loss ---


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # the weight of the next value: 0 at an episode's end, but not at a time limit
    next_obs: Tensor


@torch.no_grad()
def td_target(batch: Batch, target_policy: Policy, ceiling: float) -> Tensor:
    """y = r + gamma max_a' Q_target(s', a')."""
    target = batch.reward + batch.discount * target_policy.q_values(batch.next_obs).amax(1)
    return target.clamp(max=ceiling)


def td_loss(batch: Batch, policy: Policy, target: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the Q-values [B] that it compares with the target."""
    q = policy.q_values(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    return F.mse_loss(q, target), q


# --- Replay, with other goals ---


class ReplayBuffer:
    """A ring of transitions on the host. They hold cells, so they can be given any goal."""

    def __init__(self, size: int) -> None:
        shapes = [(2,), (), (), ()]  # path, action, real goal, future cell
        self.columns = [np.zeros((size, *shape), np.int32) for shape in shapes]
        self.size, self.added = size, 0
        self.visited = np.zeros(0, np.int32)  # every cell that a move has led to, once

    def add(self, transitions: list[tuple]) -> None:
        transitions = transitions[-self.size :]
        rows = np.arange(self.added, self.added + len(transitions))
        for column, values in zip(self.columns, zip(*transitions), strict=True):
            column[rows % self.size] = values
        self.added += len(transitions)
        self.visited = np.union1d(self.visited, self.columns[0][rows % self.size, -1])

    def sample(self, batch_size: int) -> list[np.ndarray]:
        rows = np.random.randint(min(self.added, self.size), size=batch_size)
        return [column[rows] for column in self.columns]


def relabel(
    path: np.ndarray, action: np.ndarray, goal: np.ndarray, maze: maze_env.Maze, args: Args
) -> tuple[np.ndarray, ...]:
    """A `Batch`'s fields, had the moves [B] along `path` [B, 2] been made towards `goal`."""
    start, end = path.T
    return (
        maze.observe(start, goal),
        action.astype(np.int64),
        maze.reward(start, end, goal).astype(np.float32),
        (args.gamma * (end != goal)).astype(np.float32),
        maze.observe(end, goal),
    )


def nearby_cells(cell: np.ndarray, visited: np.ndarray, width: int, args: Args) -> np.ndarray:
    """For each cell [B], one of 32 random visited cells, with weight (1 + offset)^-nearness.

    The offset counts rows and columns, whatever the walls. Most failures are loops across a wall
    from the goal, and a uniform draw seldom shows that case.
    """
    other, cell = np.random.choice(visited, (len(cell), 32)), cell[:, None]
    offset = abs(other // width - cell // width) + abs(other % width - cell % width)
    wait = np.random.exponential(size=other.shape) * (1.0 + offset) ** args.nearness
    first = np.where(offset > 0, wait, np.inf).argmin(1)  # the winner of a race is a weighted draw
    return other[np.arange(len(other)), first]


def hindsight_batch(
    buffer: ReplayBuffer, maze: maze_env.Maze, args: Args, device: torch.device
) -> Batch:
    """Sample transitions, and give a share of them another goal."""
    path, action, real_goal, future_cell = buffer.sample(args.batch_size)
    near_cell = nearby_cells(path[:, 0], buffer.visited, maze.walls.shape[1], args)
    draw = np.random.random(args.batch_size)
    goal = np.where(draw < args.future_share, future_cell, real_goal)
    goal = np.where(draw >= 1 - args.random_share, near_cell, goal)
    goal = np.where(goal == path[:, 0], real_goal, goal)  # no episode starts on its goal
    fields = relabel(path, action, goal, maze, args)
    return Batch(*(torch.as_tensor(field, device=device) for field in fields))


# --- Acting ---


@torch.inference_mode()
def play_episodes(
    envs: list, policy: Policy, epsilon: float, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """One in each environment. Return their transitions, and the moves of each decision."""
    transitions, running, episodes = [], {}, {}
    for env in envs:
        running[env], info = env.reset()  # its latest observation
        episodes[env] = [info["cell"]], list[int]()  # its cells and its moves so far
    while running:
        obs = torch.as_tensor(np.array(list(running.values())), device=device)
        for env, [move] in zip(list(running), policy(obs).tolist()):
            if random.random() < epsilon:
                move = random.randrange(policy.num_actions)
            running[env], _, terminated, truncated, info = env.step(move)
            cells, moves = episodes[env]
            cells.append(info["cell"])
            moves.append(move)
            if terminated or truncated:
                del running[env]
                for i, move in enumerate(moves):
                    future_cell = random.choice(cells[i + 1 :])
                    transitions.append((cells[i : i + 2], move, info["goal"], future_cell))
    return transitions, [1] * len(transitions)


# --- Training ---


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target = (1 - tau) target + tau online."""
    for target_weights, weights in zip(target.parameters(), online.parameters()):
        target_weights.lerp_(weights, tau)


def set_up(args: Args, envs: list) -> torch.device:
    """Seed everything, and choose the device."""
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    for k, env in enumerate(envs):
        env_seed = args.seed + 1_000_000 * k
        env.reset(seed=env_seed)
        env.action_space.seed(env_seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)  # Adam's moments decay to denormals, which a CPU is slow with
    return torch.device("cuda" if args.cuda and maze_env.gpu_works() else "cpu")


def epsilon_at(step: int, args: Args) -> float:
    return args.start_e + (args.end_e - args.start_e) * min(1, step / args.exploration_steps)


def descend(optimizer: Adam, loss: Tensor) -> Tensor:
    """One step down the gradient of `loss`, for this optimizer's weights alone."""
    weights = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    optimizer.zero_grad()
    loss.backward(inputs=[tensor for tensor in weights if tensor.requires_grad])
    optimizer.step()
    return loss.detach()


def train(args: Args, on_validation: Callable | None = None) -> dict[str, Any]:
    """One whole run. It returns what it writes to test.json.

    `on_validation(step, scores)` is called after each validation, and may return True to stop.
    """
    if args.future_share + args.random_share > 1:
        raise maze_env.UserError("--future-share and --random-share add up to more than 1")
    # A Run checks the flags and makes the environments. Later it scores and saves the agent.
    with maze_env.Run(args, make_env, SCRIPT, on_validation) as run:
        args, envs = run.args, run.envs  # the run's length is now filled in
        spaces = envs[0].observation_space, envs[0].action_space
        device = set_up(args, envs)
        run.check_buffer(args.buffer_size, args.batch_size, device, buffers=0)
        ceiling = run.highest_return if args.clamp_targets else math.inf  # 1 on a maze
        maze = maze_env.bare_maze(envs[0])  # it rebuilds observations and rewards

        policy = Policy(args, *spaces).to(device)
        target_policy = copy.deepcopy(policy)
        optimizer = Adam(
            policy.parameters(), args.learning_rate, weight_decay=args.weight_decay, fused=True
        )
        buffer = ReplayBuffer(args.buffer_size)

        def update(batch: Batch) -> dict[str, Tensor]:
            loss, q = td_loss(batch, policy, td_target(batch, target_policy, ceiling))
            return {"td_loss": descend(optimizer, loss), "q_values": q.detach().mean()}

        # A checkpoint holds these parts. `start` restores them if --run-dir has a run, and gives
        # the networks the weights of --weights-from. It is the target network that is scored.
        parts = dict(policy=policy, target_policy=target_policy, optimizer=optimizer, buffer=buffer)
        step = run.start(args, "DQN-HER", target_policy, parts)
        losses: dict[str, Tensor] = {}

        while step < run.total_timesteps and not run.stopped:
            epsilon = epsilon_at(step, args)
            transitions, lengths = play_episodes(envs, policy, epsilon, device)
            buffer.add(transitions)
            decay = 1 - 0.9 * min(1, step / args.decay_steps)
            optimizer.param_groups[0]["lr"] = decay * args.learning_rate

            for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
                step += 1
                is_learning = step > args.learning_starts
                if is_learning and step % args.train_frequency == 0:
                    losses |= update(hindsight_batch(buffer, maze, args, device))
                if is_learning and step % args.target_network_frequency == 0:
                    soft_update(target_policy, policy, args.tau)
                if step % 1000 == 0:
                    run.log(step, epsilon, lengths, losses)  # to TensorBoard, by `run.writer`
            run.score_and_save(step, losses)  # when due: validate, keep the best, save

        return run.finish(step)  # test the kept policy


def parse_args(argv: list[str] | None = None) -> Args:
    preset, argv = Args.for_flags(argv)
    return tyro.cli(Args, args=argv, default=preset)


if __name__ == "__main__":
    args = parse_args()
    with maze_env.short_errors(args):
        train(args)
