"""Tuning, a memory and an export, each as the docs show it."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import filelock
import gymnasium
import habit_envs  # noqa: F401
import numpy as np
import pytest
import torch
from conftest import ROOT, SCRIPTS, blocks, copy_of, edits, python, tiny_args, train
from gymnasium import wrappers

import dqn
import evaluate
import maze_env
from maze_env import UserError

# Tuning


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_stops_where_on_validation_says_so(name):
    seen = {}

    def stop_at_400(step, scores):
        seen[step] = scores
        return step == 400

    args = tiny_args(name, total_timesteps=5000)
    result = import_module(name).train(args, on_validation=stop_at_400)
    assert list(seen) == [200, 400] and result["val"] == seen[result["best_step"]]
    assert 400 <= result["step"] == result["moves_made"] < 600
    assert import_module(name).train(args) == result  # it is finished


def test_an_error_in_it_leaves_no_lock_thread_or_environment_open(monkeypatch):
    def prune(step, scores):
        raise KeyError

    closed, threads = [], threading.active_count()
    monkeypatch.setattr(habit_envs.Sign, "made", 0)
    monkeypatch.setattr(habit_envs.Sign, "close", lambda env: closed.append(env))
    with pytest.raises(KeyError):
        dqn.train(args := tiny_args("dqn", "--env-id", "Sign-v0"), prune)
    others = [thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__]
    assert len(others) <= threads and len(closed) == habit_envs.Sign.made
    with filelock.FileLock("run/.lock", timeout=0):
        assert not Path("run/test.json").exists()
    assert dqn.train(args)["step"] == 600


@pytest.mark.parametrize(("flags", "usual"), [([], 1000), (["--env-id", "Sign-v0"], 100)])
def test_a_run_without_a_test_is_tested_later(flags, usual, capsys):
    result = dqn.train(tiny_args("dqn", *flags, test_size=0, test_frequency=200))
    assert not {"asr", "return", "episodes"} & result.keys()
    assert "test" not in {entry["split"] for entry in result["history"]}
    evaluate.main(evaluate.Args((Path("run"),)))
    out = capsys.readouterr().out
    assert "Test:" not in out and "DQN (val split)" in out and "on the validation episodes" in out

    [later] = evaluate.collect(evaluate.Args((Path("run"),), replay=True))
    at_once = dqn.train(tiny_args("dqn", *flags, test_size=usual, run_dir="other"))
    assert json.loads(json.dumps(later["episodes"])) == at_once["episodes"]


def test_two_runs_at_once_in_one_process_are_refused():
    def start_another(step, scores):
        with ThreadPoolExecutor() as pool, pytest.raises(UserError, match="its own process"):
            pool.submit(train, "dqn", run_dir="other").result()
        return True

    assert dqn.train(tiny_args("dqn"), start_another)["step"] < 600


def test_the_documented_study():
    pytest.importorskip("optuna")
    [study] = blocks("docs/tuning.md", "python")
    Path("study.py").write_text(study.replace("100_000, 20, (1, 2, 3)", "100, 2, (1,)"))
    done = python("study.py")
    assert done.returncode == 0, done.stderr
    runs = [json.loads(path.read_text()) for path in sorted(Path("runs").rglob("test.json"))]
    *trials, winner = runs
    assert [("asr" in run, run["seed"]) for run in runs] == [(0, 100), (0, 101), (1, 1)]
    assert winner["args"]["learning_rate"] in [run["args"]["learning_rate"] for run in trials]


# A memory

REMEMBER = "--env-id Remember-v0 --total-timesteps 4000 --exploration-steps 1000 --no-cuda"
REMEMBER += " --val-frequency 1000 --train-frequency 4 --layers 32 32 --run-dir run"


def with_a_memory():
    page = (ROOT / "docs/variant.md").read_text("utf-8")
    return copy_of("dqn.py", *edits(page.partition("## Give the agent a memory")[2]))


def test_the_documented_memory_is_kept_and_reset_everywhere():
    script = with_a_memory()
    assert script.train(script.parse_args(REMEMBER.split()))["return"] == 1
    assert dqn.train(dqn.parse_args([*REMEMBER.split(), "--run-dir", "without"]))["return"] < 0.5
    [again] = evaluate.collect(evaluate.Args((Path("run"),), script=Path("mine.py")))
    assert again["return"] == 1

    agent = evaluate.load("run", script="mine.py")
    env = agent.make_env()
    with pytest.raises(UserError, match="give plan episode_start"):
        agent.plan(env.reset()[0])
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        for move in range(6):
            obs, reward, *_ = env.step(agent.plan(obs, episode_start=move == 0)[0])
        assert reward == 1

    envs = gymnasium.make_vec("Remember-v0", 4, vector_kwargs={"autoreset_mode": "SameStep"})
    (obs, _), state, starts, total = envs.reset(seed=0), None, None, 0
    for _ in range(5 * 6):
        actions, state = agent.predict(obs, state, starts)
        obs, rewards, starts, *_ = envs.step(actions)
        total += rewards.sum()
    assert total == 4 * 5
    with pytest.raises(UserError, match="an agent with a memory cannot be exported"):
        agent.export("a.pt2")


def test_a_memory_stays_with_its_episode_when_others_end():
    """Side by side, episodes of different lengths must go as each does alone."""
    script = with_a_memory()
    flags = "--env-id CartPole-v1 --total-timesteps 1 --val-size 1 --test-size 20 --no-cuda"
    wide, alone = (
        script.train(script.parse_args([*flags.split(), "--eval-envs", n, "--seed", "3"]))[
            "episodes"
        ]
        for n in "81"
    )
    assert wide == alone and len({episode["return"] for episode in wide}) > 1


# Handing over

PLAY = """
import json, sys, numpy as np
{planner}
plans = [plan(obs) for obs in np.load("obs.npy")]
assert not {{"maze_env", "mazes", "protoseq"}} & sys.modules.keys()
print(json.dumps(plans))
"""
ONNX = """
import onnxruntime
session = onnxruntime.InferenceSession("agent.onnx")
def plan(obs):
    actions, length = session.run(["actions", "length"], {"observation": obs})
    return actions[:length].tolist()
