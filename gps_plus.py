"""GPS+, our own design: a DQN values single moves, and plans as far ahead as that costs little.
docs/gps-plus.md walks through this file.

A move's regret is what it loses against the best move. A critic predicts the regret of each later
move of a sequence, which is made blindly. GPS's actor and frozen decoder propose sequences with low
regrets, and the agent makes as many of their moves as are worth a saved decision each. B is the
batch, L the longest sequence, N the candidates and M the moves.
"""

import copy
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
LOGIT_SCALE = 1.5  # as in gps.py: the larger, the less a sample strays from the argmax
MOST_REGRET = 20.0  # far above any price; a forbidden move's would be infinite
FADING = 0.8  # the actor weighs each move less than the one before, since a plan may end early


@dataclass
class Args(maze_env.Args):  # which adds the flags of the environment, the scoring and the files
    """Train GPS+. The defaults are the preset `best`; PRESETS has what the others change."""

    env_id: str = "16x16_corridors"
    """a built-in maze, the path of a map file, or a Gymnasium id such as CartPole-v1"""
    preset: Literal["best", "control", "tiles"] = "best"
    """`best` on mazes; `tiles` on MiniGrid and MinAtar; else `control`"""
    seed: Natural = 1
    """seed of the training; the tasks never depend on it"""
    total_timesteps: Count | None = None
    """moves to train for; if None, the maze and the preset decide"""
    num_envs: Length | None = None
    """episodes that are played side by side; if None, 16 on a maze and 1 elsewhere"""
    cuda: bool = True
    """train on CUDA if there is a device"""

    price: NonNegative = 0.35
    """the regret that a saved decision is worth, below 1: the higher, the longer the plans"""
    num_samples: Natural = 7
    """the actor's sequences among the candidates, beside the best move held"""
    use_gumbel: bool = True
    """sample them, and add the pick's noise; otherwise the agent is deterministic"""
    pick_noise: NonNegative = 0.25
    """the spread of the noise on the first move's regrets, which breaks loops"""
    sequence_length: Length = 10
    """the most moves in a sequence, where no decoder is given"""
    decoder_path: str | None = None
    """a file from gps_pretrain_decoder.py; if None, the usual one for these actions"""
    latent_size: tyro.conf.Suppress[int] = 16  # no flag: the decoder's file states it
    decoder_width: tyro.conf.Suppress[int] = 16  # and this
    layers: tuple[Size, ...] = (128, 128)
    """the hidden layers of each of the three networks"""
    layer_norm: bool = False
    """normalise them, which steadies learning whatever the scale of the inputs"""
    learning_rate: Positive = 2e-3
    """the learning rate of the values"""
    actor_learning_rate: Positive = 2e-3
    """that of the actor and the critic"""
    gamma: Share = 0.99
    """the discount per move"""
    success_share: Share = 0.25
    """the share of batches that come only from episodes that succeeded"""
    buffer_size: Count = 100_000
    """transitions in the replay buffer"""
    batch_size: Size = 128
    """transitions per update"""
    learning_starts: Natural = 1000
    """moves before the first update"""
    train_frequency: Count = 16
    """moves per update of the values"""
    critic_frequency: Count = 2
    """updates of the values per update of the critic"""
    policy_frequency: Count = 4
    """updates of the values per update of the actor"""
    tau: Share = 0.1
    """how far a target network moves at each of its updates"""
    start_e: Share = 1.0
    """epsilon at the start"""
    end_e: Share = 0.1
    """epsilon at the end"""
    exploration_steps: Count = 8000
    """moves from start-e to end-e"""


