"""Decoders from data and on demand, warm starts, and plans that are cut."""

import json
import re
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import ROOT, SCRIPTS, assert_same_training, command, copy_of, saved, tiny_flags, train

import dqn
import evaluate
import gps_pretrain_decoder as pretrain
import maze_env
from maze_env import UserError

PAGE = (ROOT / "docs/decoders.md").read_text("utf-8")
EPISODES = [[0, 1, 3], [2, 2]]


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1]


def read(text, actions=4):
    Path("a.txt").write_bytes(text.encode())
    return maze_env.read_sequences("a.txt", actions)


def methods(*folders):
    results = evaluate.collect(evaluate.Args(tuple(map(Path, folders))))
    return [(group.method, len(group.runs)) for group in maze_env.group_results(results)]


@pytest.mark.parametrize(
    "text",
    [
        "0 1 3\n2 2",
        "\ufeff0,1,3\r\n\r\n2,2,\r\n",
        '"0";"1";"3"\n"2";"2";""',
        "# mine\n0\t1\t3 # good\n2\t2",
        "[[0, 1, 3],\n [2, 2]]",
        "[[0, 1, 3], [2, 2]]",
        "0.0 1.0 3.0\n2.000e+00 2.000e+00",
        "013\n22",
    ],
)
def test_text_as_people_write_it(text):
    assert read(text) == EPISODES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n\n2 4", "line 3: '4' is no action from 0 to 3; see --num-actions"),
        ("0 1\n-1 2", "line 2: '-1' is no action"),
        ("0 1.5", "line 1: '1.5' is no action"),
        ("My demos\n0 1", "line 1: 'My' is no action"),
        ("\n", "line 1: there is no episode"),
        ("0\n1\n2", "one action a line"),
    ],
)
def test_a_fault_names_its_line(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_runs_give_their_successes():
    episodes = json.loads((train("dqn", test_size=60) / "test.json").read_text())["episodes"]
    won = [list(map(int, "".join(e["plans"]))) for e in episodes if e["success"]]
    assert maze_env.read_sequences(".", 4) == maze_env.read_sequences("run/test.json", 4) == won
    assert 0 < len(won) < 60


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("data").resolve()))
    buffers = []
    for actions in EPISODES:
        zeros, flags = [0] * len(actions), [False] * len(actions)
        buffers.append(EpisodeBuffer(None, None, None, [0, *zeros], actions, zeros, flags, flags))
    minari.create_dataset_from_buffers("mine/cliff-v0", buffers, gymnasium.make("CliffWalking-v1"))
    for source in "mine/cliff-v0", "data/mine/cliff-v0":
        assert maze_env.read_sequences(source, 4) == EPISODES
    with pytest.raises(UserError, match="no Minari dataset"):
        maze_env.read_sequences("nothing.txt", 4)


def test_frequent_windows_count_for_more_and_every_move_is_there():
    pool = pretrain.make_data_pool([[0, 1]] * 3 + [[1, 0]], 2, 4).tolist()
    counts = Counter(map(tuple, pool))
    assert set(counts) == {(0, 1), (1, 0), *((move, 4) for move in range(4))}
    assert counts[0, 1] / counts[1, 0] == pytest.approx(3, rel=0.25)


def test_held_out_windows_are_never_trained_on(capsys):
    Path("a.txt").write_text("0 0 0\n" * 4 + "1 2 3")
    pretrain.train(pretrain.Args(sequences="a.txt", steps=150, sequence_length=3, output="d.pt"))
    assert [1, 2, 3] not in maze_env.load("d.pt", "decoder")["pool"].tolist()
    own, held_out = map(float, re.findall(r"Exact match\D*([\d.]+\d)", capsys.readouterr().out))
    assert own > 0.9 and held_out < 0.6


def test_the_lock_opens_only_with_the_demonstrations():
    Path("lock.py").write_text(block("python"))
    Path("demos.txt").write_text(block("text"))
    for line in block("sh").splitlines():
        _, script, *flags = shlex.split(line)
        command(ROOT / script, *flags)
    groups = maze_env.group_results(evaluate.collect(evaluate.Args((Path("runs"),))))
    assert {group.method: group.first["return"] for group in groups} == {
        "GPS+ (decoder=demos.pt)": pytest.approx(1, abs=0.5),
        "GPS+": 0,
        "DQN-seq (decoder=demos.pt)": 1,
    }


