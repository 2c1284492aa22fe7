"""What holds for every deep script, including the faults that users of similar projects met."""

import json
import os
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    BOTH_PRESETS,
    MAZE_SCRIPTS,
    ROOT,
    SCRIPTS,
    assert_same_training,
    python,
    saved,
    tiny_args,
    train,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import evaluate
import maze_env
from maze_env import UserError

every_script = pytest.mark.parametrize("name", SCRIPTS)
every_maze_script = pytest.mark.parametrize("name", MAZE_SCRIPTS)


def result(folder):
    return json.loads(Path(folder, "test.json").read_text())


@every_script
def test_run_folder(name, monkeypatch):
    score = "asr" if name in MAZE_SCRIPTS else "return"
    if name not in MAZE_SCRIPTS:
        pytest.importorskip("pygame")
    monkeypatch.setenv("PATH", "")  # no ffmpeg
    monkeypatch.delenv("DISPLAY", raising=False)
    flags = "--capture-video --total-timesteps 1.1e3 --test-frequency 400 --step-limit 14"
    folder = train(name, *flags.split(), test_size=2)
    found = result(folder)
    steps = {s: [e["step"] for e in found["history"] if e["split"] == s] for s in maze_env.SPLITS}
    assert steps["val"] == [200, 400, 600, 800, 1000, 1100]
    assert steps["train"] == (steps["val"] if name in MAZE_SCRIPTS else [])
    assert steps["test"] == [400, 800, 1100] and found["step"] == 1100
    val = {e["step"]: e[score] for e in found["history"] if e["split"] == "val"}
    assert val[found["best_step"]] == max(val.values())

    assert "plans/length" in EventAccumulator(str(folder)).Reload().Tags()["histograms"]
    tags = set(EventAccumulator(str(folder)).Reload().Tags()["scalars"])
    assert {"charts/episodic_return", "charts/episodic_length", "charts/SPS"} <= tags
    assert {f"val/{score}", f"test/{score}"} <= tags
    assert {"losses/td_loss", "losses/q_values", "charts/sequence_length", "charts/epsilon"} <= tags
    with Image.open(folder / "test.gif") as gif:
        assert gif.n_frames > 1

    [replayed] = evaluate.collect(evaluate.Args((folder / "best.pt",), cuda=False))
    assert json.loads(json.dumps(replayed["episodes"])) == found["episodes"]


@every_script
def test_checkpoints_hold_plain_values_and_float32(name):
    def leaves(value):
        parts = value.values() if isinstance(value, dict) else value
        return (
            [x for p in parts for x in leaves(p)]
            if isinstance(value, dict | list | tuple)
            else [value]
        )

    folder = train(name)
    for file in "best.pt", "resume.pt":
        tensors = [
            x for x in leaves(torch.load(folder / file, weights_only=True)) if torch.is_tensor(x)
        ]
        assert {x.dtype for x in tensors if x.is_floating_point()} == {torch.float32}


@every_script
def test_only_the_seed_decides_the_weights(name):
    train(name, run_dir="a")
    train(name, "--val-frequency", 70, "--test-frequency", 150, run_dir="b")
    assert_same_training("a", "b")
    with pytest.raises(AssertionError):
        assert_same_training("a", train(name, "--seed", 2))


