"""GPS, from "Generative Proto-Sequence: Sequence-Level Decision Making for Long-Horizon
Reinforcement Learning". Section numbers are that paper's; docs/gps.md walks through this file.

The actor turns an observation into an embedding, the proto-sequence. A frozen decoder (PSD) turns
that into a sequence of moves, and the critic values the whole sequence. B is the batch, L the
longest sequence, and the T tokens are the moves and EOS, the end of a sequence.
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
from gymnasium.spaces import Space
from torch import Tensor, nn
from torch.optim import Adam

import maze_env
from maze_env import Count, Length, Natural, NonNegative, Positive, Share, Size

# --- Settings ---

SCRIPT = globals().get("__file__")  # a notebook has none
FALLBACK_MOVE = 1  # an empty sequence moves down (F.3)
EMPTY_REWARD = -20.0  # and is replayed with this reward
IMAGES = "grid", "unmarked"  # the paper's image of a maze, with and without the start's mark
AGENT, GOAL = 10, 8  # their codes in that image


@dataclass
class Args(maze_env.Args):  # which adds the flags of the environment, the scoring and the files
    """Train GPS. The defaults are the preset `fast`; PRESETS has what the others change."""

    env_id: str = "16x16_corridors"
    """a built-in maze, the path of a map file, or a Gymnasium id such as CartPole-v1"""
    preset: Literal["fast", "paper", "image", "control"] = "fast"
    """on mazes `fast`, the `paper`'s recipe, or `image` to replicate it; elsewhere `control`"""
    seed: Natural = 1
    """seed of the training; the tasks never depend on it"""
    total_timesteps: Count | None = None
    """moves to train for; if None, the maze and the preset decide"""
    num_envs: Length | None = None
    """episodes that are played side by side; if None, 16 on a maze and 1 elsewhere"""
    cuda: bool = True
    """train on CUDA if there is a device"""

    use_gumbel: bool = False
    """sample sequences by Gumbel-softmax (GPS) instead of taking the argmax (GPS-D)"""
    temperature: Positive = 1.0
    """of the softmax through which the actor's gradient flows"""
    logit_scale: Positive = 1.5  # ours; the paper has 1
    """multiplies the decoder's logits: the larger, the less a sample strays from the argmax"""
    mask_empty: bool = True  # ours; the paper punishes
    """forbid the empty sequence instead of punishing it"""
    sequence_length: Length = 10
    """the most moves in a sequence, where no decoder is given"""
    decoder_path: str | None = None
    """a file from gps_pretrain_decoder.py; if None, the usual one for these actions"""
    latent_size: tyro.conf.Suppress[int] = 16  # no flag: the decoder's file states it
    decoder_width: tyro.conf.Suppress[int] = 16  # and this
    actor_layers: tuple[Size, ...] = (128, 128)
    """the actor's hidden layers"""
    critic_layers: tuple[Size, ...] = (128, 128)
    """the critic's hidden layers"""
    actor_cnn: bool = True  # False departs from the paper's text; see docs/results.md
    """on the paper's image, give the actor its CNN, and not the positional encodings alone"""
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
    """the critic's weight decay"""
    actor_weight_decay: NonNegative | None = None
    """the actor's weight decay; if None, the critic's"""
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
    train_frequency: Count = 32
    """moves per update of the critic"""
    policy_frequency: Count = 2
    """updates of the critic per update of the actor"""
    tau: Share = 0.1
    """how far a target network moves at each of its updates"""
    target_network_frequency: Count = 32
    """moves per update of the critic's target"""
    actor_target_network_frequency: Count = 32
    """moves per update of the actor's target"""
    start_e: Share = 1.0
    """epsilon at the start"""
    end_e: Share = 0.1
    """epsilon at the end"""
    exploration_steps: Count = 8000
    """moves from start-e to end-e"""
    cuda_graphs: bool = False
    """replay the updates as CUDA graphs (needs tensordict; no effect on a CPU)"""


PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        observation="grid",
        run_lengths=(1_000_000, 1_500_000, 1_500_000),  # on easy mazes, others, and the hardest
        num_envs=1,
        val_frequency=5000,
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
    "control": dict(
        total_timesteps=100_000,
        val_size=50,
        test_size=100,
        clamp_targets=False,
        layer_norm=True,
        weight_decay=0.0,
        buffer_size=300_000,
        exploration_steps=20_000,
        train_frequency=8,
        policy_frequency=4,
        target_network_frequency=8,
        actor_target_network_frequency=16,
    ),
}
PRESETS["image"] = PRESETS["paper"] | dict(
    train_frequency=4,
    tau=0.01,
    actor_learning_rate=1e-3,
    actor_cnn=False,
    actor_weight_decay=0.0,
)


