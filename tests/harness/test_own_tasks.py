"""With default settings, a user's own task gets the right result, and nothing is lost."""

import csv
import json
import shutil
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import user_envs
from conftest import (
    BOTH_PRESETS,
    ROOT,
    assert_same_training,
    columns,
    copy_of,
    saved,
    tiny_args,
    train,
)
from gymnasium import wrappers
from PIL import Image

import dqn
import evaluate
import gps
import maze_env
import temporl
from experiments import plot, sweep
from maze_env import UserError
from protoseq.adapt.measuring import DECLARED
from protoseq.harness.problem import Problem
from protoseq.harness.training import TrainingEnv
from protoseq.reports.groups import group_results

CONTINUOUS = "gps_continuous_action"


def run(env, *flags, name="dqn", **keywords):
    env_id = env if "-v" in env else f"user_envs:{env}-v0"
    args = tiny_args(name, "--env-id", env_id, "--total-timesteps", 200, *flags)
    return import_module(name).train(replace(args, env_kwargs=keywords))


def play(agent, env, seed):
    """The return and the actions of `predict`, as a user would drive it."""
    (obs, info), state, total, actions, ended = env.reset(seed=seed), None, 0, [], False
    while not ended:
        mask = info.get("action_mask", getattr(env.unwrapped, "action_masks", lambda: None)())
        action, state = agent.predict(obs, state, action_masks=mask)
        obs, reward, terminated, truncated, info = env.step(action[()])
        total, actions, ended = total + reward, [*actions, action.tolist()], terminated or truncated
    return total, actions


def assert_plays_its_test(agent, env, result):
    for episode in result["episodes"]:
        assert play(agent, env, episode["seed"])[1] == sum(episode["plans"], [])


# An agent knows its spaces

LEARNS = [
    "--total-timesteps",
    "2500",
    "--train-frequency",
    "2",
    "--batch-size",
    "32",
    "--layers",
    "32",
    "--gamma",
    "0.8",
]
OTHERWISE_DECLARED = [{"top": 60}, {"order": ("called", "here")}]


def test_an_agent_takes_its_environments_own_observations_however_they_are_declared():
    result = run("Lift", *LEARNS)
    assert result["asr"] == 1
    agent = evaluate.load("run")
    assert_plays_its_test(agent, gymnasium.make("Lift-v0"), result)
    assert_plays_its_test(agent, agent.make_env(), result)
    batch = {"here": np.float32([[6], [24]]), "called": np.float32([[12], [12]])}
    assert agent.predict(batch)[0].tolist() == [2, 1]
    with pytest.raises(UserError, match="no observation of the agent's environment"):
        agent.plan(np.zeros(2))

    for k, keywords in enumerate(OTHERWISE_DECLARED):
        other = evaluate.load("run", env_kwargs=keywords)
        assert_plays_its_test(other, other.make_env(), result)
        for steps in 1, 2:  # it keeps the meaning when it is resumed, too
            flags = "--weights-from", "run", "--run-dir", k, "--total-timesteps", steps
            assert run("Lift", *LEARNS, *flags, **keywords)["episodes"] == result["episodes"]


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.FrameStackObservation])
def test_an_agent_with_wrappers_around_ours_plays_on_its_make_env(wrapper, monkeypatch):
    size = [2] * (wrapper is wrappers.FrameStackObservation)
    monkeypatch.setattr(dqn, "make_env", lambda args: wrapper(maze_env.make(args), *size))
    result = run("Acrobot-v1", "--step-limit", 20, "--total-timesteps", 600)
    agent = evaluate.load("run", script=dqn)
    assert_plays_its_test(agent, agent.make_env(), result)
    if not size:
        assert_plays_its_test(agent, gymnasium.make("Acrobot-v1", max_episode_steps=20), result)


def test_continuous_actions_keep_their_size_or_the_start_is_refused():
    first = run("Tap", "--run-dir", "first", "--total-timesteps", 1, name=CONTINUOUS)
    flags = "--weights-from", "first", "--total-timesteps", 1
    assert run("Tap", *flags, name=CONTINUOUS, top=4)["return"] == first["return"]
    with pytest.raises(UserError, match="beyond the actions' bounds here"):
        run("Tap", *flags, "--run-dir", "narrow", name=CONTINUOUS, top=0.5)


