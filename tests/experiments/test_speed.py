"""That the benchmark runs and counts rightly. How fast anything is, no test decides."""

import math
from importlib.util import find_spec

import pytest
from conftest import ROOT, command, saved, tiny_flags

from experiments import _timing, speed
from maze_env import UserError
from protoseq import gps

SHORT = [
    "--total-timesteps",
    "1200",
    "--val-frequency",
    "400",
    "--buffer-size",
    "500",
    "--no-cuda",
    "--val-size",
    "2",
]


def test_a_run_is_timed_from_its_log():
    marks = _timing.timed_run(ROOT / "dqn.py", SHORT)
    assert [mark.step for mark in marks] == [400, 800, 1200]
    assert 0 < marks[0].seconds < marks[2].seconds and _timing.seconds_to(2, marks) == math.inf


def test_a_run_ends_at_its_goal():
    """Every episode of CartPole earns 1 or more. This run would take days."""
    flags = [*SHORT, "--env-id", "CartPole-v1", "--total-timesteps", "1e10", "--save-seconds", "1"]
    marks = _timing.timed_run(ROOT / "dqn.py", flags, goal=1)
    assert _timing.seconds_to(1, marks) == marks[0].seconds


def test_the_floor_counts_the_target_actor_once_for_each_update():
    flags = tiny_flags("gps", "--batch-size", 13, "--learning-starts", 0)  # no other batch has 13
    gps.train(args := gps.parse_args(flags))
    assert _timing.actor_calls(args)[13] == saved("run")["step"] // 16
    assert _timing.floor(flags) > 0


@pytest.mark.parametrize("library", ["stable_baselines3", "sbx", "zoo"])
def test_other_libraries_are_validated_in_the_same_way(library):
    if not find_spec(library.replace("zoo", "rl_zoo3")):
        pytest.skip(f"needs {library}")
    flags = ["--env-id", "CartPole-v1", "--library", library, "--run-dir", "run", "--test-size", 1]
    command(ROOT / "experiments/_sb3_dqn.py", *SHORT, *flags)
    assert [e["step"] for e in saved("run")["history"] if e["split"] == "val"] == [400, 800, 1200]


def test_another_checkout_is_timed_by_its_own_script(tmp_path, capsys, monkeypatch):
    with pytest.raises(UserError, match="needs a checkout"):
        speed.main(speed.Args(against=tmp_path))
    (tmp_path / "gps.py").touch()

    def timed_run(script, *_):
        return [_timing.Mark(10, 7 if script.parent == tmp_path else 3, 0.98)]

    monkeypatch.setattr(speed, "timed_run", timed_run)
    speed.main(speed.Args(parts=(), against=tmp_path))
    rows = capsys.readouterr().out.splitlines()
    assert "other version | 7.0" in rows[-4] and "| 3.0" in rows[-3]


def test_spread():
    assert speed._spread([3, math.inf, 1.04]) == "3.0 (1.0 to never)"
