"""GPS+, our additions to GPS: `diff gps.py gps_plus.py` shows them, and docs/gps-plus.md explains
them. Section numbers are those of the paper that gps.py cites.

The critic picks among several of the actor's sequences and the single moves, decisions have a
price, and the episodes that succeeded are replayed more often.

The actor turns an observation into an embedding, the proto-sequence. A frozen decoder (PSD) turns
that into a sequence of moves, and the critic values the whole sequence. B is the batch, L the
longest sequence, and the T tokens are the moves and EOS, the end of a sequence.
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
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import maze_env
from maze_env import Count, Length, Natural, NonNegative, Positive, Share, Size

# --- Settings ---

SCRIPT = globals().get("__file__")  # a notebook has none
FALLBACK_MOVE = 1  # an empty sequence moves down (F.3)
EMPTY_REWARD = -20.0  # and is replayed with this reward
IMAGES = "grid", "unmarked"  # the paper's image of a maze, with and without the start's mark


@dataclass
class Args(maze_env.Args, maze_env.DecoderArgs):  # those add --env-id, --seed, --observation, ...
    """Train GPS+. Begin with --env-id; the other defaults are the preset's."""

    preset: Literal["fast", "paper", "best", "control", "tiles"] = "fast"
    """`best` on mazes; `tiles` on MiniGrid and MinAtar; else `control`. The others add nothing"""
    use_gumbel: bool = False
    """sample sequences by Gumbel-softmax (GPS) instead of taking the argmax (GPS-D)"""
    temperature: Positive = 1.0
    """of the softmax through which the actor's gradient flows"""
    logit_scale: Positive = 1.5  # ours; the paper has 1
    """multiplies the decoder's logits: the larger, the less a sample strays from the argmax"""
    mask_empty: bool = True  # ours; the paper punishes
    """forbid the empty sequence instead of punishing it"""
    actor_layers: tuple[Size, ...] = (128, 128)
    """the actor's hidden layers"""
    critic_layers: tuple[Size, ...] = (128, 128)
    """the critic's hidden layers"""
    position_size: Size = 128
    """of the positional encodings of agent and goal, beside the paper's image"""
    layer_norm: bool = False
    """normalise the hidden layers, which steadies learning whatever the scale of the inputs"""
    learning_rate: Positive = 2e-3
    """the critic's learning rate"""
    actor_learning_rate: Positive = 2e-3
    """the actor's learning rate"""
    decoder_learning_rate: NonNegative = 0.0
    """above 0, the decoder is trained with the actor (GPS-E2E); the paper freezes it"""
    weight_decay: NonNegative = 3e-5
    """Adam's weight decay"""
    gamma: Share = 0.99
    """the discount"""
    discount_moves: bool = True
    """discount every move (Section 3.3) instead of once per sequence (F.7.1)"""
    clamp_targets: bool = True  # ours; the paper does not clamp
    """on a maze, keep TD targets at or below 1, its best return"""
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

    # The additions, which the presets `best`, `control` and `tiles` turn on.
    num_samples: Length = 1
    """with --use-gumbel, sampled sequences per decision, of which the critic picks one"""
    single_moves: bool = False
    """let the critic pick from the single moves too, when acting and in the TD target"""
    pick_noise: NonNegative = 0.0
    """the spread of the noise on the values that it picks by, which breaks loops"""
    length_bonus: NonNegative = 0.0
    """times the logarithm of a sequence's length, added to its value for the actor and the pick"""
    price: NonNegative = 0.0
    """of a decision, subtracted from each replayed reward: the higher, the longer the plans"""
    price_unit: Literal["random-move", "reward"] = "random-move"
    """what a random move loses, whatever the rewards' scale; or plain reward, for a known cost"""
    success_share: Share = 0.0
    """of the batches come only from episodes that succeeded"""


PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        observation="grid",
        run_lengths=(1_000_000, 1_500_000),  # moves on the four easy mazes, and on the others
        logit_scale=1.0,
        mask_empty=False,
        actor_layers=(512, 128, 32),
        critic_layers=(512, 128, 32),
        clamp_targets=False,
        tau=0.005,
        learning_rate=1e-4,
        actor_learning_rate=1e-4,
        weight_decay=1e-4,
        exploration_steps=15_000,
        buffer_size=50_000,
        batch_size=256,
        train_frequency=1,
        target_network_frequency=10,
        actor_target_network_frequency=10,
        discount_moves=False,
    ),
    "best": dict(
        run_lengths=(150_000, 500_000),
        use_gumbel=True,
        gamma=0.96,
        weight_decay=0.0,
        end_e=0.3,
        exploration_steps=100_000,
        buffer_size=300_000,
        val_frequency=10_000,
        num_samples=16,
        single_moves=True,
        pick_noise=0.012,
        length_bonus=0.075,
        success_share=0.25,
    ),
    "control": dict(
        use_gumbel=True,
        total_timesteps=100_000,
        val_frequency=10_000,
        val_size=50,
        test_size=100,
        clamp_targets=False,
        layer_norm=True,
        weight_decay=0.0,
        buffer_size=300_000,
        end_e=0.02,  # per decision: the pool's sequences are long, so up to 1 move in 8 is random
        exploration_steps=20_000,
        train_frequency=8,
        policy_frequency=4,
        target_network_frequency=8,
        num_samples=8,
        single_moves=True,
        price=0.75,
    ),
}
PRESETS["tiles"] = PRESETS["control"] | dict(
    image_axes="flat",
    sequence_length=4,
    gamma=0.95,
    learning_rate=5e-4,
    actor_learning_rate=5e-4,
    buffer_size=100_000,
    batch_size=64,
    end_e=0.1,
    exploration_steps=40_000,
    success_share=0.25,
)


def usual_preset(env_id: str) -> str:
    """The preset of a run that names none."""
    made_for = {"maze": "best", "MiniGrid": "tiles", "MinAtar": "tiles"}
    return made_for.get(maze_env.family(env_id), "control")


Args.use_presets(PRESETS, usual_preset)  # so that `Args(preset=...)` holds that preset's values


def make_env(args: Args) -> gymnasium.Env:
    """The maze or the Gymnasium environment, with each observation turned into one array.

    Wrappers go here: the agent is trained, scored and filmed on what this returns.
    """
    return maze_env.make(args)


# --- The networks (3.1 to 3.3) ---


def make_trunk(space: Space) -> tuple[nn.Module, int]:
    """The CNN of B.1.1 for an image, nothing for a vector; and the number of its features."""
    example = torch.as_tensor(space.sample()).float()[None]
    if example.ndim != 4:
        return nn.Flatten(), example.numel()
    stride = maze_env.conv_stride(space)  # 1, unless the image has many pixels
    cnn = nn.Sequential(
        nn.Conv2d(example.shape[1], 16, 2, stride),
        nn.ReLU(),
        nn.Conv2d(16, 32, 2, stride),
        nn.ReLU(),
        nn.Conv2d(32, 64, 2, stride),
        nn.ReLU(),
        nn.Flatten(),
    )
    return maze_env.scale_pixels(cnn, space), cnn(example).numel()  # a photo is seen as 0 to 1


