"""DQN, the baseline that decides at every move (Appendix B of the GPS paper).

B is the batch. docs/scripts.md sets the baselines side by side.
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
from maze_env import Count, Natural, NonNegative, Positive, Share, Size

# --- Settings ---

SCRIPT = globals().get("__file__")  # a notebook has none


@dataclass
class Args(maze_env.Args):
    """Train DQN. The defaults shown are those of the chosen preset."""

    preset: Literal["fast", "paper", "image", "control", "tiles"] = "fast"
    """`fast`, `paper` or `image` on mazes; `tiles` on MiniGrid and MinAtar; else `control`"""
    layers: tuple[Size, ...] = (128, 128)
    """the hidden layers"""
    layer_norm: bool = False
    """normalise the hidden layers, which steadies learning whatever the scale of the inputs"""
    learning_rate: Positive = 2e-3
    """Adam's learning rate"""
    weight_decay: NonNegative = 3e-5
    """Adam's weight decay"""
    gamma: Share = 0.99
    """the discount per move"""
    clamp_targets: bool = True
    """on a maze, keep TD targets at or below 1, its best return"""
    buffer_size: Count = 100_000
    """transitions in the replay buffer"""
    batch_size: Size = 128
    """transitions per update"""
    learning_starts: Natural = 1000
    """moves before the first update"""
    train_frequency: Count = 16
    """moves per update"""
    tau: Share = 0.1
    """how far the target network moves at each of its updates"""
    target_network_frequency: Count = 16
    """moves per update of the target network"""
    start_e: Share = 1.0
    """epsilon at the start"""
    end_e: Share = 0.1
    """epsilon at the end"""
    exploration_steps: Count | None = 8000
    """moves from start-e to end-e"""
    exploration_fraction: Share = 0.1
    """the same as a share of the run, where exploration-steps is None"""
    explore_sequences: bool = False
    """explore with whole sequences from GPS's pool, and learn from their moves one by one"""
    decoder_path: str | None = None
    """a file from gps_pretrain_decoder.py to take that pool from"""
    decoder_hash: tyro.conf.Suppress[str] = ""  # no flag: that file's fingerprint
    sequence_length: Count = 10
    """the most moves in a sequence of the pool, where no such file is given"""


PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        observation="grid",
        run_lengths=(1_000_000, 1_500_000),  # moves on the four easy mazes, and on the others
        layers=(512, 128, 32),
        clamp_targets=False,
        learning_rate=1e-3,
        weight_decay=0.0,
        buffer_size=50_000,
        batch_size=256,
        train_frequency=2,
        tau=0.005,
        target_network_frequency=10,
        exploration_steps=None,
    ),
    "control": dict(
        total_timesteps=100_000,
        val_frequency=10_000,
        val_size=50,
        test_size=100,
        clamp_targets=False,
        layer_norm=True,
        weight_decay=0.0,
        exploration_steps=20_000,
        train_frequency=8,
        target_network_frequency=8,
    ),
}
PRESETS["image"] = PRESETS["paper"] | dict(train_frequency=4)
PRESETS["tiles"] = PRESETS["control"] | dict(
    image_axes="flat",
    sequence_length=4,
    gamma=0.95,
    learning_rate=2.5e-4,
    exploration_steps=40_000,
)


def usual_preset(env_id: str) -> str:
    """The preset of a run that names none."""
    made_for = {"maze": "fast", "MiniGrid": "tiles", "MinAtar": "tiles"}
    return made_for.get(maze_env.family(env_id), "control")


Args.use_presets(PRESETS, usual_preset)  # so that `Args(preset=...)` holds that preset's values


def make_env(args: Args) -> gymnasium.Env:
    """The maze or the Gymnasium environment, with each observation turned into one array.

    Wrappers go here: the agent is trained, scored and filmed on what this returns.
    """
    return maze_env.make(args)


# --- The network ---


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


