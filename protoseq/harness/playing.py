"""Play a policy through `reset` and `step`, in many environments at once."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from mazes import UserError

from .actions import number, own_action, own_plans, policy_space
from .wrappers import outermost

NewEnv = Callable[[], gymnasium.Env]
_EVALUATION_SEED = 0


@dataclass
class Played:
    """An episode. `env.reset(seed=seed, options=options)` and then its plans repeat it."""

    seed: int
    options: dict[str, Any] | None = None
    plans: list[list[Any]] = field(default_factory=list)  # the actions made after each decision
    total_reward: float = 0.0
    success: bool | None = None  # None if the environment never said
    moves: int = 0  # as the environment counts them, if it does
    terminated: bool = False


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def own_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Always the same global random numbers inside, and the streams as they were afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    on_gpu = device is not None and device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        seed_globals(_EVALUATION_SEED)
        torch.default_generator.manual_seed(_EVALUATION_SEED)
        if on_gpu:
            torch.cuda.manual_seed(_EVALUATION_SEED)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def play(
    new_env: NewEnv,
    policy: nn.Module,
    episodes: Sequence[Played],
    width: int,
    epsilon: float = 0,
    inspect: Callable[[gymnasium.Env, Played], None] = lambda env, episode: None,
) -> Sequence[Played]:
    """Fill in `episodes`, playing `width` of them at a time, in environments of their own.

    With probability `epsilon`, a decision is one random move instead. `inspect` sees each
    environment as its episode has left it.
    """
    device = next(policy.parameters(), torch.empty(0)).device
    rng, training = np.random.default_rng(_EVALUATION_SEED), policy.training
    with own_randomness(device), torch.no_grad(), ExitStack() as stack:
        stack.callback(policy.train, training)
        policy.eval()
        if not episodes:
            return episodes
        envs = [stack.enter_context(new_env()) for _ in episodes[:width]]
        space: Any = envs[0].action_space

        def decide(observations: list[np.ndarray]) -> list[list[Any]]:
            output = policy(torch.as_tensor(np.array(observations), device=device))
            plans = own_plans(space, output.cpu().numpy())
            if epsilon:
                rows = np.flatnonzero(rng.random(len(plans)) < epsilon)
                for row, action in zip(rows, _random_actions(policy_space(space), len(rows), rng)):
                    plans[row] = [own_action(space, action)]
            return plans

        for first in range(0, len(episodes), width):
            if width == 1:  # for an environment that draws from the global streams
                seed_globals(episodes[first].seed)
            _play_together(envs, episodes[first : first + width], decide)
            for env, episode in zip(envs, episodes[first : first + width]):
                if recorder := outermost(env, gymnasium.wrappers.RecordEpisodeStatistics):
                    episode.total_reward = number(recorder.episode_returns)  # as in CleanRL
                if not math.isfinite(episode.total_reward):
                    cause = f"the episode of seed {episode.seed} returns {episode.total_reward}"
                    raise UserError(f"{cause}, so no score is true; mend the environment's reward")
                inspect(env, episode)
    return episodes


def _random_actions(space: Any, count: int, rng: np.random.Generator) -> np.ndarray:
    if isinstance(space, gymnasium.spaces.Box):
        return rng.uniform(-1, 1, (count, *space.shape))
    return rng.integers(space.n, size=count)


def _play_together(envs: list[gymnasium.Env], episodes: Sequence[Played], decide: Callable) -> None:
    live = []
    for env, episode in zip(envs, episodes):
        options = {"options": episode.options} if episode.options else {}
        live.append((env, episode, env.reset(seed=episode.seed, **options)[0]))
    while live:
        turn, live = zip(live, decide([obs for _, _, obs in live])), []
        for (env, episode, _), plan in turn:
            made = []
            for action in plan:
                obs, reward, episode.terminated, truncated, info = env.step(copy(action))
                made.append(action)
                episode.total_reward += number(reward)
                if (success := info.get("is_success", info.get("success"))) is not None:
                    episode.success = success is not False and bool(np.all(success))
                if episode.terminated or truncated:
                    break
            else:
                live.append((env, episode, obs))
            episode.plans.append(made)
