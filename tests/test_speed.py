"""That the benchmark runs and counts rightly. How fast anything is, no test decides."""

import pytest

from experiments import speed

SHORT = ["--total-timesteps", "1200", "--val-frequency", "400", "--buffer-size", "500", "--no-cuda"]


def test_a_run_and_its_floor():
    trace, floor = speed._floor(["--use-gumbel", *SHORT])
    assert [step for step, *_ in trace.curve] == [400, 800, 1200]
    assert trace.steps >= 1200 and floor > 0 and trace.seconds_to(2) == float("inf")


def test_stable_baselines3_trains_on_the_environment():
    pytest.importorskip("stable_baselines3")
    assert [step for step, *_ in speed._train_sb3(SHORT).curve] == [400, 800, 1200]


def test_spread():
    assert speed._spread([3, float("inf"), 1.04], 1) == "3.0 (1.0 to never)"
