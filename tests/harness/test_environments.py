"""The scripts on environments that are no mazes."""

import json
import random
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import toy_envs
from conftest import (
    BOTH_PRESETS,
    ROOT,
    assert_same_training,
    columns,
    play_one,
    tiny_args,
    train,
)
from PIL import Image

import evaluate
import gps
import gps_continuous_action as continuous
import gps_her
import gps_pretrain_decoder as pretrain
import maze_env
import temporl
from maze_env import UserError
from protoseq.adapt.measuring import DECLARED
from protoseq.harness.devices import check_buffer
from protoseq.harness.problem import Problem

CPU = torch.device("cpu")
CONTINUOUS = "gps_continuous_action"


def run(name, env_id="toy_envs:Habits-v0", *flags, **keywords):
    changes = {"env_kwargs": keywords} if keywords else {}
    args = tiny_args(name, "--env-id", env_id, "--total-timesteps", 200, *flags, **changes)
    return import_module(name).train(args)


def assert_replays_without_us(result, **keywords):
    env = gymnasium.make(result["env_id"], disable_env_checker=True, **keywords)
    for episode in result["episodes"]:
        env.unwrapped.reset(seed=episode["seed"])
        steps = [env.unwrapped.step(action) for plan in episode["plans"] for action in plan]
        assert sum(step[1] for step in steps) == pytest.approx(episode["return"], rel=1e-4)
        assert not any(step[2] for step in steps[:-1])
        assert episode.get("success", False) == steps[-1][4].get("is_success", False)
    plans = [plan for episode in result["episodes"] for plan in episode["plans"]]
    assert result["return"] == pytest.approx(np.mean([e["return"] for e in result["episodes"]]))
    assert result["moves_per_decision"] == pytest.approx(sum(map(len, plans)) / len(plans))


@pytest.mark.parametrize("name", ["gps_plus", "temporl"])
@pytest.mark.parametrize("observation", list(toy_envs.OBSERVATIONS)[:-2])
def test_every_kind_of_observation(name, observation):
    result = run(name, observation=observation)
    assert result["preset"] == "control"
    assert [e["seed"] for e in result["episodes"]] == list(range(20_000, 20_008))
    assert result["asr"] == np.mean([e["success"] for e in result["episodes"]])
    assert_replays_without_us(result, observation=observation)


@pytest.mark.parametrize(
    ("observation", "value", "expected"),
    [
        ("float64", [250, 1000], [-0.5, 1]),
        ("huge bounds", [[1, 2], [3, 4]], [1, 2, 3, 4]),
        ("discrete", 1, [0, 0, 1]),
        ("multi", [1, 0], [0, 1, 1, 0, 0]),
        ("nested", {"a": [0.75], "b": {"c": 0, "d": "hi"}}, [0.5, 1, 0]),
        ("image", np.full((5, 6, 3), [7, 8, 9]), np.full((6, 5, 3), [7, 8, 9]).T),
        (
            "image and number",
            {"a": np.full((2, 5, 5), 0.5), "b": 1},
            np.full((5, 5, 4), [0.5, 0.5, 0, 1]).T,
        ),
    ],
)
def test_observations_by_hand(observation, value, expected):
    keywords = {"observation": observation}
    args = gps.Args("toy_envs:Habits-v0", env_kwargs=keywords)
    env = Problem(args, maze_env.make, interface=DECLARED).new_env()
    env.unwrapped.obs = value
    assert env.reset()[0].tolist() == np.asarray(expected).tolist()


def test_an_environment_that_draws_from_the_global_streams_replays():
    assert_replays_without_us(run("gps", shared_chance=True), shared_chance=True)


def test_an_endless_environment_gets_a_step_limit(capsys):
    for flags, limit in ([], 1000), (["--step-limit", 7, "--run-dir", "short"], 7):
        result = run(
            "dar", "toy_envs:Habits-v0", "--test-size", 1, "--val-size", 1, *flags, ends=False
        )
        assert sum(map(len, result["episodes"][0]["plans"])) == limit
    assert capsys.readouterr().out.count("1000 moves, the default of --step-limit") == 1


