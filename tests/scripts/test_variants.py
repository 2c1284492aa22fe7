"""What people do with a script: copy it, wrap its environment, and call it from a notebook."""

import json
import os
import sys
from pathlib import Path
from types import ModuleType

import gymnasium
import numpy as np
import pytest
import torch
from conftest import (
    MAZE_SCRIPTS,
    ROOT,
    assert_same_training,
    copy_of,
    python,
    tiny_args,
    tiny_flags,
)

import dqn
import evaluate
import gps
import maze_env
from maze_env import UserError

MIRROR = "gymnasium.wrappers.TransformAction({}, lambda move: 3 - move, None)"


def wrapped(source, wrapper):
    plain = "maze_env.make(args)"
    return copy_of(source, (plain, wrapper.format(plain)))


def run(script, name, *flags):
    script.train(script.parse_args(tiny_flags(name, *flags)))
    return json.loads(Path("run/test.json").read_text())


def assert_true_in(env, result, convert=int):
    """Each stored episode is what its moves give in `env`."""
    for episode in result["episodes"]:
        env.reset(seed=episode["seed"], options=episode)
        steps = [env.step(convert(move)) for move in "".join(episode["plans"])]
        assert [any(step[2:4]) for step in steps] == [False] * (len(steps) - 1) + [True]
        assert steps[-1][2] == episode["success"]
    assert 0 < result["asr"] < 1


def replayed(**flags):
    [again] = evaluate.collect(evaluate.Args((Path("run"),), script=Path("mine.py"), **flags))
    return json.loads(json.dumps(again["episodes"]))


@pytest.mark.parametrize("name", MAZE_SCRIPTS)
def test_scores_and_replays_are_those_of_the_wrapped_environment(name):
    result = run(wrapped(f"{name}.py", MIRROR), name, "--test-size", 60)
    assert_true_in(maze_env.MazeEnv("8x8"), result, lambda move: 3 - int(move))
    assert replayed() == result["episodes"]


def test_a_shared_flag_that_a_copy_declares_again_is_applied():
    script = copy_of("dqn.py", ("    gamma: Share", "    slip: float = 0.2\n    gamma: Share"))
    assert script.make_env(script.Args()).maze.slip == 0.2
    result = run(script, "dqn", "--test-size", 60)
    assert_true_in(maze_env.MazeEnv("8x8", slip=0.2), result)
    assert replayed() == result["episodes"]


def test_an_agent_is_not_played_without_its_wrappers():
    run(wrapped("dqn.py", MIRROR), "dqn")
    copy_of("dqn.py")
    with pytest.raises(UserError, match="make_env of mine.py has been edited since"):
        replayed()
    with pytest.raises(UserError, match="trained with TransformAction; the make_env of mine.py"):
        replayed(allow_edits=True)


def test_slipping_episodes_replay_from_their_seeds():
    result = run(gps, "gps", "--slip", 0.3, "--test-size", 60)
    assert_true_in(maze_env.MazeEnv("8x8", slip=0.3), result)
    assert evaluate.load("run").make_env().maze.slip == 0.3


def test_running_means_are_those_of_the_training():
    script = wrapped("dqn.py", "gymnasium.wrappers.NormalizeObservation({})")
    run(script, "dqn", "--total-timesteps", 400)
    assert run(script, "dqn")["episodes"] == replayed()
    script.train(script.parse_args(tiny_flags("dqn", "--run-dir", "alone")))
    assert_same_training("run", "alone")
    env = evaluate.load("run", script="mine.py").make_env()
    assert env.get_wrapper_attr("obs_rms").count > 200
    assert not env.get_wrapper_attr("update_running_mean")


@pytest.mark.parametrize("name", ["gps_her", "dqn_her"])
@pytest.mark.parametrize(
    "wrapper", ["TransformReward({}, lambda r: 2 * r)", "TransformObservation({}, abs, None)"]
)
def test_hindsight_refuses_a_wrapper_that_it_cannot_honour(name, wrapper):
    with pytest.raises(UserError, match=f"cannot honour the wrapper {wrapper.split('(')[0]}"):
        run(wrapped(f"{name}.py", f"gymnasium.wrappers.{wrapper}"), name)


def test_a_wrapper_that_loses_the_task_is_refused(monkeypatch):
    class Forgetful(gymnasium.Wrapper):
        def reset(self, seed=None, options=None):
            return self.env.reset(seed=seed)

    monkeypatch.setattr(dqn, "make_env", lambda args: Forgetful(maze_env.make(args)))
    with pytest.raises(UserError, match="must pass `options` on"):
        run(dqn, "dqn")


@pytest.mark.parametrize("name", ["gps", "temporl", "gps_continuous_action"])
def test_a_script_pasted_into_a_notebook(name, monkeypatch):
    cell = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", cell)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    real = maze_env.Run
    monkeypatch.setattr(maze_env, "Run", lambda args, *_, **__: sys.exit(f"seed {args.seed}"))
    with pytest.raises(SystemExit, match="seed 1"):  # the last lines train with the defaults
        exec(compile((ROOT / f"{name}.py").read_text("utf-8"), "<cell>", "exec"), vars(cell))
    monkeypatch.setattr(maze_env, "Run", real)

    result = cell.train(cell.parse_args(tiny_flags(name, "--total-timesteps", 50)))
    assert (
        result == json.loads(Path("run/test.json").read_text()) and result["script"] == "notebook"
    )
    agent = evaluate.load("run", script=cell)
    assert agent.plan(agent.make_env().reset()[0])


def test_a_checkpoint_never_chooses_what_is_imported():
    Path("trap.py").write_text("open('sprung', 'w')")
    dqn.train(tiny_args("dqn", "--env-id", "CartPole-v1", total_timesteps=50))
    checkpoint = torch.load("run/best.pt")
    args = checkpoint["args"] | {"env_id": "trap:CartPole-v1"}
    for change, message in [
        ({"script": str(Path("trap.py").resolve())}, "--script"),
        ({"script": "evaluate.py"}, "--script"),
        ({"env_id": args["env_id"], "args": args}, "--env-id trap:CartPole-v1"),
        ({"args": args}, "--env-id trap:CartPole-v1"),
    ]:
        torch.save(checkpoint | change, "other.pt")
        with pytest.raises(UserError, match=message):
            evaluate.load("other.pt")
    assert not Path("sprung").exists()


def test_tracking_mirrors_the_scores_offline():
    pytest.importorskip("wandb")
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    flags = tiny_flags("dqn", "--track", "--wandb-project-name", "trial")
    done = python(ROOT / "dqn.py", *flags, env=env)
    assert done.returncode == 0, done.stderr
    [log] = Path("wandb").glob("offline-*/*.wandb")  # inside `run`, it would watch itself
    assert b"val/asr" in log.read_bytes() and b"trial" in log.read_bytes()


def test_wrappers_before_ours_see_the_environments_own_observations():
    def double(env):
        return gymnasium.wrappers.TransformObservation(env, lambda cell: (cell + 2) % 16, None)

    obs, _ = maze_env.make(dqn.Args("FrozenLake-v1"), double).reset()
    assert np.flatnonzero(obs).tolist() == [2]
