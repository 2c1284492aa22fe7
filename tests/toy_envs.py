"""Small environments, written with the habits that people have."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces

OBSERVATIONS = {
    "float64": spaces.Box(0, 1000, (2,), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "huge bounds": spaces.Box(-3e38, 3e38, (2, 2)),
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([2, 3]),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]),
    "nested": spaces.Dict(
        a=spaces.Box(0, 1), b=spaces.Dict(c=spaces.Discrete(2), d=spaces.Text(3))
    ),
    "image": spaces.Box(0, 255, (5, 6, 3), np.uint8),
    "photo": spaces.Box(0, 255, (40, 40), np.uint8),
    "image and number": spaces.Dict(a=spaces.Box(0, 1, (2, 5, 5)), b=spaces.Discrete(2)),
    "film": spaces.Box(0, 255, (600, 600, 3), np.uint8),
    "text": spaces.Text(3),
}
ACTIONS = {
    "shifted": spaces.Discrete(3, start=5),
    "many": spaces.Discrete(11),
    "several": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "switches": spaces.MultiBinary([1, 2]),
    "a thousand": spaces.Discrete(1000),
    "too many": spaces.MultiBinary(20),
    "pair": spaces.Tuple([spaces.Discrete(2)]),
    "box": spaces.Box(np.array([[0.0], [-50]]), np.array([[1.0], [-10]]), dtype=np.float64),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
}


class Habits(gymnasium.Env):
    """It pays by chance, in NumPy's types, and tells of success only when there is one."""

    def __init__(self, observation="float64", action="shifted", ends=True, shared_chance=False):
        self.observation_space, self.action_space = OBSERVATIONS[observation], ACTIONS[action]
        self.observation_space.seed(0)  # or each copy would be another environment
        self.obs, self.ends, self.shared_chance = (
            self.observation_space.sample(),
            ends,
            shared_chance,
        )
        if observation == "huge bounds":
            self.obs = np.ones((2, 2))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if self.shared_chance and seed is not None:
            random.seed(seed)
        return self.obs, {}

    def step(self, action):
        assert (
            self.action_space.dtype is None
            or np.asarray(action, self.action_space.dtype) in self.action_space
        )
        draw = (random if self.shared_chance else self.np_random).random()
        reward, done = np.float32(draw * np.sum(action)), np.bool_(self.ends and draw < 0.2)
        return self.obs, reward, done, False, {"is_success": True} if done and draw < 0.1 else {}


class Ledge(gymnasium.Env):
    """Two states. From the first, any action pays 1 and ends the episode half the time; otherwise
    it leads to the second. There, any action pays 4 and ends it.
    """

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        first, self.state = self.state == 0, 1
        return 1, 1.0 if first else 4.0, not first or self.np_random.random() < 0.5, False, {}


class Dial(gymnasium.Env):
    """Earn 1 a move by matching the number that is shown, and less by missing it."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        return self.shown, 1 - abs(action[0] / 5 - 1 - self.shown[0]), False, False, {}


gymnasium.register("Habits-v0", Habits)
gymnasium.register("Ledge-v0", Ledge)
gymnasium.register("Dial-v0", Dial, max_episode_steps=10)
