"""The copies of an environment that a policy is scored on. They are made once."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import gymnasium

from mazes import UserError
from protoseq.adapt import carried
from protoseq.adapt.copies import (
    Habits,
    files_overwritten,
    new_copies_play_side_by_side,
    try_copies,
)
from protoseq.randomness import own_randomness

from .problem import Problem

_BATCH_NUMBERS = 250_000  # in one batch of a maze's observations: bounds the memory of a CNN


class Copies(ExitStack):
    """`width` of them play side by side. If `why_alone` has a reason, there is one copy in all,
    which a run also trains on. With `films`, one of them renders, and is the `screen`.
    """

    def __init__(self, problem: Problem, films: bool = False) -> None:
        super().__init__()
        self.problem, self.habits, self.why_alone = problem, Habits(), ""
        try:
            self._open(films)
        except BaseException:
            self.close()
            raise

    def _open(self, films: bool) -> None:
        problem = self.problem
        with files_overwritten() as logs:
            self._envs = [self.enter_context(closing(problem.new_env()))]
        self.is_bare_maze = bool(problem.maze) and self.first is self.first.unwrapped
        if self.is_bare_maze:  # its copies cost nothing, and have no habits
            self.width = _maze_width(self.first)
        else:
            self._try_a_second(logs)
            means = carried.carried_state(self.first)
            for env in self._envs:
                carried.freeze(env, means)
            self.habits = try_copies(self.first, None if self.why_alone else self._envs[1])
            self.width = problem.args.eval_envs if self.habits.independent else 1

        if self.why_alone:  # begin again, so that its log holds nothing of the trial
            self.close()
            self._envs = [self._screen() if films else self.another()]
            self.screen = self.first
        elif films:
            self.screen = self._screen()
        if not self.is_bare_maze:
            self._make_enough(self.width)

    @property
    def first(self) -> gymnasium.Env:
        return self._envs[0]

    def _try_a_second(self, logs: set[str]) -> None:
        if not self.problem.args.eval_envs:
            self.why_alone = "--eval-envs is 0"
            return
        try:
            with files_overwritten() as its_logs, own_randomness():
                self._envs.append(self.enter_context(closing(self.problem.new_env())))
                self._envs[1].reset(seed=1)
        except Exception as error:  # it has been made before, with the same settings
            self.why_alone = f"a second one fails with {error!r}"
            return
        if both := logs & its_logs:
            self.why_alone = f"each copy would overwrite {Path(min(both)).name}"

    def another(self) -> gymnasium.Env:
        """It is closed with the others."""
        try:
            return self.enter_context(closing(self.problem.new_env()))
        except Exception as error:
            cause = f"one more copy of {self.problem.args.env_id} fails with {error!r}"
            raise UserError(f"{cause}; lower --eval-envs, to 0 for one copy in all") from error

    def _screen(self) -> gymnasium.Env:
        try:
            return self.enter_context(closing(self.problem.new_env("rgb_array")))
        except Exception as error:  # the same environment was made without a render_mode
            raise UserError(f"cannot film: render_mode='rgb_array' gives {error!r}") from error

    def _make_enough(self, count: int) -> None:
        self._envs += [self.another() for _ in range(count - len(self._envs))]

    @contextmanager
    def scoring_on(self, envs: list[gymnasium.Env], means: carried.State) -> Iterator[None]:
        """They normalise by the training's `means`, and leave the training as it was."""
        with carried.borrowed(self.first) if self.why_alone else nullcontext():
            for env in [] if self.is_bare_maze else envs:
                carried.freeze(env, means)
            yield

    @contextmanager
    def lend(self, count: int, means: carried.State) -> Iterator[list[gymnasium.Env]]:
        self._make_enough(count)
        with self.scoring_on(self._envs[:count], means):
            yield self._envs[:count]


class NewCopies(Copies):
    """To replay a run from before format 5, which scored each episode on a new copy."""

    def _open(self, films: bool) -> None:
        self._envs, self.is_bare_maze = [self.another()], False
        if self.problem.maze:
            self.width = _maze_width(self.first)
        else:
            self.width = 25 if new_copies_play_side_by_side(self._frozen) else 1
        if films:
            self.screen = self._screen()

    def _frozen(self) -> gymnasium.Env:
        env = self.problem.new_env()
        carried.freeze(env, {})
        return env

    @contextmanager
    def lend(self, count: int, means: carried.State) -> Iterator[list[gymnasium.Env]]:
        with ExitStack() as stack:
            envs = [self.first]
            if self.width > 1:
                envs = [stack.enter_context(closing(self.problem.new_env())) for _ in range(count)]
            with self.scoring_on(envs, means):
                yield envs


def _maze_width(env: gymnasium.Env) -> int:
    shape = env.get_wrapper_attr("maze").observe.space.shape
    return max(1, _BATCH_NUMBERS // math.prod(shape))
