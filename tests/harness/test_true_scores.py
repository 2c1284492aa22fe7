"""An environment as users write it gets its true score, or a line that says why not."""

import json
from importlib import import_module
from itertools import count
from pathlib import Path

import faulty_envs
import numpy as np
import pytest
import torch
from conftest import assert_same_training, saved, tiny_args
from faulty_envs import SkipsFrames, true_return
from gymnasium import wrappers
from gymnasium.envs.toy_text import frozen_lake

import dqn
import evaluate
import gps_continuous_action
import maze_env
from maze_env import UserError
from protoseq.reports.groups import group_results

TRUE = pytest.approx(true_return(range(20_000, 20_008)))


def run(env, *flags, name="dqn", **keywords):
    env_id = env if "-v" in env or env == "CartPole" else f"faulty_envs:{env}-v0"
    flags = ["--env-id", "CartPole-v1", "--total-timesteps", 200, *flags]
    return import_module(name).train(tiny_args(name, *flags, env_id=env_id, env_kwargs=keywords))


def replay(folder="run"):
    return evaluate.collect(evaluate.Args((Path(folder),), replay=True))[0]


def wrap(monkeypatch, wrapper, script=dqn):
    monkeypatch.setattr(script, "make_env", lambda args: wrapper(maze_env.make(args)))


@pytest.mark.parametrize("env", ["Corridor", "OneSimulator"])
def test_copies_that_share_a_simulator_are_scored_one_at_a_time(env, capsys):
    assert run(env)["return"] == replay()["return"] == TRUE
    out, notes = capsys.readouterr()
    assert ("one at a time" in out) == (env == "OneSimulator") and not notes


def test_copies_are_the_same_or_a_line_says_so(capsys, monkeypatch):
    assert len({episode["return"] for episode in run("DrawnWhenMade")["episodes"]}) == 1
    assert not capsys.readouterr().err

    # Left unseeded, two lakes are now and then alike as far as the trial's moves reach.
    draw, seeds = frozen_lake.generate_random_map, count()
    monkeypatch.setattr(frozen_lake, "generate_random_map", lambda: draw(seed=next(seeds)))
    with pytest.raises(UserError, match="is another environment"):
        run("FrozenLake-v1", "--run-dir", "lake", map_name=None)


@pytest.mark.parametrize("env", ["OwnGenerator", "ForgetsSuper", "SeedsRandom"])
def test_an_ignored_seed_is_named_and_no_episode_counts_twice(env, capsys):
    assert len({episode["return"] for episode in run(env, "--test-size", 60)["episodes"]}) == 60
    assert capsys.readouterr().out.count("does not repeat from the seed") == 1


@pytest.mark.parametrize("setting", [*faulty_envs.RIGHT[:3], np.int64(5)])
def test_keywords_come_back_as_they_were_given(setting):
    assert run("Keyed", setting=setting)["return"] == replay()["return"] > 600


def test_a_list_is_not_the_tuple_of_a_run():
    run("Keyed", setting=(0, 3))
    with pytest.raises(UserError, match="--env-kwargs had other values"):
        run("Keyed", setting=[0, 3])


def test_an_object_is_known_again_but_never_rebuilt():
    table, other = np.ones((2, 5000))
    other[2500] = 2  # in a row that printing leaves out
    run("Keyed", setting=table)
    with pytest.raises(UserError, match="--env-kwargs had other values"):
        run("Keyed", "--total-timesteps", 300, setting=other)
    assert run("Keyed", "--total-timesteps", 300, setting=table.copy())["step"] == 300
    with pytest.raises(UserError, match="setting was an object.*env_kwargs="):
        replay()
    assert evaluate.load("run", env_kwargs={"setting": table}).make_env().unwrapped.bonus == 100


def halved(env):
    return wrappers.TransformReward(env, lambda reward: reward / 2)


@pytest.mark.parametrize(
    ("wrapper", "factor"),
    [
        (wrappers.NormalizeReward, 1),
        (lambda env: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(env)), 1),
        (lambda env: halved(wrappers.RecordEpisodeStatistics(env)), 1),
        (lambda env: halved(wrappers.NormalizeReward(env)), 0.5),
    ],
)
def test_the_score_is_the_tasks_own_return(wrapper, factor, monkeypatch):
    wrap(monkeypatch, wrapper)
    result = run("Corridor", "--val-frequency", 100)
    assert result["return"] / factor == TRUE
    validations = [e["return"] / factor for e in result["history"] if e["split"] == "val"]
    assert validations == pytest.approx([true_return(range(10_000, 10_005))] * 2)


def test_a_normalised_reward_resumes_exactly(monkeypatch):
    wrap(monkeypatch, wrappers.NormalizeReward)
    for steps, folder in (200, "run"), (400, "run"), (400, "alone"):
        run("Corridor", "--total-timesteps", steps, "--run-dir", folder)
    assert_same_training("run", "alone")


