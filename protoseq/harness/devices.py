"""What this machine has: a GPU that works, a processor, and memory."""

import os
import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from gymnasium.spaces import Space

from mazes import UserError, note


def gpu_works() -> bool:
    """`torch.cuda.is_available()`, which is also true of a card that torch has no kernels for."""
    with suppress(RuntimeError):
        return torch.cuda.is_available() and bool(torch.ones(1, device="cuda").add(1).item())
    return False


def note_unused_card() -> None:
    """Call it when a run wanted CUDA and got the CPU."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    cause = "is built without CUDA"
    if torch.version.cuda:
        cause = f"is built for CUDA {torch.version.cuda}, and finds no card that it can use"
    note(f"the GPU goes unused: torch {torch.__version__} {cause}; see pytorch.org/get-started")


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError, KeyError):
        facts = dict(re.findall(r"(?m)^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text()))
        return f"{facts['model name']}, family {facts['cpu family']}"
    return platform.processor() or platform.machine()


def describe(device: torch.device) -> dict[str, str]:
    """For a run's files, since processors round differently."""
    return {"device": device.type, "processor": _processor(device)}


def check_buffer(size: int, batch_size: int, space: Space, on_gpu: bool, buffers: float) -> None:
    """Refuse replay buffers that cannot work, before Unix lends them more memory than it has."""
    if batch_size > size:
        raise UserError(f"--batch-size {batch_size} is larger than --buffer-size {size}")
    needed = size * (buffers * space.sample().nbytes * 2 + 100)  # obs, next_obs and the rest
    memories = {}
    if hasattr(os, "sysconf"):  # on the host it has a copy too, while resume.pt is written
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        memories["this machine"] = host, needed * (1 if on_gpu else 2)
    if on_gpu and buffers:
        memories["the GPU"] = torch.cuda.mem_get_info()[0], needed
    for name, (free, wanted) in memories.items():
        if wanted > free:
            cause = f"the buffer needs about {wanted / 1e9:,.0f} GB, more than {name} has"
            raise UserError(f"{cause}; lower --buffer-size")
    if needed > 2e9:
        note(f"the buffer will grow to {needed / 1e9:.0f} GB, and resume.pt too; see --buffer-size")
