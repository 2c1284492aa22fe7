"""Set a run up: its seeds, and the part of speed and memory that is no part of any algorithm."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import gymnasium
import torch

from mazes import UserError, note

from .memory import check_sizes
from .playing import seed_globals


def prepare(args: Any, env: gymnasium.Env, device: torch.device, buffers: int = 1) -> None:
    """Seed `random`, numpy, torch and `env`, apply the flags for torch, and `check_sizes`.

    The scripts do this in plain sight; copies of version 0.2 call this instead.
    """
    seed_globals(args.seed)
    torch.manual_seed(args.seed)
    env.reset(seed=args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.set_num_threads(args.num_threads)
    torch.set_flush_denormal(True)  # Adam's moments decay to denormals, which a CPU is slow with
    networks = [vars(args).get(name) for name in ("layers", "actor_layers", "critic_layers")]
    networks = list(filter(None, networks))
    check_sizes(env.observation_space, device, args.buffer_size, args.batch_size, networks, buffers)


def note_unused_card() -> None:
    """Call it when a run wanted CUDA and got the CPU."""
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cause = f"is built for CUDA {torch.version.cuda}, and finds no card with a driver for that"
        cause = cause if torch.version.cuda else "is built without CUDA"
        note(f"the GPU goes unused: torch {torch.__version__} {cause}; see pytorch.org/get-started")


def as_cuda_graphs(*updates: Callable) -> list[Any]:
    try:
        from tensordict.nn import CudaGraphModule
    except ImportError:
        raise UserError("--cuda-graphs needs: pip install tensordict") from None
    return [CudaGraphModule(update) for update in updates]
