"""GIFs of episodes, made without a display or ffmpeg."""

import os
import sys
from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

import mazes
from mazes import UserError
from protoseq.adapt.carried import State
from protoseq.adapt.conversion import Converted
from protoseq.adapt.layers import outermost
from protoseq.randomness import own_randomness, seed_globals

from .copies import Copies
from .files import replacing
from .playing import Played

EPISODES = 5  # in a video


def _maze_frames(env: gymnasium.Env, episode: Played, task: mazes.Task) -> Iterator[Image.Image]:
    """One picture before the first move, and one after each."""
    inner: Any = env.unwrapped
    path, decisions = [task.start], []
    yield mazes.picture(inner.walls, task.start, task.goal, path)
    for plan in episode.plans:
        decisions.append(path[-1])
        for move in plan:
            env.step(move)
            path.append(divmod(inner.cell, inner.walls.shape[1]))
            yield mazes.picture(inner.walls, task.start, task.goal, path, decisions)


def _rendered_frames(env: gymnasium.Env, episode: Played) -> Iterator[Image.Image]:
    """At most about 150 pictures of an episode."""
    actions = [action for plan in episode.plans for action in plan]
    conversion = outermost(env, Converted)
    yield _picture(env)
    for left, action in zip(reversed(range(len(actions))), actions):
        if conversion and not conversion.is_legal(action):
            return  # as with an early end, this episode has not repeated from its seed
        _, _, terminated, truncated, _ = env.step(copy(action))
        if left % (1 + len(actions) // 150) == 0:
            yield _picture(env)
        if terminated or truncated:
            return


def _picture(env: gymnasium.Env) -> Image.Image:
    """From 200 to 400 pixels on its longer side."""
    try:
        pixels = np.asarray(env.render())
    except Exception as error:
        is_mujoco = hasattr(env.unwrapped, "model")
        advice = "; without a display, set MUJOCO_GL=egl or osmesa" if is_mujoco else ""
        raise UserError(f"cannot film: render() gives {error!r}{advice}") from error
    if pixels.ndim not in (2, 3):
        raise UserError("cannot film: this environment does not render as rgb_array")
    if pixels.dtype.kind in "fb" and pixels.max() <= 1:
        pixels = pixels * 255
    times = -(-200 // max(pixels.shape[:2]))
    image = Image.fromarray(pixels.astype(np.uint8).repeat(times, 0).repeat(times, 1))
    image.thumbnail((400, 400))
    return image


def frames(copies: Copies, episode: Played, means: State) -> Iterator[Image.Image]:
    if sys.platform == "linux":  # pygame then looks for no display
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    env, task = copies.screen, episode.task
    with copies.scoring_on([env], means):
        seed_globals(episode.seed)
        episode.reset(env)
        yield from _maze_frames(env, episode, task) if task else _rendered_frames(env, episode)


def check_filming(copies: Copies, unplayed: Played) -> None:
    """Fail now rather than after the training."""
    with own_randomness():
        list(frames(copies, unplayed, {}))


def write_gif(path: Path, copies: Copies, episodes: Sequence[Played], means: State) -> None:
    def images() -> Iterator[Image.Image]:
        for episode in episodes[:EPISODES]:
            for frame in frames(copies, episode, means):
                yield frame
            yield from [frame] * 6  # a pause at the end

    rest = images()
    with own_randomness(), replacing(path) as file:
        next(rest).save(file, "GIF", save_all=True, append_images=rest, duration=110, loop=0)
