"""DQN with hindsight goals: dqn.py's `fast` preset, with the same help as gps_her.py.

Visited cells become goals, and some of them are test goals, so this is not the paper's protocol.

B is the batch. docs/scripts.md sets the baselines side by side.
"""

import copy
import random
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import maze_env
from maze_env import Count, Natural, NonNegative, Positive, Share, Size

# --- Settings ---

SCRIPT = globals().get("__file__")  # a notebook has none


@dataclass
class Args(maze_env.MazeArgs):
    """Train DQN with hindsight goals on a maze."""

    env_id: str = "16x16_corridors"
    """a built-in maze, or the path of a map file"""
    preset: tyro.conf.Suppress[Literal["fast"]] = "fast"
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
def td_target(batch: Batch, target_policy: Policy, args: Args) -> Tensor:
    """y = r + gamma max_a' Q_target(s', a')."""
    target = batch.reward + batch.discount * target_policy.q_values(batch.next_obs).amax(1)
    return target.clamp(max=1) if args.clamp_targets else target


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

    def state_dict(self) -> dict[str, Any]:
        columns = [torch.tensor(x[: self.added]) for x in self.columns]
        return {"added": self.added, "columns": columns, "visited": torch.tensor(self.visited)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.visited = state["added"], state["visited"].numpy()
        for column, saved in zip(self.columns, state["columns"], strict=True):
            column[: len(saved)] = saved.numpy()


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
def play_episode(
    env: gymnasium.Env, policy: Policy, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """Return the episode's transitions, and the number of moves of each decision."""
    moves = []
    obs, info = env.reset()
    cells = [info["cell"]]
    terminated = truncated = False
    while not (terminated or truncated):
        if random.random() < epsilon:
            action = random.randrange(policy.num_actions)
        else:
            action = int(policy.q_values(torch.as_tensor(obs[None], device=device)).argmax())

        obs, _, terminated, truncated, info = env.step(action)
        cells.append(info["cell"])
        moves.append(action)
    transitions = [
        (cells[i : i + 2], move, info["goal"], random.choice(cells[i + 1 :]))
        for i, move in enumerate(moves)
    ]
    return transitions, [1] * len(moves)


# --- Training ---


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target = (1 - tau) target + tau online."""
    for target_weights, weights in zip(target.parameters(), online.parameters()):
        target_weights.lerp_(weights, tau)


def train(args: Args) -> maze_env.Result:
    """One whole run. It returns what it writes to test.json."""
    args = maze_env.resolve(args, make_env)  # checked, and with the run's length filled in
    if args.future_share + args.random_share > 1:
        raise maze_env.UserError("--future-share and --random-share add up to more than 1")
    env = maze_env.discrete(make_env(args))  # its actions are numbered from 0
    spaces, maze = (env.observation_space, env.action_space), maze_env.bare_maze(env)

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    env.reset(seed=args.seed)
    env.action_space.seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic

    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)  # Adam's moments decay to denormals, which a CPU is slow with
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    maze_env.check_buffer(args.buffer_size, args.batch_size, env.observation_space, buffers=0)

    policy = Policy(args, *spaces).to(device)
    target_policy = copy.deepcopy(policy)
    adam: dict[str, Any] = {"weight_decay": args.weight_decay, "fused": True}
    optimizer = torch.optim.Adam(policy.parameters(), args.learning_rate, **adam)
    buffer = ReplayBuffer(args.buffer_size)

    def update(batch: Batch) -> dict[str, Tensor]:
        loss, q = td_loss(batch, policy, td_target(batch, target_policy, args))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"td_loss": loss.detach(), "q_values": q.detach().mean()}

    # It is the target network that is validated, kept and tested.
    run = maze_env.Run(args, env, "DQN-HER", target_policy, make_env, SCRIPT)
    step = run.resume(  # what a checkpoint holds
        policy=policy, target_policy=target_policy, optimizer=optimizer, buffer=buffer
    )
    writer = SummaryWriter(run.dir, purge_step=step + 1)
    writer.add_text("args", str(args), step + 1)
    losses: dict[str, Tensor] = {}

    while step < run.total_timesteps:
        epsilon = args.start_e + (args.end_e - args.start_e) * min(1, step / args.exploration_steps)
        transitions, lengths = play_episode(env, policy, epsilon, args, device)
        buffer.add(transitions)
        decay = 1 - 0.9 * min(1, step / args.decay_steps)
        optimizer.param_groups[0]["lr"] = decay * args.learning_rate

        for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
            step += 1
            if step > args.learning_starts:
                if step % args.train_frequency == 0:
                    losses |= update(hindsight_batch(buffer, maze, args, device))
                if step % args.target_network_frequency == 0:
                    soft_update(target_policy, policy, args.tau)
            if step % 1000 == 0:
                run.log_episodes(step, lengths, writer)  # returns, lengths and speed
                writer.add_scalar("charts/epsilon", epsilon, step)
                for name, loss in losses.items():
                    writer.add_scalar(f"losses/{name}", loss.item(), step)
        run.end_episode(step, losses, writer)  # when due: validate, keep the best, save

    result = run.finish(step, writer)
    env.close()
    return result


def parse_args(argv: list[str] | None = None) -> Args:
    preset, argv = Args.for_flags(argv)
    return tyro.cli(Args, args=argv, default=preset)


if __name__ == "__main__":
    args = parse_args()
    with maze_env.short_errors(args):
        train(args)
