"""GPS, from "Generative Proto-Sequence: Sequence-Level Decision Making for Long-Horizon
Reinforcement Learning". Section numbers are that paper's; docs/gps.md walks through this file.

The actor turns an observation into an embedding, a frozen decoder turns that into a sequence of
moves, and the critic values the whole sequence. B is the batch, L the longest sequence, and the T
tokens are the moves and EOS, the end of a sequence.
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
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import maze_env
from maze_env import Count, Length, Natural, NonNegative, Positive, Share, Size, load_decoder

FALLBACK_MOVE, EMPTY_REWARD = 1, -20.0  # an empty sequence moves down, at a high price (F.3)


@dataclass
class Args(maze_env.DecoderArgs):
    """Train GPS. Begin with --env-id and --use-gumbel; the other defaults are the preset's."""

    preset: Literal["fast", "paper", "best", "control"] = "fast"  # type: ignore[assignment]
    """a set of defaults: `fast`, the `paper`'s or our `best` on mazes, `control` anywhere else"""
    use_gumbel: bool = False
    """sample sequences by Gumbel-softmax (GPS) instead of taking the argmax (GPS-D)"""
    temperature: Positive = 1.0
    """of the softmax through which the actor's gradient flows"""
    logit_scale: Positive = 1.5
    """multiplies the decoder's logits: the larger, the less a sample strays from the argmax"""
    mask_empty: bool = True
    """forbid the empty sequence instead of punishing it"""
    actor_layers: tuple[Size, ...] = (128, 128)
    """the actor's hidden layers"""
    critic_layers: tuple[Size, ...] = (128, 128)
    """the critic's hidden layers"""
    position_size: Size = 128
    """of the positional encodings of agent and goal, under `grid`"""
    layer_norm: bool = False
    """normalise the hidden layers, which steadies learning whatever the scale of the inputs"""
    learning_rate: Positive = 2e-3
    """the critic's learning rate"""
    actor_learning_rate: Positive = 2e-3
    """the actor's learning rate"""
    weight_decay: NonNegative = 3e-5
    """Adam's weight decay"""
    gamma: Share = 0.99
    """the discount"""
    discount_moves: bool = True
    """discount every move (Section 3.3) instead of once per sequence (F.7.1)"""
    clamp_targets: bool = True
    """keep TD targets at or below 1, the best return in a maze"""
    store_singles: bool = True
    """replay each move of a sequence on its own"""
    store_prefixes: bool = True
    """replay each prefix of a sequence"""
    store_suffixes: bool = True
    """replay each suffix of a sequence"""
    buffer_size: Count = 100_000
    """transitions in the replay buffer"""
    batch_size: Size = 128
    """transitions per update"""
    learning_starts: Natural = 1000
    """moves before the first update"""
    train_frequency: Count = 16
    """moves per update of the critic"""
    policy_frequency: Count = 2
    """updates of the critic per update of the actor"""
    tau: Share = 0.1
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
    cuda_graphs: bool = False
    """replay the updates as CUDA graphs (needs tensordict; no effect on a CPU)"""

    # Beyond the paper. A run that uses any of these is labelled GPS+.
    num_samples: Length = 1
    """sampled sequences per decision, of which the critic picks one"""
    single_moves: bool = False
    """let the critic pick from the single moves too, when acting and in the TD target"""
    pick_noise: NonNegative = 0.0
    """the spread of the noise on the values that it picks by, which breaks loops"""
    length_bonus: NonNegative = 0.0
    """times the logarithm of a sequence's length, added to its value for the actor and the pick"""
    decision_cost: NonNegative = 0.0
    """subtracted from the reward of each replayed sequence, so that long ones pay"""
    relative_cost: bool = False
    """count that cost in units of the values' spread, which is 0 until a reward is found"""
    success_share: Share = 0.0
    """of the batches come only from episodes that terminated, which in a maze are the successes"""


PRESETS = {
    "fast": Args(),
    "paper": Args(preset="paper", observation="grid", logit_scale=1.0, mask_empty=False,
        actor_layers=(512, 128, 32), critic_layers=(512, 128, 32), clamp_targets=False, tau=0.005,
        learning_rate=1e-4, actor_learning_rate=1e-4, weight_decay=1e-4, exploration_steps=15_000,
        buffer_size=50_000, batch_size=256, train_frequency=1, target_network_frequency=10,
        actor_target_network_frequency=10, discount_moves=False),
    "best": Args(preset="best", use_gumbel=True, gamma=0.96, weight_decay=0.0, end_e=0.3,
        exploration_steps=100_000, buffer_size=300_000, val_frequency=10_000, num_samples=16,
        single_moves=True, pick_noise=0.012, length_bonus=0.075, success_share=0.25),
    "control": Args(preset="control", val_frequency=10_000, val_size=50, test_size=100,
        clamp_targets=False, layer_norm=True, weight_decay=0.0, buffer_size=300_000,
        exploration_steps=20_000, train_frequency=8, policy_frequency=4, target_network_frequency=8,
        num_samples=8, single_moves=True, decision_cost=0.03, relative_cost=True),
}  # fmt: skip


