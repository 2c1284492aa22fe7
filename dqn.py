"""DQN, the baseline that decides at every move (Appendix B of the GPS paper).

B is the batch. docs/scripts.md sets the baselines side by side.
"""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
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
class Args(maze_env.Args):  # which adds the flags of the environment, the scoring and the files
    """Train DQN. The defaults are the preset `fast`; PRESETS has what the others change."""

    env_id: str = "16x16_corridors"
    """a built-in maze, the path of a map file, or a Gymnasium id such as CartPole-v1"""
    preset: Literal["fast", "paper", "image", "control", "tiles"] = "fast"
    """`fast`, `paper` or `image` on mazes; `tiles` on MiniGrid and MinAtar; else `control`"""
    seed: Natural = 1
    """seed of the training; the tasks never depend on it"""
    total_timesteps: Count | None = None
    """moves to train for; if None, the maze and the preset decide"""
    num_envs: Length | None = None
    """episodes that are played side by side; if None, 16 on a maze and 1 elsewhere"""
    cuda: bool = True
    """train on CUDA if there is a device"""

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
    train_frequency: Count = 32
    """moves per update"""
    tau: Share = 0.1
    """how far the target network moves at each of its updates"""
    target_network_frequency: Count = 32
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
    sequence_length: Length = 10
    """the most moves in a sequence of the pool, where no such file is given"""


PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        observation="grid",
        run_lengths=(1_000_000, 1_500_000, 1_500_000),  # on easy mazes, others, and the hardest
        num_envs=1,
        val_frequency=5000,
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


class Policy(nn.Module):
    """The Q-network, with one output per move."""

    def __init__(self, args: Args, observation_space: Space, action_space: Any) -> None:
        super().__init__()
        self.action_space, self.num_actions = action_space, int(action_space.n)
        self.trunk, features = make_trunk(observation_space)
        self.mlp = make_mlp(features, *args.layers, self.num_actions, norm=args.layer_norm)

    def q_values(self, obs: Tensor) -> Tensor:
        # This is self.mlp(self.trunk(obs.float())), but quicker.
        return maze_env.quick_cnn(self.trunk, self.mlp, obs)

    def legal_q_values(self, obs: Tensor) -> Tensor:
        """The same, with -inf where an action mask forbids the move."""
        values = self.q_values(obs)
        legal = maze_env.legal_moves(obs, self.action_space)  # None, without an action mask
        return values if legal is None else values.masked_fill(~legal, -torch.inf)

    def forward(self, obs: Tensor) -> Tensor:
        """[B, 1]: the best move."""
        return self.legal_q_values(obs).argmax(1, keepdim=True)


# --- The loss ---


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # the weight of the next value: 0 at an episode's end, but not at a time limit
    next_obs: Tensor


@torch.no_grad()
def td_target(batch: Batch, target_policy: Policy, ceiling: float) -> Tensor:
    """y = r + gamma max_a' Q_target(s', a'), over the legal a'."""
    next_value = target_policy.legal_q_values(batch.next_obs).amax(1)
    target = batch.reward + batch.discount * next_value
    return target.clamp(max=ceiling)


def td_loss(batch: Batch, policy: Policy, target: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the Q-values [B] that it compares with the target."""
    q = policy.q_values(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    return F.mse_loss(q, target), q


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
    """For each running episode: the best move, or with probability `epsilon` some from the pool."""
    obs = torch.as_tensor(np.array(list(running.values())), device=device)
    best = dict(zip(running, policy(obs).tolist()))
    exploring = {env: random_sequence(env, pool) for env in running if random.random() < epsilon}
    return best | exploring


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
    transitions = []
    running = {env: env.reset()[0] for env in envs}  # each with its latest observation
    while running:
        for env, moves in decide(running, policy, pool, epsilon, device).items():
            states, rewards, terminated, truncated = follow(env, running.pop(env), moves)
            for k, reward in enumerate(rewards):
                discount = 0.0 if terminated and k + 1 == len(rewards) else args.gamma
                transitions.append((states[k], moves[k], reward, discount, states[k + 1]))
            if not (terminated or truncated):
                running[env] = states[-1]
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
    assert args.exploration_steps  # `train` has counted them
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
    if args.exploration_steps and args.exploration_fraction != Args.exploration_fraction:
        raise maze_env.UserError("--exploration-fraction needs --exploration-steps None")
    if args.decoder_path and not args.explore_sequences:
        raise maze_env.UserError("--decoder-path needs --explore-sequences")
    # A Run checks the flags and makes the environments. Later it scores and saves the agent.
    with maze_env.Run(args, make_env, SCRIPT, on_validation) as run:
        args, envs = run.args, run.envs  # the run's length is now filled in
        spaces = envs[0].observation_space, envs[0].action_space
        device = set_up(args, envs)
        run.check_buffer(args.buffer_size, args.batch_size, device)
        ceiling = run.highest_return if args.clamp_targets else math.inf  # 1 on a maze
        if args.exploration_steps is None:  # extending a run does not raise epsilon again
            steps = int(args.exploration_fraction * run.first_length)
            args = replace(args, exploration_steps=max(1, steps))

        num_actions = int(spaces[1].n)
        decoder, pool = None, [[move] for move in range(num_actions)]  # what it explores with
        if args.explore_sequences:
            decoder = maze_env.load_decoder(args, spaces[1])
            pool = [[token for token in tokens if token != num_actions] for tokens in decoder.pool]

        policy = Policy(args, *spaces).to(device)
        target_policy = copy.deepcopy(policy)
        optimizer = Adam(
            policy.parameters(), args.learning_rate, weight_decay=args.weight_decay, fused=True
        )
        buffer = ReplayBuffer(args.buffer_size, spaces[0], (), device)

        def update(batch: Batch) -> dict[str, Tensor]:
            loss, q = td_loss(batch, policy, td_target(batch, target_policy, ceiling))
            return {"td_loss": descend(optimizer, loss), "q_values": q.detach().mean()}

        # A checkpoint holds these parts. `start` restores them if --run-dir has a run, and gives
        # the networks the weights of --weights-from. It is the target network that is scored.
        parts = dict(policy=policy, target_policy=target_policy, optimizer=optimizer, buffer=buffer)
        name = "DQN-seq" if args.explore_sequences else "DQN"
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
                    losses |= update(buffer.sample(args.batch_size, run.reward_unit))
                if is_learning and step % args.target_network_frequency == 0:
                    soft_update(target_policy, policy, args.tau)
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
