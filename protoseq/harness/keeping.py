"""What every method is put through: validate, keep the best policy, and test that."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from protoseq.adapt.carried import State

from .playing import Played
from .scoring import BySeeds, Scores


class Keeper:
    """`policy` is the network that is scored. Its `critic` is kept with it, for a warm start."""

    def __init__(self, scoring: BySeeds, policy: nn.Module, critic: nn.Module | None) -> None:
        self._scoring, self._policy, self._critic = scoring, policy, critic
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Any] = {}
        self.evaluated = 0  # the round number of the latest evaluation
        self._tested: tuple[int, list[Played]] = -1, []  # a kept policy's step, and its test

    def due(self, step: int, last: int) -> list[int]:
        """The round numbers that a run of `last` moves has passed since the latest evaluation."""
        args, reached = self._scoring.args, min(step, last)
        marks = {last} if self.evaluated < reached == last else set()
        for every in args.val_frequency, args.test_frequency:
            marks.update(range((self.evaluated // every + 1) * every, reached + 1, every))
        return sorted(marks)

    def validate(self, mark: int, means: State, writer: SummaryWriter) -> Scores:
        """Keep the policy if it is the best so far. Of equals, the later has learnt more."""
        for split in self._scoring.logged_splits:  # "val" comes last
            episodes = self._scoring.play(self._policy, self._scoring.episodes(split), means)
            scores = self._record(mark, split, episodes, writer)
        plans = [plan for episode in episodes for plan in episode.plans]
        writer.add_histogram("plans/length", np.array(list(map(len, plans))), mark)
        writer.add_scalar("plans/different", len(set(map(_hashable, plans))), mark)

        if not self.best or self._scoring.merit(scores) >= self.best["merit"]:
            self.best = {"step": mark, "statistics": means, "policy": _weights(self._policy)}
            self.best |= self._validation(episodes)
            if self._critic:
                self.best["critic"] = _weights(self._critic)
        self.evaluated = mark
        return scores

    def validate_best_again(self) -> None:
        """Call it when other code has scored the kept policy."""
        self.best |= self._validation(self.play_best("val"))

    def _validation(self, episodes: list[Played]) -> dict[str, Any]:
        scores = self._scoring.scores(episodes)
        merit, outcomes = self._scoring.merit(scores), self._scoring.outcomes(episodes)
        return {"merit": merit, "val": scores, "val_episodes": outcomes}

    def test(self) -> list[Played]:
        """The kept policy's test episodes, which are played once for each policy."""
        if self._tested[0] != self.best["step"]:
            self._tested = self.best["step"], self.play_best("test")
        return self._tested[1]

    def record_test(self, mark: int, writer: SummaryWriter) -> None:
        tested = [entry["step"] for entry in self.history if entry["split"] == "test"]
        if self._scoring.args.test_size and mark not in tested:
            self._record(mark, "test", self.test(), writer)

    def play_best(self, split: str) -> list[Played]:
        kept = copy.deepcopy(self._policy)
        kept.load_state_dict(self.best["policy"])
        return self._scoring.play(kept, self._scoring.episodes(split), self.best["statistics"])

    def _record(
        self, step: int, split: str, episodes: Sequence[Played], writer: SummaryWriter
    ) -> Scores:
        scores = self._scoring.scores(episodes)
        self.history.append({"step": step, "split": split, **scores})
        for name, value in scores.items():
            if value is not None:
                writer.add_scalar(f"{split}/{name}", value, step)
        return scores


def _hashable(plan: list[Any]) -> Any:
    return tuple(plan) if type(plan[0]) is int else np.asarray(plan).tobytes()


def _weights(network: nn.Module) -> dict[str, Any]:
    return {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}