class Policy(nn.Module):
    """The Q-network, with one output per move."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.num_actions = int(action_space.n)
        self.trunk, features = make_trunk(observation_space)
        self.mlp = make_mlp(features, *args.layers, self.num_actions, norm=args.layer_norm)

    def q_values(self, obs: Tensor) -> Tensor:
        return self.mlp(self.trunk(obs.float()))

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


# --- Replay ---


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


# --- Acting ---


@torch.inference_mode()
def play_episode(
    env: gymnasium.Env, policy: Policy, pool: Any, epsilon: float, args: Args, device: torch.device
) -> tuple[list[tuple], list[int]]:
    """Return the episode's transitions, and the number of moves of each decision."""
    transitions, lengths = [], []
    obs, _ = env.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        if random.random() < epsilon:
            tokens = random.choice(pool) if pool else [random.randrange(policy.num_actions)]
            moves = [token for token in tokens if token != policy.num_actions]  # without EOS
        else:
            moves = [int(policy.q_values(torch.as_tensor(obs[None], device=device)).argmax())]

        # An action mask, if the environment has one, ends a plan before an illegal move.
        for move in maze_env.while_legal(env, moves):
            next_obs, reward, terminated, truncated, _ = env.step(move)
            transitions.append((obs, move, reward, 0.0 if terminated else args.gamma, next_obs))
            lengths.append(1)
            obs = next_obs
            if terminated or truncated:
                break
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
    env = maze_env.discrete(make_env(args))  # its actions are numbered from 0
    spaces = env.observation_space, env.action_space
    if args.clamp_targets and maze_env.may_return_more_than_one(env):
        args = maze_env.settled(args, clamp_targets=False)  # a resumed run keeps its own
    if args.exploration_steps is None:
        steps = max(1, int(args.exploration_fraction * (args.total_timesteps or 0)))
        args = maze_env.settled(args, exploration_steps=steps)
    elif args.exploration_fraction != Args.exploration_fraction:
        raise maze_env.UserError("--exploration-fraction needs --exploration-steps None")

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

    if args.decoder_path and not args.explore_sequences:
        raise maze_env.UserError("--decoder-path needs --explore-sequences")
    decoder = maze_env.load_decoder(args, env) if args.explore_sequences else None
    pool = decoder.pool if decoder else None  # the sequences that GPS explores with
    if decoder and (path := decoder.settings["decoder_path"]):
        args = replace(args, decoder_path=path, decoder_hash=decoder.settings["decoder_hash"])

    policy = Policy(args, *spaces).to(device)
    maze_env.speed_up_cnn(env, policy)  # the same values, sooner, on a maze's image
    target_policy = copy.deepcopy(policy)
    adam: dict[str, Any] = {"weight_decay": args.weight_decay, "fused": True}
    optimizer = torch.optim.Adam(policy.parameters(), args.learning_rate, **adam)
    buffer = ReplayBuffer(args.buffer_size, spaces[0], (), device)

    def update(batch: Batch) -> dict[str, Tensor]:
        loss, q = td_loss(batch, policy, td_target(batch, target_policy, args))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"td_loss": loss.detach(), "q_values": q.detach().mean()}

    name = "DQN-seq" if args.explore_sequences else "DQN"
    # It is the target network that is validated, kept and tested.
    run = maze_env.Run(args, env, name, target_policy, make_env, SCRIPT, decoder)
    step = run.resume(  # what a checkpoint holds
        policy=policy, target_policy=target_policy, optimizer=optimizer, buffer=buffer
    )
    writer = SummaryWriter(run.dir, purge_step=step + 1)
    writer.add_text("args", str(args), step + 1)
    losses: dict[str, Tensor] = {}
    assert args.exploration_steps  # they have been counted above

    while step < run.total_timesteps:
        epsilon = args.start_e + (args.end_e - args.start_e) * min(1, step / args.exploration_steps)
        transitions, lengths = play_episode(env, policy, pool, epsilon, args, device)
        buffer.add(transitions)

        for _ in range(sum(lengths)):  # count move by move, so that no schedule is jumped over
            step += 1
            if step > args.learning_starts:
                if step % args.train_frequency == 0:
                    losses |= update(buffer.sample(args.batch_size))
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
    """Flags win over the preset, so the preset is read first."""
    preset, argv = Args.for_flags(argv)
    return tyro.cli(Args, args=argv, default=preset)


if __name__ == "__main__":
    args = parse_args()
    with maze_env.short_errors(args):
        train(args)
