"""Set a run up: its seeds, and the part of speed and memory that is no part of any algorithm."""

from collections.abc import Callable
from typing import Any

import gymnasium
import torch

from ._below import UserError
from .memory import check_sizes
from .playing import seed_globals


def prepare(args: Any, env: gymnasium.Env, device: torch.device, buffers: int = 1) -> None:
    """Seed `random`, numpy, torch and `env`, and apply the flags for torch.

    A run whose networks or buffers do not fit `device` is refused. Each flag that ends in `layers`
    counts as a network. `buffers` counts the replay buffers that hold observations.
    """
    seed_globals(args.seed)
    torch.manual_seed(args.seed)
    env.reset(seed=args.seed)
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
