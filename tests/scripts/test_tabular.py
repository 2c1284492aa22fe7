import csv
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import temporl_tabular as tabular
from maze_env import CliffEnv

PATHS = {"cliff": "111333333333000", "bridge": "1133333333300", "zigzag": "11113333000333311113"}


@pytest.mark.parametrize("world", PATHS)
def test_worlds(world):
    env = gymnasium.make("maze_env:Cliff-v0", world=world).unwrapped
    check_env(env)
    for moves, end in [
        (PATHS[world], (1, True, False)),
        ("33", (-1, True, False)),
        ("0" * 100, (0, False, True)),
    ]:
        env.reset()
        outcomes = [env.step(int(move))[1:4] for move in moves]
        assert outcomes == [(0, False, False)] * (len(moves) - 1) + [end]


def test_updates_by_hand():
    agent = tabular.Agent(4, 1, tabular.Args(max_skip=3, gamma=0.5))
    agent.q[1] = [0.8]
    agent.learn([0], 0, [0], 1, False)
    agent.learn([0, 1], 0, [0, -1], 2, True)  # longer skips would have fallen in too
    assert agent.q[:2] == [[0.2], [pytest.approx(-0.1)]]
    assert agent.skip_q[:2] == [[[0.2, -0.25, -0.25]], [[-0.5, -0.5, -0.5]]]


def test_greedy_episode_takes_the_longest_tied_skip():
    agent = tabular.Agent(60, 4, tabular.Args(max_skip=10))
    agent.q = [[1, 0, 0, 0]] * 60
    assert agent.greedy_episode(CliffEnv()) == (0, 10)


def test_schedules():
    assert tabular.epsilons("linear", 3) == [1, 0.5, 0]
    assert tabular.epsilons("log", 6) == pytest.approx([1, 0.1, 0.01, 1e-3, 1e-4, 1e-5])
    assert tabular.epsilons("constant", 2) == [0.1, 0.1]


def test_speed_up():
    slow, quick = np.array([0, 0, 0, 0, 0, 0.6]), np.array([0, 0.5, 1, 1, 1, 1])
    assert [tabular.speed_up(slow, quick, level) for level in (0.5, 1)] == ["3.0", "–"]


def test_temporl_learns_the_cliff_with_few_decisions():
    result = tabular.train(tabular.Args(schedule="constant", episodes=500))
    assert result.returns[-50:].min() == 1 and result.decisions[-50:].mean() < 8


@pytest.mark.parametrize(("table", "count"), [(1, 18), (2, 48)])
def test_tables(table, count, capsys):
    tabular.main(tabular.Args(table=table, num_seeds=2, episodes=5, csv="out/rows.csv"))
    rows = list(csv.DictReader(Path("out/rows.csv").read_text().splitlines()))
    assert list(rows[0]) == ["world", "schedule", "agent", "max_skip", "auc", "decisions"]
    assert len({(r["world"], r["schedule"], r["max_skip"]) for r in rows}) == len(rows) == count
    assert all((row["agent"] == "Q-learning") == (row["max_skip"] == "1") for row in rows)
    assert capsys.readouterr().out.count("| zigzag") == sum(r["world"] == "zigzag" for r in rows)
    tables = np.load(next(Path("runs").glob("*/zigzag_log_7/q_tables.npz")))
    assert tables["skip_q"].shape == (2, 60, 4, 7)