def usual_preset(env_id: str) -> str:
    """The preset of a run that names none."""
    return "fast" if maze_env.family(env_id) == "maze" else "control"


Args.use_presets(PRESETS, usual_preset)  # so that `Args(preset=...)` holds that preset's values


def make_env(args: Args) -> gymnasium.Env:
    """The maze or the Gymnasium environment, with each observation turned into one array.

    Wrappers go here: the agent is trained, scored and filmed on what this returns.
    """
    return maze_env.make(args)


# --- The networks (3.1 to 3.3) ---


class PhotoCNN(nn.Sequential):
    """Its layers see a photo's bytes as 0 to 1."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.scale = nn.Buffer(torch.tensor(1 / 255))

    def forward(self, obs: Tensor) -> Tensor:
        return super().forward(obs * self.scale)


def make_trunk(space: Any) -> tuple[nn.Module, int]:
    """The CNN of B.1.1 for an image, nothing for a vector; and the number of its features."""
    example = torch.as_tensor(space.sample()).float()[None]
    if example.ndim != 4:
        return nn.Flatten(), example.numel()
    is_grid = space.dtype == np.uint8 and space.high.max() < 255  # there every cell counts
    stride = 1 if is_grid or min(space.shape[1:]) < 32 else 2
    layers = [
        nn.Conv2d(example.shape[1], 16, 2, stride),
        nn.ReLU(),
        nn.Conv2d(16, 32, 2, stride),
        nn.ReLU(),
        nn.Conv2d(32, 64, 2, stride),
        nn.ReLU(),
        nn.Flatten(),
    ]
    cnn = PhotoCNN(*layers) if maze_env.is_photo(space) else nn.Sequential(*layers)
    return cnn, cnn(example).numel()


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
        self.on_grid = args.observation in IMAGES
        self.has_trunk = args.actor_cnn or not self.on_grid
        self.trunk, features = make_trunk(space) if self.has_trunk else (nn.Identity(), 0)
        if self.on_grid:  # the actor is also told where agent and goal are
            features += 2 * args.position_size
        self.mlp = make_mlp(features, *args.actor_layers, args.latent_size, norm=args.layer_norm)
        if self.on_grid:
            self.positions = nn.Buffer(positional_encoding(space.shape[1:], args.position_size))
            self.apply(kaiming_init)

    def forward(self, obs: Tensor) -> Tensor:
        places = []
        if self.on_grid:
            objects = obs[:, -3].flatten(1)  # [B, cells]
            places = [(objects == code).float() @ self.positions for code in (AGENT, GOAL)]
        if not self.has_trunk:
            return self.mlp(torch.cat(places, dim=1))
        # This is self.mlp(torch.cat([self.trunk(obs.float()), *places], dim=1)), but quicker.
        return maze_env.quick_cnn(self.trunk, self.mlp, obs, *places)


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
    """The actor and the frozen decoder (Section 3.2): observations to sequences."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.args, self.action_space, self.eos = args, action_space, int(action_space.n)
        self.actor = Actor(args, observation_space)
        shape = args.sequence_length, self.eos + 1  # [L, T]
        self.decoder = make_decoder(args.latent_size, *shape, args.decoder_width)
        self.decoder.requires_grad_(args.decoder_learning_rate > 0).eval()
        self.no_empty = nn.Buffer(torch.zeros(shape))
        self.no_empty[0, self.eos] = -1e9  # added to the logits, it rules out EOS as first token

    def logits(self, obs: Tensor) -> Tensor:
        """[B, L, T]. Their softmax is the chance of each token at each position."""
        logits = self.decoder(self.actor(obs)) * self.args.logit_scale
        legal = maze_env.legal_moves(obs, self.action_space)  # None, without an action mask
        if legal is not None:  # only the first move can be known to be legal
            logits[:, 0, : self.eos] -= 1e9 * ~legal
        if self.args.mask_empty or legal is not None:
            return logits + self.no_empty
        # The actor may choose the empty sequence, but noise may not, since it costs 20.
        wants_empty = logits[:, :1].argmax(2, keepdim=True) == self.eos
        return torch.where(wants_empty, logits, logits + self.no_empty)

    def with_noise(self, logits: Tensor) -> Tensor:
        """With Gumbel noise, their argmax is a sample from their softmax. GPS-D has none."""
        if not self.args.use_gumbel:
            return logits
        gumbel_noise = -(-torch.rand_like(logits).log()).log()
        return logits + gumbel_noise

    def tokens(self, obs: Tensor) -> Tensor:
        """[B, L]: the sequence A = PSD(Actor(s)), with EOS from the first EOS on."""
        tokens = self.with_noise(self.logits(obs)).argmax(2)
        ended = (tokens == self.eos).cumsum(1) > 0
        return tokens.masked_fill(ended, self.eos)

    def one_hot(self, obs: Tensor) -> Tensor:
        """[B, L, T]: the same tokens, with the gradient of a softmax (straight-through)."""
        noisy = self.with_noise(self.logits(obs))
        soft = (noisy.mT / self.args.temperature).softmax(1).mT  # 3x faster than over dim 2
        hard = F.one_hot(noisy.argmax(2), self.eos + 1)
        return mask_after_eos(hard + (soft - soft.detach()))

    def forward(self, obs: Tensor) -> Tensor:
        """[B, L]: the moves to execute when the agent is scored, at least one each."""
        tokens = self.tokens(obs)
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
        sequence = one_hot.flatten(1).float()
        # This is self.mlp(torch.cat([self.trunk(obs.float()), sequence], dim=1)), but quicker.
        return maze_env.quick_cnn(self.trunk, self.mlp, obs, sequence).squeeze(1)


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


