"""Loading a trained agent, asking it for plans, and filming it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import MAZE_SCRIPTS, train
from PIL import Image

import evaluate
from maze_env import UserError


@pytest.mark.parametrize("name", MAZE_SCRIPTS)
def test_plans_are_those_of_the_test(name):
    folder = train(name, **{"use_gumbel": False} if "gps" in name else {})
    agent = evaluate.load(folder)
    env = agent.make_env()
    for episode in json.loads((folder / "test.json").read_text())["episodes"]:
        plan = agent.plan(env.reset(options=episode)[0])
        assert "".join(map(str, plan)).startswith(episode["plans"][0])


def test_predict_keeps_the_rest_of_each_plan(monkeypatch):
    agent, plans = evaluate.load("shipped"), iter([[1, 2, 3], [0], [3, 3], [2, 1]])
    obs = agent.make_env().reset()[0]
    with pytest.raises(UserError, match="one observation"):
        agent.plan([obs, obs])
    monkeypatch.setattr(agent, "_plans", lambda batch, *_: [next(plans) for _ in batch])
    state, made = None, []
    for starts in [True, True], [False, False], [True, False]:
        actions, state = agent.predict(np.stack([obs, obs]), state, np.array(starts))
        made.append(actions.tolist())
    assert made == [[1, 0], [2, 3], [2, 3]]
    action, state = agent.predict(obs, state[:1])
    assert action == 1 and np.ndim(action) == 0


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_stable_baselines3_evaluates_an_agent():
    sb3 = pytest.importorskip("stable_baselines3.common.evaluation")
    torch.manual_seed(0)
    agent = evaluate.load("shipped")
    env = agent.make_env()
    env.reset(seed=0)
    assert sb3.evaluate_policy(agent, env, 20)[0] > 0  # a failed episode earns -2.5 or less
    agent = evaluate.load(train("gps_continuous_action", "--step-limit", 20))
    assert -330 < sb3.evaluate_policy(agent, agent.make_env(), 2)[0] < 0


def film(path, **flags):
    evaluate.main(evaluate.Args((Path(path),), video=Path("a.gif"), **flags))
    return Image.open("a.gif").convert("RGB")


def test_a_video_shows_the_marks_or_the_task_given():
    Path("map.txt").write_text("B...\n....\n....\n..A.\n")
    folder = train("dqn", env_id="map.txt")
    Path("map.txt").unlink(), (folder / "test.json").unlink()  # unfinished, on another machine

    def colours(picture, *cells):
        return [picture.getpixel((96 * column + 48, 96 * row + 48)) for row, column in cells]

    agent_and_goal = [(214, 64, 58), (58, 166, 85)]
    assert colours(film(folder), (3, 2), (0, 0)) == agent_and_goal
    assert colours(film(folder, start=(1, 1), goal=(2, 3)), (1, 1), (2, 3)) == agent_and_goal
    for flags, message in [
        ({"start": (1, 1)}, "go together"),
        ({"start": (1, 1), "goal": (9, 9)}, "not an open cell"),
        ({"start": (1, 1), "goal": (1, 1)}, "no moves lead"),
    ]:
        with pytest.raises(UserError, match=message):
            film(folder, **flags)


def test_the_shipped_agent_solves_its_maze():
    [result] = evaluate.collect(evaluate.Args((Path("shipped"),)))
    assert result["asr"] > 0.97 and result["per"] > 0.9 and film("shipped").size == (384, 384)
