"""GPS for continuous actions. This extension is ours: the paper that gps.py cites leaves it open.

The actor turns an observation into an embedding, a frozen decoder turns that into real actions and
a length, and the critic values the whole sequence. B is the batch, L the longest sequence and D the
size of an action. A sequence is [L, D + 1]: its actions, within ±1 and zero after its end, and a
last column that is 1 after its end. docs/continuous.md explains it.
"""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass
class Args(maze_env.EnvArgs):
    """Train GPS where the actions are a bounded Box. The defaults are the preset `control`."""

    env_id: str = "Pendulum-v1"
    """a Gymnasium id"""
    preset: Literal["control", "mujoco"] = "control"
    """`mujoco` on MuJoCo's tasks, which is slower and learns harder ones; else `control`"""
    seed: Natural = 1
    """seed of the training"""
    total_timesteps: Count | None = 100_000
    """moves to train for"""
    num_envs: Length | None = None
    """episodes that are played side by side; if None, 1"""
    cuda: bool = True
    """train on CUDA if there is a device"""
    val_size: Count = 20
    """validation episodes"""
    test_size: Natural = 100
    """test episodes, or 0 for no test"""
    normalize_moves: Natural = 0
    """scale observations by their mean and spread in this many first moves; 0 leaves them"""

    sequence_length: Length = 10
    """the most moves in a sequence"""
    decoder_steps: Count = 1500
    """gradient steps of the decoder's training, with which a run begins"""
    price: NonNegative = 0.2
    """of a decision, in what a random move loses: the higher, the longer the sequences"""
    effort_penalty: NonNegative = 0.2
    """what the actor pays for the mean square of its actions, in the same unit"""
    single_moves: bool = True
    """let the TD target cut a sequence to its first move, where that is worth more"""
    one_move: bool = False
    """to compare with: decide at every move, and use sequences only to explore"""
    actor_layers: tuple[Size, ...] = (128, 128)
    """the actor's hidden layers"""
    critic_layers: tuple[Size, ...] = (128, 128)
    """the critic's hidden layers"""
    twin_critics: bool = False
    """train two critics, and take the lower of their values as the target"""
    target_noise: NonNegative = 0.0
    """the standard deviation of the noise on the target's actions"""
    learning_rate: Positive = 1e-3
    """the critic's learning rate"""
    actor_learning_rate: Positive = 3e-4
    """the actor's learning rate"""
    gamma: Share = 0.99
    """the discount"""
    buffer_size: Count = 1_000_000
    """transitions in the replay buffer"""
    batch_size: Size = 128
    """transitions per update"""
    learning_starts: Natural = 1000
    """moves before the first update"""
    train_frequency: Count = 8
    """moves per update of the critic"""
    policy_frequency: Count = 2
    """updates of the critic per update of the actor"""
    tau: Share = 0.05
    """how far a target network moves at each of its updates"""
    target_network_frequency: Count = 8
    """moves per update of the critic's target"""
    actor_target_network_frequency: Count = 8
    """moves per update of the actor's target"""
    start_e: Share = 1.0
    """epsilon at the start"""
    end_e: Share = 0.1
    """epsilon at the end"""
    exploration_steps: Count = 20_000
    """moves from start-e to end-e"""
    exploration_noise: NonNegative = 0.2
    """the standard deviation of the noise on the actor's actions, in training"""


PRESETS: dict[str, dict[str, Any]] = {
    "control": {},
    "mujoco": dict(
        total_timesteps=300_000,
        normalize_moves=5000,
        single_moves=False,
        sequence_length=4,
        effort_penalty=0.6,
        twin_critics=True,
        target_noise=0.2,
        actor_learning_rate=1e-3,
        train_frequency=2,
        tau=0.01,
        target_network_frequency=2,
        actor_target_network_frequency=2,
        end_e=0.0,
        exploration_steps=10_000,
        exploration_noise=0.1,
    ),
}


def usual_preset(env_id: str) -> str:
    """The preset of a run that names none."""
    return "mujoco" if maze_env.family(env_id) == "MuJoCo" else "control"


Args.use_presets(PRESETS, usual_preset)  # so that `Args(preset=...)` holds that preset's values


class Normalize(gymnasium.wrappers.NormalizeObservation):
    """Its running means stop after some moves, so that what the buffer holds keeps its meaning."""

    def __init__(self, env: gymnasium.Env, moves: int) -> None:
        super().__init__(env, epsilon=1e-4)  # a number that was constant so far may yet change
        self.moves = moves

    def observation(self, obs: Any) -> Any:
        if self.obs_rms.count >= self.moves:
            self.update_running_mean = False
        return super().observation(obs)