def test_a_start_whose_inputs_mean_something_else_is_refused_by_name():
    run("Cue", "--run-dir", "cue")  # two numbers and two actions, as in the lift
    with pytest.raises(UserError, match="observation is .* in the run on user_envs:Cue-v0"):
        run("Lift", "--weights-from", "cue")


def test_a_film_of_floats_is_bright_and_large_and_make_env_renders():
    run("Lift", "--capture-video")
    film = Image.open("run/test.gif").convert("RGB")
    assert film.size == (200, 120) and film.getpixel((0, 0)) == (0, 127, 255)
    assert evaluate.load("run").make_env("rgb_array").render_mode == "rgb_array"


# Declared bounds do not decide what it sees


@pytest.mark.parametrize(
    "keywords", [{"bound": 999}, {"bound": np.inf, "factor": 5000}, {"factor": 1e-4}]
)
def test_a_cue_is_followed_whatever_its_bounds_and_size(keywords):
    flags = *LEARNS, "--total-timesteps", 800, "--gamma", 0
    assert run("Cue", *flags, **keywords)["return"] == 20


@pytest.mark.parametrize(("brightest", "top"), [(255, 1), (3, 3)])
def test_no_channel_of_an_image_drowns_another(brightest, top):
    args = dqn.Args("Depth-v0", env_kwargs={"brightest": brightest})
    seen = maze_env.make(args).reset(seed=0)[0]
    assert seen.max((1, 2)) == pytest.approx([top, top, top, 1], abs=0.02)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"])
def test_true_bounds_set_the_scale(env_id):
    measured, declared = (
        Problem(dqn.Args(env_id), maze_env.make, interface=x).new_env() for x in (None, DECLARED)
    )
    assert measured.interface["parts"] == declared.interface["parts"]


# Masks


@pytest.mark.parametrize("mask", ["info", "method", "obs"])
@pytest.mark.parametrize("name", [*BOTH_PRESETS, "gps_plus", "dqn --explore-sequences"])
def test_no_illegal_move_is_made_and_plans_hold_what_was(name, mask):
    name, *flags = name.split()
    result = run("Shelf", *flags, name=name, mask=mask)
    assert all(sorted(sum(e["plans"], [])) == [3, 4, 5, 6] for e in result["episodes"])
    seen = columns("run")[0]
    assert (seen[:, :5].argmax(1) + seen[:, 5:].sum(1) == 4).all()  # the boxes, and the free places
    agent = evaluate.load("run")
    assert play(agent, gymnasium.make("Shelf-v0", mask=mask), 0)[0] == 4

    obs, _ = (env := agent.make_env()).reset()
    for _ in range(4):
        obs, *_ = env.step(first := agent.plan(obs)[0])
        assert env.get_wrapper_attr("executed") == first


def test_a_plan_ends_before_its_illegal_move_and_is_replayed_with_that_outcome():
    args = gps.Args("Shelf-v0", gamma=0.5, sequence_length=3, store_suffixes=False)
    env = TrainingEnv(gps.make_env(args))
    states, rewards, *ends = gps.follow(env, env.reset()[0], [1, 1, 2])
    assert (rewards, ends) == ([1], [False, False])
    stored = gps.subsequences([1, 1, 2], states, rewards, False, 4, args)
    assert [row[1:4] for row in stored] == [(x, 1, 0.5) for x in ([1, 4, 4], [1, 1, 4], [1, 1, 2])]
    with pytest.raises(UserError, match="the action mask forbids the action 4"):
        env.step(1)
    skips = temporl.sub_skips(0, 3, "ab", [1], False, args)
    assert skips == [("a", (0, k), 1, 0.5, "b") for k in range(3)]


def test_masks_of_several_parts_and_a_mask_that_is_missing():
    result = run("Joystick", name="dar")
    assert {tuple(move) for e in result["episodes"] for move in sum(e["plans"], [])} <= {
        (0, 1),
        (2, 1),
    }
    with pytest.raises(UserError, match="give it as action_masks"):
        evaluate.load("run").plan(0)


def test_a_mask_that_cannot_be_honoured_is_refused(monkeypatch):
    class Masker(gymnasium.Wrapper):
        def action_masks(self):
            return [1, 0]

    monkeypatch.setattr(dqn, "make_env", lambda args: Masker(maze_env.make(args)))
    with pytest.raises(UserError, match=r"maze_env.make\(args, wrapper\)"):
        run("Risk")
    monkeypatch.setattr(dqn, "make_env", lambda args: maze_env.make(args, Masker))
    assert run("Risk")["return"] == pytest.approx(2)


