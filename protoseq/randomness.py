"""The global random streams, kept apart from those of a run's training."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

EVALUATION_SEED = 0


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def own_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Always the same global random numbers inside, and the streams as they were afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    on_gpu = device is not None and device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        seed_globals(EVALUATION_SEED)
        torch.default_generator.manual_seed(EVALUATION_SEED)
        if on_gpu:
            torch.cuda.manual_seed(EVALUATION_SEED)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