def test_a_missing_decoder_is_trained_once_and_saved_with_its_run(monkeypatch):
    run, commands = subprocess.run, []

    def briefly(words, **options):
        commands.append(words)
        return run([*words, "--steps=5"], **options)

    monkeypatch.setattr(subprocess, "run", briefly)
    flags = "--env-id toy_envs:Habits-v0 --env-kwargs action=many observation='huge bounds'"
    flags = [*shlex.split(flags), "--sequence-length", 3]
    train("gps", *flags, run_dir="alone")
    train("gps", *flags, total_timesteps=400)
    shutil.rmtree("cache")
    assert_same_training("alone", train("gps", *flags))
    assert len(commands) == 1 and saved("run")["parts"]["policy"]["no_empty"].shape == (3, 12)
    with pytest.raises(UserError, match="--sequence-length was 3, not 4"):
        train("gps", *flags, "--sequence-length", 4)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_begins_with_anothers_networks(name):
    source = train(name, run_dir="source", total_timesteps=200)
    kept, parts = torch.load(source / "best.pt"), saved(source)["parts"]
    new = saved(train(name, "--weights-from", source, "--seed", 2, total_timesteps=1))
    for part in new["parts"].keys() & {"policy", "critic", "target_policy", "target_critic"}:
        expected = parts["target_" + part.removeprefix("target_")]
        torch.testing.assert_close(new["parts"][part], expected, rtol=0, atol=0)
    at_start = [e for e in new["history"] if e["step"] == 0][-1]
    assert (at_start["split"], at_start["return"]) == ("val", kept["merit"]["maze_hash" in kept])


def test_the_normaliser_comes_along(monkeypatch):
    normalise = gymnasium.wrappers.NormalizeObservation
    monkeypatch.setattr(dqn, "make_env", lambda args: normalise(maze_env.make(args)))
    train("dqn", run_dir="source", total_timesteps=200)
    train("dqn", "--weights-from", "source", "--learning-starts", 900, total_timesteps=1)
    [first], [second] = (
        torch.load(f"{n}/best.pt")["statistics"].values() for n in ("source", "run")
    )
    assert second["count"] >= first["count"] > 200


def test_seeds_from_runs_of_one_method_form_one_row_and_outlive_their_source():
    for seed, tau in (1, 0.1), (2, 0.1), (3, 0.5):
        train("dqn", seed=seed, tau=tau, run_dir="source", total_timesteps=1)
        for steps in 1, 100:
            train(
                "dqn",
                seed=seed,
                weights_from="source",
                run_dir=f"runs/{seed}",
                total_timesteps=steps,
            )
            shutil.rmtree("source", ignore_errors=True)
    assert methods("runs/1", "runs/2") == [("DQN (start=DQN on 8x8)", 2)]
    assert sorted(count for _, count in methods("runs")) == [1, 2]


def test_other_shapes_are_named_before_anything_is_written():
    train("dqn", run_dir="source", total_timesteps=1)
    with pytest.raises(
        UserError, match=r"mlp.0.weight is \(16, 130\) in source, and \(9, 130\) here"
    ):
        train("dqn", "--weights-from", "source", "--layers", 9, 8)
    assert not Path("run").exists()


def longest(result):
    return max(len(plan) for episode in result["episodes"] for plan in episode["plans"])


@pytest.mark.parametrize("name", ["gps", "gps_continuous_action"])
def test_only_the_first_moves_are_executed(name):
    folder = train(name, total_timesteps=1)
    whole, cut = (evaluate.collect(evaluate.Args((folder,), first_moves=k))[0] for k in (10, 2))
    assert longest(whole) > longest(cut) == 2 and cut["replay"] == "first 2 moves"
    agent = evaluate.load(folder, first_moves=1)
    assert len(agent.plan(agent.make_env().reset()[0])) == 1


def test_the_documented_cut_changes_training_and_scores_alike():
    script = copy_of(
        "gps.py", [re.sub(rf"(?m)^\{sign}.*\n|^.", "", block("diff")) for sign in "+-"]
    )
    result = script.train(script.parse_args(tiny_flags("gps", "--start-e", 0, "--end-e", 0)))
    actions = saved("run")["parts"]["buffer"]["columns"][1]
    assert longest(result) == np.max((actions != 4).sum(1).numpy()) == 2
