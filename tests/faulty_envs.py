"""A corridor, and copies of it that each have one fault or habit of real environments."""

import os
import random

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


def registered(limit=30):
    def register(cls):
        gymnasium.register(f"{cls.__name__}-v0", cls, max_episode_steps=limit)
        return cls

    return register


@registered()
class Corridor(gymnasium.Env):
    """Any action is a step on. It pays the place that it leaves, which starts from 0 to 1."""

    observation_space, action_space, length = Box(0, 20, (1,)), Discrete(2), 6

    def draw(self):
        return self.np_random.random()

    def see(self):
        return np.float32([self.place])

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.moves = self.draw(), 0
        return self.see(), {}

    def step(self, action):
        self.place, self.moves = self.place + 1, self.moves + 1
        return self.see(), self.place - 1, self.moves == self.length, False, self.info()


def true_return(seeds):
    return np.mean([15 + 6 * np.random.default_rng(seed).random() for seed in seeds])


@registered()
class OneSimulator(Corridor):
    world = {}
    place = property(lambda self: self.world["x"], lambda self, x: self.world.update(x=x))


@registered()
class DrawnWhenMade(Corridor):
    def __init__(self):
        self.start = np.random.random()

    def draw(self):
        return self.start


@registered()
class OwnGenerator(Corridor):
    def __init__(self):
        self.draw = np.random.default_rng(7).random


@registered()
class ForgetsSuper(Corridor):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@registered()
class SeedsRandom(Corridor):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)


@registered()
class Keyed(Corridor):
    """Pays 100 more a move if its setting is the one that the test gave."""

    def __init__(self, setting):
        self.bonus = 100 * (setting.sum() > 0 if hasattr(setting, "sum") else setting in RIGHT)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.bonus, *rest


RIGHT = [(0, 3), {3: 10}, {(1, 2): 5}, 5]


@registered(None)
class Endless(Corridor):
    length = None

    def step(self, action):
        return super().step(action)[0] * 0, 1.0, False, False, {}


@registered(2000)
class Long(Endless):
    pass


@registered()
class SucceedsMidway(Corridor):
    def __init__(self, key):
        self.key = key

    def info(self):
        return {self.key: True} if self.moves == 3 else {}


@registered()
class OneNan(Corridor):
    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.place = np.nan if seed == 10_003 else self.place
        return obs, info

    def see(self):
        return np.nan_to_num(super().see())


@registered()
class ScalesItsAction(Corridor):
    action_space = Box(-1, 1, (1,))

    def step(self, action):
        action += 5
        return super().step(action)


@registered()
class FourValues(Corridor):
    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        return obs, reward, done, info


@registered()
class TakesNoSeed(Corridor):
    def reset(self):
        return super().reset()


@registered()
class TooLong(Corridor):
    observation_space = Box(0, 20, (2,))

    def see(self):
        return np.zeros(3, np.float32)


@registered()
class CountsFromOne(Corridor):
    observation_space = Discrete(6)

    def see(self):
        return self.moves + 1


@registered()
class PaysNone(Corridor):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, None, *rest


@registered()
class OldGenerator(Corridor):
    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.RandomState(seed)
        return super().reset()


@registered()
class Planes(Corridor):
    def __init__(self, shape, given=None):
        self.observation_space, self.given = Box(0, 1, shape, np.uint8), given or shape

    def see(self):
        return np.zeros(self.given, np.uint8)


@registered()
class LosesItsPipe(Corridor):
    def __init__(self, after):
        self.left = after

    def step(self, action):
        if (left := self.left) == 0:
            read, write = os.pipe()
            os.close(read)
            os.write(write, b"step")
        self.left = left - 1
        return super().step(action)


@registered()
class DrawsForHumans(Corridor):
    def __init__(self, render_mode=None):
        assert render_mode in (None, "human")


class SkipsFrames(gymnasium.Wrapper):
    def step(self, action):
        steps = []
        while len(steps) < 4 and not (steps and any(steps[-1][2:4])):
            steps.append(self.env.step(action))
        return steps[-1][0], sum(step[1] for step in steps), *steps[-1][2:]
