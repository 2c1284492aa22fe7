"""GIFs of episodes, made without a display or ffmpeg."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import gymnasium
from PIL import Image

from mazes import UserError

from .environments import MakeEnv
from .files import replacing
from .playing import Played, own_randomness
from .scoring import BySeeds

EPISODES = 5  # in a video


def write_gif(path: Path, scoring: BySeeds, env: gymnasium.Env, episodes: Sequence[Played]) -> None:
    """Repeat `episodes` in `env`, which was made with `scoring.rendering()`."""

    def images() -> Iterator[Image.Image]:
        for episode in episodes:
            for frame in scoring.frames(env, episode):
                yield frame
            yield from [frame] * 6  # a pause at the end

    rest = images()
    with own_randomness(), env, replacing(path) as file:
        next(rest).save(file, "GIF", save_all=True, append_images=rest, duration=110, loop=0)


def check_filming(scoring: BySeeds, new_env: MakeEnv) -> None:
    """Fail now rather than after the training."""
    with own_randomness():
        try:
            env = new_env(scoring.rendering())
        except Exception as error:  # the same environment was made without a render_mode
            cause = f"render_mode='rgb_array' gives {error!r}"
            raise UserError(f"cannot film {scoring.args.env_id}: {cause}") from error
        with env:
            next(scoring.frames(env, scoring.episodes("test")[0]))
