"""Decoders from data and on demand, warm starts, and plans that are cut."""

import re
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import gymnasium
import pytest
import torch
from conftest import (
    ROOT,
    SCRIPTS,
    assert_same_training,
    command,
    copy_of,
    saved,
    tiny_flags,
    train,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dqn
import evaluate
import gps_pretrain_decoder as pretrain
import maze_env
from experiments import sweep
from maze_env import UserError
from protoseq.harness.files import load
from protoseq.reports.groups import group_results

PAGE = (ROOT / "docs/decoders.md").read_text("utf-8")


def block(language, word=""):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)
    return next(each for each in blocks if word in each)


def methods(*folders):
    results = evaluate.collect(evaluate.Args(tuple(map(Path, folders))))
    return [(group.method, len(group.runs)) for group in group_results(results)]


def test_frequent_windows_count_for_more_and_every_move_is_there():
    pool = pretrain.make_data_pool([[0, 1]] * 3 + [[1, 0]], 2, 4).tolist()
    counts = Counter(map(tuple, pool))
    assert set(counts) == {(0, 1), (1, 0), *((move, 4) for move in range(4))}
    assert counts[0, 1] / counts[1, 0] == pytest.approx(3, rel=0.25)


def test_held_out_windows_are_never_trained_on(capsys):
    Path("a.txt").write_text("0 0 0\n" * 4 + "1 2 3")
    pretrain.train(pretrain.Args(sequences="a.txt", steps=150, sequence_length=3, output="d.pt"))
    assert [1, 2, 3] not in load("d.pt", "decoder")["pool"].tolist()
    own, held_out = map(float, re.findall(r"Exact match\D*([\d.]+\d)", capsys.readouterr().out))
    assert own > 0.9 and held_out < 0.6


def test_the_lock_opens_only_with_the_demonstrations():
    Path("lock.py").write_text(block("python", "Lock"))
    Path("demos.txt").write_text(block("text"))
    for line in block("sh", "demos").splitlines():
        _, script, *flags = shlex.split(line)
        command(ROOT / script, *flags)
    groups = group_results(evaluate.collect(evaluate.Args((Path("runs"),))))
    assert {group.method: group.first["return"] for group in groups} == {
        "GPS+ (decoder=demos.pt)": pytest.approx(1, abs=0.5),
        "GPS+": 0,
        "DQN-seq (decoder=demos.pt)": 1,
    }


def test_a_decoder_that_cannot_reproduce_its_pool_is_not_used_in_silence(monkeypatch, capsys):
    pretrain.train(pretrain.Args(steps=1, output="d.pt"))
    train("gps", "--decoder-path", "d.pt", total_timesteps=1)
    assert "d.pt reproduces only 0% of its pool" in capsys.readouterr().err
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda words, **k: run([*words, "--steps=1"], **k))
    with pytest.raises(UserError, match="the usual decoder reproduces only 0% of its pool"):
        train("gps", "--sequence-length", 9, run_dir="other")


def test_a_missing_decoder_is_trained_once_and_saved_with_its_run(monkeypatch):
    run, commands = subprocess.run, []

    def briefly(words, **options):
        commands.append(words)
        return run([*words, "--steps=300"], **options)

    monkeypatch.setattr(subprocess, "run", briefly)
    flags = "--env-id toy_envs:Habits-v0 --env-kwargs action=many observation='huge bounds'"
    flags = [*shlex.split(flags), "--sequence-length", 3]
    train("gps", *flags, run_dir="alone")
    train("gps", *flags, total_timesteps=400)
    shutil.rmtree("cache")
    assert_same_training("alone", train("gps", *flags))
    assert len(commands) == 1 and saved("run")["parts"]["policy"]["no_empty"].shape == (3, 12)
    with pytest.raises(UserError, match="--sequence-length 3, not 4"):
        train("gps", *flags, "--sequence-length", 4)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_begins_with_anothers_networks(name):
    source = train(name, run_dir="source", total_timesteps=200)
    kept, parts = torch.load(source / "best.pt"), saved(source)["parts"]
    flags = "--weights-from", source, "--seed", 2, "--learning-starts", 900
    new = saved(train(name, *flags, total_timesteps=1))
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


@pytest.mark.parametrize("fault", ["cut", "read-only"])
def test_a_cache_that_fails_costs_only_time(fault, monkeypatch):
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda words, **k: run([*words, "--steps=200"], **k))
    cached = Path("cache/protoseq/decoder_length_2.pt" if fault == "cut" else "cache")
    cached.parent.mkdir(parents=True, exist_ok=True)
    cached.write_bytes(b"PK")  # as `cache`, this file leaves no room for the folder
    assert load(train("gps", "--sequence-length", 2) / "decoder.pt", "decoder")["num_actions"] == 4


TRANSFORMER = """class Autoregressive(nn.Module):
    def __init__(self, latent_size, length, tokens, width):
        super().__init__()
        self.places = nn.Parameter(torch.randn(length, latent_size))
        self.head = nn.Linear(latent_size, tokens)
        self.layer = nn.TransformerEncoderLayer(latent_size, 2, width, 0.5, batch_first=True)

    def forward(self, latent):
        return self.head(self.layer(latent[:, None] + self.places))
"""


@pytest.mark.parametrize("kind", ["documented", "Transformer"])
def test_another_decoder_pretrains_trains_resumes_replays_and_is_watched(kind, capsys):
    code = block("python", "Autoregressive") if kind == "documented" else TRANSFORMER
    source = (ROOT / "gps.py").read_text("utf-8")
    old = source[source.index("def make_decoder") :].partition("\n\n\n")[0]
    edit = old, f"{code}\n\n{block('python', 'def make_decoder')}"
    vae, script = copy_of("gps_pretrain_decoder.py", edit, name="vae.py"), copy_of("gps.py", edit)
    vae.train(vae.Args(steps=3, sequence_length=4, output="own.pt"))
    watched = sweep.Args(("mine.py",), ("8x8",), (1,), dry_run=True)
    [folder] = sweep.folders(watched)
    for steps, place in (200, folder), (400, folder), (400, "alone"):
        flags = "--decoder-path", "own.pt", "--total-timesteps", steps, "--run-dir", place
        result = script.train(script.parse_args(tiny_flags("gps", *flags)))
    assert_same_training(folder, "alone")
    [again] = evaluate.collect(evaluate.Args((folder,), script=Path("mine.py")))
    assert again["return"] == result["return"] and longest(result) <= 4

    for stale in False, True:
        sweep.main(watched)
        assert ("own.pt changed since" in capsys.readouterr().err) == stale
        vae.train(vae.Args(steps=1, sequence_length=4, output="own.pt"))


def test_the_logs_tell_a_collapsed_actor_from_a_collapsed_decoder():
    found = []
    for output in (
        "maze_env.quick_cnn(self.trunk, self.mlp, obs, *places)",
        "self.decoder(self.actor(obs))",
    ):
        script = copy_of("gps.py", (output, f"0 * {output}"))
        flags = "--no-use-gumbel", "--total-timesteps", 1000, "--run-dir", len(found)
        script.train(script.parse_args(tiny_flags("gps", *flags, "--step-limit", 20)))
        log = EventAccumulator(str(len(found))).Reload()
        found.append([log.Scalars(f"plans/{x}")[-1].value for x in ("proto_spread", "different")])
    assert found[0][0] == 0 < found[1][0] and max(found[0][1], found[1][1]) <= 10
