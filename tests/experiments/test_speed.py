"""That the benchmark runs and counts rightly. How fast anything is, no test decides."""

import math
from importlib.util import find_spec

import pytest
from conftest import ROOT, command, saved

from experiments import speed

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
    marks = speed.timed_run(ROOT / "dqn.py", SHORT)
    assert [mark.step for mark in marks] == [400, 800, 1200]
    assert 0 < marks[0].seconds < marks[2].seconds


@pytest.mark.parametrize("library", ["stable_baselines3", "sbx"])
def test_other_libraries_are_validated_in_the_same_way(library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    flags = ["--env-id", "CartPole-v1", "--library", library, "--run-dir", "run", "--test-size", 1]
    command(ROOT / "experiments/_sb3_dqn.py", *SHORT, *flags)
    assert [e["step"] for e in saved("run")["history"] if e["split"] == "val"] == [400, 800, 1200]


def test_any_commands_are_timed_side_by_side(capsys, monkeypatch):
    def timed_run(script, _):
        return [speed.Mark(10, 1, 0.5), speed.Mark(20, 5 if "old" in str(script) else 2, 0.98)]

    monkeypatch.setattr(speed, "timed_run", timed_run)
    speed.main(speed.Args(parts=("solve",), commands=("old/gps.py", "gps.py")))
    old, new = (row.split("|")[2:4] for row in capsys.readouterr().out.strip().splitlines()[-2:])
    assert [cell.split()[0] for cell in old + new] == ["4.0", "5.0", "10.0", "2.0"]


def test_the_moves_that_fill_the_buffer_are_not_timed():
    assert speed._rate([speed.Mark(3000, 2, 0), speed.Mark(3100, 12, 0)], 3000) == 10


def test_spread():
    assert speed._spread([3, math.inf, 1.04]) == "3.0 (1.0 to never)"