def make_env(args: Args) -> gymnasium.Env:
    """Wrappers go here: the agent is trained, scored and filmed on what this returns."""
    return maze_env.make(args)


def make_trunk(space: Space) -> tuple[nn.Module, int]:
    """The CNN of B.1.1 for an image, nothing for a vector; and the number of its features."""
    example = torch.as_tensor(space.sample()).float()[None]
    if example.ndim != 4:
        return nn.Flatten(), example.numel()
    stride = maze_env.conv_stride(space)  # 1, unless the image has many pixels
    cnn = nn.Sequential(
        nn.Conv2d(example.shape[1], 16, 2, stride), nn.ReLU(),
        nn.Conv2d(16, 32, 2, stride), nn.ReLU(),
        nn.Conv2d(32, 64, 2, stride), nn.ReLU(), nn.Flatten(),
    )  # fmt: skip
    return cnn, cnn(example).numel()


def make_mlp(*sizes: int, norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in zip(sizes, sizes[1:-1]):
        layers += [nn.Linear(inputs, outputs)] + ([nn.LayerNorm(outputs)] if norm else [])
        layers += [nn.LeakyReLU(0.1, inplace=True)]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


def kaiming_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d):
        nn.init.kaiming_normal_(layer.weight, 0.1, mode="fan_out")
    if isinstance(layer, nn.Linear):
        nn.init.kaiming_uniform_(layer.weight, 0.1, mode="fan_in")
    if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
        nn.init.zeros_(layer.bias)


def positional_encoding(shape: tuple[int, int], size: int) -> Tensor:
    """[rows * columns, size]: sinusoids of a cell's row, then of its column (F.1.3)."""
    cells = torch.cartesian_prod(torch.arange(shape[0]), torch.arange(shape[1]))
    angles = cells[:, :, None] * 10_000 ** (-torch.arange(0, size / 2, 2) / (size / 2))
    return torch.stack([angles.sin(), angles.cos()], dim=3).flatten(1)[:, :size]


class Actor(nn.Module):
    """Observations to proto-sequences [B, latent_size] (Section 3.1)."""

    def __init__(self, args: Args, space: Any) -> None:
        super().__init__()
        self.trunk, features = make_trunk(space)
        self.on_grid = args.observation == "grid"
        features += 2 * args.position_size if self.on_grid else 0
        self.mlp = make_mlp(features, *args.actor_layers, args.latent_size, norm=args.layer_norm)
        if self.on_grid:
            self.positions = nn.Buffer(positional_encoding(space.shape[1:], args.position_size))
            self.apply(kaiming_init)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.trunk(obs.float())
        if self.on_grid:
            objects = obs[:, 0].flatten(1)
            agent = (objects == maze_env.GRID_AGENT).float() @ self.positions
            goal = (objects == maze_env.GRID_GOAL).float() @ self.positions
            features = torch.cat([features, agent, goal], dim=1)
        return self.mlp(features)


def normalised(inputs: int, outputs: int) -> nn.Sequential:
    """The paper's InstanceNorm1d, on a flat vector, is a LayerNorm without parameters."""
    norm = nn.LayerNorm(outputs, elementwise_affine=False)
    return nn.Sequential(nn.Linear(inputs, outputs), norm)


def make_decoder(latent_size: int, length: int, tokens: int, width: int = 16) -> nn.Sequential:
    """Proto-sequences [B, latent_size] to logits [B, length, tokens] (E.2.3)."""
    return nn.Sequential(
        *normalised(latent_size, width), nn.LeakyReLU(0.2),
        *normalised(width, 2 * width), nn.LeakyReLU(0.2),
        *normalised(2 * width, length * tokens), nn.Unflatten(1, (length, tokens)),
    )  # fmt: skip


