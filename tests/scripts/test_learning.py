"""Every deep script learns a tiny problem, and the parts that learning forgives are right too."""

import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import MAZE_SCRIPTS, SCRIPTS, saved, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gps
import gps_pretrain_decoder as pretrain
import maze_env


@pytest.mark.parametrize("name", MAZE_SCRIPTS)
def test_it_learns_short_paths(name):
    """Random moves, and untrained networks, take far longer paths or none."""
    np.savetxt("map.txt", np.zeros((4, 4)))
    flags = "--env-id map.txt --total-timesteps 4000 --step-limit 15 --learning-starts 200"
    flags += " --exploration-steps 2000 --train-frequency 4 --target-network-frequency 4 --tau 0.1"
    flags += " --batch-size 64 --no-cuda --val-frequency 1000 --run-dir run"
    if name == "gps_plus":
        flags = flags.replace("--target-network-frequency 4", "--layers 64 64")
    elif "gps" in name:
        flags += " --use-gumbel --actor-layers 64 --critic-layers 64 64"
        flags += " --actor-target-network-frequency 4 --total-timesteps 6000"
    else:
        flags += " --layers 64 64"
    script = import_module(name)
    script.train(script.parse_args(flags.split()))
    result = json.loads(Path("run/test.json").read_text())
    assert result["asr"] > 0.8 and result["per"] > 0.8
    # No return in a maze is above 1, and none of a good policy is below -1.
    losses = EventAccumulator("run").Reload()
    for tag in {"losses/td_loss", "losses/skip_loss"} & set(losses.Tags()["scalars"]):
        assert 0 < losses.Scalars(tag)[-1].value < 0.2
    if name in ("gps", "gps_her"):
        assert -1.2 < losses.Scalars("losses/actor_loss")[-1].value < 0


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_target_network_follows_and_is_the_one_that_is_kept(name):
    folder = train(name, "--val-frequency", 600, "--learning-rate", 0.01)
    parts, kept = saved(folder)["parts"], torch.load(folder / "best.pt")["policy"]
    torch.testing.assert_close(kept, parts["target_policy"], rtol=0, atol=0)
    frozen = saved(train(name, "--tau", 0, run_dir="frozen"))["parts"]["target_policy"]
    for other in parts["policy"], frozen:
        assert any(not torch.equal(kept[key], other[key]) for key in kept)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "gps_plus"])
def test_td_targets_come_from_the_target_networks(name, monkeypatch):
    script, seen = import_module(name), set()
    td_target = script.td_target

    def spy(batch, *rest):
        networks = rest[-2:-1] if name == "temporl" else rest[: 2 if "gps" in name else 1]
        seen.update(w.grad is None for network in networks for w in network.parameters())
        return td_target(batch, *rest)

    monkeypatch.setattr(script, "td_target", spy)
    train(name)
    assert seen == {True}


@pytest.mark.parametrize("name", ["gps", "gps_her"])
def test_the_temperature_shapes_the_gradient(name):
    script, env = import_module(name), maze_env.MazeEnv("8x8")
    args = script.Args(temperature=4.0, logit_scale=1.0)
    policy = script.Policy(args, env.observation_space, env.action_space)
    policy.actor = policy.decoder = nn.Identity()
    logits = torch.zeros(1, 10, 5, requires_grad=True)
    policy.one_hot(logits)[0, 0, 0].backward()
    assert logits.grad[0, 0, 0].item() == pytest.approx(1 / 4 * 3 / 4 / 4)  # p (1 - p) / T


def test_the_actor_encodes_the_agent_then_the_goal():
    env = maze_env.MazeEnv("8x8", observation="grid")
    actor = gps.Actor(gps.Args(preset="paper"), env.observation_space)
    actor.mlp = nn.Identity()
    obs, _ = env.reset(options={"start": (1, 2), "goal": (5, 3)})
    expected = gps.positional_encoding((8, 8), 128)[[1 * 8 + 2, 5 * 8 + 3]].flatten()
    torch.testing.assert_close(actor(torch.tensor(obs)[None])[0, -256:], expected)


def test_the_kl_term_by_hand():
    def encoder(one_hot):  # means 1 and 0, variances 1 and e
        return torch.tensor([[1.0, 0.0, 0.0, 1.0]])

    _, kl = pretrain.vae_losses(encoder, lambda z: torch.zeros(1, 1, 5), torch.zeros(1, 1, 5), 0)
    assert kl.item() == pytest.approx(1 / 2 + (np.e - 2) / 2)


def test_the_kl_term_pulls_the_latent_space_together():
    pretrain.train(pretrain.Args(steps=100, sequence_length=3, kl_weight=10))
    [folder] = Path("runs").iterdir()
    assert EventAccumulator(str(folder)).Reload().Scalars("losses/kl")[-1].value < 0.1
