"""GPS+ with hindsight goals: most of each batch is aimed at other goals than its episode had.

Visited cells become goals, and some of them are test goals, so this is not the paper's protocol.
Section numbers are those of the paper that gps.py cites; docs/scripts.md explains the additions.
Of GPS+ it has the pick and the decision cost, which `relabel` takes off the rewards it rebuilds.

The actor turns an observation into an embedding, a frozen decoder turns that into a sequence of
moves, and the critic values the whole sequence. B is the batch, L the longest sequence, and the T
tokens are the moves and EOS, the end of a sequence.
"""

import copy
import random
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import maze_env
from maze_env import Count, Length, Natural, NonNegative, Positive, Share, Size

# --- Settings ---

SCRIPT = globals().get("__file__")  # a notebook has none


@dataclass
class Args(maze_env.MazeArgs, maze_env.DecoderArgs):
    """Train GPS with hindsight goals on a maze."""

    env_id: str = "16x16_corridors"
    """a built-in maze, or the path of a map file"""
    preset: tyro.conf.Suppress[Literal["fast"]] = "fast"
    observation: tyro.conf.Suppress[Literal["compact"]] = "compact"
    val_size: Count = 500
    """validation tasks; 100 cannot tell policies apart that solve nearly all"""
    val_frequency: Count = 10_000
    """moves between two validations"""

    use_gumbel: bool = False
    """sample sequences by Gumbel-softmax (GPS) instead of taking the argmax (GPS-D)"""
    temperature: Positive = 1.0
    """of the softmax through which the actor's gradient flows"""
    logit_scale: Positive = 1.25
    """multiplies the decoder's logits: the larger, the less a sample strays from the argmax"""
    num_samples: Length = 8
    """sampled sequences per decision, of which the critic picks one"""
    decision_cost: NonNegative = 0.03
    """subtracted from the reward of each replayed sequence, so that long ones pay"""
    actor_layers: tuple[Size, ...] = (128, 128)
    """the actor's hidden layers"""
    critic_layers: tuple[Size, ...] = (256, 256, 128)
    """the critic's hidden layers"""
    learning_rate: Positive = 2e-3
    """the critic's learning rate"""
    actor_learning_rate: Positive = 2e-3
    """the actor's learning rate"""
    weight_decay: NonNegative = 0.0
    """Adam's weight decay"""
    decay_steps: Count = 300_000
    """moves over which the learning rate falls to a tenth"""
    gamma: Share = 0.99
    """the discount"""
    clamp_targets: bool = True
    """keep TD targets at or below 1, the best return in a maze"""
    store_singles: bool = True
    """replay each move of a sequence on its own"""
    store_prefixes: bool = True
    """replay each prefix of a sequence"""
    store_suffixes: bool = True
    """replay each suffix of a sequence"""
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
    """moves per update of the critic"""
    policy_frequency: Count = 2
    """updates of the critic per update of the actor"""
    tau: Share = 0.05
    """how far a target network moves at each of its updates"""
    target_network_frequency: Count = 16
    """moves per update of the critic's target"""
    actor_target_network_frequency: Count = 16
    """moves per update of the actor's target"""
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


# --- The networks (3.1 to 3.3) ---