def mask_after_eos(one_hot: Tensor) -> Tensor:
    """Turn every token after the first EOS into EOS, differentiably. [B, L, T], with EOS last."""
    # The running product of "not yet EOS", in logarithms: cumprod's backward pass stalls a GPU.
    alive = (1 - one_hot[:, :, -1:] + 1e-12).log().cumsum(1).exp()
    alive_before = F.pad(alive[:, :-1], (0, 0, 1, 0), value=1.0)
    return torch.cat([one_hot[:, :, :-1] * alive_before, 1 - alive], dim=2)


class Policy(nn.Module):
    """The actor and the frozen decoder (Section 3.2): observations to sequences."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.args, self.eos = args, int(action_space.n)
        self.actor = Actor(args, observation_space)
        shape = args.sequence_length, self.eos + 1  # [L, T]
        self.decoder = make_decoder(args.latent_size, *shape, args.decoder_width)
        self.decoder.requires_grad_(False)
        self.no_empty = nn.Buffer(torch.zeros(shape))
        self.no_empty[0, self.eos] = -1e9  # added to the logits, it rules out EOS as first token
        singles = F.pad(torch.arange(self.eos)[:, None], (0, shape[0] - 1), value=self.eos)
        self.singles = nn.Buffer(singles if args.single_moves else singles[:0], persistent=False)
        picks = args.num_samples > 1 or args.single_moves  # then the critic is part of the policy
        self.critic = Critic(args, observation_space, action_space) if picks else None

    def logits(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B * samples, L, T]. With Gumbel noise, their argmax is a sample from their softmax."""
        logits = self.decoder(self.actor(obs)) * self.args.logit_scale
        # Where the actor may choose the empty sequence, noise may not: its penalty drowns rewards.
        ruled_out = self.args.mask_empty or logits[:, :1].argmax(2, keepdim=True) != self.eos
        logits = logits + self.no_empty * ruled_out
        if self.args.use_gumbel:
            logits = logits[:, None].expand(-1, samples, -1, -1).flatten(0, 1)
            logits = logits - (-torch.rand_like(logits).log()).log()
        return logits

    def tokens(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B * samples, L], with EOS from the first EOS on."""
        tokens = self.logits(obs, samples).argmax(2)
        return tokens.masked_fill((tokens == self.eos).cumsum(1) > 0, self.eos)

    def one_hot(self, obs: Tensor) -> Tensor:
        """[B, L, T]: the same tokens, with the gradient of a softmax (straight-through)."""
        logits = self.logits(obs)
        soft = (logits.mT / self.args.temperature).softmax(1).mT  # 3x faster than over dim 2
        hard = F.one_hot(logits.argmax(2), self.eos + 1)
        return mask_after_eos(hard + (soft - soft.detach()))

    def candidates(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B, N, L]: the actor's sequences, and with --single-moves each move on its own."""
        tokens = self.tokens(obs, samples).unflatten(0, (len(obs), -1))
        return torch.cat([tokens, self.singles.expand(len(obs), -1, -1)], dim=1)

    def choose(self, obs: Tensor) -> Tensor:
        """[B, L]: the actor's sequence, or in GPS+ the candidate that the critic picks."""
        if self.critic is None:
            return self.tokens(obs)
        tokens = self.candidates(obs, self.args.num_samples)
        values = self.critic(obs, F.one_hot(tokens, self.eos + 1))
        values += self.args.length_bonus * (tokens != self.eos).sum(2).clamp(min=1).log()
        if self.args.pick_noise and self.args.use_gumbel:
            values += self.args.pick_noise * torch.randn_like(values)
        return tokens.take_along_dim(values.argmax(1)[:, None, None], dim=1).squeeze(1)

    def forward(self, obs: Tensor) -> Tensor:
        """[B, L]: the moves to execute, at least one each."""
        tokens = self.choose(obs)
        tokens[:, 0].masked_fill_(tokens[:, 0] == self.eos, FALLBACK_MOVE)
        return tokens