@pytest.mark.parametrize(
    ("name", "env_id"),
    [(name, "CartPole-v1") for name in BOTH_PRESETS]
    + [(CONTINUOUS, "Pendulum-v1"), ("gps", "maze_env:RandomMaze-v0")],
)
def test_resume_replay_and_the_best_by_return(name, env_id):
    flags = ["--env-id", env_id, "--step-limit", 30]
    train(name, *flags, total_timesteps=400)
    assert_same_training(train(name, *flags), train(name, *flags, run_dir="alone"))
    result = json.loads(Path("run/test.json").read_text())
    assert_replays_without_us(result)
    assert ("asr" in result) == ("Maze" in env_id)
    val = {e["step"]: e["return"] for e in result["history"] if e["split"] == "val"}
    assert val[result["best_step"]] == max(val.values())
    [again] = evaluate.collect(evaluate.Args((Path("run"),), replay=True))
    assert again["episodes"] == result["episodes"]


def test_returns_are_compared_and_filmed(capsys):
    pytest.importorskip("pygame")
    results = [
        run(n, "CartPole-v1", "--run-dir", f"runs/{n}", "--capture-video") for n in ("gps", "dqn")
    ]
    assert Image.open("runs/gps/test.gif").n_frames > 10
    evaluate.main(evaluate.Args((Path("runs"),), "csv"))
    out = capsys.readouterr().out
    difference = results[0]["return"] - results[1]["return"]
    assert "McNemar" not in out and f",{difference:.2f}" in out.split("Wilcoxon")[1]


def test_minigrid():
    pytest.importorskip("minigrid")
    assert_replays_without_us(run("dqn", "minigrid:MiniGrid-Empty-5x5-v0", "--val-size", 1))
    with pytest.raises(UserError, match="mission is text that changes"):
        run("dqn", "minigrid:MiniGrid-GoToDoor-5x5-v0", "--run-dir", "other")


def test_minigrids_codes_are_one_hot_when_flat():
    pytest.importorskip("minigrid")
    name = "minigrid:MiniGrid-DoorKey-5x5-v0"
    seen = maze_env.make(gps.Args(env_id=name, image_axes="flat")).reset(seed=3)[0]
    own = gymnasium.make(name).reset(seed=3)[0]
    assert seen.dtype == np.uint8 and seen[:4].tolist() == np.eye(4)[own["direction"]].tolist()
    codes = seen[4:].reshape(7, 7, 21).nonzero()[2].reshape(7, 7, 3) - [0, 11, 17]
    assert (codes == own["image"]).all() and len(np.unique(codes)) > 3


def test_minatar_needs_no_import_and_its_bits_stay_bits():
    pytest.importorskip("minatar")
    seen = maze_env.make(gps.Args(env_id="MinAtar/Breakout-v1", image_axes="flat")).reset(seed=3)[0]
    own = gymnasium.make("MinAtar/Breakout-v1").reset(seed=3)[0]
    assert seen.dtype == np.uint8 and seen.tolist() == own.ravel().tolist()