"""


def observations(agent):
    env, seen = agent.make_env(), []
    env.action_space.seed(0)
    for seed in range(10):
        seen.append(env.reset(seed=seed)[0])
        seen += [env.step(env.action_space.sample())[0] for _ in range(3)]
    return np.array(seen)


@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [
        ("gps", [], "pt2"),
        (
            "gps_plus",
            ["--env-id", "Acrobot-v1", "--step-limit", 20, "--layers", 128, 128],
            "onnx",
        ),
    ],
)
def test_an_export_plays_the_agents_plans_without_this_project(name, flags, kind):
    export, planner = blocks("docs/runs.md", "python")
    if kind == "onnx":
        pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
        export, planner = export.replace('"agent.pt2"', '"agent.onnx"'), ONNX
    train(name, *flags, run_dir="runs/mine")
    exec(export, names := {})
    seen = observations(names["agent"])
    if kind == "onnx":  # far from the start too, where the plans differ
        space = names["agent"].make_env().observation_space
        space.seed(0)
        seen = np.array([*seen, *(space.sample() for _ in range(100))])
    np.save("obs.npy", seen)
    done = python("-c", PLAY.format(planner=planner), env=None)
    own = [names["agent"].plan(obs, deterministic=True) for obs in seen]
    assert json.loads(done.stdout or "0") == own, done.stderr
    assert len(set(map(str, own))) > 1


@pytest.mark.parametrize(
    "words",
    [
        "dqn --env-id habit_envs:Gauge-v0",
        "temporl --env-id toy_envs:Habits-v0 --env-kwargs observation=photo",
        "dar --env-id toy_envs:Habits-v0 --env-kwargs observation=image",
        "gps --preset image",
        "gps_continuous_action --preset mujoco --normalize-moves 100",
    ],
)
def test_an_export_converts_as_the_agent_does(words):
    agent = evaluate.load(train(*words.split(), total_timesteps=150))
    agent.export("a.pt2")
    planner = torch.export.load("a.pt2").module()
    for seed, obs in enumerate(observations(agent)):
        torch.manual_seed(seed)
        actions, length = planner(torch.as_tensor(obs))
        torch.manual_seed(seed)
        np.testing.assert_allclose(actions[:length], agent.plan(obs), atol=1e-5)


@pytest.mark.parametrize(
    ("env_id", "wrap", "cause"),
    [
        ("FrozenLake-v1", None, "a Discrete, MultiDiscrete or MultiBinary observation"),
        ("user_envs:Lift-v0", None, "a Dict or Tuple"),
        ("Taxi-v4", None, "action masks"),
        ("Sign-v0", wrappers.TimeAwareObservation, "the wrapper TimeAwareObservation"),
    ],
)
def test_what_cannot_be_exported_is_named(env_id, wrap, cause, monkeypatch):
    if wrap:
        monkeypatch.setattr(dqn, "make_env", lambda args: wrap(maze_env.make(args)))
    agent = evaluate.load(train("dqn", "--env-id", env_id, total_timesteps=1), script=dqn)
    with pytest.raises(UserError, match=re.escape(cause)):
        agent.export("a.pt2")
    assert not Path("a.pt2").exists()
