"""Small tasks with a known best return, each with a habit that once gave a wrong score."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.wrappers import RecordEpisodeStatistics
from user_envs import Task, registered


@registered(10)
class Sign(Task):
    """Name the one of three signs that is shown, for `pay`: at best 10 times that."""

    observation_space, action_space = Box(0, 2, (1,)), Discrete(3)
    made = 0

    def __init__(self, pay=1.0):
        self.pay = pay
        Sign.made += 1

    def draw(self):
        self.sign = int(self.np_random.integers(3))
        return self.sign

    def see(self):
        return np.float32([self.draw()])

    def act(self, action):
        return self.pay * float(action == self.sign), False


@registered(10)
class Gauge(Sign):
    """It reads 999 until the first move, so the best is 9 and a third."""

    def __init__(self, top=np.inf):
        super().__init__()
        self.observation_space = Box(-top, top, (1,))

    def see(self):
        sign = self.draw()
        return np.float32([sign if self.moves else 999])


@registered(10)
class Rota(Sign):
    """Each reset takes the next of `shifts`, which pay 1, 2, 3 and so on for any move."""

    def __init__(self, shifts=4):
        super().__init__()
        self.shifts, self.resets = shifts, 0

    def begin(self):
        self.resets += 1

    def act(self, action):
        return 1.0 + self.resets % self.shifts, False


@registered(10)
class Diary(Sign):
    """It opens its log when it is made, and writes a line for each episode that ends."""

    def __init__(self, render_mode=None):
        super().__init__()
        self.log = Path("diary.txt").open("w", buffering=1)  # noqa: SIM115
        self.render_mode = render_mode

    def act(self, action):
        if self.moves == 10:
            self.log.write("an episode\n")
        return super().act(action)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)

    def close(self):
        self.log.close()


class _Game(Sign):
    """Any move pays 1. A life has 7 moves, and a game three lives."""

    def act(self, action):
        return 1.0, self.moves == 21


class _EndsWithEachLife(gymnasium.Wrapper):
    is_over = True

    def reset(self, **keywords):
        if self.is_over:
            self.obs, _ = self.env.reset(**keywords)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.is_over, *rest = self.env.step(action)
        return self.obs, reward, self.unwrapped.moves % 7 == 0, *rest


class _BeginsAgain(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, *rest = self.env.step(action)
        return self.env.reset()[0] if terminated else obs, reward, terminated, *rest


def _recorded(recorder):
    if recorder == "monitor":
        from stable_baselines3.common.monitor import Monitor

        return Monitor(_Game())
    return RecordEpisodeStatistics(_Game())


@registered()
def ThreeLives(recorder="gymnasium"):
    return _EndsWithEachLife(_recorded(recorder))


@registered()
def BeginsAgain(recorder="gymnasium"):
    return _BeginsAgain(_recorded(recorder))


@registered(10)
class Shows(Sign):
    """From its `late`-th move on, it shows `value`, whatever its `space` says."""

    def __init__(self, space, value, late=0):
        super().__init__()
        self.observation_space, self.value, self.late = space, value, late
        self.age = 0

    def see(self):
        self.draw()
        self.age += 1
        space = self.observation_space
        return self.value if self.age > self.late else np.zeros(space.shape, space.dtype)


@registered(10)
class Fenced(Sign):
    """The action after the sign is illegal, and would pay most. `style` is how the mask says so."""

    def __init__(self, style):
        super().__init__()
        self.style, self.notes = style, {}

    def legal(self):
        return np.arange(3) != (self.sign + 1) % 3

    def see(self):
        obs = super().see()
        if self.style == "attribute":
            self.action_masks = self.legal()
        return obs

    def info(self):
        legal = self.legal()
        masks = {"additive": np.where(legal, 0, -np.inf), "one dict": legal, "odds": legal / 2}
        self.notes |= {"action_mask": masks[self.style]} if self.style in masks else {}
        return self.notes if self.style == "one dict" else dict(self.notes)

    def act(self, action):
        assert self.legal()[action]
        return super().act(action)


@registered(10)
class TwoLevers(Sign):
    action_space = MultiDiscrete([3, 2], start=[1, -1])

    def info(self):
        return {"action_mask": [np.arange(3) != self.sign, np.array([True, False])]}

    def act(self, action):
        assert action[0] - 1 != self.sign and action[1] == -1
        return 1.0, False


@registered(10)
class Timed(Sign):
    """Action 0 pays in the first half, and action 1 in the second. Nothing shows which it is."""

    def see(self):
        return np.float32([0])

    def act(self, action):
        return float(action == (self.moves > 5)), False


@registered(6)
class Remember(Task):
    """The sign shows only at the reset, and the last move must name it."""

    observation_space, action_space = Box(0, 1, (4,)), Discrete(3)

    def begin(self):
        self.sign = self.np_random.integers(3)

    def see(self):
        return np.float32([*np.eye(3)[self.sign] * (self.moves == 0), self.moves / 6])

    def act(self, action):
        return float(self.moves == 6 and action == self.sign), self.moves == 6


@registered(10)
class Dusty(Sign):
    """It draws from a RandomState inside an object, and keeps its last action, as MinAtar does."""

    class Core:
        random, last_action = None, 0

    def __init__(self):
        super().__init__()
        self.core = self.Core()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.core.random = np.random.RandomState(seed)
        return super().reset(seed=seed)

    def draw(self):
        self.sign = (self.core.random.randint(3) + self.core.last_action) % 3
        return self.sign

    def act(self, action):
        self.core.last_action = action
        return super().act(action)


@registered(10)
class Spaces(Sign):
    def __init__(self, observation_space=Sign.observation_space, action_space=Sign.action_space):
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space

    def see(self):
        self.draw()
        return np.zeros(self.observation_space.shape, self.observation_space.dtype)

    def act(self, action):
        assert action in self.action_space
        return 1.0, False
