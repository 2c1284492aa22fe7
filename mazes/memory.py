"""Refuse sizes that cannot work, before anything is built."""

import math
import os

import torch
from gymnasium.spaces import Space

from .errors import UserError


def _fits(size: int, device: torch.device) -> bool:
    if device.type == "cpu" and hasattr(os, "sysconf"):  # Unix lends more memory than it has
        return size < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError:
        return False
    return True


def check_sizes(
    space: Space,
    device: torch.device,
    buffer_size: int,
    batch_size: int,
    widths: list[int],
    buffers: int = 1,
) -> None:
    """`widths` has the first linear layer of each network that is trained, and `buffers` counts
    the replay buffers that hold observations.
    """
    if batch_size > buffer_size:
        raise UserError(f"--batch-size {batch_size} is larger than --buffer-size {buffer_size}")
    example = space.sample()
    inputs = 64 * math.prod(example.shape[1:]) if example.ndim == 3 else example.size
    needs = {
        # obs and next_obs, and their copy while resume.pt is written
        "the buffer (lower --buffer-size)": buffers * buffer_size * example.nbytes * 4,
        # weights, gradients, Adam's two moments, the target and the best so far
        "the networks (use narrower layers)": inputs * sum(widths) * 4 * 6,
        "a batch (lower --batch-size)": batch_size * inputs * len(widths) * 4 * 4,
    }
    total = sum(needs.values())
    if not _fits(total, device):
        advice = "; --observation compact needs far less" if example.ndim == 3 else ""
        raise UserError(
            f"this run needs about {total / 1e9:,.0f} GB, more than the {device.type} has, "
            f"most of it for {max(needs, key=needs.__getitem__)}{advice}"
        )