# --- Replay of subsequences (3.4) ---


class ReplayBuffer:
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
            column.index_copy_(0, rows, torch.from_numpy(np.array(values)).to(column))
        self.added += len(transitions)

    def sample(self, batch_size: int, reward_unit: float = 1) -> Batch:
        """The rewards are counted in `reward_unit`, which is 1 unless they are tiny or huge."""
        rows = torch.randint(min(self.added, self.size), (batch_size,), device=self.device)
        batch = Batch(*(column.index_select(0, rows) for column in self.columns))
        return batch._replace(reward=batch.reward / reward_unit)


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


def random_sequence(env: Any, pool: list[list[int]]) -> list[int]:
    """One from the pool whose first move is legal."""
    while True:
        tokens = random.choice(pool)
        if env.is_legal(tokens[0]):
            return tokens


def decide(
    running: dict, policy: Policy, pool: list, epsilon: float, device: torch.device
) -> dict[Any, list[int]]:
    """For each running episode: the policy's sequence, or with probability `epsilon` the pool's."""
    exploring = {env: random_sequence(env, pool) for env in running if random.random() < epsilon}
    if len(exploring) == len(running):
        return exploring
    obs = torch.as_tensor(np.array(list(running.values())), device=device)
    return dict(zip(running, policy.tokens(obs).tolist())) | exploring


def follow(env: Any, obs: np.ndarray, moves: list[int]) -> tuple[list, list[float], bool, bool]:
    """Make these moves, until the episode ends or the action mask forbids the next.

    Return the states from `obs` on, the rewards, and whether it has terminated or been truncated.
    """
    states, rewards = [obs], []
    for made, move in enumerate(moves):
        if made and not env.is_legal(move):
            break
        obs, reward, terminated, truncated, _ = env.step(move)
        states.append(obs)
        rewards.append(reward)
        if terminated or truncated:
            break
    return states, rewards, terminated, truncated


