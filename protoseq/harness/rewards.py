"""The unit in which a task's rewards are learnt, so that their scale does not decide whether."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

_SMALLEST_EPISODE = 0.1  # if no episode's rewards add up to this, the networks' noise drowns them
_LARGEST_USUAL = 30  # a network takes too long to grow to rewards that are usually larger


@dataclass
class RewardSizes:
    """The sizes of the rewards so far, without their signs and without those that are 0."""

    is_watching: bool = True  # otherwise the unit stays as it is
    largest: float = 0.0
    largest_episode: float = 0.0
    sum_of_logs: float = 0.0
    count: int = 0
    chosen: float | None = None

    def add(self, rewards: list[float]) -> None:
        """Those of one episode."""
        if not self.is_watching:
            return
        sizes = np.abs(rewards)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        self.largest = float(sizes.max(initial=self.largest))
        self.largest_episode = max(self.largest_episode, float(sizes.sum()))
        self.sum_of_logs += float(np.log(sizes).sum())
        self.count += len(sizes)

    @property
    def unit(self) -> float:
        """It is chosen at the first update that has a reward to go by. It is chosen again only
        if it was small, and a far larger reward has come since.
        """
        was_too_small = self.chosen and self.chosen < min(1, self.largest / 100)
        if self.count and (self.chosen is None or was_too_small):
            usual = math.exp(self.sum_of_logs / self.count)
            if self.largest_episode < _SMALLEST_EPISODE:
                self.chosen = self.largest
            else:
                self.chosen = usual if usual > _LARGEST_USUAL else 1.0
            self.is_watching = self.chosen < 1
        return self.chosen or 1.0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