def make_env(args: Args) -> gymnasium.Env:
    """The Gymnasium environment, with each observation turned into one array.

    Wrappers go here: the agent is trained, scored and filmed on what this returns.
    """
    env = maze_env.make(args)
    return Normalize(env, args.normalize_moves) if args.normalize_moves else env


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


class Actor(nn.Module):
    """Observations to proto-sequences [B, latent_size] (Section 3.1)."""

    def __init__(self, args: Args, space: Any, latent_size: int) -> None:
        super().__init__()
        self.trunk, features = make_trunk(space)
        self.mlp = make_mlp(features, *args.actor_layers, latent_size, norm=True)

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(self.trunk(obs.float()))


def make_decoder(latent_size: int, length: int, columns: int) -> nn.Sequential:
    """Proto-sequences [B, latent_size] to logits [B, length, columns], of actions and end."""
    mlp = make_mlp(latent_size, 4 * latent_size, 4 * latent_size, length * columns, norm=True)
    return nn.Sequential(mlp, nn.Unflatten(1, (length, columns)))


def mask_after_end(actions: Tensor, end: Tensor) -> Tensor:
    """Actions [B, L, D] and marks [B, L, 1] to sequences that end at their first mark."""
    # The running product of "not yet ended", in logarithms: cumprod's backward pass stalls a GPU.
    alive = (1 - end + 1e-12).log().cumsum(1).exp()
    return torch.cat([actions * alive, 1 - alive], dim=2)


def make_pool(size: int, length: int, action_size: int) -> Tensor:
    """[size, L, D + 1]: sequences of a random length, made of one or two constant pieces."""
    first, second = (torch.rand(2, size, 1, action_size) * 2.4 - 1.2).clamp(-1, 1)  # some at ±1
    switch, end = torch.randint(1, length + 1, (2, size, 1, 1))
    position = torch.arange(length)[:, None]
    return mask_after_end(torch.where(position < switch, first, second), (position >= end).float())


def train_decoder(policy: "Policy", pool: Tensor, steps: int) -> None:
    """Train the decoder in a VAE on the pool, as Appendix E does for moves, and freeze it."""
    size = policy.latent_size
    encoder = make_mlp(pool[0].numel(), 4 * size, 4 * size, 2 * size, norm=True).to(pool.device)
    weights = [*encoder.parameters(), *policy.decoder.requires_grad_(True).parameters()]
    optimizer = Adam(weights, 3e-3, fused=True)
    for _ in range(steps):
        batch = pool[torch.randint(len(pool), (128,), device=pool.device)]
        actions, ended = batch[:, :, :-1], batch[:, :, -1:]
        mean, log_variance = encoder(batch.flatten(1)).chunk(2, dim=1)
        logits = policy.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        action_loss = ((logits[:, :, :-1].tanh() - actions) ** 2 * (1 - ended)).sum(2).mean()
        end_loss = F.binary_cross_entropy_with_logits(logits[:, :, -1:], ended * 0.9 + 0.05)
        kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        optimizer.zero_grad()
        (action_loss + end_loss + 1e-3 * kl).backward()
        optimizer.step()
    policy.decoder.requires_grad_(False).zero_grad()


class Policy(nn.Module):
    """The actor and the frozen decoder (Section 3.2): observations to sequences."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        [action_size] = action_space.shape
        self.latent_size = max(16, 3 * action_size)  # room for two actions, a switch and an end
        self.actor = Actor(args, observation_space, self.latent_size)
        self.decoder = make_decoder(self.latent_size, args.sequence_length, action_size + 1)
        self.decoder.requires_grad_(False)
        self.limits = nn.Buffer(torch.zeros(args.sequence_length, 1))  # added to the end's logits
        self.limits[0] = -1e9  # rules out the empty sequence
        if args.one_move:
            self.limits[1:] = 1e9

    def sequences(self, obs: Tensor) -> Tensor:
        """[B, L, D + 1]. The end is sampled, with the gradient of its chance (straight-through)."""
        logits = self.decoder(self.actor(obs))
        soft = (logits[:, :, -1:] + self.limits).sigmoid()
        hard = (torch.rand_like(soft) < soft).float()
        return mask_after_end(logits[:, :, :-1].tanh(), hard + (soft - soft.detach()))

    def forward(self, obs: Tensor) -> Tensor:
        """[B, L, D]: the actions to execute, at least one each, padded with NaN."""
        sequences = self.sequences(obs)
        return sequences[:, :, :-1].masked_fill(sequences[:, :, -1:] > 0.5, torch.nan)


class Critic(nn.Module):
    """Q(s, A): observations and sequences [B, L, D + 1] to values [B] (Section 3.3)."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.trunk, features = make_trunk(observation_space)
        features += args.sequence_length * (action_space.shape[0] + 1)
        self.mlp = make_mlp(features, *args.critic_layers, 1, norm=True)

    def forward(self, obs: Tensor, sequences: Tensor) -> Tensor:
        features = self.trunk(obs.float())
        return self.mlp(torch.cat([features, sequences.flatten(-2)], dim=-1)).squeeze(-1)


