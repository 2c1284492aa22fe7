"""The quick way through the paper's CNN gives the values and gradients of the plain one."""

import copy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import BOTH_PRESETS, assert_same_training, saved, train

import dqn
import evaluate
import gps
import maze_env
import temporl
from protoseq.harness import sparse_cnn


@pytest.fixture
def products(monkeypatch):
    """Grows whenever the quick way is taken."""
    taken, apply = [], sparse_cnn._Product.apply
    monkeypatch.setattr(sparse_cnn._Product, "apply", lambda *x: taken.append(1) or apply(*x))
    return taken


def random_images(seed, observation="grid"):
    rng = np.random.default_rng(seed)
    walls = rng.random(rng.integers(4, 13, 2)) < 0.3
    walls[0, :2] = False
    env = maze_env.MazeEnv(walls, tasks=[((0, 0), (0, 1))], observation=observation)
    agent, goal, start = rng.choice(np.flatnonzero(~walls), (3, rng.integers(16, 70)))
    return env, torch.tensor(env.maze.observe(agent, goal, start))


def assert_alike(env, network, output):
    quick = copy.deepcopy(network)
    maze_env.speed_up_cnn(env, quick)
    torch.testing.assert_close(quick.state_dict(), network.state_dict(), rtol=0, atol=0)
    values = output(network), output(quick)
    torch.testing.assert_close(*values, rtol=1e-4, atol=1e-4)
    weights = torch.randn_like(values[0])
    for each in values:
        (each * weights).sum().backward()
    for plain, ours in zip(network.parameters(), quick.parameters(), strict=True):
        if plain.grad is not None:
            grad = ours.grad.T if getattr(ours, "transposed", False) else ours.grad
            assert (grad - plain.grad).norm() <= 1e-3 * plain.grad.norm()


@pytest.mark.parametrize("most_live", [0, 2], ids=["by place", "by feature"])
@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients_on_any_map_and_batch(seed, most_live, products, monkeypatch):
    monkeypatch.setattr(sparse_cnn, "_MOST_LIVE", most_live)
    torch.manual_seed(seed)
    env, images = random_images(seed, ["grid", "unmarked"][seed % 2])
    spaces, small = (env.observation_space, env.action_space), (24, 8)
    args = gps.Args(preset="paper", actor_layers=small, critic_layers=small)
    plans = torch.rand(len(images), 10, 5, requires_grad=True)
    assert_alike(env, gps.Actor(args, spaces[0]), lambda actor: actor(images))
    assert_alike(env, gps.Critic(args, *spaces), lambda critic: critic(images, plans))
    assert_alike(env, dqn.Policy(dqn.Args(layers=small), *spaces), lambda q: q.q_values(images))
    both = temporl.Policy(temporl.Args(layers=small), *spaces)
    assert_alike(env, both, lambda q: q.q_values(images) * q.q_values(images.flip(0)))
    assert len(products) == 5

    plain = gps.Critic(args, *spaces)
    maze_env.speed_up_cnn(env, quick := copy.deepcopy(plain))
    grads = [torch.autograd.grad(critic(images, plans).sum(), plans) for critic in (plain, quick)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("silent", [0.9, 1.0])
def test_silent_features_are_skipped_in_updates_and_decisions(silent, monkeypatch):
    torch.manual_seed(0)
    env, images = random_images(0)
    policy = dqn.Policy(dqn.Args(layers=(8,)), env.observation_space, env.action_space)
    with torch.no_grad():
        before_relu = policy.trunk[:5](images.float()).transpose(0, 1).flatten(1)
        policy.trunk[4].bias -= before_relu.quantile(silent, dim=1) + 1e-3
    monkeypatch.setattr(sparse_cnn, "_ByPlace", None)
    assert_alike(env, policy, lambda q: q.q_values(images))

    maze_env.speed_up_cnn(env, quick := copy.deepcopy(policy))
    with torch.inference_mode():
        for batch in images, *images.split(1):
            torch.testing.assert_close(quick.q_values(batch), policy.q_values(batch))


def test_a_channel_that_is_the_same_everywhere_still_learns(monkeypatch):
    """Its features differ from the map's by 0, as a silent channel's do."""
    monkeypatch.setattr(sparse_cnn, "_MOST_LIVE", 2)
    torch.manual_seed(0)
    env, images = random_images(0)
    policy = dqn.Policy(dqn.Args(layers=(8,)), env.observation_space, env.action_space)
    torch.nn.init.zeros_(policy.trunk[4].weight)
    torch.nn.init.ones_(policy.trunk[4].bias)
    assert_alike(env, policy, lambda q: q.q_values(images))


@pytest.mark.parametrize(
    "change", ["other map", "other colour", "few", "used otherwise", "wrapper"]
)
def test_anything_else_takes_the_plain_way(change, products):
    env, images = random_images(0)
    policy = dqn.Policy(dqn.Args(layers=(8,)), env.observation_space, env.action_space)
    if change == "other colour":
        images[0, 2, 0, 0] = 1
    images = {"other map": images.flip(2), "few": images[:3]}.get(change, images).float()
    if change == "wrapper":
        env = gymnasium.wrappers.TransformObservation(env, abs, None)
    if change == "used otherwise":
        assert_alike(env, policy, lambda q: q.mlp(q.trunk(images).tanh()[:, None]))
    else:
        assert_alike(env, policy, lambda q: q.q_values(images))
    assert not products


QUICK = "--preset", "paper", "--batch-size", 16, "--total-timesteps", 300, "--step-limit", 20


@pytest.mark.parametrize("name", BOTH_PRESETS)
def test_a_run_uses_it_resumes_exactly_and_replays(name, products):
    train(name, *QUICK, total_timesteps=200)
    assert_same_training(train(name, *QUICK), train(name, *QUICK, run_dir="alone"))
    stored, again = evaluate.collect(evaluate.Args((Path("run/test.json"), Path("run/best.pt"))))
    assert products and (stored["return"], stored["per"]) == (again["return"], again["per"])


def test_a_run_goes_on_alike_either_way(monkeypatch):
    for folder, ways in ("a", [True, False]), ("b", [False, True]):
        for steps, quick in zip((200, 300), ways):
            with monkeypatch.context() as patch:
                if not quick:
                    patch.setattr(maze_env, "speed_up_cnn", lambda *_: None)
                train("dqn", *QUICK, "--end-e", 1, total_timesteps=steps, run_dir=folder)
    first, second = (saved(folder)["parts"]["policy"] for folder in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=1e-4)
