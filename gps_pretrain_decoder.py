"""Train GPS's Proto-Sequence Decoder: a VAE over a pool of simple action sequences (Appendix E).

The file that it writes holds the decoder and the pool. `gps.py --decoder-path` takes it.
"""

import copy
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import trange

import maze_env
from maze_env import Count, Natural, NonNegative, Positive, Share

UP, DOWN, LEFT, RIGHT, EOS = range(5)
TOKENS = EOS + 1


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
    sequence_length: Count = 10
    """the most moves in a sequence"""
    latent_size: Count = 16
    """the size of a proto-sequence"""
    steps: Count = 8000
    """gradient steps"""
    batch_size: Count = 128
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


def normalised(inputs: int, outputs: int) -> nn.Sequential:
    """The paper's InstanceNorm1d, on a flat vector, is a LayerNorm without parameters."""
    norm = nn.LayerNorm(outputs, elementwise_affine=False)
    return nn.Sequential(nn.Linear(inputs, outputs), norm)


def make_decoder(latent_size: int, length: int, tokens: int) -> nn.Sequential:
    """Proto-sequences [B, latent_size] to logits [B, length, tokens] (E.2.3)."""
    return nn.Sequential(
        *normalised(latent_size, 16), nn.LeakyReLU(0.2),
        *normalised(16, 32), nn.LeakyReLU(0.2),
        *normalised(32, length * tokens), nn.Unflatten(1, (length, tokens)),
    )  # fmt: skip


def make_encoder(latent_size: int, length: int, tokens: int) -> nn.Sequential:
    """One-hot sequences [B, length, tokens] to means and log-variances, side by side (E.2.2)."""
    return nn.Sequential(
        nn.Flatten(),
        *normalised(length * tokens, 32), nn.LeakyReLU(0.2),
        *normalised(32, 16), nn.LeakyReLU(0.2),
        *normalised(16, 16), nn.Tanh(),
        nn.Linear(16, 2 * latent_size),
    )  # fmt: skip


def vae_losses(
    encoder: nn.Module, decoder: nn.Module, one_hot: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The reconstruction loss per position and the KL divergence (E.6.1), as means of the batch."""
    mean, log_variance = encoder(one_hot).chunk(2, dim=1)
    logits = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
    labels = one_hot * (1 - smoothing) + smoothing / 2
    reconstruction = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    kl = (mean**2 + log_variance.exp() - 1 - log_variance) / 2
    return reconstruction.sum(2).mean(), kl.sum(1).mean()


@torch.no_grad()
def accuracies(encoder: nn.Module, decoder: nn.Module, pool: Tensor) -> tuple[float, float]:
    """The shares of sequences and of single tokens that come back unchanged (E.7)."""
    mean, _ = encoder(F.one_hot(pool, TOKENS).float()).chunk(2, dim=1)
    correct = decoder(mean).argmax(2) == pool
    return correct.all(1).float().mean().item(), correct.float().mean().item()


def train(args: Args) -> None:
    maze_env.check_ranges(args)
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.num_threads)
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    folder = maze_env.new_run_dir("decoder", args.seed)
    writer = SummaryWriter(folder)
    writer.add_text("args", str(args))

    pool = make_pool(args.sequence_length).to(device)
    print(f"Training on {device} with a pool of {len(pool)} sequences")
    one_hot = F.one_hot(pool, TOKENS).float()
    is_long = ((pool != EOS).sum(1) > args.sequence_length // 2).long()
    weights = 1 / is_long.bincount()[is_long] if args.balance_lengths else torch.ones_like(is_long)

    encoder = make_encoder(args.latent_size, args.sequence_length, TOKENS).to(device)
    decoder = make_decoder(args.latent_size, args.sequence_length, TOKENS).to(device)
    parameters = [*encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.Adam(
        parameters, args.learning_rate, weight_decay=args.weight_decay, fused=True
    )

    best = (-1.0, -1.0)
    for step in trange(1, args.steps + 1, disable=None):
        batch = one_hot[weights.float().multinomial(args.batch_size, replacement=True)]
        reconstruction, kl = vae_losses(encoder, decoder, batch, args.label_smoothing)
        optimizer.zero_grad()
        (reconstruction + args.kl_weight * kl).backward()
        optimizer.step()

        if step % 50 == 0 or step == args.steps:
            if not (reconstruction + kl).isfinite():
                raise maze_env.UserError(f"the loss is not finite at step {step}")
            exact_match, per_step = accuracies(encoder, decoder, pool)
            writer.add_scalar("losses/reconstruction", reconstruction.item(), step)
            writer.add_scalar("losses/kl", kl.item(), step)
            writer.add_scalar("charts/exact_match", exact_match, step)
            writer.add_scalar("charts/per_step_accuracy", per_step, step)
            if (exact_match, per_step) >= best:
                best, kept = (exact_match, per_step), copy.deepcopy((encoder, decoder))
    writer.close()

    content = {
        "encoder": kept[0].cpu().state_dict(),  # not used by GPS; it places sequences in the plots
        "decoder": kept[1].cpu().state_dict(),
        "pool": pool.to("cpu", torch.uint8),
        "num_actions": EOS,
        "args": asdict(args),
    }
    print(f"Exact match {best[0]:.3f}, per-step accuracy {best[1]:.4f}")
    for path in filter(None, [folder / "decoder.pt", args.output]):
        maze_env.save(path, "decoder", content)
        print(f"Wrote {path}")


if __name__ == "__main__":
    with maze_env.short_errors():
        train(tyro.cli(Args))
