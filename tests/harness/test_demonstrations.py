"""Episodes as people save them are read rightly, or a line says why not."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import user_envs  # noqa: F401
from conftest import train

import evaluate
import gps_pretrain_decoder as pretrain
import maze_env
from maze_env import UserError
from protoseq.harness.files import load

EPISODES = [[2, 1, 3], [0, 2]]


def read(source, env_id=None, num_actions=None):
    return maze_env.read_demonstrations(source, env_id, {}, num_actions)[0]


def read_text(text, env_id=None):
    Path("a.txt").write_bytes(text.encode())
    return read("a.txt", env_id)


@pytest.mark.parametrize(
    "text",
    [
        "2 1 3\n0 2",
        "\ufeff2,1,3\r\n\r\n0,2,\r\n",
        '"2";"1";"3"\n"0";"2";""',
        "# mine, all good\n2\t1\t3 # good\n0\t2",
        "2;1;3,0\n0;2;",
        "2.0 1.0 3.0\n0.000e+00 2.000e+00",
        "213\n02",
        ",0,1,2\n0,2,1,3.0\n1,0,2,",
        "Episode,Reward,Action\n7,0,2\n7,0,1\n7,1,3\n8,0,0\n8,1,2",
        "episode_return,episode_id,action\n5,0,2\n5,0,1\n5,0,3\n5,1,0\n5,1,2",
        "episode,step,action\n0,2,3\n0,1,1\n1,1,2\n0,0,2\n1,0,0",
        "episode,action,action_prob\n0,2,.5\n0,1,.5\n0,3,.5\n1,0,.5\n1,2,.5",
        "# episode,action\n0,2\n0,1\n0,3\n1,0\n1,2",
        json.dumps(EPISODES, indent=2),
        json.dumps({"episodes": [{"actions": each} for each in EPISODES]}),
        "[2, 1, 3]\n[0, 2]",
        "[(2,1,3),(0,2)]",
    ],
)
def test_text_as_people_save_it(text, capsys):
    assert read_text(text) == EPISODES
    out = capsys.readouterr().out
    assert "2 episodes of 2 to 3 moves" in out and "begins: 2 1 3" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n\n2 4", "line 3: '4' is no action from 0 to 3; see --env-id"),
        ("0 1\n-1 2", "line 2: '-1' is no action"),
        ("2,,1\n0,2,1", "line 1: '' is no action"),
        ("2,#N/A,1\n0,2,1", "line 1: '#n/a' is no action"),
        ("episode,action\n0,1\nnan,1\n1,2", "line 3: 'nan' is unlike"),
        ("0 1.5", "line 1: '1.5' is no action"),
        ("My demos\n0 1", "line 1: 'my' is no action"),
        ("\n", "there is no episode"),
        ("0\n1\n2", "one action a line"),
        (",0\n0,3\n1,1\n2,2", "one action a line"),
        ("0,1,2\n3,1,2", "header that pandas writes"),
        ("1. 3 1\n2. 2 3", "numbers the line"),
        ("0,3\n0,1\n1,2\n1,3", "counts up"),
        ("0,0,3\n0,1,1\n1,0,2", "counts up"),
        ("1 3 1 0\n2 2 3\n3 0 0", "counts up"),
        ("episode,action\n0,1\n1,1\n0,2", "mixes the rows"),
        ("episode_return,action\n5,1\n5,2", "needs the columns episode and action"),
        ("episode,step,action\n0,0,1\n0,0,2", "line 3: the step '0' is no number, or stands twice"),
        ("[[[0, 1, 0, 0], [1, 0, 0, 0]]]", "one-hot"),
        ("0,0,1,0\n1,0,0,0\n0,0,0,1", "one-hot"),
        ("[[1 2 3\n  0 1]\n [2 2]]", "printed array"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(text, message):
    with pytest.raises(UserError, match=message):
        read_text(text)


def test_files_hold_the_environments_own_actions():
    assert read_text("3 1\n2 2", "Code-v0") == [[2, 0], [1, 1]]
    assert read_text("[[[1, 0], [2, 1]], [[0, 1]]]", "Joystick-v0") == [[2, 5], [1]]
    assert read_text("episode,action_0,action_1\n0,1,0\n0,2,1", "Joystick-v0") == [[2, 5]]
    with pytest.raises(UserError, match="'0' is no action from 1 to 3"):
        read_text("0 1", "Code-v0")
    pretrain.train(pretrain.Args(env_id="Joystick-v0", steps=1, output="d.pt"))
    assert load("d.pt", "decoder")["num_actions"] == 6


@pytest.mark.parametrize(
    "ends",
    [
        {"dones": [0, 0, 1, 0, 1]},
        {"terminations": [0, 0, 0, 0, 1], "truncations": [0, 0, 1, 0, 0]},
        {"episode_starts": [True, False, False, True, False]},
        {"episode_ends": [3, 5]},
        {"episode_ends": [3.0, 5.0]},
        {"episode_starts": [0, 3]},
    ],
)
def test_arrays_with_the_ends_of_their_episodes(ends):
    np.savez("a.npz", actions=[2, 1, 3, 0, 2], **ends)
    assert read("a.npz") == EPISODES


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ({"episode_ends": [2, 4]}, "one past each end, up to 5"),
        ({"dones": [0, 0, 1]}, "as many 0s"),
    ],
)
def test_ends_that_do_not_fit_the_actions(ends, message):
    np.savez("a.npz", actions=[2, 1, 3, 0, 2], **ends)
    with pytest.raises(UserError, match=message):
        read("a.npz")


def test_arrays_and_folders_and_no_pickle():
    Path("all").mkdir()
    np.save("all/1.npy", EPISODES[0])
    Path("all/2.txt").write_text("0\n2\n")
    assert read("all") == EPISODES
    np.save("a.npy", np.array(EPISODES, object))
    np.savez("a.npz", actions=[1, 2])
    for name, message in ("a.npy", "pickles are not read"), ("a.npz", "where episodes end"):
        with pytest.raises(UserError, match=message):
            read(name)


def test_runs_give_the_successes_of_their_training_tasks_and_never_their_test():
    folder = train("dqn", train_size=60)
    [played] = evaluate.collect(evaluate.Args((folder,), split="train"))
    won = [list(map(int, "".join(e["plans"]))) for e in played["episodes"] if e["success"]]
    assert read(".") == read("run/test.json") == won and 0 < len(won) < 60

    train("gps", "--env-id", "Code-v0", run_dir="code", val_size=60, total_timesteps=1)
    opened = read("code")
    assert 0 < len(opened) < 60 and all(episode[-2:] == [1, 0] for episode in opened)
    with pytest.raises(UserError, match="several environments: Code-v0, a maze"):
        read(".")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("data").resolve()))
    actions, zeros, flags = [2, 1, 3], [0] * 3, [False] * 3
    buffers = [EpisodeBuffer(None, None, None, [0, *zeros], actions, zeros, flags, flags)]
    env = gymnasium.make("Code-v0")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("mine/code-v0", buffers, **spaces)
    assert read("mine/code-v0") == read("data/mine/code-v0") == [[1, 0, 2]]
    with pytest.raises(UserError, match="no Minari dataset"):
        read("nothing.txt")

    file = Path(shutil.copytree("data/mine/code-v0", "newer"), "data/metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"minari_version": "9.0.0"}))
    with pytest.raises(UserError, match="Minari cannot read newer: .*9.0.0"):
        read("newer")
