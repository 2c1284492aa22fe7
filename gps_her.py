"""GPS with hindsight goals: most of each batch is aimed at other goals than its episode had.

Visited cells become goals, and some of them are test goals, so this is not the paper's protocol.
Section numbers are those of the paper that gps.py cites; docs/scripts.md explains the additions.
Beyond gps.py, the critic also picks among several samples, and each decision has a cost.

The actor turns an observation into an embedding, a frozen decoder turns that into a sequence of
moves, and the critic values the whole sequence. B is the batch, L the longest sequence, and the T
tokens are the moves and EOS, the end of a sequence.
"""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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
    """Train GPS with hindsight goals on a maze."""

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
    sequence_length: Length = 10
    """the most moves in a sequence, where no decoder is given"""
    decoder_path: str | None = None
    """a file from gps_pretrain_decoder.py; if None, the usual one for these actions"""
    latent_size: tyro.conf.Suppress[int] = 16  # no flag: the decoder's file states it
    decoder_width: tyro.conf.Suppress[int] = 16  # and this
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

    def logits(self, obs: Tensor) -> Tensor:
        """[B, L, T]. Their softmax is the chance of each token at each position."""
        return self.decoder(self.actor(obs)) * self.args.logit_scale + self.no_empty

    def with_noise(self, logits: Tensor) -> Tensor:
        """With Gumbel noise, their argmax is a sample from their softmax. GPS-D has none."""
        if not self.args.use_gumbel:
            return logits
        gumbel_noise = -(-torch.rand_like(logits).log()).log()
        return logits + gumbel_noise

    def tokens(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B * samples, L]: the sequence A = PSD(Actor(s)), with EOS from the first EOS on."""
        tokens = self.with_noise(self.logits(obs).repeat_interleave(samples, 0)).argmax(2)
        ended = (tokens == self.eos).cumsum(1) > 0
        return tokens.masked_fill(ended, self.eos)

    def one_hot(self, obs: Tensor) -> Tensor:
        """[B, L, T]: the same tokens, with the gradient of a softmax (straight-through)."""
        noisy = self.with_noise(self.logits(obs))
        soft = (noisy.mT / self.args.temperature).softmax(1).mT  # 3x faster than over dim 2
        hard = F.one_hot(noisy.argmax(2), self.eos + 1)
        return mask_after_eos(hard + (soft - soft.detach()))

    def forward(self, obs: Tensor) -> Tensor:
        """[B, L]: of several samples, the one that the critic values most."""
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
def td_target(batch: Batch, target_policy: Policy, target_critic: Critic, ceiling: float) -> Tensor:
    """y = R(A) + gamma^n Q_target(s', PSD(Actor_target(s'))), where A has n moves."""
    next_action = F.one_hot(target_policy.tokens(batch.next_obs), target_policy.eos + 1)
    target = batch.reward + batch.discount * target_critic(batch.next_obs, next_action)
    return target.clamp(max=ceiling)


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


def decide(
    running: dict, policy: Policy, pool: list, epsilon: float, device: torch.device
) -> dict[Any, list[int]]:
    """For each running episode: the policy's sequence, or with probability `epsilon` the pool's."""
    exploring = {env: random.choice(pool) for env in running if random.random() < epsilon}
    if len(exploring) == len(running):
        return exploring
    obs = torch.as_tensor(np.array(list(running.values())), device=device)
    return dict(zip(running, policy(obs).tolist())) | exploring


@torch.inference_mode()
def play_episodes(
    envs: list, policy: Policy, pool: list, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """One in each environment. Return their transitions, and the moves of each decision."""
    transitions, lengths, running, episodes = [], [], {}, {}
    for env in envs:
        running[env], info = env.reset()  # its latest observation
        episodes[env] = (
            [info["cell"]],
            list[int](),
            list[int](),
        )  # its cells, moves and plans' lengths
    while running:
        for env, tokens in decide(running, policy, pool, epsilon, device).items():
            sequence = [token for token in tokens if token != policy.eos]
            cells, moves, planned = episodes[env]
            made = 0
            for move in sequence:
                running[env], _, terminated, truncated, info = env.step(move)
                cells.append(info["cell"])
                made += 1
                if terminated or truncated:
                    break
            if truncated and not terminated:  # a time limit cuts the plan
                sequence = sequence[:made]
            moves += sequence
            planned.append(len(sequence))
            lengths.append(made)
            if terminated or truncated:
                del running[env]
                transitions += subsequences(cells, moves, planned, info["goal"], policy.eos, args)
    return transitions, lengths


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

        # The decoder's file has its weights, its sizes, and the pool: the simple sequences that it
        # was trained on, which GPS also explores with.
        decoder = maze_env.load_decoder(args, envs[0].action_space)
        args, pool = replace(args, **decoder.sizes), decoder.pool
        policy = Policy(args, *spaces).to(device)
        decoder.load_into(policy.decoder)
        target_policy = copy.deepcopy(policy)
        critic, target_critic = policy.critic, target_policy.critic
        adam = partial(Adam, weight_decay=args.weight_decay, fused=True)
        actor_optimizer = adam(policy.actor.parameters(), args.actor_learning_rate)
        critic_optimizer = adam(critic.parameters(), args.learning_rate)
        buffer = ReplayBuffer(args.buffer_size, args.sequence_length)

        def update_critic(batch: Batch) -> dict[str, Tensor]:
            target = td_target(batch, target_policy, target_critic, ceiling)
            loss, q = critic_loss(batch, critic, target, policy.eos)
            return {"td_loss": descend(critic_optimizer, loss), "q_values": q.detach().mean()}

        def update_actor(obs: Tensor) -> dict[str, Tensor]:
            return {"actor_loss": descend(actor_optimizer, actor_loss(obs, policy, critic))}

        # A checkpoint holds these parts. `start` restores them if --run-dir has a run, and gives
        # the networks the weights of --weights-from. It is the target network that is scored.
        parts = dict(
            policy=policy,
            target_policy=target_policy,
            actor_optimizer=actor_optimizer,
            critic_optimizer=critic_optimizer,
            buffer=buffer,
        )
        name = "GPS-HER" if args.use_gumbel else "GPS-D-HER"
        step = run.start(args, name, target_policy, parts, decoder)
        losses: dict[str, Tensor] = {}

        while step < run.total_timesteps and not run.stopped:
            epsilon = epsilon_at(step, args)
            transitions, lengths = play_episodes(envs, policy, pool, epsilon, args, device)
            buffer.add(transitions)
            decay = 1 - 0.9 * min(1, step / args.decay_steps)
            actor_optimizer.param_groups[0]["lr"] = decay * args.actor_learning_rate
            critic_optimizer.param_groups[0]["lr"] = decay * args.learning_rate

            for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
                step += 1
                is_learning = step > args.learning_starts
                if is_learning and step % args.train_frequency == 0:
                    batch = hindsight_batch(buffer, maze, args, device)
                    losses |= update_critic(batch)
                    if step % (args.train_frequency * args.policy_frequency) == 0:
                        losses |= update_actor(batch.obs)
                if is_learning and step % args.target_network_frequency == 0:
                    soft_update(target_critic, critic, args.tau)
                if is_learning and step % args.actor_target_network_frequency == 0:
                    soft_update(target_policy.actor, policy.actor, args.tau)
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