@every_maze_script
def test_time_outs_bootstrap_and_transitions_never_cross_a_reset(name, monkeypatch):
    """Every sampled transition is replayed from its own observation in a fresh environment."""
    script, batches = import_module(name), []
    taker = "td_loss" if name == "gps_plus" else "td_target"
    target = getattr(script, taker)
    monkeypatch.setattr(script, taker, lambda b, *r: batches.append(b) or target(b, *r))
    train(name, "--max-distance", 3, "--step-limit", 4, "--batch-size", 16)

    def cell(code):  # from the thermometers of row and column
        return int(code[-32:-16].sum()) // 2, int(code[-16:].sum()) // 2

    env, ends = maze_env.MazeEnv("8x8"), set()
    for obs, action, _, discount, next_obs in (row for batch in batches for row in zip(*batch)):
        env.reset(options={"start": cell(obs[8:89]), "goal": cell(obs[89:])})
        if name == "dar":
            moves = [action % 4] * (1, 5, 10)[action // 4]
        elif name == "temporl" and action.ndim:
            moves = [action[0]] * (action[1] + 1)
        else:
            moves = [move for move in action.reshape(-1) if move != 4]
        outcomes = [env.step(int(move)) for move in moves]
        assert any((seen == next_obs.numpy()).all() for seen, *_ in outcomes)
        at_goal = not next_obs[:8].any()
        assert (discount == 0) == at_goal
        ends.add(at_goal)
    assert ends == {True, False}


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "gps_plus"])
def test_updates_match_the_moves(name, monkeypatch):
    script, targets = import_module(name), []
    monkeypatch.setattr(script, "soft_update", lambda *_: targets.append(1))
    frequencies = {"train_frequency": 7, "target_network_frequency": 11}
    frequencies |= (
        {"actor_target_network_frequency": 11, "policy_frequency": 3} if "gps" in name else {}
    )
    state = saved(train(name, **frequencies))
    for part, content in state["parts"].items():
        if "optimizer" in part:
            every = 21 if "actor" in part else 7
            assert content["state"][0]["step"] == state["step"] // every - 100 // every
    assert len(targets) == (state["step"] // 11 - 100 // 11) * (2 if "gps" in name else 1)


@every_script
def test_runs_of_one_second_get_their_own_folders_and_threads(name, monkeypatch):
    monkeypatch.setattr("protoseq.harness.files.time.time", lambda: 1e9)
    folders = {train(name, "--num-threads", n, run_dir=None, total_timesteps=10) for n in (1, 2)}
    assert len(folders) == 2 and torch.get_num_threads() == 2
    env_id = "8x8" if name in MAZE_SCRIPTS else "Pendulum-v1"
    assert Path(f"runs/{env_id}__{name}__1__1000000000") in folders


@pytest.mark.parametrize("shape", [(4, 4), (9, 12), (32, 32)])
@pytest.mark.parametrize(
    ("name", "preset"), [(n, "fast") for n in MAZE_SCRIPTS] + [(n, "paper") for n in BOTH_PRESETS]
)
def test_maps_of_any_size_train(name, preset, shape):
    walls = np.zeros(shape, int)
    walls[8:] = 1  # few pairs to list
    np.savetxt("own map.txt", walls)
    flags = ["--env-id", "own map.txt"] + ["--preset", "paper"] * (preset == "paper")
    folder = train(name, *flags, total_timesteps=130, step_limit=6, max_distance=5)
    os.remove("own map.txt")  # the checkpoint holds the maze
    assert (
        evaluate.collect(evaluate.Args((folder,), replay=True))[0]["asr"] == result(folder)["asr"]
    )


@every_script
def test_a_loss_that_is_not_finite_stops_the_run(name):
    with pytest.raises(SystemExit, match="not finite"), maze_env.short_errors():
        train(name, "--learning-rate", 1e30, "--learning-starts", 400, "--save-seconds", 0)
    assert not Path("run/test.json").exists()
    for weights in torch.load("run/best.pt")["policy"], saved("run")["parts"]["policy"]:
        assert all(x.isfinite().all() for x in weights.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id nowhere", "one of 8x8, 16x16, .*24x24_obstacles_25"),
        ("--temperature 0", "--temperature must be above 0"),
        ("--gamma nan", "--gamma must be from 0 to 1"),
        ("--seed -1", "--seed must be from 0"),
        ("--total-timesteps 0", "--total-timesteps must be at least 1"),
        ("--actor-layers 8 0", "--actor-layers must be at least 1"),
        ("--actor-layers", "--actor-layers needs at least one"),
        ("--batch-size 501", "larger than --buffer-size"),
        ("--buffer-size 1e12", "GB.*lower --buffer-size"),
        ("--buffer-size 1e30", "--buffer-size must be at most"),
        ("--critic-layers 8 1e9", "--critic-layers must be at most 100000"),
        ("--batch-size 1e9 --buffer-size 1e9", "--batch-size must be at most"),
        ("--image-axes flat", "--image-axes is not for mazes"),
        ("--position-size 1e9", "--position-size must be at most"),
        ("--env-kwargs a=1", "--env-kwargs is not for mazes"),
        ("--decoder-path nothing.pt", "no decoder file at nothing.pt"),
        ("--min-distance 20", "--min-distance 20 is above"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, message):
    with pytest.raises(UserError, match=message):
        train("gps", *flags.split())
    assert not os.listdir()


def test_an_error_is_one_line_and_a_status():
    done = python(ROOT / "dqn.py", "--env-id", "nowhere")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and not done.stdout


def test_a_run_fills_in_the_run_length():
    lengths = []
    for flags in [
        "",
        "--env-id 16x16_rooms",
        "--env-id 16x16_obstacles_25",
        "--preset paper",
        "--preset paper --env-id 16x16_rooms",
    ]:
        args = tiny_args("dqn", *flags.split(), total_timesteps=None)
        with maze_env.Run(args, maze_env.make, None) as run:
            lengths.append(run.total_timesteps)
    assert lengths == [100_000, 300_000, 1_500_000, 1_000_000, 1_500_000]


@every_script
def test_the_action_space_is_seeded_and_the_environment_is_closed(name, monkeypatch):
    script, drawn, closed = import_module(name), [], []
    play_episodes = script.play_episodes

    def spy(envs, *rest):
        env = envs[-1]
        drawn.append(str([env.action_space.sample() for _ in range(20)]))
        env.unwrapped.close = lambda: closed.append(True)
        return play_episodes(envs, *rest)

    monkeypatch.setattr(script, "play_episodes", spy)
    for folder in "ab":
        train(name, total_timesteps=1, run_dir=folder)
    assert drawn[0] == drawn[1] and len(closed) == 2


def test_the_charts_show_epsilon_and_the_policys_own_sequences():
    folder = train("gps", total_timesteps=1000, exploration_steps=10**6, val_frequency=800)
    log = EventAccumulator(str(folder)).Reload()
    validated = next(e for e in result(folder)["history"] if e["split"] == "val")
    assert log.Scalars("charts/epsilon")[0].value == pytest.approx(0.9991, abs=1e-4)
    length = log.Scalars("charts/sequence_length")[0].value
    assert length == pytest.approx(validated["moves_per_decision"])