def test_a_mask_that_the_trial_never_met_is_not_ignored(monkeypatch):
    monkeypatch.setattr(
        user_envs.Clock, "info", lambda env: {"action_mask": [1, 0]} if env.moves > 500 else {}
    )
    with pytest.raises(UserError, match="action_mask came late"):
        run("Clock")


# Limits and presets

ONCE = ["--val-size", "1", "--test-size", "1", "--learning-starts", "5000"]


def test_an_episode_that_ends_by_itself_is_whole_and_a_cut_is_in_every_title(capsys):
    assert run("Clock", *ONCE)["return"] == 1500
    run("Clock", *ONCE, "--step-limit", 9, "--run-dir", "cut")
    for folder in "run", "cut":
        capsys.readouterr()
        evaluate.main(evaluate.Args((Path(folder),)))
        assert ("cut test episodes short: up to 100%" in capsys.readouterr().out) == (
            folder == "cut"
        )


def pays_ten(env):
    return wrappers.TransformReward(env, lambda reward: 10 * reward)


def sticky(env):
    return wrappers.StickyAction(env, 0.25)


@pytest.mark.parametrize("name", [*BOTH_PRESETS, "gps_plus"])
def test_targets_are_clamped_only_where_no_return_passes_1(name, monkeypatch):
    def clamps(folder, *flags):
        ceilings = set()
        with monkeypatch.context() as patch:
            patch.setattr(script, taker, lambda *x: ceilings.add(x[-1]) or target(*x))
            train(name, *flags, total_timesteps=150, run_dir=folder)
        return ceilings == {1}

    script, taker = import_module(name), "td_loss" if name == "gps_plus" else "td_target"
    target = getattr(script, taker)

    assert clamps("maze") and not clamps(
        "other", "--env-id", "CartPole-v1", "--preset", script.Args.preset
    )
    for wrapper in pays_ten, sticky:
        monkeypatch.setattr(f"{name}.make_env", lambda args, w=wrapper: maze_env.make(args, w))
        assert clamps(wrapper.__name__) == (wrapper is sticky)


def test_an_environment_that_allows_one_copy_is_trained_and_scored_on_it(monkeypatch, capsys):
    monkeypatch.setattr(user_envs.Licensed, "open_copies", 0)
    assert (
        run("Licensed")["episodes"] == run("Risk", "--run-dir", "a", "--step-limit", 4)["episodes"]
    )
    assert (
        "since a second one fails with RuntimeError('no licence left')" in capsys.readouterr().out
    )
    assert_same_training("run", "a")


# A run is what it says, and nothing is lost


def test_weights_from_is_never_ignored():
    for seed in 1, 2:
        train("dqn", seed=seed, run_dir=f"source{seed}", total_timesteps=1)
    Path("run").mkdir(), Path("run/mine.pt").touch()
    with pytest.raises(UserError, match="no checkpoint file at nowhere"):
        train("dqn", weights_from="nowhere")
    assert saved(train("dqn", weights_from="source1", total_timesteps=1))["start"] == "DQN on 8x8"
    with pytest.raises(UserError, match="--weights-from was source1, not source2"):
        train("dqn", weights_from="source2")
    shutil.move("source1", "moved")
    assert saved(train("dqn", weights_from="moved"))["step"] >= 600


def test_a_warm_start_whose_first_save_failed_starts_again(monkeypatch):
    train("dqn", run_dir="source", total_timesteps=1)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(maze_env.Run, "_save", None)
        train("dqn", weights_from="source")
    assert Path("run/best.pt").exists() and "start" in saved(train("dqn", weights_from="source"))


def test_a_decoder_that_was_put_in_the_runs_folder_is_named():
    Path("run").mkdir()
    shutil.copy(ROOT / "tests/format_3/decoder.pt", "run")
    train("gps")
    [group] = group_results(evaluate.collect(evaluate.Args((Path("run"),))))
    assert group.method == "GPS (decoder=decoder.pt)"