def make_mlp(*sizes: int, norm: bool = False) -> nn.Sequential:
    """`sizes` are those of the input, the hidden layers and the output."""
    layers: list[nn.Module] = []
    for inputs, outputs in zip(sizes, sizes[1:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(nn.LeakyReLU(0.1, inplace=True))
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


def normalised(inputs: int, outputs: int) -> nn.Sequential:
    """The paper's InstanceNorm1d, on a flat vector, is a LayerNorm without parameters."""
    norm = nn.LayerNorm(outputs, elementwise_affine=False)
    return nn.Sequential(nn.Linear(inputs, outputs), norm)


def make_decoder(latent_size: int, length: int, tokens: int, width: int = 16) -> nn.Sequential:
    """Proto-sequences [B, latent_size] to logits [B, length, tokens] (E.2.3)."""
    return nn.Sequential(
        *normalised(latent_size, width),
        nn.LeakyReLU(0.2),
        *normalised(width, 2 * width),
        nn.LeakyReLU(0.2),
        *normalised(2 * width, length * tokens),
        nn.Unflatten(1, (length, tokens)),
    )


def mask_after_eos(one_hot: Tensor) -> Tensor:
    """Turn every token after the first EOS into EOS, differentiably. [B, L, T], with EOS last."""
    # The running product of "not yet EOS", in logarithms: cumprod's backward pass stalls a GPU.
    alive = (1 - one_hot[:, :, -1:] + 1e-12).log().cumsum(1).exp()
    alive_before = F.pad(alive[:, :-1], (0, 0, 1, 0), value=1.0)
    return torch.cat([one_hot[:, :, :-1] * alive_before, 1 - alive], dim=2)


class Policy(nn.Module):
    """The actor and the frozen decoder (Section 3.2) propose sequences, and the critic picks."""

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.args, self.eos = args, int(action_space.n)
        self.actor = make_mlp(observation_space.shape[0], *args.actor_layers, args.latent_size)
        self.critic = Critic(args, observation_space, action_space)
        shape = args.sequence_length, self.eos + 1  # [L, T]
        self.decoder = make_decoder(args.latent_size, *shape, args.decoder_width)
        self.decoder.requires_grad_(False).eval()
        self.no_empty = nn.Buffer(torch.zeros(shape))
        self.no_empty[0, self.eos] = -1e9  # added to the logits, it rules out EOS as first token

    def logits(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B * samples, L, T]. With Gumbel noise, their argmax is a sample from their softmax."""
        logits = self.decoder(self.actor(obs)) * self.args.logit_scale + self.no_empty
        if self.args.use_gumbel:
            logits = logits[:, None].expand(-1, samples, -1, -1).flatten(0, 1)
            gumbel_noise = -(-torch.rand_like(logits).log()).log()
            logits = logits + gumbel_noise
        return logits

    def tokens(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B * samples, L]: the sequence A = PSD(Actor(s)), with EOS from the first EOS on."""
        tokens = self.logits(obs, samples).argmax(2)
        ended = (tokens == self.eos).cumsum(1) > 0
        return tokens.masked_fill(ended, self.eos)

    def one_hot(self, obs: Tensor) -> Tensor:
        """[B, L, T]: the same tokens, with the gradient of a softmax (straight-through)."""
        logits = self.logits(obs)
        soft = (logits.mT / self.args.temperature).softmax(1).mT  # 3x faster than over dim 2
        hard = F.one_hot(logits.argmax(2), self.eos + 1)
        return mask_after_eos(hard + (soft - soft.detach()))

    def forward(self, obs: Tensor) -> Tensor:
        """[B, L]: gps_plus.py's `choose`, without single moves, length bonus and noise."""
        tokens = self.tokens(obs, self.args.num_samples).unflatten(0, (len(obs), -1))  # [B, N, L]
        values = self.critic(obs, F.one_hot(tokens, self.eos + 1))
        best = values.argmax(1)
        return tokens.take_along_dim(best[:, None, None], dim=1).squeeze(1)


class Critic(nn.Module):
    """Q(s, A): observations and one-hot sequences [B, L, T] to values [B] (Section 3.3)."""

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        features = observation_space.shape[0] + args.sequence_length * (int(action_space.n) + 1)
        self.mlp = make_mlp(features, *args.critic_layers, 1)

    def forward(self, obs: Tensor, one_hot: Tensor) -> Tensor:
        if one_hot.ndim == 4:  # [B, N, L, T]: N candidates for each observation
            obs = obs[:, None].expand(-1, one_hot.shape[1], -1)
        return self.mlp(torch.cat([obs, one_hot.flatten(-2).float()], dim=-1)).squeeze(-1)


# --- The losses (3.3) ---


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # the weight of the next value: 0 at an episode's end, but not at a time limit
    next_obs: Tensor


@torch.no_grad()
def td_target(batch: Batch, target_policy: Policy, target_critic: Critic, args: Args) -> Tensor:
    """y = R(A) + gamma^n Q_target(s', PSD(Actor_target(s'))), where A has n moves."""
    next_action = F.one_hot(target_policy.tokens(batch.next_obs), target_policy.eos + 1)
    target = batch.reward + batch.discount * target_critic(batch.next_obs, next_action)
    return target.clamp(max=1) if args.clamp_targets else target


def critic_loss(batch: Batch, critic: Critic, target: Tensor, eos: int) -> tuple[Tensor, Tensor]:
    """(Q(s, A) - y)^2; and the Q-values [B], for the log."""
    q = critic(batch.obs, F.one_hot(batch.action, eos + 1))
    return F.mse_loss(q, target), q


def actor_loss(obs: Tensor, policy: Policy, critic: Critic) -> Tensor:
    """-Q(s, PSD(Actor(s))): the gradient flows back through the critic and the decoder."""
    return -critic(obs, policy.one_hot(obs)).mean()


# --- Replay of subsequences (3.4), with other goals ---


class ReplayBuffer:
    """A ring of transitions on the host. They hold cells, so they can be given any goal."""

    def __init__(self, size: int, length: int) -> None:
        shapes = [(length + 1,), (length,), (), ()]  # path, action, real goal, future cell
        self.columns = [np.zeros((size, *shape), np.int32) for shape in shapes]
        self.size, self.added = size, 0
        self.visited = np.zeros(0, np.int32)  # every cell that a move has led to, once

    def add(self, transitions: list[tuple]) -> None:
        transitions = transitions[-self.size :]
        rows = np.arange(self.added, self.added + len(transitions))
        for column, values in zip(self.columns, zip(*transitions), strict=True):
            column[rows % self.size] = values
        self.added += len(transitions)
        ends = self.columns[0][rows % self.size, -1]
        self.visited = np.union1d(self.visited, ends[ends >= 0])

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
    """A `Batch`'s fields, had the moves [B, L] along `path` [B, L + 1] been made towards `goal`.

    The path is -1 after a move that was planned but never made. A sequence that meets its goal is
    stored as it was planned; any other is cut where its path ends.
    """
    eos, arrived = len(maze_env.MOVES), path[:, 1:] == goal[:, None]
    earlier_arrivals = arrived.cumsum(1) - arrived
    made = (action != eos) & (path[:, 1:] >= 0) & (earlier_arrivals == 0)
    moves = made.sum(1)
    end = path[np.arange(len(path)), moves]
    rewards = made * maze.reward(path[:, :-1], path[:, 1:], goal[:, None])
    reward = (rewards * args.gamma ** np.arange(action.shape[1])).sum(1)  # R(A)
    reward -= args.decision_cost
    discount = args.gamma**moves * (end != goal)
    return (
        maze.observe(path[:, 0], goal),
        np.where(made | (end == goal)[:, None], action, eos).astype(np.int64),
        reward.astype(np.float32),
        discount.astype(np.float32),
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


def spans(length: int, args: Args) -> list[tuple[int, int]]:
    """The slices of a sequence that are replayed, each once (Section 3.4)."""
    chosen = {(0, length)}
    if args.store_singles:
        chosen |= {(i, i + 1) for i in range(length)}
    if args.store_prefixes:
        chosen |= {(0, j) for j in range(1, length)}
    if args.store_suffixes:
        chosen |= {(i, length) for i in range(1, length)}
    return sorted(chosen)


def subsequences(
    cells: list[int], moves: list[int], lengths: list[int], goal: int, eos: int, args: Args
) -> list[tuple]:
    """The transitions of an episode's `moves` through `cells`, planned in sequences of `lengths`.

    The last sequence may have moves that were never made, because the goal came first.
    """
    transitions, first, unknown = [], 0, [-1] * args.sequence_length
    for length in lengths:
        for i, j in spans(length, args):
            i, j = first + i, first + j  # counted from the episode's start
            if i < len(cells) - 1:
                path, padding = (cells + unknown)[i : j + 1], args.sequence_length - (j - i)
                action, future_cell = moves[i:j] + [eos] * padding, random.choice(cells[i + 1 :])
                transitions.append((path + path[-1:] * padding, action, goal, future_cell))
        first += length
    return transitions


# --- Acting ---


@torch.inference_mode()
def play_episode(
    env: gymnasium.Env, policy: Policy, pool: list, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """Return the episode's transitions, and the number of moves of each decision."""
    moves, lengths = [], []
    obs, info = env.reset()
    cells = [info["cell"]]
    terminated = truncated = False
    while not (terminated or truncated):
        if random.random() < epsilon:
            tokens = random.choice(pool)
        else:
            tokens = policy(torch.as_tensor(obs[None], device=device)).tolist()[0]
        sequence = [token for token in tokens if token != policy.eos]

        lengths.append(0)
        for move in sequence:
            obs, _, terminated, truncated, info = env.step(move)
            cells.append(info["cell"])
            moves.append(move)
            lengths[-1] += 1
            if terminated or truncated:
                break
    rest = sequence[lengths[-1] :] if terminated else []  # the time limit cuts a plan short
    planned = [*lengths[:-1], lengths[-1] + len(rest)]
    return subsequences(cells, moves + rest, planned, info["goal"], policy.eos, args), lengths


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

    # The decoder's file has its weights, its sizes (latent_size, sequence_length, decoder_width),
    # and the pool: the simple sequences that it was trained on, which GPS also explores with.
    decoder = maze_env.load_decoder(args, env)
    args, pool = replace(args, **decoder.settings), decoder.pool
    policy = Policy(args, *spaces).to(device)
    decoder.load_into(policy.decoder)
    target_policy = copy.deepcopy(policy)
    critic, target_critic = policy.critic, target_policy.critic

    adam: dict[str, Any] = {"weight_decay": args.weight_decay, "fused": True}
    actor_weights = list(policy.actor.parameters())
    actor_optimizer = torch.optim.Adam(actor_weights, args.actor_learning_rate, **adam)
    critic_optimizer = torch.optim.Adam(critic.parameters(), args.learning_rate, **adam)
    buffer = ReplayBuffer(args.buffer_size, args.sequence_length)

    def update_critic(batch: Batch) -> dict[str, Tensor]:
        target = td_target(batch, target_policy, target_critic, args)
        loss, q = critic_loss(batch, critic, target, policy.eos)
        critic_optimizer.zero_grad()
        loss.backward()
        critic_optimizer.step()
        return {"td_loss": loss.detach(), "q_values": q.detach().mean()}

    def update_actor(obs: Tensor) -> dict[str, Tensor]:
        loss = actor_loss(obs, policy, critic)
        actor_optimizer.zero_grad()
        loss.backward(inputs=actor_weights)
        actor_optimizer.step()
        return {"actor_loss": loss.detach()}

    name = "GPS-HER" if args.use_gumbel else "GPS-D-HER"
    # It is the target network that is validated, kept and tested.
    run = maze_env.Run(args, env, name, target_policy, make_env, SCRIPT, decoder)
    step = run.resume(  # what a checkpoint holds
        policy=policy,
        target_policy=target_policy,
        actor_optimizer=actor_optimizer,
        critic_optimizer=critic_optimizer,
        buffer=buffer,
    )
    writer = SummaryWriter(run.dir, purge_step=step + 1)
    writer.add_text("args", str(args), step + 1)
    losses: dict[str, Tensor] = {}

    while step < run.total_timesteps:
        epsilon = args.start_e + (args.end_e - args.start_e) * min(1, step / args.exploration_steps)
        transitions, lengths = play_episode(env, policy, pool, epsilon, args, device)
        buffer.add(transitions)
        decay = 1 - 0.9 * min(1, step / args.decay_steps)
        actor_optimizer.param_groups[0]["lr"] = decay * args.actor_learning_rate
        critic_optimizer.param_groups[0]["lr"] = decay * args.learning_rate

        for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
            step += 1
            if step > args.learning_starts:
                if step % args.train_frequency == 0:
                    batch = hindsight_batch(buffer, maze, args, device)
                    losses |= update_critic(batch)
                    if step % (args.train_frequency * args.policy_frequency) == 0:
                        losses |= update_actor(batch.obs)
                if step % args.target_network_frequency == 0:
                    soft_update(target_critic, critic, args.tau)
                if step % args.actor_target_network_frequency == 0:
                    soft_update(target_policy.actor, policy.actor, args.tau)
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
