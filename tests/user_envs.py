"""Small tasks whose best return is known, each with a trait that has misled other libraries."""

from collections import OrderedDict

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


def registered(limit=None):
    def register(cls):
        gymnasium.register(f"{cls.__name__}-v0", cls, max_episode_steps=limit)
        return cls

    return register


class Task(gymnasium.Env):
    observation_space, action_space = Discrete(2), Discrete(2)

    def begin(self):
        pass

    def see(self):
        return 0

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.moves = 0
        self.begin()
        return self.see(), self.info()

    def step(self, action):
        self.moves += 1
        reward, ended = self.act(action)
        return self.see(), reward, ended, False, self.info()


@registered(20)
class Cue(Task):
    """Repeating the cue pays 1. Half the episodes also pay a jackpot at every move."""

    def __init__(self, bound=1.0, factor=1.0, jackpot=0.0):
        self.observation_space = Box(-bound, bound, (2,))
        self.factor, self.jackpot = factor, jackpot

    def begin(self):
        self.is_rich = self.jackpot and self.np_random.random() < 0.5

    def see(self):
        self.cue = self.np_random.integers(2)
        return np.float32([self.factor * self.cue, self.is_rich])

    def act(self, action):
        return float(action == self.cue) + self.jackpot * self.is_rich, False


@registered(20)
class RealCue(Cue):
    """Its continuous twin: an action of -1 or 1 repeats the cue, and one between pays in part."""

    action_space = Box(-1, 1, (1,))

    def act(self, action):
        right = (1 + float(action[0]) * (2 * self.cue - 1)) / 2
        return right + self.jackpot * self.is_rich, False


@registered(12)
class Lift(Task):
    """Go to the floor that is called. `top` and `order` change only what is declared."""

    action_space = Discrete(2, start=1)

    def __init__(self, top=30, order=("here", "called"), render_mode=None):
        self.observation_space = Dict(OrderedDict((key, Box(0, top, (1,))) for key in order))
        self.render_mode = render_mode

    def begin(self):
        self.here, self.called = self.np_random.choice([6, 12, 18, 24], 2, replace=False)

    def see(self):
        return {"called": np.float32([self.called]), "here": np.float32([self.here])}

    def info(self):
        return {"is_success": self.here == self.called, "floors": self.moves, "name": "lift"}

    def act(self, action):
        self.here += {1: -6, 2: 6}[action]
        self.here = np.clip(self.here, 0, 30)
        return (1.0, True) if self.here == self.called else (-0.1, False)

    def render(self):
        return np.full((3, 5, 3), [0.0, 0.5, 1.0])


@registered(3)
class Tap(Task):
    """It pays its action, whatever range is declared."""

    def __init__(self, top=1.0):
        self.action_space = Box(-top, top, (1,))

    def act(self, action):
        return float(action[0]), False


@registered(10)
class Shelf(Task):
    """Each of four places takes one box, for a reward of 1. A second box breaks it."""

    action_space = Discrete(4, start=3)

    def __init__(self, mask="info"):
        self.where, self.observation_space = mask, Discrete(5)
        if mask == "obs":
            self.observation_space = Dict(action_mask=MultiBinary(4), boxes=Discrete(5))
        if mask == "method":
            self.action_masks = lambda: self.free

    def begin(self):
        self.free = np.ones(4, np.int8)

    def see(self):
        both = {"action_mask": self.free.copy(), "boxes": self.moves}
        return both if self.where == "obs" else self.moves

    def info(self):
        return {"action_mask": self.free} if self.where == "info" and self.free.any() else {}

    def act(self, action):
        assert self.free[action - 3], "this place is taken"
        self.free[action - 3] = 0
        return 1.0, not self.free.any()


@registered(5)
class Joystick(Task):
    action_space = MultiDiscrete([3, 2])

    def action_masks(self):
        return [True, False, True, False, True]

    def act(self, action):
        assert action[0] != 1 and action[1] == 1
        return 0.0, False


@registered()
class Clock(Task):
    def act(self, action):
        return 1.0, self.moves == 1500


@registered(20)
class Risk(Task):
    def act(self, action):
        dies = action == 1 and self.np_random.random() < 0.05
        return -10.0 if dies else [0.1, 0.3][action], dies


@registered(8)
class Code(Task):
    """It pays for the presses 2, 1, and does not say that this is a success."""

    action_space = Discrete(3, start=1)

    def begin(self):
        self.last = None

    def act(self, action):
        opens, self.last = (self.last, action) == (2, 1), action
        return float(opens), opens


@registered(4)
class Depth(Task):
    observation_space = Dict(
        colour=Box(0, 255, (20, 20, 3), np.uint8), depth=Box(0, 65535, (20, 20, 1), np.uint16)
    )

    def __init__(self, brightest=255):
        self.brightest = brightest

    def see(self):
        colour = self.np_random.integers(self.brightest + 1, size=(20, 20, 3), dtype=np.uint8)
        return {"colour": colour, "depth": self.np_random.integers(4000, size=(20, 20, 1))}

    def act(self, action):
        return 0.0, False


@registered(4)
class Licensed(Risk):
    open_copies = 0

    def __init__(self):
        if Licensed.open_copies:
            raise RuntimeError("no licence left")
        Licensed.open_copies += 1

    def close(self):
        Licensed.open_copies = 0


@registered()
class Rent(Task):
    """Repeating a cue of three pays 1. On dear days each move costs a rent, whatever it is, and
    the episode ends at a time that the agent cannot see.
    """

    observation_space, action_space = MultiDiscrete([3, 2]), Discrete(3)

    def __init__(self, rent=3.0):
        self.rent = rent

    def begin(self):
        self.is_dear, self.paid = self.np_random.integers(2), 0

    def see(self):
        self.cue = self.np_random.integers(3)
        return self.cue, self.is_dear

    def info(self):
        return {"right": self.paid}

    def act(self, action):
        self.paid += action == self.cue
        return float(action == self.cue) - self.rent * self.is_dear, self.moves == 40


@registered(20)
class Stones(Task):
    """Six stones lead to a reward of 1. Action 0 waits, which is safe. Of the two others, the one
    that is shown jumps on, and the other ends the episode.
    """

    observation_space, action_space = MultiDiscrete([7, 2]), Discrete(3)

    def begin(self):
        self.stone = 0

    def see(self):
        self.side = self.np_random.integers(2)
        return self.stone, self.side

    def act(self, action):
        self.stone += action == self.side + 1
        has_fallen = action not in (0, self.side + 1)
        return float(self.stone == 6), has_fallen or self.stone == 6


@registered()
class Road(Task):
    """Ten calm moves, ten windy ones, and both again. Go straight (0), or lean into the gust."""

    observation_space, action_space = MultiDiscrete([41, 3]), Discrete(3)

    def see(self):
        self.gust = self.np_random.integers(1, 3) if self.moves // 10 % 2 else 0
        return self.moves, self.gust

    def act(self, action):
        return float(action == self.gust), self.moves == 40
