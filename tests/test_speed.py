"""That the benchmark runs and counts rightly. How fast anything is, no test decides."""

from importlib.util import find_spec

import pytest
from conftest import ROOT

from experiments import _timing, speed
from maze_env import UserError

SHORT = ["--total-timesteps", "1200", "--val-frequency", "400", "--buffer-size", "500", "--no-cuda"]


def test_a_run_and_its_floor():
    trace, floor = _timing.floor(["--use-gumbel", *SHORT])
    assert [step for step, *_ in trace.curve] == [400, 800, 1200]
    assert trace.steps >= 1200 and floor > 0 and trace.seconds_to(2) == float("inf")


def steps(trace):
    return [step for step, *_ in trace.curve]


@pytest.mark.parametrize("library", ["stable_baselines3", "sbx"])
def test_other_libraries_train_on_the_environment(library):
    pytest.importorskip(library)
    assert steps(_timing.train_library(library, SHORT)) == [400, 800, 1200]


CART_POLE = [*SHORT, "--env-id", "CartPole-v1", "--val-size", "2"]


@pytest.mark.parametrize("goal, expected", [(1, [400]), (501, [400, 800, 1200])])
def test_a_run_ends_at_its_goal(goal, expected):
    """Every episode of CartPole earns from 1 to 500."""
    assert steps(_timing.train("dqn", CART_POLE, goal)) == expected


@pytest.mark.skipif(not find_spec("rl_zoo3"), reason="needs rl_zoo3")
@pytest.mark.parametrize("goal, expected", [(1, [400]), (501, [400, 800, 1200])])
def test_the_zoo_is_validated_in_the_same_way(goal, expected):
    assert steps(_timing.train_zoo(CART_POLE, goal)) == expected


def test_another_checkout(tmp_path):
    assert steps(_timing.train_in(ROOT, SHORT)) == [400, 800, 1200]
    with pytest.raises(UserError, match="needs a checkout"):
        speed.main(speed.Args(against=tmp_path))


def test_spread():
    assert speed._spread([3, float("inf"), 1.04], 1) == "3.0 (1.0 to never)"