def test_runs_of_an_edited_environment_are_no_seeds_of_one_method(monkeypatch, capsys):
    monkeypatch.syspath_prepend(".")
    text = "import gymnasium, user_envs\ngymnasium.register('Mine-v0', user_envs.Cue, {})\n"
    args = sweep.Args(("dqn",), ("mine:Mine-v0",), (1,), out=Path("runs"), dry_run=True)
    for seed, more in enumerate(["", "order_enforce=True", "order_enforce=True  # a remark\n"], 1):
        Path("mine.py").write_text(text.format(f"max_episode_steps=5, {more}"))
        [folder] = sweep.folders(replace(args, seeds=(seed,)))
        run("mine:Mine-v0", "--seed", seed, "--run-dir", folder)
    del sys.modules["mine"], gymnasium.registry["Mine-v0"]
    groups = group_results(evaluate.collect(evaluate.Args((Path("runs"),))))
    assert sorted(list(group.runs) for group in groups) == [[1], [2, 3]]
    sweep.main(replace(args, seeds=(1, 2)))
    assert capsys.readouterr().err.count("mine.py changed since") == 1


# Scores of one's own


def test_a_number_in_info_reaches_every_report(capsys):
    flags = "--info-keywords", "floors"
    results = [run("Lift", *flags, "--run-dir", f"runs/{n}", name=n) for n in ("dqn", "gps")]
    for result in results:
        moves = [sum(map(len, episode["plans"])) for episode in result["episodes"]]
        assert [episode["info"]["floors"] for episode in result["episodes"]] == moves
        assert result["info/floors"] == np.mean(moves)
    evaluate.main(evaluate.Args((Path("runs"),), export=Path("runs.csv")))
    out = capsys.readouterr().out
    assert "| floors" in out and "floors by episode: Wilcoxon" in out
    assert "Return by episode: Wilcoxon" in out and "McNemar" in out

    rows = list(csv.DictReader(Path("runs.csv").read_text().splitlines()))
    assert [float(row["floors"]) for row in rows] == [each["info/floors"] for each in results]
    assert [float(row["return"]) for row in rows] == [each["return"] for each in results]
    plot.curves((Path("runs"),), Path("a.svg"), "floors")
    assert "Validation: floors" in Path("a.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("key", "message"), [("floor", "which has is_success"), ("name", "number")]
)
def test_a_wrong_keyword_is_refused_before_the_training(key, message):
    with pytest.raises(UserError, match=message):
        run("Lift", "--info-keywords", key)
    assert not Path("run").exists()


def test_the_documented_wrapper_scores_a_maze():
    page = (ROOT / "docs/comparing.md").read_text("utf-8")
    wrapper = page[page.index("class Revisits") :].partition("```")[0]
    edits = ("def make_env", f"{wrapper}\n\ndef make_env"), ("make(args)", "make(args, Revisits)")
    script = copy_of("dqn.py", *edits)
    result = script.train(script.Args(**vars(tiny_args("dqn", "--info-keywords", "revisits"))))
    for episode in result["episodes"]:
        cells = [(env := maze_env.MazeEnv("8x8")).reset(options=episode)[1]["cell"]]
        cells += [env.step(int(move))[4]["cell"] for move in episode["plans"]]
        assert episode["info"]["revisits"] == len(cells) - len(set(cells))


def test_a_function_stands_in_the_table_against_every_seed(capsys):
    def rule(obs):
        return 1 + (obs["called"][0] > obs["here"][0])

    for seed in 1, 2:
        run("Lift", "--seed", seed, "--run-dir", f"runs/{seed}")
    agent = evaluate.load("runs/1")
    result = evaluate.score(rule, "Rule", agent, "runs/rule")
    assert result == json.loads(Path("runs/rule/test.json").read_text()) and result["asr"] == 1
    for episode in result["episodes"]:
        obs, _ = gymnasium.make("Lift-v0").reset(seed=episode["seed"])
        assert len(episode["plans"]) == abs(obs["called"] - obs["here"]) / 6
    capsys.readouterr()
    evaluate.main(evaluate.Args((Path("runs"),), reference="Rule"))
    out, notes = capsys.readouterr()
    assert "| Rule " in out and "| 1 / 2 " in out and not notes

    with pytest.raises(UserError, match="gave 0, which is no action"):
        evaluate.score(lambda obs: 0, "Wrong", agent, "wrong")
    with pytest.raises(UserError, match="holds a trained run"):
        evaluate.score(rule, "Rule", agent, "runs/2")
    assert torch.load("runs/2/best.pt")["seed"] == 2
