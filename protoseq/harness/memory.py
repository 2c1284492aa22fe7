"""Refuse sizes that cannot work, before anything is built."""

import math
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium.spaces import Space

from mazes import UserError, note


def _fits(size: int, device: torch.device) -> bool:
    if size >= 2**62:
        return False
    if device.type == "cpu" and hasattr(os, "sysconf"):  # Unix lends more memory than it has
        return size < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
        torch.zeros(1, device=device)  # a card that torch has no kernels for fails only here
    except RuntimeError as error:
        if device.type == "cpu" or isinstance(error, torch.OutOfMemoryError):
            return False
        cause = str(error).partition("\n")[0]
        raise UserError(f"cannot start CUDA: {cause}; --no-cuda trains on the CPU") from error
    return True


def _is_grid(space: Any) -> bool:
    return len(space.shape) == 3 and space.dtype == "uint8" and space.high.max() < 255


def conv_stride(space: Any) -> int:
    """1 for a grid, where every cell counts, as in the paper; 2 for a picture of many pixels."""
    return 1 if _is_grid(space) or min(space.shape[1:]) < 32 else 2


def check_sizes(
    space: Space,
    device: torch.device,
    buffer_size: int,
    batch_size: int,
    widths: Sequence[Any],
    buffers: int = 1,
) -> None:
    """`widths` has the hidden layers of each network that is trained, or its first alone.

    `buffers` counts the replay buffers that hold observations.
    """
    if batch_size > buffer_size:
        raise UserError(f"--batch-size {batch_size} is larger than --buffer-size {buffer_size}")
    example = space.sample()
    networks = [[each] if isinstance(each, int) else list(each) for each in widths]
    inputs = example.size
    if example.ndim == 3:
        inputs = 64 * math.prod(example.shape[1:]) // conv_stride(space) ** 6
    weights = sum(a * b for layers in networks for a, b in pairwise([inputs, *layers]))
    activations = sum(inputs + sum(layers) for layers in networks)
    buffer = buffer_size * (buffers * example.nbytes * 2 + 100)  # obs, next_obs and the rest
    needs = {
        # and its copy while resume.pt is written
        "the buffer (lower --buffer-size)": buffer * 2,
        # weights, gradients, Adam's two moments, the target and the best so far
        "the networks (give the --...layers flags narrower layers)": weights * 4 * 6,
        "a batch (lower --batch-size)": batch_size * activations * 4 * 4,
    }
    total = sum(needs.values())
    if not _fits(total, device):
        advice = "; --observation compact needs far less" if _is_grid(space) else ""
        raise UserError(
            f"this run needs about {total / 1e9:,.0f} GB, more than the {device.type} has, "
            f"most of it for {max(needs, key=needs.__getitem__)}{advice}"
        )
    if buffer > 2e9:
        note(f"the buffer will grow to {buffer / 1e9:.0f} GB, and resume.pt too; see --buffer-size")
