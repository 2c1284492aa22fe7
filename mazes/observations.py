"""The observations. Each takes cell indices, single or in arrays, and knows the walls."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.lib.stride_tricks import sliding_window_view

from .errors import UserError
from .grid import Walls

_EMPTY, _WALL, _START, _GOAL, _AGENT = GRID_COLOURS = np.array(
    [(1, 0, 0), (2, 7, 0), (11, 1, 0), (8, 2, 0), (10, 5, 0)], np.uint8
)
_AGENT_PATCH, _GOAL_PATCH = 7, 3
_THERMOMETER = 16


class Compact:
    """The way to the goal as the crow flies, and the surroundings and place of agent and goal.

    It has the same length on every map.
    """

    def __init__(self, walls: Walls) -> None:
        self._rows, self._columns = np.divmod(np.arange(walls.size), walls.shape[1])
        side = max(walls.shape)
        offset = np.r_[0:side, 1 - side : 0]  # so that a negative offset is its own index
        codes = [offset / 8, abs(offset) / 8, np.clip(offset / 2, -1, 1), np.sign(offset)]
        self._offset = np.stack(codes, axis=1, dtype=np.float32)

        def thermometer(length: int) -> np.ndarray:
            level = np.arange(length, dtype=np.float32)[:, None] * _THERMOMETER / length
            return np.clip(level - np.arange(_THERMOMETER, dtype=np.float32), 0, 1)

        def surroundings(patch: int) -> np.ndarray:
            padded = np.pad(walls, patch // 2, constant_values=True)
            patches = sliding_window_view(padded, (patch, patch)).reshape(walls.size, -1)
            row = thermometer(walls.shape[0])[self._rows]
            column = thermometer(walls.shape[1])[self._columns]
            return np.concatenate([patches, row, column], axis=1, dtype=np.float32)

        self._agent, self._goal = surroundings(_AGENT_PATCH), surroundings(_GOAL_PATCH)
        self._remembered = lru_cache(20_000)(self._join)  # a run meets the same few pairs
        bound = max(1, side / 8)
        self.space = Box(-bound, bound, self(0, 0, 0).shape, np.float32)

    def __call__(self, agent: Any, goal: Any, start: Any = None) -> np.ndarray:
        if type(agent) is int and type(goal) is int:
            return self._remembered(agent, goal).copy()
        return self._join(agent, goal)

    def _join(self, agent: Any, goal: Any) -> np.ndarray:
        down = self._offset[self._rows[goal] - self._rows[agent]]
        right = self._offset[self._columns[goal] - self._columns[agent]]
        return np.concatenate((down, right, self._agent[agent], self._goal[goal]), axis=-1)


class Places:
    """Where agent and goal are, and no wall: the encodings that GPS's actor gets beside the image.

    Each cell has `size` sinusoids of its row and its column (F.1.3).
    """

    def __init__(self, walls: Walls, size: int = 32) -> None:
        cells = np.stack(np.divmod(np.arange(walls.size), walls.shape[1]), axis=1)
        angles = cells[:, :, None] * 10_000 ** (-np.arange(size // 4) / (size // 4))
        codes = np.stack([np.sin(angles), np.cos(angles)], axis=3, dtype=np.float32)
        self._codes = codes.reshape(walls.size, size)
        self.space = Box(-1, 1, (2 * size,), np.float32)

    def __call__(self, agent: Any, goal: Any, start: Any = None) -> np.ndarray:
        return np.concatenate((self._codes[agent], self._codes[goal]), axis=-1)


class Grid:
    """The paper's image, [3, height, width]: MiniGrid's object, colour and state of each cell."""

    def __init__(self, walls: Walls) -> None:
        if min(walls.shape) < 4:
            raise UserError("the CNN needs a map of at least 4x4; use --observation compact")
        self._map = np.where(walls.ravel(), _WALL[:, None], _EMPTY[:, None])
        self.space = Box(0, 11, (3, *walls.shape), np.uint8)

    def __call__(self, agent: Any, goal: Any, start: Any = None) -> np.ndarray:
        images = np.repeat(self._map[None], np.size(agent), axis=0)
        each = np.arange(len(images))
        images[each, :, agent if start is None else start] = _START
        images[each, :, goal] = _GOAL
        images[each, :, agent] = _AGENT
        return images.reshape(np.shape(agent) + self.space.shape)


class Unmarked(Grid):
    """The paper's image without the mark on the start, which tells the training tasks apart."""

    def __call__(self, agent: Any, goal: Any, start: Any = None) -> np.ndarray:
        return super().__call__(agent, goal)


class Local(Grid):
    """The 7x7 cells of that image around the agent, with walls beyond the map."""

    def __init__(self, walls: Walls) -> None:
        padded = np.pad(walls, _AGENT_PATCH // 2, constant_values=True)
        super().__init__(padded)
        cells = np.arange(padded.size).reshape(padded.shape)
        self._windows = sliding_window_view(cells, (_AGENT_PATCH,) * 2).reshape(walls.size, -1)
        self.space = Box(0, 11, (3, _AGENT_PATCH, _AGENT_PATCH), np.uint8)

    def __call__(self, agent: Any, goal: Any, start: Any = None) -> np.ndarray:
        seen, middle = self._windows[agent], _AGENT_PATCH**2 // 2
        image = self._map[:, seen]
        for cell, colour in (agent if start is None else start, _START), (goal, _GOAL):
            image[:, seen == self._windows[cell, middle]] = colour[:, None]
        image[:, middle] = _AGENT
        return image.reshape(self.space.shape)


OBSERVATIONS: dict[str, Any] = {
    "compact": Compact,
    "grid": Grid,
    "unmarked": Unmarked,
    "local": Local,
    "places": Places,
    "encodings": partial(Places, size=128),  # all that GPS's actor sees under `image`
}