@pytest.mark.parametrize(
    ("name", "words", "keywords", "message"),
    [
        ("gps", "Cartpole-v1", {}, "did you mean CartPole-v1"),
        ("gps", "16x16_corridor", {}, "did you mean 16x16_corridors"),
        ("gps", "no_such_package:A-v0", {}, "needs the module no_such_package"),
        ("gps", "Pendulum-v1", {}, "continuous; use gps_continuous_action.py"),
        ("dqn", "CartPole-v1 --slip 0.1", {}, "--slip 0.1 is for mazes"),
        ("dqn", "CartPole-v1 --preset paper", {}, "the preset paper.* is for mazes"),
        ("dqn", "CartPole-v1", {"colour": 1}, "unexpected keyword argument 'colour'$"),
        ("gps_her", "CartPole-v1", {}, "needs one of our mazes"),
        (CONTINUOUS, "CartPole-v1", {}, "discrete; use gps_plus.py"),
        (CONTINUOUS, "8x8", {}, "discrete; use gps.py"),
        (CONTINUOUS, "Habits-v0", {"action": "unbounded"}, "unbounded"),
        ("dqn", "Habits-v0", {"action": "pair"}, "must be Discrete"),
        ("dqn", "Habits-v0", {"action": "too many"}, "1048576 actions, and at most 10000"),
        ("dqn", "Habits-v0", {"observation": "text"}, "observations must be Box"),
        ("dqn", "Habits-v0 --buffer-size 1e6", {"observation": "film"}, "lower --buffer-size"),
        ("dqn", "Habits-v0 --capture-video", {}, "render_mode"),
        ("gps", "Habits-v0", {"action": "a thousand"}, "at most 256 actions, not 1000"),
    ],
)
def test_bad_input_gets_one_line(name, words, keywords, message):
    with pytest.raises(UserError, match=message) as error:
        run(name, *words.split(), **keywords)
    assert "\n" not in str(error.value) and not list(Path().iterdir())


def test_a_decoder_for_more_actions():
    pretrain.train(pretrain.Args(num_actions=11, steps=5, output="d.pt"))
    result = run("gps", "Habits-v0", "--decoder-path", "d.pt", action="many")
    assert_replays_without_us(result, action="many")


@pytest.mark.parametrize("name", ["gps", "dqn"])
@pytest.mark.parametrize(("action", "count"), [("several", 6), ("switches", 4)])
def test_combinations_are_numbered_and_stored_as_the_environments_own(name, action, count):
    assert_replays_without_us(run(name, action=action), action=action)
    random_moves = evaluate.collect(evaluate.Args((Path("run"),), eval_epsilon=1))[0]["episodes"]
    assert len({str(plan) for episode in random_moves for plan in episode["plans"]}) == count


def test_pixels_are_bytes_seen_as_0_to_1_unless_a_run_was_trained_otherwise():
    run("dqn", "Habits-v0", "--total-timesteps", 20, observation="photo")
    assert columns("run")[0].dtype == torch.uint8
    checkpoint, seen = torch.load("run/best.pt"), []
    del checkpoint["policy"]["trunk.scale"]  # as in format 2
    torch.save(checkpoint, "unscaled.pt")
    for agent in map(evaluate.load, ["run", "unscaled.pt"]):
        agent.policy.trunk[0].register_forward_pre_hook(lambda _, x: seen.append(x[0].max()))
        agent.plan(np.full((40, 40), 255))
    assert seen == pytest.approx([1, 255])


def test_a_large_board_of_codes_is_no_picture():
    args = gps.Args("faulty_envs:Planes-v0", env_kwargs={"shape": (2, 19, 19)})
    for space in (
        gps.make_env(args).observation_space,
        maze_env.Maze("24x24", observation="grid").observe.space,
    ):
        assert "scale" not in gps.make_trunk(space)[0].state_dict()


def test_a_large_buffer_is_announced(capsys):
    frames = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    for size in 20_000, 40_000:
        check_buffer(size, 32, frames, on_gpu=False, buffers=1)
        assert ("grow to 2 GB" in capsys.readouterr().err) == (size == 40_000)


def from_the_docs(name):
    [code] = re.findall(
        rf"```python\n(\w+ {name}.*?)```", (ROOT / "docs/environments.md").read_text("utf-8"), re.S
    )
    exec(code, names := {"gymnasium": gymnasium, "maze_env": maze_env})
    return names[name]


def test_the_atari_recipe(monkeypatch, capsys):
    pytest.importorskip("ale_py"), pytest.importorskip("cv2")
    monkeypatch.setattr(gps, "make_env", from_the_docs("make_env"))
    flags = ["--step-limit", "130", "--val-size", "1", "--test-size", "1"]
    assert run("gps", "ale_py:ALE/Pong-v5", *flags, frameskip=1)["return"] < 0
    assert "an image of shape (4, 84, 84)" in capsys.readouterr().out


