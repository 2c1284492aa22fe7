"""The three cliff worlds of "Towards TempoRL: Learning When to Act"."""

from pathlib import Path
from typing import Any, Literal, get_args

import gymnasium
import numpy as np

from .errors import UserError
from .grid import successors
from .pictures import picture

World = Literal["cliff", "bridge", "zigzag"]
_STEP_LIMIT = 100


class CliffEnv(gymnasium.Env[int, int]):
    """Walk from S to G (+1) without falling into an X (-1). The observation is the cell's index."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}
    observation_space: Any
    action_space: Any

    def __init__(self, world: World = "cliff", render_mode: str | None = None) -> None:
        if world not in get_args(World):
            raise UserError(f"unknown world {world!r}; there are {', '.join(get_args(World))}")
        rows = (Path(__file__).parent / "worlds" / f"{world}.txt").read_text().split()
        cells = "".join(rows)
        self._map, self.render_mode = np.array([list(row) for row in rows]), render_mode
        self._successor = successors(np.zeros((len(rows), len(rows[0])), bool)).tolist()
        self._reward = [{"G": 1.0, "X": -1.0}.get(cell, 0.0) for cell in cells]
        self._start = cells.index("S")
        self.observation_space = gymnasium.spaces.Discrete(len(cells))
        self.action_space = gymnasium.spaces.Discrete(4)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell, self._steps = self._start, 0
        return self._cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self._cell = cell = self._successor[self._cell][action]
        self._steps += 1
        reward = self._reward[cell]
        return cell, reward, reward != 0, self._steps >= _STEP_LIMIT and reward == 0, {}

    def render(self) -> Any:
        width = self._map.shape[1]
        agent = divmod(self._cell, width)
        if self.render_mode == "ansi":
            text = self._map.copy()
            text[agent] = "A"
            return "\n".join("".join(row) for row in text)
        if self.render_mode == "rgb_array":
            start, goal = divmod(self._start, width), divmod(self._reward.index(1), width)
            return np.array(picture(self._map == "X", start, goal, [agent]))
        return None
