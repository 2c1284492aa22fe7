"""What the preset `mujoco` adds to gps_continuous_action.py, and the TD3 that it is compared to."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
import torch
import toy_envs  # noqa: F401  # registers Dial-v0
from conftest import assert_same_training, saved, train

import evaluate
import gps_continuous_action as script
from experiments import _sb3_td3 as td3

MUJOCO = "gps_continuous_action", "--preset", "mujoco", "--normalize-moves", 300


class Counter(gymnasium.Env):
    """It shows and pays the number of moves so far, and ends at the fifth."""

    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.moves += 1
        return np.float32([self.moves]), self.moves, self.moves == 5, False, {}


def batch_of(size):
    return script.Batch(None, None, torch.ones(size), torch.full([size], 0.5), None)


def test_the_target_takes_the_lower_critic_of_each_transition():
    policy = SimpleNamespace(sequences=lambda _: None)
    twins, single = torch.tensor([[2.0, 8], [4, 6]]), torch.tensor([2.0, 8])
    args = script.Args(single_moves=False)
    assert script.td_target(batch_of(2), policy, lambda *_: twins, args).tolist() == [2, 4]
    assert script.td_target(batch_of(2), policy, lambda *_: single, args).tolist() == [2, 5]


def test_each_twin_is_pulled_to_the_target():
    twins = torch.tensor([[2.0, 8], [4, 6]])
    loss, _ = script.critic_loss(batch_of(2), lambda *_: twins, torch.tensor([2.0, 4]))
    assert loss == (0 + 16 + 4 + 4) / 4


def test_the_twins_differ():
    spaces = Counter.observation_space, Counter.action_space
    values = script.TwinCritic(script.Args(), *spaces)(torch.ones(3, 1), torch.ones(3, 10, 2))
    assert values.shape == (2, 3) and (values[0] != values[1]).all()


def test_the_targets_noise_keeps_the_bounds_and_the_end():
    torch.manual_seed(0)
    plan, seen = torch.tensor([[0.0, 0], [0.9, 0], [0, 1]]), []
    policy = SimpleNamespace(sequences=lambda _: plan.repeat(4000, 1, 1))
    args = script.Args(target_noise=0.2)
    script.td_target(batch_of(4000), policy, lambda _, x: seen.append(x) or x[:, 0, 0], args)
    first, second, third = seen[0][:, :, 0].T
    assert first.std() == pytest.approx(0.2, abs=0.01) and first.abs().max() == 0.5
    torch.testing.assert_close(second, (0.9 + first).clamp(max=1))
    assert not third.any() and (seen[0][:, :, 1] == plan[:, 1]).all()


def test_the_scale_is_that_of_the_first_observations():
    env = script.Normalize(Counter(), moves=3)
    env.reset()
    shown = [env.step(None)[0].item() for _ in range(5)]
    mean, spread = np.mean([0, 1, 2]), np.std([0, 1, 2])
    assert shown[1:] == pytest.approx((np.arange(2, 6) - mean) / spread, rel=1e-3)


@pytest.mark.parametrize("stop", [200, 400])  # before and after the scale is fixed
def test_a_run_resumes_and_replays_with_its_scale(stop):
    whole = train(*MUJOCO, "--run-dir", "whole")
    train(*MUJOCO, total_timesteps=stop)
    assert_same_training(whole, train(*MUJOCO))
    [again] = evaluate.collect(evaluate.Args((whole,), replay=True, cuda=False))
    assert again["return"] == json.loads((whole / "test.json").read_text())["return"]


def test_the_scale_and_the_noise_reach_the_training():
    flags = [], ["--target-noise", 0], ["--normalize-moves", 0]
    runs = [train(*MUJOCO, *each, "--run-dir", f"run{n}") for n, each in enumerate(flags)]
    sums = {saved(run)["parts"]["critic"]["second.mlp.0.weight"].sum().item() for run in runs}
    assert len(sums) == 3


@pytest.mark.parametrize("preset", script.PRESETS)
def test_td3_has_our_schedule(preset):
    ours, theirs = script.Args(preset=preset), td3._Args(preset=preset)
    for name in "normalize_moves", "batch_size", "learning_starts", "train_frequency", "gamma":
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.actor_layers == ours.critic_layers == theirs.layers
    assert ours.target_network_frequency == ours.train_frequency
    assert 1 - theirs.tau == pytest.approx((1 - ours.tau) ** 2)


def test_a_held_action_earns_its_discounted_rewards():
    env = td3._Held(Counter(), td3._Args(hold=3, gamma=0.5))
    env.reset()
    assert env.step(None)[1:3] == (1 + 2 / 2 + 3 / 4, False)
    assert env.step(None)[1:3] == (4 + 5 / 2, True) and env.moves == 5


@pytest.mark.parametrize("hold", [1, 2, 5])
def test_td3_makes_as_many_updates_however_long_it_holds(hold, monkeypatch):
    sb3, updates = pytest.importorskip("stable_baselines3"), []
    monkeypatch.setattr(
        sb3.TD3, "train", lambda _, gradient_steps, **__: updates.append(gradient_steps)
    )
    settings = {"total_timesteps": 400, "learning_starts": 100, "test_size": 2, "val_size": 2}
    result = td3._train(td3._Args(env_id="Dial-v0", preset="mujoco", hold=hold, **settings))
    assert sum(updates) == pytest.approx((400 - 100) / 2, abs=5)
    assert result["moves_per_decision"] == hold


def test_td3_discounts_each_held_move_and_is_scored_by_its_target_actor(monkeypatch):
    sb3, models = pytest.importorskip("stable_baselines3"), []
    monkeypatch.setattr(sb3.TD3, "train", lambda model, **_: models.append(model))
    monkeypatch.setattr(td3, "_Greedy", greedy := Mock(wraps=td3._Greedy))
    settings = {"total_timesteps": 100, "learning_starts": 10, "test_size": 2, "val_size": 2}
    td3._train(td3._Args(env_id="Dial-v0", hold=3, gamma=0.5, **settings))
    assert models[0].gamma == 1 / 8
    greedy.assert_called_once_with(models[0].actor_target, 3)
