"""Train GPS's Proto-Sequence Decoder: a VAE over a pool of simple action sequences (Appendix E).

With --sequences it learns from your own episodes instead.
The file that it writes holds the decoder and the pool. `gps.py --decoder-path` takes it.
"""

import copy
import random
from dataclasses import asdict, dataclass, field
from typing import Annotated

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import trange

import maze_env
from maze_env import Count, Natural, NonNegative, Positive, Share, at_most

UP, DOWN, LEFT, RIGHT, EOS = range(5)
POOL_LIMIT = 4000  # with many actions, the pool is a sample of about this size
FEW_ACTIONS = 8  # with more, the paper's loss learns too slowly


@dataclass
class Args:
    """Train the sequence VAE and save its decoder."""

    output: str | None = None
    """a file to write the decoder to, besides the run's folder"""
    seed: Natural = 1
    """seed of the training"""
    cuda: bool = True
    """train on CUDA if there is a device"""
    num_threads: Count = 1
    """CPU threads for torch"""
    sequence_length: Annotated[Count, at_most(100)] = 10
    """the most moves in a sequence"""
    latent_size: Annotated[Count, at_most(1024)] = 16
    """the size of a proto-sequence"""
    steps: Count | None = None
    """gradient steps; if None, 8000, or fewer where each takes long, beyond 25 actions"""
    batch_size: Annotated[Count, at_most(4096)] = 128
    """sequences per step"""
    learning_rate: Positive = 5e-3
    """Adam's learning rate"""
    weight_decay: NonNegative = 0.0
    """Adam's weight decay"""
    kl_weight: NonNegative = 1e-3
    """the weight of the KL term; at the paper's 1, the latent space collapses"""
    label_smoothing: Share = 0.1
    """epsilon of E.6.1"""
    balance_lengths: bool = False
    """draw short sequences (up to half the length) as often as long ones (E.6.2)"""
    env_id: str | None = None
    """the environment whose actions these are; if None, the maze's, or those of a run or dataset"""
    env_kwargs: maze_env.Keywords = field(default_factory=dict)
    """its settings for gymnasium.make"""
    num_actions: Annotated[Count, at_most(256)] | None = None
    """instead of an environment: the number of actions, which count from 0"""
    width: Annotated[Count, at_most(1024)] | None = None
    """of the narrow hidden layers; if None, the paper's 16, or more beyond the mazes"""
    sequences: str | None = None
    """episodes to learn from: a text, CSV, JSON or NumPy file, a folder, or a Minari dataset"""
    script: str | None = None
    """where the episodes come from runs of a script of your own, that script"""


def make_pool(length: int) -> Tensor:
    """[sequences, length]: all that run straight or turn once by a right angle, padded with EOS."""
    turns = {UP: (LEFT, RIGHT), DOWN: (LEFT, RIGHT), LEFT: (UP, DOWN), RIGHT: (UP, DOWN)}
    sequences = []
    for first in turns:
        for total in range(1, length + 1):
            sequences.append([first] * total)
            for second in turns[first]:
                sequences += [[first] * n + [second] * (total - n) for n in range(1, total)]
    return torch.tensor([sequence + [EOS] * (length - len(sequence)) for sequence in sequences])