def make_mlp(*sizes: int, norm: bool = False) -> nn.Sequential:
    """`sizes` are those of the input, the hidden layers and the output."""
    layers: list[nn.Module] = []
    for inputs, outputs in zip(sizes, sizes[1:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(nn.LeakyReLU(0.1, inplace=True))
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


def kaiming_init(layer: nn.Module) -> None:
    """The paper's first weights, for the networks that see its image."""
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
        self.on_grid = args.observation in IMAGES
        if self.on_grid:  # the actor is also told where agent and goal are
            features += 2 * args.position_size
        self.mlp = make_mlp(features, *args.actor_layers, args.latent_size, norm=args.layer_norm)
        if self.on_grid:
            self.positions = nn.Buffer(positional_encoding(space.shape[1:], args.position_size))
            self.apply(kaiming_init)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.trunk(obs.float())
        if self.on_grid:
            objects = obs[:, 0].flatten(1)  # [B, cells]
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


def length_bonus(one_hot: Tensor, args: Args) -> Tensor:
    """bonus * log(moves). One move is never worse than several, so Q alone favours it."""
    return args.length_bonus * (1 - one_hot[..., -1]).sum(-1).clamp(min=1).log()


class Policy(nn.Module):
    """The actor and the frozen decoder (Section 3.2) propose sequences, and the critic picks."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.args, self.eos = args, int(action_space.n)
        self.actor = Actor(args, observation_space)
        shape = args.sequence_length, self.eos + 1  # [L, T]
        self.decoder = make_decoder(args.latent_size, *shape, args.decoder_width)
        self.decoder.requires_grad_(args.decoder_learning_rate > 0).eval()
        self.no_empty = nn.Buffer(torch.zeros(shape))
        self.no_empty[0, self.eos] = -1e9  # added to the logits, it rules out EOS as first token
        self.critic = Critic(args, observation_space, action_space)

    def logits(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B * samples, L, T]. With Gumbel noise, their argmax is a sample from their softmax."""
        logits = self.decoder(self.actor(obs)) * self.args.logit_scale
        if self.args.mask_empty:
            logits = logits + self.no_empty
        else:  # the actor may choose the empty sequence, but noise may not, since it costs 20
            wants_empty = logits[:, :1].argmax(2, keepdim=True) == self.eos
            logits = torch.where(wants_empty, logits, logits + self.no_empty)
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

    def candidates(self, obs: Tensor, samples: int = 1) -> Tensor:
        """[B, N, L]: the actor's sequences, and with --single-moves each move on its own."""
        tokens = self.tokens(obs, samples).unflatten(0, (len(obs), -1))
        if not self.args.single_moves:
            return tokens
        singles = tokens.new_full((len(obs), self.eos, self.args.sequence_length), self.eos)
        singles[:, :, 0] = torch.arange(self.eos, device=obs.device)
        return torch.cat([tokens, singles], dim=1)

    def is_legal(self, obs: Tensor, candidates: Tensor) -> Tensor:
        """[B, N]: whether the environment's action mask, if it has one, allows each first move."""
        moves = maze_env.legal_moves(obs, self.args, self.eos)
        legal = moves.gather(1, candidates[:, :, 0].clamp(max=self.eos - 1))
        return legal | ~legal.any(1, keepdim=True)  # where none is, all stay in the running

    def choose(self, obs: Tensor) -> Tensor:
        """[B, L]: the legal candidate with the highest value."""
        tokens = self.candidates(obs, self.args.num_samples)
        one_hot = F.one_hot(tokens, self.eos + 1)
        values = self.critic(obs, one_hot) + length_bonus(one_hot, self.args)
        if self.args.pick_noise and self.args.use_gumbel and tokens.shape[1] > 1:
            values += self.args.pick_noise * torch.randn_like(values)
        best = values.masked_fill(~self.is_legal(obs, tokens), -torch.inf).argmax(1)
        return tokens.take_along_dim(best[:, None, None], dim=1).squeeze(1)

    def forward(self, obs: Tensor) -> Tensor:
        """[B, L]: the moves to execute when the agent is scored, at least one each."""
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
        if args.observation in IMAGES:
            self.apply(kaiming_init)

    def forward(self, obs: Tensor, one_hot: Tensor) -> Tensor:
        features = self.trunk(obs.float())
        if one_hot.ndim == 4:  # [B, N, L, T]: N candidates for each observation
            features = features[:, None].expand(-1, one_hot.shape[1], -1)
        return self.mlp(torch.cat([features, one_hot.flatten(-2).float()], dim=-1)).squeeze(-1)


# --- The losses (3.3) ---


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # the weight of the next value: 0 at an episode's end, but not at a time limit
    next_obs: Tensor


def random_move_loss(values: Tensor, legal: Tensor, gamma: float) -> Tensor:
    """The best legal move's value less the mean of them, from [B, moves], as the batch's mean.

    It compares moves in one state, so it does not matter that some states are simply worth more.
    But where a few states punish a random move hard, the prices on a safe way could add up to
    more than its goal is worth. So over 1 / (1 - gamma) moves it counts at most four times the
    spread of the states' values.
    """
    best = values.masked_fill(~legal, -torch.inf).amax(1)
    loss = (best - (values * legal).sum(1) / legal.sum(1)).mean()
    return loss.minimum(4 * (1 - gamma) * best.std(correction=0))


@torch.no_grad()
def td_target(batch: Batch, target_policy: Policy, target_critic: Critic, args: Args) -> Tensor:
    """y = R(A) - price + gamma^n max Q_target(s', candidate), where A has n moves."""
    candidates = target_policy.candidates(batch.next_obs)
    values = target_critic(batch.next_obs, F.one_hot(candidates, target_policy.eos + 1))
    legal = target_policy.is_legal(batch.next_obs, candidates)
    next_value = values.masked_fill(~legal, -torch.inf).amax(1)
    price: Tensor | float = args.price
    if args.price and args.price_unit == "random-move":
        singles = slice(-target_policy.eos, None)  # the last candidates
        price *= random_move_loss(values[:, singles], legal[:, singles], args.gamma)
    target = batch.reward - price + batch.discount * next_value
    return target.clamp(max=1) if args.clamp_targets else target


def critic_loss(batch: Batch, critic: Critic, target: Tensor, eos: int) -> tuple[Tensor, Tensor]:
    """(Q(s, A) - y)^2; and the Q-values [B], for the log."""
    q = critic(batch.obs, F.one_hot(batch.action, eos + 1))
    return F.mse_loss(q, target), q


def actor_loss(obs: Tensor, policy: Policy, critic: Critic) -> Tensor:
    """-Q(s, PSD(Actor(s))): the gradient flows back through the critic and the decoder."""
    one_hot = policy.one_hot(obs)
    return -(critic(obs, one_hot) + length_bonus(one_hot, policy.args)).mean()


# --- Replay of subsequences (3.4) ---


class ReplayBuffer(maze_env.SavedColumns):
    """A ring of transitions, one tensor per field of `Batch`, on the training device."""

    def __init__(self, size: int, space: Space, action_shape: tuple, device: torch.device) -> None:
        obs, number = torch.as_tensor(space.sample()), torch.zeros(())
        row = Batch(obs, torch.zeros(action_shape, dtype=torch.long), number, number, obs)
        self.columns = [x.new_zeros(size, *x.shape, device=device) for x in row]
        self.size, self.added, self.device = size, 0, device

    def add(self, transitions: list[tuple]) -> None:
        transitions = transitions[-self.size :]
        rows = (self.added + torch.arange(len(transitions), device=self.device)) % self.size
        for column, values in zip(self.columns, zip(*transitions), strict=True):
            column[rows] = torch.from_numpy(np.array(values)).to(column)
        self.added += len(transitions)

    def sample(self, batch_size: int) -> Batch:
        rows = torch.randint(min(self.added, self.size), (batch_size,), device=self.device)
        return Batch(*(column.index_select(0, rows) for column in self.columns))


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
    sequence: list[int], states: list, rewards: list, terminated: bool, eos: int, args: Args
) -> list[tuple]:
    """The transitions of a planned sequence, whose executed moves led through `states`."""
    if not sequence:
        discount = 0.0 if terminated else args.gamma
        return [(states[0], [eos] * args.sequence_length, EMPTY_REWARD, discount, states[1])]

    # A slice that reaches past the last move made gets that outcome. Were it left out, it would be
    # stored only when it survives, and its value would never see the episode's end.
    transitions, made = [], len(rewards)
    for i, j in spans(len(sequence), args):
        if i >= made:  # this slice was never begun
            continue
        end = min(j, made)
        if args.discount_moves:
            reward = sum(args.gamma**k * r for k, r in enumerate(rewards[i:end]))  # R(A)
            discount = args.gamma ** (end - i)
        else:
            reward, discount = sum(rewards[i:end]), args.gamma
        if terminated and end == made:
            discount = 0.0
        action = sequence[i:j] + [eos] * (args.sequence_length - (j - i))
        transitions.append((states[i], action, reward, discount, states[end]))
    return transitions


# --- Acting ---


@torch.inference_mode()
def play_episode(
    env: gymnasium.Env, policy: Policy, pool: list, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """Return the episode's transitions, and the number of moves of each decision.

    With probability `epsilon`, a sequence comes from the decoder's `pool` instead of the actor.
    """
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
        # An action mask, if the environment has one, ends a plan before an illegal move.
        for move in maze_env.while_legal(env, sequence or [FALLBACK_MOVE]):
            obs, reward, terminated, truncated, _ = env.step(move)
            states.append(obs)
            rewards.append(reward)
            if terminated or truncated:
                break
        if truncated and not terminated:  # a time limit cuts the plan
            sequence = sequence[: len(rewards)]
        transitions += subsequences(sequence, states, rewards, terminated, policy.eos, args)
        lengths.append(len(rewards))
    return transitions, lengths


# --- Training ---


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target = (1 - tau) target + tau online."""
    for target_weights, weights in zip(target.parameters(), online.parameters()):
        target_weights.lerp_(weights, tau)


def train(args: Args) -> maze_env.Result:
    """One whole run. It returns what it writes to test.json."""
    args = maze_env.resolve(args, make_env)  # checked, and with the run's length filled in
    if args.price and args.price_unit == "random-move" and not args.single_moves:
        raise maze_env.UserError("--price needs --single-moves, or --price-unit reward")
    env = maze_env.discrete(make_env(args))  # its actions are numbered from 0
    spaces = env.observation_space, env.action_space
    if args.clamp_targets and maze_env.may_return_more_than_one(env):
        args = maze_env.settled(args, clamp_targets=False)  # a resumed run keeps its own

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    env.reset(seed=args.seed)
    env.action_space.seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic

    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)  # Adam's moments decay to denormals, which a CPU is slow with
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    maze_env.check_buffer(args.buffer_size, args.batch_size, env.observation_space)

    # The decoder's file has its weights, its sizes (latent_size, sequence_length, decoder_width),
    # and the pool: the simple sequences that it was trained on, which GPS also explores with.
    decoder = maze_env.load_decoder(args, env)
    args, pool = replace(args, **decoder.settings), decoder.pool
    policy = Policy(args, *spaces).to(device)
    decoder.load_into(policy.decoder)
    critic = policy.critic
    maze_env.speed_up_cnn(env, policy, critic)  # the same values, sooner, on a maze's image
    target_policy, target_critic = copy.deepcopy((policy, critic))

    graphs = args.cuda_graphs and device.type == "cuda"
    adam: dict[str, Any] = {"weight_decay": args.weight_decay, "fused": True, "capturable": graphs}
    actor_optimizer = torch.optim.Adam(policy.actor.parameters(), args.actor_learning_rate, **adam)
    if args.decoder_learning_rate:
        group = {"params": policy.decoder.parameters(), "lr": args.decoder_learning_rate}
        actor_optimizer.add_param_group(group)
    actor_weights = [each for group in actor_optimizer.param_groups for each in group["params"]]
    critic_optimizer = torch.optim.Adam(critic.parameters(), args.learning_rate, **adam)
    buffer = ReplayBuffer(args.buffer_size, spaces[0], (args.sequence_length,), device)
    size = 1 + int(args.success_share * args.buffer_size)  # successes may be too rare in `buffer`
    successes = ReplayBuffer(size, spaces[0], (args.sequence_length,), device)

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

    if graphs:
        update_critic, update_actor = maze_env.as_cuda_graphs(update_critic, update_actor)

    name = "GPS+" if args.use_gumbel else "GPS-D+"
    name += "-E2E" if args.decoder_learning_rate else ""
    # It is the target network that is validated, kept and tested.
    run = maze_env.Run(args, env, name, target_policy, make_env, SCRIPT, decoder)
    step = run.resume(  # what a checkpoint holds
        policy=policy,
        critic=critic,
        target_policy=target_policy,
        target_critic=target_critic,
        actor_optimizer=actor_optimizer,
        critic_optimizer=critic_optimizer,
        buffer=buffer,
        successes=successes,
    )
    writer = SummaryWriter(run.dir, purge_step=step + 1)
    writer.add_text("args", str(args), step + 1)
    losses: dict[str, Tensor] = {}

    while step < run.total_timesteps:
        epsilon = args.start_e + (args.end_e - args.start_e) * min(1, step / args.exploration_steps)
        transitions, lengths = play_episode(env, policy, pool, epsilon, args, device)
        buffer.add(transitions)
        if args.success_share and maze_env.succeeded(env):
            successes.add(transitions)

        for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
            step += 1
            if step > args.learning_starts:
                if step % args.train_frequency == 0:
                    their_turn = successes.added and random.random() < args.success_share
                    batch = (successes if their_turn else buffer).sample(args.batch_size)
                    losses |= update_critic(batch)
                    if step % (args.train_frequency * args.policy_frequency) == 0:
                        losses |= update_actor(batch.obs)
                if step % args.target_network_frequency == 0:
                    soft_update(target_critic, critic, args.tau)
                if step % args.actor_target_network_frequency == 0:
                    soft_update(target_policy.actor, policy.actor, args.tau)
                    if args.decoder_learning_rate:
                        soft_update(target_policy.decoder, policy.decoder, args.tau)
            if step % 1000 == 0:
                run.log_episodes(step, lengths, writer)  # returns, lengths and speed
                writer.add_scalar("charts/epsilon", epsilon, step)
                for name, loss in losses.items():
                    writer.add_scalar(f"losses/{name}", loss.item(), step)
                if losses:  # near 0, the actor has collapsed to one proto-sequence
                    spread = policy.actor(batch.obs).std(0, correction=0).mean().item()
                    writer.add_scalar("plans/proto_spread", spread, step)
        run.end_episode(step, losses, writer)  # when due: validate, keep the best, save

    result = run.finish(step, writer)
    env.close()
    return result


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags win over the preset, so the preset is read first."""
    preset, argv = Args.for_flags(argv)
    return tyro.cli(Args, args=argv, default=preset)


if __name__ == "__main__":
    args = parse_args()
    with maze_env.short_errors(args):
        train(args)
