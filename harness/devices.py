"""Set torch up for a run: the part of speed and memory that is no part of any algorithm."""

from collections.abc import Callable
from typing import Any

import gymnasium
import torch

from ._below import UserError
from .memory import check_sizes


def prepare(args: Any, env: gymnasium.Env, device: torch.device, buffers: int = 1) -> None:
    """Apply the flags for torch, and refuse a run whose networks or buffers do not fit `device`.

    Each flag that ends in `layers` counts as a network. `buffers` counts the replay buffers that
    hold observations.
    """
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)  # Adam's moments decay to denormals, which a CPU is slow with
    networks = [value for name, value in vars(args).items() if name.endswith("layers")]
    check_sizes(env.observation_space, device, args.buffer_size, args.batch_size, networks, buffers)


def as_cuda_graphs(*updates: Callable) -> list[Any]:
    try:
        from tensordict.nn import CudaGraphModule
    except ImportError:
        raise UserError("--cuda-graphs needs: pip install tensordict") from None
    return [CudaGraphModule(update) for update in updates]