def make_general_pool(length: int, actions: int) -> Tensor:
    """[sequences, length]: every run of one action, and the pairs of two runs, padded with EOS."""
    runs = [(action, count) for action in range(actions) for count in range(1, length + 1)]
    pairs: list[list[int]] = []
    limit = POOL_LIMIT if actions <= 25 else 100_000 // actions  # what it can learn in its steps
    for first, n in runs:  # each run starts an equal share of the pairs
        seconds = [(second, m) for second, m in runs if second != first and n + m <= length]
        if len(runs) * (actions - 1) * (length - 1) // 2 > limit:
            seconds = random.sample(seconds, min(len(seconds), limit // len(runs)))
        pairs += [[first] * n + [second] * m for second, m in seconds]
    sequences = [[action] * count for action, count in runs] + pairs
    return torch.tensor([sequence + [actions] * (length - len(sequence)) for sequence in sequences])


def make_data_pool(episodes: list[list[int]], length: int, actions: int) -> Tensor:
    """[POOL_LIMIT, length]: random windows of the episodes, where frequent ones stand often.

    A tenth are single moves of any action, so that those stay within reach.
    """
    sequences = [[k % actions] for k in range(POOL_LIMIT // 10)]
    count = POOL_LIMIT - len(sequences)
    for episode in random.choices(episodes, weights=list(map(len, episodes)), k=count):
        moves = random.randint(1, min(length, len(episode)))
        start = random.randint(0, len(episode) - moves)
        sequences.append(episode[start : start + moves])
    return torch.tensor([sequence + [actions] * (length - len(sequence)) for sequence in sequences])


def make_pools(args: Args, episodes: list, num_actions: int | None) -> tuple[Tensor, Tensor | None]:
    """The pool to train on; and from five episodes on, the windows of every tenth, held out."""
    if not episodes:
        if num_actions is None:
            return make_pool(args.sequence_length), None
        return make_general_pool(args.sequence_length, num_actions), None
    actions = num_actions or EOS
    held_out = episodes[4::10]
    del episodes[4::10]
    pool = make_data_pool(episodes, args.sequence_length, actions)
    if not held_out:
        return pool, None
    return pool, make_data_pool(held_out, args.sequence_length, actions)[POOL_LIMIT // 10 :]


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


def make_encoder(latent_size: int, length: int, tokens: int, width: int = 16) -> nn.Sequential:
    """One-hot sequences [B, length, tokens] to means and log-variances, side by side (E.2.2)."""
    return nn.Sequential(
        nn.Flatten(),
        *normalised(length * tokens, 2 * width),
        nn.LeakyReLU(0.2),
        *normalised(2 * width, width),
        nn.LeakyReLU(0.2),
        *normalised(width, width),
        nn.Tanh(),
        nn.Linear(width, 2 * latent_size),
    )


def vae_losses(
    encoder: nn.Module, decoder: nn.Module, one_hot: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The reconstruction loss per position and the KL divergence (E.6.1), as means of the batch."""
    mean, log_variance = encoder(one_hot).chunk(2, dim=1)
    logits = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
    if one_hot.shape[2] <= FEW_ACTIONS + 1:
        labels = one_hot * (1 - smoothing) + smoothing / 2
        reconstruction = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    else:  # ours: the cross-entropy of a softmax
        reconstruction = -one_hot * logits.log_softmax(2)
    kl = (mean**2 + log_variance.exp() - 1 - log_variance) / 2
    return reconstruction.sum(2).mean(), kl.sum(1).mean()


@torch.no_grad()
def accuracies(
    encoder: nn.Module, decoder: nn.Module, pool: Tensor, tokens: int
) -> tuple[float, float]:
    """The shares of sequences and of single tokens that come back unchanged (E.7)."""
    mean, _ = encoder(F.one_hot(pool, tokens).float()).chunk(2, dim=1)
    correct = decoder.eval()(mean).argmax(2) == pool  # as GPS uses it, without any dropout
    decoder.train()
    return correct.all(1).float().mean().item(), correct.float().mean().item()


def train(args: Args) -> None:
    maze_env.check_ranges(args)
    source = args.sequences, args.env_id, args.env_kwargs, args.num_actions, args.script
    episodes, num_actions = maze_env.read_demonstrations(*source)  # None for a maze's moves
    if (num_actions or 0) * args.sequence_length > POOL_LIMIT:
        raise maze_env.UserError(f"the actions x --sequence-length must be at most {POOL_LIMIT}")
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.num_threads)
    device = torch.device("cuda" if args.cuda and maze_env.gpu_works() else "cpu")
    eos = num_actions or EOS
    pool, held_out = make_pools(args, episodes, num_actions)
    pool = pool.to(device)
    is_papers = num_actions is None and not episodes
    width = args.width or (16 if is_papers else 32 if eos <= 4 else 64)

    folder = maze_env.new_run_dir("decoder", args.seed)
    writer = SummaryWriter(folder)
    writer.add_text("args", str(args))
    print(f"Training on {device} with a pool of {len(pool)} sequences")
    one_hot = F.one_hot(pool, eos + 1).float()
    is_long = ((pool != eos).sum(1) > args.sequence_length // 2).long()
    weights = 1 / is_long.bincount()[is_long] if args.balance_lengths else torch.ones_like(is_long)

    encoder = make_encoder(args.latent_size, args.sequence_length, eos + 1, width).to(device)
    decoder = make_decoder(args.latent_size, args.sequence_length, eos + 1, width).to(device)
    parameters = [*encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.Adam(
        parameters, args.learning_rate, weight_decay=args.weight_decay, fused=True
    )

    best = (-1.0, -1.0)
    steps = args.steps or min(8000, 200_000 // eos)
    for step in trange(1, steps + 1, disable=None):
        batch = one_hot[weights.float().multinomial(args.batch_size, replacement=True)]
        reconstruction, kl = vae_losses(encoder, decoder, batch, args.label_smoothing)
        optimizer.zero_grad()
        (reconstruction + args.kl_weight * kl).backward()
        optimizer.step()

        if step % 50 == 0 or step == steps:
            if not (reconstruction + kl).isfinite():
                raise maze_env.UserError(f"the loss is not finite at step {step}")
            exact_match, per_step = accuracies(encoder, decoder, pool, eos + 1)
            writer.add_scalar("losses/reconstruction", reconstruction.item(), step)
            writer.add_scalar("losses/kl", kl.item(), step)
            writer.add_scalar("charts/exact_match", exact_match, step)
            writer.add_scalar("charts/per_step_accuracy", per_step, step)
            if (exact_match, per_step) >= best:
                best, kept = (exact_match, per_step), copy.deepcopy((encoder, decoder))
    writer.close()

    sizes = {"latent_size": args.latent_size, "sequence_length": args.sequence_length}
    content = {
        "encoder": kept[0].cpu().state_dict(),  # not used by GPS; it maps sequences to latents
        "decoder": kept[1].cpu().state_dict(),
        "pool": pool.to("cpu", torch.int16),
        "num_actions": eos,
        "exact_match": best[0],
        "sizes": sizes | {"decoder_width": width},
        "args": asdict(args),
    }
    print(f"Exact match {best[0]:.3f}, per-step accuracy {best[1]:.4f}")
    if held_out is not None:
        print(f"Exact match on held-out windows {accuracies(*kept, held_out, eos + 1)[0]:.3f}")
    for path in filter(None, [folder / "decoder.pt", args.output]):
        maze_env.save(path, "decoder", content)
        print(f"Wrote {path}")


if __name__ == "__main__":
    args = tyro.cli(Args)
    with maze_env.short_errors(args):
        train(args)