class Critic(nn.Module):
    """Q(s, A): observations and one-hot sequences [B, L, T] to values [B] (Section 3.3)."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.trunk, features = make_trunk(observation_space)
        features += args.sequence_length * (int(action_space.n) + 1)
        self.mlp = make_mlp(features, *args.critic_layers, 1, norm=args.layer_norm)
        if args.observation == "grid":
            self.apply(kaiming_init)

    def forward(self, obs: Tensor, one_hot: Tensor) -> Tensor:
        features = self.trunk(obs.float())
        if one_hot.ndim == 4:  # [B, N, L, T]: N candidates for each observation
            features = features[:, None].expand(-1, one_hot.shape[1], -1)
        return self.mlp(torch.cat([features, one_hot.flatten(-2).float()], dim=-1)).squeeze(-1)


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # the weight of the next value: 0 at an episode's end, but not at a time limit
    next_obs: Tensor


@torch.no_grad()
def td_target(batch: Batch, target_policy: Policy, target_critic: Critic, args: Args) -> Tensor:
    """y = R(A) + gamma^n Q_target(s', PSD(Actor_target(s'))), where A has n moves."""
    next_action = F.one_hot(target_policy.candidates(batch.next_obs), target_policy.eos + 1)
    next_value = target_critic(batch.next_obs, next_action).amax(1)  # of one candidate in the paper
    cost = args.decision_cost * (next_value.std(correction=0) if args.relative_cost else 1)
    target = batch.reward - cost + batch.discount * next_value
    return target.clamp(max=1) if args.clamp_targets else target


def actor_loss(obs: Tensor, policy: Policy, critic: Critic) -> Tensor:
    """-Q(s, PSD(Actor(s))): the gradient flows back through the critic and the decoder."""
    one_hot = policy.one_hot(obs)
    moves = (1 - one_hot[:, :, policy.eos]).sum(1).clamp(min=1)
    return -(critic(obs, one_hot) + policy.args.length_bonus * moves.log()).mean()


class ReplayBuffer(maze_env.SavedColumns):
    """A ring of transitions, one tensor per field of `Batch`, on the training device."""

    def __init__(self, size: int, space: Space, action_shape: tuple, device: torch.device) -> None:
        obs, number = torch.as_tensor(space.sample()), torch.zeros(())
        row = Batch(obs, torch.zeros(action_shape, dtype=torch.long), number, number, obs)
        self.columns = [x.new_zeros(size, *x.shape, device=device) for x in row]
        self.size, self.added, self.device = size, 0, device

    def add(self, transitions: list[tuple]) -> None:
        transitions = transitions[-self.size :]
        rows = torch.arange(self.added, self.added + len(transitions), device=self.device)
        for column, values in zip(self.columns, zip(*transitions), strict=True):
            column[rows % self.size] = torch.from_numpy(np.array(values)).to(column)
        self.added += len(transitions)

    def sample(self, batch_size: int) -> Batch:
        rows = torch.randint(min(self.added, self.size), (batch_size,), device=self.device)
        return Batch(*(column.index_select(0, rows) for column in self.columns))


def spans(length: int, args: Args) -> list[tuple[int, int]]:
    """The slices of a sequence that are replayed, each once (Section 3.4)."""
    chosen = {(0, length)}
    chosen |= {(i, i + 1) for i in range(length) if args.store_singles}
    chosen |= {(0, j) for j in range(1, length) if args.store_prefixes}
    chosen |= {(i, length) for i in range(1, length) if args.store_suffixes}
    return sorted(chosen)


def subsequences(
    sequence: list[int], states: list, rewards: list, terminated: bool, eos: int, args: Args
) -> list[tuple]:
    """The transitions of a planned sequence, whose executed moves led through `states`."""
    if not sequence:
        discount = 0.0 if terminated else args.gamma
        return [(states[0], [eos] * args.sequence_length, EMPTY_REWARD, discount, states[1])]
    transitions, made = [], len(rewards)
    inner_gamma = args.gamma if args.discount_moves else 1
    # A slice that reaches past the episode's end gets that outcome. Were it left out, it would be
    # stored only when it survives, and its value would never see the end. A time limit cuts it.
    for i, j in spans(len(sequence) if terminated else made, args):
        if i < made:
            reward = sum(inner_gamma**k * r for k, r in enumerate(rewards[i:j]))  # R(A)
            ended = terminated and j >= made
            discount = 0.0 if ended else args.gamma ** (j - i if args.discount_moves else 1)
            action = sequence[i:j] + [eos] * (args.sequence_length - (j - i))
            transitions.append((states[i], action, reward, discount, states[min(j, made)]))
    return transitions


@torch.inference_mode()
def play_episode(
    env: gymnasium.Env, policy: Policy, pool: list, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """Return the episode's transitions, and the number of moves of each decision."""
    transitions, lengths = [], []
    obs, _ = env.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        if random.random() < epsilon:
            tokens = random.choice(pool)
        else:
            tokens = policy.choose(torch.as_tensor(obs[None], device=device)).tolist()[0]
        sequence = [token for token in tokens if token != policy.eos]

        states, rewards = [obs], []
        for move in sequence or [FALLBACK_MOVE]:
            obs, reward, terminated, truncated, _ = env.step(move)
            states.append(obs)
            rewards.append(reward)
            if terminated or truncated:
                break
        transitions += subsequences(sequence, states, rewards, terminated, policy.eos, args)
        lengths.append(len(rewards))
    return transitions, lengths


