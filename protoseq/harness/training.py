"""The environments that a script trains on."""

from collections import deque
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete

from mazes import Maze, UserError
from protoseq.adapt import actions, carried
from protoseq.adapt.conversion import Converted
from protoseq.adapt.layers import Internal, changing, layers_above, outermost, wrapper_names
from protoseq.adapt.masks import NOTHING_LEGAL, legal_moves
from protoseq.adapt.trial import as_number, random_moves, told_success
from protoseq.randomness import own_randomness

from .copies import Copies
from .rewards import RewardSizes

_USUAL_ENVS, _MOVES_PER_ROUND = 16, 1200


class Episodes:
    """What the training's episodes have shown, on all its environments."""

    def __init__(self) -> None:
        self.returns: deque[float] = deque(maxlen=100)
        self.lengths: deque[int] = deque(maxlen=100)
        self.reward_sizes = RewardSizes()

    def add(self, rewards: list[float]) -> None:
        self.returns.append(sum(rewards))
        self.lengths.append(len(rewards))
        self.reward_sizes.add(rewards)


class TrainingEnv(Internal):
    """Takes a policy's actions, and gives a reward as a plain number."""

    def __init__(self, env: gymnasium.Env, episodes: Episodes | None = None) -> None:
        super().__init__(env)
        self._conversion = outermost(env, Converted)
        self._is_masked = bool(self._conversion and self._conversion.interface["masked"])
        self._own_actions: Any = env.action_space
        self._same_actions = isinstance(env.action_space, Discrete) and not env.action_space.start
        self.action_space = actions.policy_space(env.action_space, self._is_masked)
        self._episodes = episodes or Episodes()
        self._rewards: list[float] = []
        # Whether the latest episode terminated in a success. Where `info` does not tell, that is a
        # last reward above 0 and above all earlier ones.
        self.succeeded = False

    def is_legal(self, move: int) -> bool:
        """Whether the action mask, if there is one, allows this move now."""
        if not self._is_masked:
            return True
        legal = self._conversion.legal  # type: ignore[union-attr]
        if not legal.any():  # type: ignore[union-attr]
            raise UserError(NOTHING_LEGAL)
        return legal[move]  # type: ignore[index]

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self.succeeded, self._rewards = False, []
        return self.env.reset(**keywords)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._same_actions:
            action = actions.own_action(self._own_actions, action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        if type(reward) is not float:
            reward = as_number(reward)
        self._rewards.append(reward)
        if not (terminated or truncated):
            return obs, reward, False, False, info
        if terminated:
            told = told_success(info)
            self.succeeded = reward > max([0, *self._rewards[:-1]]) if told is None else told
        self._episodes.add(self._rewards)
        return obs, reward, bool(terminated), bool(truncated), info


def usual_num_envs(copies: Copies) -> int:
    """Many on a maze without wrappers, unless its episodes are long. Elsewhere one."""
    env = copies.first
    is_only_converted = isinstance(env, Converted) and env.env is env.made  # as new layouts are
    if not _has_maze(env) or not (copies.is_bare_maze or is_only_converted) or copies.why_alone:
        return 1
    fitting = _MOVES_PER_ROUND // env.get_wrapper_attr("maze").step_limit
    return min(max(fitting, 1), _USUAL_ENVS)


def training_envs(copies: Copies, count: int, episodes: Episodes) -> list[TrainingEnv]:
    name = copies.problem.args.env_id
    if count > 1 and copies.why_alone:
        raise UserError(f"{name} has one copy, since {copies.why_alone}; --num-envs must be 1")
    if count > 1 and not copies.habits.independent:
        cause = f"the copies of {name} affect each other, or do not repeat from their seeds"
        raise UserError(f"{cause}; --num-envs must be 1")
    envs = [copies.first] if copies.why_alone else [copies.another() for _ in range(count)]
    if not copies.is_bare_maze:
        carried.share_means(envs)
    return [TrainingEnv(env, episodes) for env in envs]


def check_spaces(env: gymnasium.Env, continuous: bool) -> None:
    """Refuse an environment that is not for this script."""
    if not isinstance(env.observation_space, Box):
        kind = type(env.observation_space).__name__
        advice = "pass the wrapper to maze_env.make(args, wrapper) instead"
        raise UserError(f"make_env gives {kind} observations, not an array; {advice}")
    space = env.action_space
    actions.check_actions(space)
    if isinstance(space, Box) and not continuous:
        raise UserError("this environment's actions are continuous; use gps_continuous_action.py")
    if continuous and not isinstance(space, Box):
        raise UserError("this environment's actions are discrete; use gps_plus.py")
    if isinstance(space, Box) and np.abs([space.low, space.high]).max() >= np.finfo("f").max / 2:
        clips = outermost(env, wrappers.ClipAction)
        advice = "drop ClipAction: ours need none" if clips else "give their Box finite bounds"
        raise UserError(f"this environment's actions are unbounded; {advice}")


def check_masks(copies: Copies) -> None:
    """A mask joins the observation inside `maze_env.make`, and must still be true outside it."""
    if copies.is_bare_maze:
        return
    conversion, problem = outermost(copies.first, Converted), copies.problem
    outside = layers_above(conversion or copies.first.unwrapped, copies.first)
    if not outside:
        return
    with own_randomness(), copies.lend(1, {}) as [env]:
        if conversion and problem.is_masked:
            changes_moves = any(isinstance(layer, gymnasium.ActionWrapper) for layer in outside)
            normalises = any(hasattr(layer, "obs_rms") for layer in outside)
            is_wrong = changes_moves or normalises or not _shows_its_mask(env, conversion)
        else:
            is_wrong = any(move.mask is not None for move in islice(random_moves(env, 1), 2))
    if is_wrong and problem.maze:
        raise UserError("our mazes take no action masks; a move into a wall is a bump")
    if is_wrong:
        cause = "a wrapper that adds a mask, or changes masked actions or observations, is too late"
        raise UserError(f"{cause}; pass it to maze_env.make(args, wrapper) instead")


def _shows_its_mask(env: gymnasium.Env, conversion: Any) -> bool:
    space = actions.policy_space(env.action_space, masked=True)
    for move in islice(random_moves(env, 1), 10):
        shown: Any = legal_moves(torch.as_tensor(move.obs)[None], space)
        if not move.ended and shown[0].tolist() != conversion.legal.tolist():
            return False
    return True


def _has_maze(env: gymnasium.Env) -> bool:
    return isinstance(getattr(env.unwrapped, "maze", None), Maze)


def has_a_mazes_rewards(env: gymnasium.Env) -> bool:
    """Then no return is above 1. Any wrapper that could change a reward counts against it."""
    harmless = gymnasium.ObservationWrapper, gymnasium.ActionWrapper
    return _has_maze(env) and not changing(layers_above(env.unwrapped, env), but=harmless)


def bare_maze(env: gymnasium.Env) -> Maze:
    """The maze, for a script that rebuilds observations and rewards from it.

    Only wrappers that leave those alone can be honoured, such as one that changes the moves.
    """
    others = changing(layers_above(env.unwrapped, env), but=(gymnasium.ActionWrapper,))
    wrong = [type(layer).__name__ for layer in others]
    if env.action_space != env.unwrapped.action_space:
        wrong = wrapper_names(env)
    if wrong:
        raise UserError(
            f"hindsight cannot honour the wrapper {wrong[0]}, since it rebuilds "
            "observations and rewards from the maze; only an ActionWrapper or TimeLimit works"
        )
    return env.get_wrapper_attr("maze")
