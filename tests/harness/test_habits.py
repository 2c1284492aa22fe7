"""With default settings, an environment's habits give no wrong score and lose no file."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gymnasium
import habit_envs
import numpy as np
import pytest
import torch
from conftest import BOTH_PRESETS, assert_same_training, columns, saved, tiny_args
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import dqn
import evaluate
import maze_env
from maze_env import UserError
from protoseq.harness.rewards import RewardSizes

LEARNS = "--total-timesteps 1500 --train-frequency 2 --batch-size 32 --layers 32 --gamma 0.5"
LEARNS += " --learning-rate 0.01 --val-frequency 500 --test-size 30"


def run(env, flags="", name="dqn", **keywords):
    words = ["--env-id", f"habit_envs:{env}-v0", "--total-timesteps", 200, *flags.split()]
    return import_module(name).train(replace(tiny_args(name, *words), env_kwargs=keywords))


# The copies that are scored on


@pytest.mark.parametrize("shifts", [2, 4, 5, 10])
def test_scenarios_that_come_in_turn_are_all_tested(shifts):
    assert run("Rota", "--test-size 20", shifts=shifts)["return"] == 10 * (1 + shifts) / 2


@pytest.mark.parametrize(("flags", "copies"), [("", 9), ("--eval-envs 3", 4), ("--eval-envs 0", 2)])
def test_a_few_copies_are_made_and_all_before_the_training(flags, copies, monkeypatch):
    monkeypatch.setattr(habit_envs.Sign, "made", 0)
    args = tiny_args("dqn", "--env-id", "Sign-v0", "--test-size", 50, *flags.split())
    made = []
    dqn.train(args, lambda step, scores: made.append(habit_envs.Sign.made))
    assert made == [copies] * 3 and habit_envs.Sign.made == copies


def test_scoring_on_the_trainings_own_copy_changes_neither(monkeypatch):
    def normalised(args):
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(maze_env.make(args)))

    monkeypatch.setattr(dqn, "make_env", normalised)
    flags = "--total-timesteps 600"
    own, apart = run("Sign", f"{flags} --eval-envs 0"), run("Sign", f"{flags} --run-dir apart")
    assert own["episodes"] == apart["episodes"] and own["history"] == apart["history"]
    assert_same_training("run", "apart")


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(("flags", "filmed"), [("", 0), ("--capture-video", 5)])
def test_a_log_keeps_every_line_also_when_the_agent_is_loaded(flags, filmed):
    run("Diary", flags)
    lines = 200 // 10 + 5 + 8 + filmed  # training, validation and the test
    assert Path("diary.txt").read_text() == "an episode\n" * lines
    assert evaluate.load("run").plan(np.float32([1]))
    assert Path("diary.txt").read_text() == "an episode\n" * lines


def test_of_tied_validations_the_later_policy_is_kept():
    assert run("Rota", "--total-timesteps 600", shifts=1)["best_step"] == 600


@pytest.mark.parametrize("recorder", ["gymnasium", "monitor"])
@pytest.mark.parametrize("env", ["ThreeLives", "BeginsAgain"])
def test_a_game_has_the_return_that_its_recorder_gives(env, recorder):
    if recorder == "monitor":
        pytest.importorskip("stable_baselines3")
    result = run(env, recorder=recorder)
    [again] = evaluate.collect(evaluate.Args((Path("run"),), replay=True))
    episodes = result["episodes"] + result["val_episodes"] + again["episodes"]
    assert {episode["return"] for episode in episodes} == {21}


def test_copies_that_are_not_independent_are_not_trained_side_by_side():
    with pytest.raises(UserError, match="do not repeat from their seeds; --num-envs must be 1"):
        run("Rota", "--num-envs 2")
    assert run("Sign", "--num-envs 3")["moves_made"] == 210


def test_a_private_random_state_resumes_exactly():
    for steps, folder in (200, "run"), (400, "run"), (400, "alone"):
        run("Dusty", f"--total-timesteps {steps} --run-dir {folder}")
    assert_same_training("run", "alone")


# No scale decides whether it learns


@pytest.mark.parametrize("top", [np.inf, 1000])
def test_one_outlier_does_not_blind_it(top):
    assert run("Gauge", LEARNS, top=top)["return"] >= 9


def test_one_far_pixel_does_not_darken_an_image():
    depths = np.arange(36, dtype=np.float32).reshape(6, 6, 1) % 3 + 1
    depths[0, 0] = 65535
    keywords = {"space": Box(0, np.inf, (6, 6, 1)), "value": depths}
    seen = maze_env.make(dqn.Args("Shows-v0", env_kwargs=keywords)).reset()[0][0]
    assert seen[1, :3] == pytest.approx(np.arcsinh([1 / 3, 2 / 3, 1])) and seen.max() < 12


@pytest.mark.parametrize("name", ["dqn", "gps_plus"])
@pytest.mark.parametrize("pay", [1e-4, 1e5])
def test_rewards_of_any_size_are_learnt_and_scored_as_they_are(pay, name):
    assert run("Sign", LEARNS, name, pay=pay)["return"] == pytest.approx(10 * pay)


@pytest.mark.parametrize(
    ("episodes", "unit"),
    [
        ([[0, 0]], 1),
        ([[-0.01] * 100], 1),  # the usual cost of a move, before a goal has been found
        ([[1] * 50 + [-1000]], 1),
        ([[0, 0, 1e-4], [0, -2e-4]], 2e-4),
        ([[100, 10_000]], 1000),
    ],
)
def test_the_unit_of_rewards_by_hand(episodes, unit):
    sizes = RewardSizes()
    for rewards in episodes:
        sizes.add(rewards)
    assert sizes.unit == pytest.approx(unit)


def test_a_small_unit_gives_way_to_a_far_larger_reward():
    sizes, units = RewardSizes(), []
    for rewards in [-1e-4] * 10, [1e-3], [1.0]:
        sizes.add(rewards)
        units.append(sizes.unit)
    assert units == [1e-4, 1e-4, 1]


def test_the_unit_is_resumed_and_comes_along_to_a_warm_start():
    for steps, folder in (200, "run"), (400, "run"), (400, "alone"):
        run("Sign", f"--total-timesteps {steps} --run-dir {folder}", pay=1e-4)
    assert_same_training("run", "alone")
    run("Sign", "--weights-from run --run-dir warm", pay=1e-3)
    assert saved("warm")["parts"]["reward sizes"]["chosen"] == 1e-4


# Values that do not fit their space


@pytest.mark.parametrize("late", [0, 180], ids=["in the trial", "after it"])
@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Box(0, 255, (6, 6, 1), np.uint8), np.full((6, 6, 1), 0.9), "holds 0.9, which its space"),
        (Box(0, 255, (6, 6, 1), np.uint8), np.full((6, 6, 1), 256), "holds 256, which its space"),
        (Box(0, np.inf, (2,)), np.float32([1, np.inf]), "observation holds inf"),
        (Box(0, np.inf, (6, 6, 1)), np.full((6, 6, 1), np.nan), "observation holds nan"),
        (Discrete(3), -1, "holds -1, which its space"),
        (MultiBinary(2), np.array([0.5, 1]), "holds 0.5, which its space"),
        (Box(0, 1, (2,)), np.float32([1]), r"shape \(1,\), but its space has \(2,\)"),
    ],
)
def test_a_value_that_would_be_misread_is_refused_by_name(space, value, message, late):
    with pytest.raises(UserError, match=message):
        run("Shows", space=space, value=value, late=late)


def test_whole_numbers_of_another_type_are_read_as_they_are():
    keywords = {"space": Box(0, 255, (6, 6, 1), np.uint8), "value": np.full((6, 6, 1), 7.0)}
    assert (maze_env.make(dqn.Args("Shows-v0", env_kwargs=keywords)).reset()[0] == 7).all()


@pytest.mark.parametrize("style", ["additive", "attribute", "one dict"])
def test_masks_as_people_write_them(style):
    assert run("Fenced", LEARNS, style=style)["return"] == 10
    agent, env = evaluate.load("run"), gymnasium.make("Fenced-v0", style=style).unwrapped
    obs, info = env.reset(seed=0)
    mask = info.get("action_mask", getattr(env, "action_masks", None))
    assert agent.plan(obs, action_masks=mask) == [env.sign]
    assert agent.plan(agent.make_env().reset(seed=0)[0]) == [env.sign]


def test_a_list_of_masks_and_one_that_is_no_mask():
    assert run("TwoLevers")["return"] == 10
    with pytest.raises(UserError, match="give 1 for a legal action"):
        run("Fenced", "--run-dir odds", style="odds")


@pytest.mark.parametrize("name", [*BOTH_PRESETS, "gps_plus"])
def test_every_stored_move_was_made_and_was_legal(name):
    run("Fenced", "", name, style="attribute")
    obs, action, *_ = columns("run")
    first = action[:, :1] if name == "gps" else action[:, None] % 3
    assert obs[:, -3:].gather(1, first).all()


@pytest.mark.parametrize("name", ["dqn", "dar", "temporl"])
def test_the_target_is_taken_over_legal_moves(name):
    """The moves are worth 1, 2 and 9. Where none is legal, the episode is over."""
    script, args = import_module(name), import_module(name).Args("Fenced-v0")
    args.env_kwargs, args.repeats = {"style": "attribute"}, (1,)
    with maze_env.Run(args, maze_env.make, None) as prepared:
        [env] = prepared.envs
        policy = script.Policy(args, env.observation_space, env.action_space)
    policy.q_values = lambda obs: torch.tensor([1.0, 2, 9]).repeat(len(obs), 1)
    next_obs = torch.tensor([[0.0, 1, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    batch = script.Batch(None, None, torch.zeros(3), torch.tensor([1.0, 1, 0]), next_obs)
    policies = [policy] * (2 if name == "temporl" else 1)
    assert script.td_target(batch, *policies, torch.inf).tolist() == [2, 1, 0]


def test_a_wrapper_that_would_garble_the_mask_is_refused(monkeypatch):
    monkeypatch.setattr(dqn, "make_env", lambda a: wrappers.NormalizeObservation(maze_env.make(a)))
    with pytest.raises(UserError, match=r"pass it to maze_env.make\(args, wrapper\)"):
        run("Fenced", style="attribute")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"action_space": Box(-2, 2, (1,), np.int64)}, "declare them as MultiDiscrete"),
        ({"action_space": Discrete(10**7)}, "10000000 actions, and at most 10000"),
        ({"observation_space": Discrete(10**9)}, "too many for one-hot"),
    ],
)
def test_spaces_that_cannot_work_get_one_line(keywords, message):
    with pytest.raises(UserError, match=message):
        run("Spaces", **keywords)


@pytest.mark.parametrize("name", ["dqn", "dar", "temporl"])
def test_the_baselines_take_many_combinations(name):
    assert run("Spaces", "", name, action_space=MultiDiscrete([3] * 4))["return"] == 10


def test_the_old_package_gym_is_named(monkeypatch):
    gym = ModuleType("gym")
    gym.envs = SimpleNamespace(registry={"Ancient-v0": None})
    monkeypatch.setitem(sys.modules, "gym", gym)
    with pytest.raises(UserError, match="registered with the old package gym"):
        run("Ancient")
    old_space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    with pytest.raises(UserError, match="spaces .* are those of the old package gym"):
        run("Spaces", action_space=old_space)


def test_a_network_that_no_memory_holds_gets_one_line():
    with pytest.raises(SystemExit, match="error: out of memory"), maze_env.short_errors():
        torch.empty(10**8, 10**8)


# A loaded agent is the one that was scored, or it refuses


def total(agent, env):
    (obs, _), result, ended = env.reset(seed=20_000), 0, False
    while not ended:
        obs, reward, *ends, _ = env.step(agent.plan(obs)[0])
        result, ended = result + reward, any(ends)
    return result


@pytest.mark.parametrize(
    ("env", "make_env"),
    [
        ("Timed", lambda args: wrappers.TimeAwareObservation(maze_env.make(args))),
        ("Timed", lambda args: maze_env.make(args, wrappers.TimeAwareObservation)),
        ("Sign", lambda args: maze_env.make(args, wrappers.NormalizeObservation)),
        ("Sign", lambda args: wrappers.TransformAction(maze_env.make(args), lambda a: 2 - a, None)),
    ],
)
def test_an_agent_that_needs_its_wrappers_plays_only_through_them(env, make_env, monkeypatch):
    monkeypatch.setattr(dqn, "make_env", make_env)
    assert run(env, LEARNS)["return"] == 10
    agent = evaluate.load("run", script=dqn)
    with pytest.raises(UserError, match="only observations from agent.make_env|shape"):
        total(agent, gymnasium.make(f"{env}-v0"))
    assert total(agent, agent.make_env()) == 10


def test_the_bare_environment_is_refused_after_the_wrapped_one_too(monkeypatch):
    monkeypatch.setattr(dqn, "make_env", lambda a: maze_env.make(a, wrappers.NormalizeObservation))
    run("Sign")
    agent = evaluate.load("run", script=dqn)
    total(agent, agent.make_env())
    with pytest.raises(UserError, match="trained through NormalizeObservation"):
        total(agent, gymnasium.make("Sign-v0"))


def test_a_stack_of_images_goes_to_the_cnn(monkeypatch, capsys):
    monkeypatch.setattr(
        dqn, "make_env", lambda a: wrappers.FrameStackObservation(maze_env.make(a), 4)
    )
    result = dqn.train(tiny_args("dqn", "--observation", "local", total_timesteps=200))
    assert "an image of shape (12, 7, 7), channels first, for the CNN" in capsys.readouterr().out
    agent, episode = evaluate.load("run", script=dqn), result["episodes"][0]
    assert agent.policy.trunk[0].in_channels == 12
    assert agent.plan(agent.make_env().reset(options=episode)[0]) == [int(episode["plans"][0])]