def test_env_kwargs_as_people_type_them():
    expected = {"a": False, "b": "4x4", "c": [1, 2]}
    for words in ["a=False", "b=4x4", "c=[1,2]"], [json.dumps(expected)]:
        assert gps.parse_args(["--env-kwargs", *words, "--seed", "2"]).env_kwargs == expected


# Replay under chance. On the ledge, with gamma 0.5, the first state is worth 1 + 4 / 4 = 2 whatever
# is planned. Spans taken from the executed moves would give 3 for one move, or for two.


def mean_targets(transitions, length_of):
    targets = defaultdict(list)
    for obs, action, reward, discount, _ in transitions:
        targets[int(obs.argmax()), length_of(action)].append(reward + discount * 4)
    return {key: np.mean(values) for key, values in targets.items()}


def ledge(script, **settings):
    args = script.Args(env_id="Ledge-v0", gamma=0.5, **settings)
    env = script.make_env(args)
    random.seed(0), env.reset(seed=0)
    return args, env, script.Policy(args, env.observation_space, env.action_space)


EXACT = {(0, 1): 2, (0, 2): 2, (0, 3): 2, (1, 1): 4, (1, 2): 4}


def test_gps_replay_is_sound_under_chance():
    args, env, policy = ledge(gps)
    episodes = [play_one(gps, env, policy, [[0, 1, 0]], 1, args, CPU)[0] for _ in range(2000)]
    found = mean_targets(sum(episodes, []), lambda action: 10 - action.count(2))
    assert found == pytest.approx(EXACT, abs=0.06)


def test_temporl_replay_is_sound_under_chance():
    args, env, policy = ledge(temporl, max_skip=3)
    episodes = [play_one(temporl, env, policy, 1, args, CPU)[1] for _ in range(4000)]
    found = mean_targets(sum(episodes, []), lambda action: action[1] + 1)
    assert found == pytest.approx(EXACT | {(1, 3): 4}, abs=0.08)


def test_continuous_replay_is_sound_under_chance():
    args, plan, stored = continuous.Args(gamma=0.5), np.ones((3, 1)), []
    for rewards in [1], [1, 4]:  # the two outcomes, equally likely
        stored += continuous.subsequences(plan, np.eye(3), rewards, True, args)
    assert mean_targets(stored, lambda action: 10 - action[:, -1].sum()) == EXACT


def test_hindsight_replay_is_sound_under_chance():
    """Next to the goal, a move that always slips arrives one time in four, and else bumps."""
    env = maze_env.MazeEnv([[0, 0]], tasks=[((0, 0), (0, 1))], slip=1, step_limit=500)
    args = gps_her.Args(gamma=0.5, decision_cost=0)
    policy = gps_her.Policy(args, env.observation_space, env.action_space)
    random.seed(0), env.reset(seed=0)
    episodes = [play_one(gps_her, env, policy, [[3, 3]], 1, args, CPU)[0] for _ in range(2000)]
    path, action, goal, _ = map(np.array, zip(*sum(episodes, [])))
    _, action, reward, discount, _ = gps_her.relabel(path, action, goal, env.maze, args)
    value = (1 / 4 - 3 * 3 / 4) / (1 - 0.5 * 3 / 4)
    for moves in 1, 2:
        targets = (reward + discount * value)[(action != 4).sum(1) == moves]
        assert targets.mean() == pytest.approx(value, abs=0.1)


# Continuous actions


def test_any_box_of_actions():
    result = run(CONTINUOUS, action="box")
    assert_replays_without_us(result, action="box")
    assert np.shape(result["episodes"][0]["plans"][0][0]) == (2, 1)


def test_continuous_sequences_end_at_their_first_mark():
    actions, end = (
        torch.tensor([[[0.1], [0.2], [0.3], [0.4]]]),
        torch.tensor([[[0.0], [0], [1], [0]]]),
    )
    expected = torch.tensor([[[0.1, 0], [0.2, 0], [0, 1], [0, 1]]])
    torch.testing.assert_close(continuous.mask_after_end(actions, end), expected)