PRESETS: dict[str, dict[str, Any]] = {
    "best": dict(run_lengths=(100_000, 300_000, 500_000)),  # on easy mazes, others, and the hardest
    "control": dict(
        total_timesteps=100_000,
        val_size=50,
        test_size=100,
        pick_noise=0.0,
        success_share=0.0,
        layer_norm=True,
        train_frequency=8,
        end_e=0.02,  # per decision: the pool's sequences are long, so up to 1 move in 8 is random
        exploration_steps=20_000,
    ),
}
PRESETS["tiles"] = PRESETS["control"] | dict(
    image_axes="flat",
    sequence_length=4,
    gamma=0.95,
    learning_rate=2.5e-4,
    actor_learning_rate=5e-4,
    success_share=0.25,
    end_e=0.04,
    exploration_steps=40_000,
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


# --- The networks ---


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


class Network(nn.Module):
    """From observations to `outputs` numbers."""

    def __init__(self, args: Args, space: Space, outputs: int) -> None:
        super().__init__()
        self.trunk, features = make_trunk(space)
        self.mlp = make_mlp(features, *args.layers, outputs, norm=args.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(self.trunk(obs.float()))


class Critic(nn.Module):
    """e(s, A): the regret that each move of A after the first is expected to have."""

    def __init__(self, args: Args, space: Space, moves: int) -> None:
        super().__init__()
        self.trunk, features = make_trunk(space)
        inputs, outputs = features + args.sequence_length * moves, args.sequence_length - 1
        self.mlp = make_mlp(inputs, *args.layers, outputs, norm=args.layer_norm)

    def forward(self, obs: Tensor, one_hot: Tensor) -> Tensor:
        """One-hot sequences [B, N, L, M] to regrets [B, N, L - 1]."""
        features = self.trunk(obs.float())[:, None].expand(-1, one_hot.shape[1], -1)
        return self.mlp(torch.cat([features, one_hot.flatten(2).float()], dim=2))


class Policy(nn.Module):
    """The values, the critic, the actor and the frozen decoder: observations to plans."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.args, self.action_space, self.moves = args, action_space, int(action_space.n)
        self.values = Network(args, observation_space, self.moves)
        self.critic = Critic(args, observation_space, self.moves)
        self.actor = Network(args, observation_space, args.latent_size)
        shape = args.sequence_length, self.moves + 1  # the decoder also knows EOS, the end
        self.decoder = make_decoder(args.latent_size, *shape, args.decoder_width)
        self.decoder.requires_grad_(False).eval()
        self.random_loss = nn.Buffer(torch.zeros(()))  # what a random move loses, on average
        self.usual_reward = nn.Buffer(torch.zeros(()))  # the size of a move's reward

    def q_values(self, obs: Tensor) -> Tensor:
        """[B, M], with -inf where an action mask forbids the move."""
        values = self.values(obs)
        legal = maze_env.legal_moves(obs, self.action_space)  # None, without an action mask
        return values if legal is None else values.masked_fill(~legal, -torch.inf)

    def regrets(self, q_values: Tensor) -> Tensor:
        """[B, M]: max Q - Q, counted in the lesser of what a random move and an idle one lose."""
        best = q_values.amax(1, keepdim=True)
        idle_loss = (1 - self.args.gamma) * best.abs() + self.usual_reward
        unit = idle_loss.minimum(self.random_loss) + 1e-9
        return (best - q_values) / unit

    def noisy_logits(self, obs: Tensor, samples: int) -> Tensor:
        """[B, N, L, M]. Their argmax is a sample. EOS is left out, since the price ends a plan."""
        logits = self.decoder(self.actor(obs))[:, None, :, :-1] * LOGIT_SCALE
        logits = logits.expand(-1, samples, -1, -1)
        if not self.args.use_gumbel:
            return logits
        gumbel_noise = -(-torch.rand(logits.shape, device=obs.device).log()).log()
        return logits + gumbel_noise

    def forward(self, obs: Tensor) -> Tensor:
        """[B, L]: of all prefixes of the candidates, the best, padded with EOS."""
        length = self.args.sequence_length
        regrets = self.regrets(self.q_values(obs))
        if self.args.pick_noise and self.args.use_gumbel:
            regrets = regrets + self.args.pick_noise * torch.randn_like(regrets)
        held = regrets.argmin(1)[:, None, None].expand(-1, 1, length)
        samples = self.noisy_logits(obs, self.args.num_samples).argmax(3)
        candidates = torch.cat([held, samples], dim=1)  # [B, N, L]

        # Each move after the first saves a decision, which earns the price.
        first = regrets.gather(1, candidates[:, :, 0])[:, :, None]
        later = self.critic(obs, F.one_hot(candidates, self.moves)).clamp(min=0)
        worth = torch.cat([-first, self.args.price - later], dim=2).cumsum(2)  # of each prefix

        best = worth.flatten(1).argmax(1, keepdim=True)
        chosen, last_move = best // length, best % length
        plan = candidates.take_along_dim(chosen[:, :, None], dim=1).squeeze(1)
        is_beyond = torch.arange(length, device=obs.device) > last_move
        return plan.masked_fill(is_beyond, self.moves)


# --- The losses ---


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # the weight of the next value: 0 at an episode's end, but not at a time limit
    next_obs: Tensor


def td_loss(batch: Batch, policy: Policy, next_q: Tensor, ceiling: float) -> tuple[Tensor, Tensor]:
    """DQN's: (Q(s, a) - r - gamma max Q_target(s', a'))^2; and Q(s, .) [B, M]."""
    target = (batch.reward + batch.discount * next_q.amax(1)).clamp(max=ceiling)
    q_values = policy.q_values(batch.obs)
    made = q_values.gather(1, batch.action[:, None]).squeeze(1)
    return F.mse_loss(made, target), q_values.detach()


@torch.no_grad()
def update_units(policy: Policy, batch: Batch, q_values: Tensor) -> None:
    """The running means in which regrets are counted."""
    losses = q_values.amax(1, keepdim=True) - q_values
    of_legal_moves = losses.nan_to_num(posinf=torch.nan).nanmean(1)
    policy.random_loss.lerp_(of_legal_moves.mean(), 0.05)
    policy.usual_reward.lerp_(batch.reward.abs().median(), 0.05)


def critic_loss(batch: Batch, policy: Policy, target_policy: Policy, next_q: Tensor) -> Tensor:
    """Any moves could have followed the one that was made, so it teaches all that begin with it."""
    with torch.no_grad():
        sequences = policy.noisy_logits(batch.obs, 1).argmax(3)  # [B, 1, L]
        sequences[:, 0, 0] = batch.action
        held = len(sequences) // 3  # a third hold their first move, as one of the candidates does
        sequences[:held] = batch.action[:held, None, None]

        # Seen from s', the second move is the first. The last is repeated, to fill the length.
        rest = torch.cat([sequences[:, :, 1:], sequences[:, :, -1:]], dim=2)
        second = policy.regrets(next_q).gather(1, rest[:, :, 0])
        later = target_policy.critic(batch.next_obs, F.one_hot(rest, policy.moves))[:, 0, :-1]
        target = torch.cat([second, later], dim=1).clamp(0, MOST_REGRET)
    predicted = policy.critic(batch.obs, F.one_hot(sequences, policy.moves))[:, 0]
    goes_on = batch.discount[:, None] > 0  # after an episode's end there is no move to regret
    return ((predicted - target).square() * goes_on).mean()


def actor_loss(obs: Tensor, policy: Policy, q_values: Tensor) -> Tensor:
    """The regrets of its sequence. The gradient flows back through the critic and the decoder."""
    noisy = policy.noisy_logits(obs, 1)
    soft = noisy.mT.softmax(2).mT  # 3x faster than over dim 3
    one_hot = F.one_hot(noisy.argmax(3), policy.moves) + (soft - soft.detach())  # straight-through
    of_each_move = policy.regrets(q_values).clamp(max=MOST_REGRET)
    first = (one_hot[:, 0, 0] * of_each_move).sum(1, keepdim=True)
    later = policy.critic(obs, one_hot)[:, 0]
    weights = FADING ** torch.arange(policy.args.sequence_length, device=obs.device)
    return (torch.cat([first, later], dim=1) * weights).sum(1).mean()


# --- Replay ---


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
    return dict(zip(running, policy(obs).tolist())) | exploring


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
) -> tuple[list[list[tuple]], list[int]]:
    """One in each environment. Return the transitions of each, and the moves of each decision."""
    episodes: dict[Any, list[tuple]] = {env: [] for env in envs}
    lengths = []
    running = {env: env.reset()[0] for env in envs}  # each with its latest observation
    while running:
        for env, tokens in decide(running, policy, pool, epsilon, device).items():
            moves = [token for token in tokens if token != policy.moves]  # without EOS
            states, rewards, terminated, truncated = follow(env, running.pop(env), moves)
            for k, reward in enumerate(rewards):
                discount = 0.0 if terminated and k + 1 == len(rewards) else args.gamma
                episodes[env].append((states[k], moves[k], reward, discount, states[k + 1]))
            lengths.append(len(rewards))
            if not (terminated or truncated):
                running[env] = states[-1]
    return list(episodes.values()), lengths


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
    with maze_env.Run(args, make_env, SCRIPT, on_validation) as run:
        args, envs = run.args, run.envs  # the run's length is now filled in
        spaces = envs[0].observation_space, envs[0].action_space
        device = set_up(args, envs)
        run.check_buffer(args.buffer_size, args.batch_size, device)
        ceiling = run.highest_return  # 1 on a maze, and infinite elsewhere

        # The decoder's file has its weights, its sizes, and the pool: the simple sequences that it
        # was trained on, which GPS+ also explores with.
        decoder = maze_env.load_decoder(args, envs[0].action_space)
        args, pool = replace(args, **decoder.sizes), decoder.pool
        policy = Policy(args, *spaces).to(device)
        decoder.load_into(policy.decoder)
        target_policy = copy.deepcopy(policy)
        adam = partial(Adam, fused=True)
        optimizer = adam(policy.values.parameters(), args.learning_rate)
        critic_optimizer = adam(policy.critic.parameters(), args.actor_learning_rate)
        actor_optimizer = adam(policy.actor.parameters(), args.actor_learning_rate)
        buffer = ReplayBuffer(args.buffer_size, spaces[0], (), device)
        success_size = 1 + int(args.success_share * args.buffer_size)
        successes = ReplayBuffer(success_size, spaces[0], (), device)

        def update(batch: Batch, count: int) -> dict[str, Tensor]:
            with torch.no_grad():
                next_q = target_policy.q_values(batch.next_obs)
            loss, q_values = td_loss(batch, policy, next_q, ceiling)
            losses = {"td_loss": descend(optimizer, loss), "q_values": q_values.amax(1).mean()}
            soft_update(target_policy.values, policy.values, args.tau)
            if count % args.critic_frequency == 0:
                update_units(policy, batch, q_values)
                update_units(target_policy, batch, q_values)
                loss = critic_loss(batch, policy, target_policy, next_q)
                losses["critic_loss"] = descend(critic_optimizer, loss)
                soft_update(target_policy.critic, policy.critic, args.tau)
            if count % args.policy_frequency == 0 and args.num_samples:
                loss = actor_loss(batch.obs, policy, q_values)
                losses["actor_loss"] = descend(actor_optimizer, loss)
                soft_update(target_policy.actor, policy.actor, args.tau)
            return losses

        # A checkpoint holds these parts. `start` restores them if --run-dir has a run, and gives
        # the networks the weights of --weights-from. It is the target network that is scored.
        parts = dict(
            policy=policy,
            target_policy=target_policy,
            optimizer=optimizer,
            critic_optimizer=critic_optimizer,
            actor_optimizer=actor_optimizer,
            buffer=buffer,
            successes=successes,
        )
        step = run.start(args, "GPS+", target_policy, parts, decoder)
        losses: dict[str, Tensor] = {}

        while step < run.total_timesteps and not run.stopped:
            epsilon = epsilon_at(step, args)
            episodes, lengths = play_episodes(envs, policy, pool, epsilon, args, device)
            for env, transitions in zip(envs, episodes):
                buffer.add(transitions)
                if args.success_share and env.succeeded:
                    successes.add(transitions)

            for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
                step += 1
                if step > args.learning_starts and step % args.train_frequency == 0:
                    their_turn = successes.added and random.random() < args.success_share
                    source = successes if their_turn else buffer
                    batch = source.sample(args.batch_size, run.reward_unit)
                    losses |= update(batch, step // args.train_frequency)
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