@torch.inference_mode()
def play_episodes(
    envs: list, policy: Policy, pool: list, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """One in each environment. Return their transitions, and the moves of each decision."""
    transitions, lengths = [], []
    running = {env: env.reset()[0] for env in envs}  # each with its latest observation
    while running:
        for env, tokens in decide(running, policy, pool, epsilon, device).items():
            sequence = [token for token in tokens if token != policy.eos]
            moves = sequence or [FALLBACK_MOVE]
            states, rewards, terminated, truncated = follow(env, running.pop(env), moves)
            if truncated and not terminated:  # a time limit cuts the plan
                sequence = sequence[: len(rewards)]
            transitions += subsequences(sequence, states, rewards, terminated, policy.eos, args)
            lengths.append(len(rewards))
            if not (terminated or truncated):
                running[env] = states[-1]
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


def make_optimizers(policy: Policy, critic: Critic, args: Args, graphs: bool) -> tuple[Adam, Adam]:
    """The actor's, which may train the decoder too, and the critic's."""
    adam = partial(Adam, fused=True, capturable=graphs)
    groups = [{"params": policy.actor.parameters(), "lr": args.actor_learning_rate}]
    if args.decoder_learning_rate:
        groups.append({"params": policy.decoder.parameters(), "lr": args.decoder_learning_rate})
    actor_decay = args.weight_decay if args.actor_weight_decay is None else args.actor_weight_decay
    return (
        adam(groups, weight_decay=actor_decay),
        adam(critic.parameters(), args.learning_rate, weight_decay=args.weight_decay),
    )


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
    # A Run checks the flags and makes the environments. Later it scores and saves the agent.
    with maze_env.Run(args, make_env, SCRIPT, on_validation) as run:
        args, envs = run.args, run.envs  # the run's length is now filled in
        spaces = envs[0].observation_space, envs[0].action_space
        device = set_up(args, envs)
        run.check_buffer(args.buffer_size, args.batch_size, device)
        ceiling = run.highest_return if args.clamp_targets else math.inf  # 1 on a maze

        # The decoder's file has its weights, its sizes, and the pool: the simple sequences that it
        # was trained on, which GPS also explores with.
        decoder = maze_env.load_decoder(args, envs[0].action_space)
        args, pool = replace(args, **decoder.sizes), decoder.pool
        policy = Policy(args, *spaces).to(device)
        decoder.load_into(policy.decoder)
        critic = Critic(args, *spaces).to(device)
        target_policy, target_critic = copy.deepcopy((policy, critic))
        graphs = args.cuda_graphs and device.type == "cuda"
        actor_optimizer, critic_optimizer = make_optimizers(policy, critic, args, graphs)
        buffer = ReplayBuffer(args.buffer_size, spaces[0], (args.sequence_length,), device)

        def update_critic(batch: Batch) -> dict[str, Tensor]:
            target = td_target(batch, target_policy, target_critic, ceiling)
            loss, q = critic_loss(batch, critic, target, policy.eos)
            return {"td_loss": descend(critic_optimizer, loss), "q_values": q.detach().mean()}

        def update_actor(obs: Tensor) -> dict[str, Tensor]:
            return {"actor_loss": descend(actor_optimizer, actor_loss(obs, policy, critic))}

        if graphs:
            from tensordict.nn import CudaGraphModule

            update_critic, update_actor = map(CudaGraphModule, (update_critic, update_actor))

        # A checkpoint holds these parts. `start` restores them if --run-dir has a run, and gives
        # the networks the weights of --weights-from. It is the target network that is scored.
        parts = dict(
            policy=policy,
            critic=critic,
            target_policy=target_policy,
            target_critic=target_critic,
            actor_optimizer=actor_optimizer,
            critic_optimizer=critic_optimizer,
            buffer=buffer,
        )
        name = "GPS" if args.use_gumbel else "GPS-D"
        name += "-E2E" if args.decoder_learning_rate else ""
        step = run.start(args, name, target_policy, parts, decoder)
        losses: dict[str, Tensor] = {}

        while step < run.total_timesteps and not run.stopped:
            epsilon = epsilon_at(step, args)
            transitions, lengths = play_episodes(envs, policy, pool, epsilon, args, device)
            buffer.add(transitions)

            for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
                step += 1
                is_learning = step > args.learning_starts
                if is_learning and step % args.train_frequency == 0:
                    batch = buffer.sample(args.batch_size, run.reward_unit)
                    losses |= update_critic(batch)
                    if step % (args.train_frequency * args.policy_frequency) == 0:
                        losses |= update_actor(batch.obs)
                if is_learning and step % args.target_network_frequency == 0:
                    soft_update(target_critic, critic, args.tau)
                if is_learning and step % args.actor_target_network_frequency == 0:
                    soft_update(target_policy.actor, policy.actor, args.tau)
                    if args.decoder_learning_rate:
                        soft_update(target_policy.decoder, policy.decoder, args.tau)
                if step % 1000 == 0:
                    run.log(step, epsilon, lengths, losses)  # to TensorBoard, by `run.writer`
                    if losses:  # near 0, the actor has collapsed to one proto-sequence
                        spread = policy.actor(batch.obs).std(0, correction=0).mean().item()
                        run.writer.add_scalar("plans/proto_spread", spread, step)
            run.score_and_save(step, losses)  # when due: validate, keep the best, save

        return run.finish(step)  # test the kept policy


def parse_args(argv: list[str] | None = None) -> Args:
    """Flags win over the preset, so the preset is read first."""
    preset, argv = Args.for_flags(argv)
    return tyro.cli(Args, args=argv, default=preset)


if __name__ == "__main__":
    args = parse_args()
    with maze_env.short_errors(args):
        train(args)