def test_the_control_decides_at_every_move():
    result = run(CONTINUOUS, "Dial-v0", "--one-move")
    assert (result["algorithm"], result["moves_per_decision"]) == ("GPS-C1", 1)


def test_the_price_pulls_towards_longer_sequences():
    args, env = continuous.Args(), toy_envs.Dial()
    policy = continuous.Policy(args, env.observation_space, env.action_space)
    policy.actor = policy.decoder = torch.nn.Identity()
    logits = torch.zeros(50, 10, 2, requires_grad=True)
    continuous.actor_loss(logits, policy, lambda _, plans: -(plans[:, 0, 0] ** 2), args).backward()
    assert (logits.grad[:, 1, 1] > 0).all() and not logits.grad[:, :, 0].any()  # a lower end logit


@pytest.mark.parametrize("jackpot", [0, 50])
def test_the_two_terms_by_hand(jackpot):
    """A first move is worth 2a, so 1 is worth 2 more than a random one, in rich states as in poor
    ones. The moves 1 and -0.5 have a mean square of 0.625.
    """
    torch.manual_seed(0)
    plans = torch.tensor([[[1.0, 0], [-0.5, 0], [0, 1]]] * 20_000)
    policy, obs = SimpleNamespace(sequences=lambda _: plans), jackpot * (torch.arange(20_000) % 2)
    args = continuous.Args(price=0.5, effort_penalty=0.1)
    loss = continuous.actor_loss(obs, policy, lambda obs, plans: obs + 2 * plans[:, 0, 0], args)
    gain = 2 * (0.5 * np.log(2) - 0.1 * 0.625)
    assert loss.item() == pytest.approx(-(jackpot / 2 + 2 + gain), abs=0.01)


@pytest.mark.parametrize(("single_moves", "worth"), [(False, [-0.5, 1.5]), (True, [0.5, 1.5])])
def test_the_target_may_cut_a_sequence_to_its_first_move(single_moves, worth):
    """Each action is worth its own value, so a second move of -1 is better left out."""
    plans = torch.tensor([[[0.5, 0], [-1, 0], [0, 1]], [[0.5, 0], [1, 0], [0, 1]]])
    policy, args = SimpleNamespace(sequences=lambda _: plans), continuous.Args()
    args.single_moves = single_moves
    batch = continuous.Batch(None, None, torch.zeros(2), torch.ones(2), None)
    targets = continuous.td_target(batch, policy, lambda _, plans: plans[:, :, 0].sum(1), args)
    assert targets.tolist() == worth


def test_a_jackpot_does_not_drown_a_continuous_cue():
    """Following the cue earns 20 and chance 10, beside a jackpot that no action changes."""
    flags = "--total-timesteps 12000 --decoder-steps 300 --exploration-steps 2000 --gamma 0.5"
    flags += " --train-frequency 4 --batch-size 64"
    flags += " --buffer-size 20000 --val-frequency 2000 --test-size 30 --no-cuda"
    flags += " --env-id user_envs:RealCue-v0 --env-kwargs jackpot=8"
    episodes = continuous.train(continuous.parse_args(flags.split()))["episodes"]
    assert np.mean([episode["return"] % 160 for episode in episodes]) > 15


def test_actions_that_are_not_finite_stop_the_run():
    with pytest.raises(UserError, match="not finite"):
        run(CONTINUOUS, "Dial-v0", "--learning-rate", 1e30, "--total-timesteps", 190)


def test_it_learns_to_match_the_dial():
    """Random actions earn 3.3, and the best constant one 5."""
    flags = "--total-timesteps 5000 --decoder-steps 300 --exploration-steps 2000 --gamma 0.5"
    flags += " --train-frequency 4 --batch-size 64 --actor-layers 64 --critic-layers 64 64"
    flags += " --buffer-size 20000 --val-frequency 1000 --test-size 30"
    assert run(CONTINUOUS, "Dial-v0", *flags.split())["return"] > 8