@torch.no_grad()
def soft_update(pairs: list[tuple[nn.Parameter, nn.Parameter]], tau: float) -> None:
    for target, online in pairs:
        target.lerp_(online, tau)


def train(args: Args) -> maze_env.Result:
    """One whole run. It returns what it writes to test.json."""
    args = maze_env.resolve(args, PRESETS)
    env = maze_env.discrete(make_env(args))
    spaces = env.observation_space, env.action_space
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    maze_env.prepare(args, env, device)  # seeds everything, and checks the memory

    decoder, pool = load_decoder(args, int(env.action_space.n))
    policy = Policy(args, *spaces).to(device)
    policy.decoder.load_state_dict(decoder)
    critic = policy.critic or Critic(args, *spaces).to(device)
    target_policy, target_critic = copy.deepcopy((policy, critic))
    actor_pairs = list(zip(target_policy.actor.parameters(), policy.actor.parameters()))
    critic_pairs = list(zip(target_critic.parameters(), critic.parameters()))

    graphs = args.cuda_graphs and device.type == "cuda"
    adam: dict[str, Any] = {"weight_decay": args.weight_decay, "fused": True, "capturable": graphs}
    actor_weights = list(policy.actor.parameters())
    actor_optimizer = torch.optim.Adam(actor_weights, args.actor_learning_rate, **adam)
    critic_optimizer = torch.optim.Adam(critic.parameters(), args.learning_rate, **adam)
    sizes = args.buffer_size, 1 + int(args.success_share * args.buffer_size)
    buffer, successes = (ReplayBuffer(n, spaces[0], (args.sequence_length,), device) for n in sizes)

    def update_critic(batch: Batch) -> dict[str, Tensor]:
        """One step on the critic's loss, (Q(s, A) - y)^2."""
        q = critic(batch.obs, F.one_hot(batch.action, policy.eos + 1))
        loss = F.mse_loss(q, td_target(batch, target_policy, target_critic, args))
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

    if graphs:
        update_critic, update_actor = maze_env.as_cuda_graphs(update_critic, update_actor)

    beyond = policy.critic or args.length_bonus or args.decision_cost or args.success_share
    name = ("GPS" if args.use_gumbel else "GPS-D") + ("+" if beyond else "")
    run = maze_env.Run(args, env, name, target_policy, make_env)
    step = run.resume(policy=policy, critic=critic, buffer=buffer, successes=successes,
        target_policy=target_policy, target_critic=target_critic,
        actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer)  # fmt: skip
    writer = SummaryWriter(run.dir, purge_step=step + 1)
    writer.add_text("args", str(args), step + 1)
    losses: dict[str, Tensor] = {}

    while step < run.total_timesteps:
        epsilon = args.start_e + (args.end_e - args.start_e) * min(1, step / args.exploration_steps)
        transitions, lengths = play_episode(env, policy, pool, epsilon, args, device)
        buffer.add(transitions)
        if args.success_share and Batch(*transitions[-1]).discount == 0:
            successes.add(transitions)

        for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
            step += 1
            if step > args.learning_starts:
                if step % args.train_frequency == 0:
                    replay_success = successes.added and random.random() < args.success_share
                    batch = (successes if replay_success else buffer).sample(args.batch_size)
                    losses |= update_critic(batch)
                    if step % (args.train_frequency * args.policy_frequency) == 0:
                        losses |= update_actor(batch.obs)
                if step % args.target_network_frequency == 0:
                    soft_update(critic_pairs, args.tau)
                if step % args.actor_target_network_frequency == 0:
                    soft_update(actor_pairs, args.tau)
            if step % 1000 == 0:
                run.log_episodes(step, lengths, writer)  # returns, lengths and speed
                for name, loss in losses.items():
                    writer.add_scalar(f"losses/{name}", loss.item(), step)
        run.end_episode(step, losses, writer)  # when due: validate, keep the best, save
    return run.finish(step, writer)


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags win over the preset, so the preset is read first."""
    preset, argv = maze_env.read_preset(PRESETS, argv)
    return tyro.cli(Args, args=argv, default=preset)


if __name__ == "__main__":
    args = parse_args()
    with maze_env.short_errors(args):
        train(args)