def test_what_other_code_scored_wrongly_is_scored_again(capsys):
    stored = run("Corridor") | {"return": 47}
    Path("run/test.json").write_text(json.dumps(stored))
    assert replay()["return"] == TRUE
    assert ", not 47" in capsys.readouterr().err

    state = saved("run") | {"script_hash": "of other code"}
    state["best"]["merit"] = [1e9, 1]
    torch.save(state, "run/resume.pt")
    run("Corridor", "--total-timesteps", 400)
    assert saved("run")["best"]["merit"][0] == pytest.approx(true_return(range(10_000, 10_005)))


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(("flags", "moves"), [([], 1000), (["--step-limit", 7], 7)])
def test_our_time_limit_counts_the_agents_moves(inside, flags, moves, monkeypatch, capsys):
    wrap(monkeypatch, SkipsFrames)
    if inside:
        monkeypatch.setattr(dqn, "make_env", lambda args: maze_env.make(args, SkipsFrames))
    result = run("Endless", *flags, "--test-size", 1, "--val-size", 1, "--learning-starts", 2000)
    assert (result["return"], result["cut"], result["moves_made"] % moves) == (4 * moves, 1, 0)
    out = capsys.readouterr().out
    assert f"Time limit: {moves} moves" in out and "100% cut" in out


@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("name", ["dqn", "dar", "gps"])
def test_success_counts_in_the_middle_of_a_plan(name, key):
    flags = ["--repeats", 10] if name == "dar" else []
    assert run("SucceedsMidway", *flags, name=name, key=key)["asr"] == 1


def test_one_nan_episode_is_an_error():
    with pytest.raises(UserError, match="seed 10003 returns nan"):
        run("OneNan")


def test_a_long_episode_is_counted(capsys):
    result = run("Long", "--test-size", 1, "--val-size", 1, "--learning-starts", 2000)
    assert result["moves_made"] == 2000 and "made 2000 moves" in capsys.readouterr().err


def test_the_environment_gets_a_copy_of_the_action():
    result = run("ScalesItsAction", name="gps_continuous_action")
    assert np.abs(np.concatenate(result["episodes"][0]["plans"])).max() <= 1


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        ("FourValues", {}, "API: .*old step API"),
        ("TakesNoSeed", {}, "API: .*seed"),
        ("TooLong", {}, r"has the shape \(3,\), but its space has \(2,\)"),
        ("CountsFromOne", {}, "holds 6, which its space does not allow"),
        ("PaysNone", {}, "API: .*reward"),
        ("OldGenerator", {}, "replaces its np_random"),
        ("Planes", {"shape": (4, 5, 9), "given": (9, 4, 5)}, r"\(9, 4, 5\), but its space has"),
    ],
)
def test_another_api_gets_one_line(env, keywords, message):
    with pytest.raises(UserError, match=message) as error:
        run(env, **keywords)
    assert "\n" not in str(error.value) and not list(Path().iterdir())


@pytest.mark.parametrize("after", [3, 150])
def test_the_environments_own_error_keeps_its_traceback(after):
    with pytest.raises(BrokenPipeError), maze_env.short_errors(dqn.Args()):
        run("LosesItsPipe", after=after)


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_what_cannot_be_filmed():
    with pytest.raises(UserError, match="cannot film"):
        run("DrawsForHumans", "--capture-video")


@pytest.mark.parametrize(
    ("shape", "axes", "shown"),
    [
        ((4, 5, 16), "guess", "an image of shape (4, 5, 16)"),
        ((4, 5, 16), "channels-last", "an image of shape (16, 4, 5)"),
        ((17, 8, 9), "channels-first", "an image of shape (17, 8, 9)"),
        ((4, 5, 5), "flat", "a vector of shape (100,), for the MLP"),
    ],
)
def test_the_start_shows_what_the_network_sees(shape, axes, shown, capsys):
    run("Planes", "--image-axes", axes, shape=shape)
    out = capsys.readouterr().out
    assert f"Input: {shown}" in out and "Time limit: 30 moves" in out
    assert evaluate.load("run").args.image_axes == axes


def test_clip_action_is_to_be_dropped(monkeypatch):
    wrap(monkeypatch, wrappers.ClipAction, gps_continuous_action)
    with pytest.raises(UserError, match="drop ClipAction"):
        run("Pendulum-v1", name="gps_continuous_action")


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize(
    ("env_ids", "names"),
    [
        (["CartPole", "CartPole-v1"], ["CartPole-v1"]),
        (["Corridor", "os:Corridor-v0"], ["Corridor-v0 (faulty_envs)", "Corridor-v0 (os)"]),
    ],
)
def test_environments_are_grouped_by_what_they_are(env_ids, names):
    results = [run(each, "--seed", k, "--run-dir", k) for k, each in enumerate(env_ids)]
    assert [group.maze for group in group_results(results)] == names