class TwinCritic(nn.Module):
    """Two critics, which err in different ways, as in TD3: their values are [2, B]."""

    def __init__(self, args: Args, *spaces: Space) -> None:
        super().__init__()
        self.first, self.second = Critic(args, *spaces), Critic(args, *spaces)

    def forward(self, obs: Tensor, sequences: Tensor) -> Tensor:
        return torch.stack([self.first(obs, sequences), self.second(obs, sequences)])


# --- The losses (3.3) ---


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # the weight of the next value: 0 at an episode's end, but not at a time limit
    next_obs: Tensor


def first_move(sequences: Tensor) -> Tensor:
    """[B, L, D + 1]: each sequence, cut to its first move."""
    cut = torch.zeros_like(sequences)
    cut[:, 0], cut[:, 1:, -1] = sequences[:, 0], 1
    return cut


@torch.no_grad()
def td_target(batch: Batch, target_policy: Policy, target_critic: nn.Module, args: Args) -> Tensor:
    """y = R(A) + gamma^n Q_target(s', PSD(Actor_target(s'))), where A has n moves."""

    def value(sequences: Tensor) -> Tensor:  # of twin critics, the lower
        return torch.atleast_2d(target_critic(batch.next_obs, sequences)).amin(0)

    sequences = target_policy.sequences(batch.next_obs)
    if args.target_noise:  # as in TD3, so that a narrow peak of the critic is not the target
        actions, ended = sequences[:, :, :-1], sequences[:, :, -1:]
        actions = actions + (args.target_noise * torch.randn_like(actions[:, :1])).clamp(-0.5, 0.5)
        sequences = torch.cat([actions.clamp(-1, 1) * (1 - ended), ended], dim=2)
    next_value = value(sequences)
    if args.single_moves:
        next_value = next_value.maximum(value(first_move(sequences)))
    return batch.reward + batch.discount * next_value


def critic_loss(batch: Batch, critic: nn.Module, target: Tensor) -> tuple[Tensor, Tensor]:
    """(Q(s, A) - y)^2; and the Q-values, for the log."""
    q = critic(batch.obs, batch.action)
    return F.mse_loss(q, target.expand_as(q)), q


@torch.no_grad()
def random_move_loss(obs: Tensor, sequences: Tensor, critic: nn.Module) -> Tensor:
    """How much more the actor's first move is worth than a random one, as the batch's mean.

    It compares moves in one state, so it does not matter that some states are simply worth more.
    """
    own, blind = first_move(sequences), first_move(sequences)
    blind[:, 0, :-1].uniform_(-1, 1)
    return (critic(obs, own) - critic(obs, blind)).clamp(min=0).mean()


def actor_loss(obs: Tensor, policy: Policy, critic: nn.Module, args: Args) -> Tensor:
    """-Q(s, PSD(Actor(s))): the gradient flows back through the critic and the decoder.

    One move is never worse than several, so without the price the sequences shrink to one. Without
    the penalty, an action that hardly matters drifts to a bound, where tanh has no gradient.
    """
    sequences = policy.sequences(obs)
    q, moves = critic(obs, sequences), (1 - sequences[:, :, -1]).sum(1)
    effort = sequences[:, :, :-1].square().mean(2).sum(1) / moves
    extra = args.price * moves.log() - args.effort_penalty * effort
    return -(q + random_move_loss(obs, sequences, critic) * extra).mean()


# --- Replay of subsequences (3.4) ---


class ReplayBuffer:
    """A ring of transitions, one tensor per field of `Batch`, on the training device."""

    def __init__(self, size: int, space: Space, action_shape: tuple, device: torch.device) -> None:
        obs, number = torch.as_tensor(space.sample()), torch.zeros(())
        row = Batch(obs, torch.zeros(action_shape), number, number, obs)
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
    chosen = {(i, i + 1) for i in range(length)}
    if not args.one_move:
        chosen |= {(0, j) for j in range(1, length + 1)}
        chosen |= {(i, length) for i in range(1, length)}
    return sorted(chosen)


