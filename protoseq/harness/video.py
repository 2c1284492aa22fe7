"""GIFs of episodes, made without a display or ffmpeg."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

import mazes
from mazes import UserError

from .files import replacing
from .process import own_randomness, seed_globals
from .scoring import Played

EPISODES = 5  # in a video
NewScreen = Callable[[str], gymnasium.Env]  # takes a render_mode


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
    yield _picture(env)
    for left, action in zip(reversed(range(len(actions))), actions):
        env.step(copy(action))
        if left % (1 + len(actions) // 150) == 0:
            yield _picture(env)


def _picture(env: gymnasium.Env) -> Image.Image:
    """From 200 to 400 pixels on its longer side."""
    try:
        pixels = np.asarray(env.render())
    except Exception as error:
        advice = "; without a display, set MUJOCO_GL=egl or osmesa" * hasattr(
            env.unwrapped, "model"
        )
        raise UserError(f"cannot film: render() gives {error!r}{advice}") from error
    if pixels.ndim not in (2, 3):
        raise UserError("cannot film: this environment does not render as rgb_array")
    if pixels.dtype.kind in "fb" and pixels.max() <= 1:
        pixels = pixels * 255
    times = -(-200 // max(pixels.shape[:2]))
    image = Image.fromarray(pixels.astype(np.uint8).repeat(times, 0).repeat(times, 1))
    image.thumbnail((400, 400))
    return image


def frames(new_env: NewScreen, episode: Played) -> Iterator[Image.Image]:
    if sys.platform == "linux":  # pygame then looks for no display
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        env = new_env("rgb_array")
    except Exception as error:  # the same environment was made without a render_mode
        raise UserError(f"cannot film: render_mode='rgb_array' gives {error!r}") from error
    with env:
        seed_globals(episode.seed)
        episode.reset(env)
        task = episode.task
        yield from _maze_frames(env, episode, task) if task else _rendered_frames(env, episode)


def check_filming(new_env: NewScreen, unplayed: Played) -> None:
    """Fail now rather than after the training."""
    with own_randomness():
        list(frames(new_env, unplayed))


def write_gif(path: Path, new_env: NewScreen, episodes: Sequence[Played]) -> None:
    def images() -> Iterator[Image.Image]:
        for episode in episodes[:EPISODES]:
            for frame in frames(new_env, episode):
                yield frame
            yield from [frame] * 6  # a pause at the end

    rest = images()
    with own_randomness(), replacing(path) as file:
        next(rest).save(file, "GIF", save_all=True, append_images=rest, duration=110, loop=0)