def subsequences(
    sequence: np.ndarray, states: list, rewards: list, terminated: bool, args: Args
) -> list[tuple]:
    """The transitions of a planned sequence, whose executed moves led through `states`."""
    # A slice that reaches past the episode's end gets that outcome. Were it left out, it would be
    # stored only when it survives, and its value would never see the end. A time limit cuts it.
    transitions, made = [], len(rewards)
    for i, j in spans(len(sequence) if terminated else made, args):
        if i >= made:  # the episode ended before this slice began
            continue
        reward = sum(args.gamma**k * r for k, r in enumerate(rewards[i:j]))  # R(A)
        discount = args.gamma ** (j - i)
        if terminated and j >= made:
            discount = 0.0
        action = np.zeros((args.sequence_length, sequence.shape[1] + 1), np.float32)
        action[: j - i, :-1], action[j - i :, -1] = sequence[i:j], 1
        transitions.append((states[i], action, reward, discount, states[min(j, made)]))
    return transitions


# --- Acting ---


def decide(
    running: dict, policy: Policy, pool: Tensor, epsilon: float, args: Args, device: torch.device
) -> dict[Any, np.ndarray]:
    """For each running episode: the policy's sequence, or with probability `epsilon` the pool's."""
    exploring = {env: random.choice(pool).numpy() for env in running if random.random() < epsilon}
    if len(exploring) == len(running):
        return exploring
    obs = torch.as_tensor(np.array(list(running.values())), device=device)
    sequences = policy.sequences(obs).cpu().numpy()
    actions = sequences[:, :, :-1]
    actions += args.exploration_noise * np.random.randn(len(actions), 1, actions.shape[2])
    return dict(zip(running, sequences)) | exploring


@torch.inference_mode()
def play_episodes(
    envs: list, policy: Policy, pool: Tensor, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """One in each environment. Return their transitions, and the moves of each decision."""
    transitions, lengths = [], []
    running = {env: env.reset()[0] for env in envs}  # each with its latest observation
    while running:
        for env, rows in decide(running, policy, pool, epsilon, args, device).items():
            ended = rows[:, -1] > 0.5
            sequence = rows[~ended, :-1].clip(-1, 1)
            states, rewards = [running.pop(env)], []
            for move in sequence:
                obs, reward, terminated, truncated, _ = env.step(move)
                states.append(obs)
                rewards.append(reward)
                if terminated or truncated:
                    break
            transitions += subsequences(sequence, states, rewards, terminated, args)
            lengths.append(len(rewards))
            if not (terminated or truncated):
                running[env] = obs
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
    # A Run checks the flags and makes the environments. Later it scores and saves the agent.
    with maze_env.Run(args, make_env, SCRIPT, on_validation, continuous=True) as run:
        args, envs = run.args, run.envs  # the run's length is now filled in
        spaces = envs[0].observation_space, envs[0].action_space
        device = set_up(args, envs)
        run.check_buffer(args.buffer_size, args.batch_size, device)

        pool = make_pool(20_000, args.sequence_length, spaces[1].shape[0])
        policy = Policy(args, *spaces).to(device)
        critic = (TwinCritic if args.twin_critics else Critic)(args, *spaces).to(device)
        train_decoder(policy, pool.to(device), args.decoder_steps)
        target_policy, target_critic = copy.deepcopy((policy, critic))
        actor_optimizer = Adam(policy.actor.parameters(), args.actor_learning_rate, fused=True)
        critic_optimizer = Adam(critic.parameters(), args.learning_rate, fused=True)
        buffer = ReplayBuffer(args.buffer_size, spaces[0], pool.shape[1:], device)

        def update_critic(batch: Batch) -> dict[str, Tensor]:
            target = td_target(batch, target_policy, target_critic, args)
            loss, q = critic_loss(batch, critic, target)
            return {"td_loss": descend(critic_optimizer, loss), "q_values": q.detach().mean()}

        def update_actor(obs: Tensor) -> dict[str, Tensor]:
            return {"actor_loss": descend(actor_optimizer, actor_loss(obs, policy, critic, args))}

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
        step = run.start(args, "GPS-C1" if args.one_move else "GPS-C", target_policy, parts)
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
                if step % 1000 == 0:
                    run.log(step, epsilon, lengths, losses)  # to TensorBoard, by `run.writer`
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
