"""The `meta` device stands in for a GPU: it has no values, so reading one back fails."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from conftest import BOTH_PRESETS, SCRIPTS, assert_same_training, saved, tiny_args, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import evaluate
import maze_env

META = torch.device("meta")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class OnDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "cumprod" not in str(func), "its backward pass waits for the device"
        for value in tree_leaves((args, kwargs)):
            assert not (torch.is_tensor(value) and value.is_cpu and value.ndim), f"CPU in {func}"
        return func(*args, **kwargs or {})


def test_the_stand_in_catches_faults():
    with pytest.raises(AssertionError, match="CPU in"), OnDevice():
        torch.zeros(3, device=META)[torch.tensor([0])]
    with pytest.raises(RuntimeError), OnDevice():
        torch.zeros((), device=META).item()


@pytest.mark.parametrize(
    ("name", "preset"), [(n, "fast") for n in SCRIPTS] + [(n, "paper") for n in BOTH_PRESETS]
)
def test_updates_and_policy_stay_on_the_device(name, preset):
    script, args = (
        import_module(name),
        tiny_args(name, *["--preset", "paper"] * (preset == "paper")),
    )
    env = maze_env.make(args)
    spaces, obs = (env.observation_space, env.action_space), env.reset()[0]
    policy = script.Policy(args, *spaces).to(META)
    shape = (10,) if "gps" in name else ()
    if "her" in name:  # their buffer is on the host
        buffer = script.ReplayBuffer(4, *shape)
        buffer.add([(0, 0, 1, 1)])
        batch = script.hindsight_batch(buffer, env.maze, args, META)
    else:
        buffer = script.ReplayBuffer(4, spaces[0], shape, META)
        buffer.add([(obs, torch.zeros(shape).numpy(), 0.0, 0.0, obs)])
    critic = script.Critic(args, *spaces).to(META) if name == "gps" else None
    critic = getattr(policy, "critic", critic)

    with OnDevice():
        batch = batch if "her" in name else buffer.sample(8)
        if critic:
            q = critic(batch.obs, F.one_hot(batch.action, 5))
            loss = F.mse_loss(q, script.td_target(batch, policy, critic, args))
            loss = loss + script.actor_loss(batch.obs, policy, critic)
        elif name == "temporl":
            target = script.td_target(batch, policy, policy, args)
            skips = batch._replace(action=batch.action[:, None].expand(-1, 2))
            loss = script.td_loss(batch, policy, target)[0] + script.skip_loss(
                skips, policy, target
            )
        else:
            loss, _ = script.td_loss(batch, policy, script.td_target(batch, policy, args))
        loss.backward()
        script.soft_update([(w, w.grad) for w in policy.parameters() if w.requires_grad], 0.1)
        moves = policy(batch.obs)
    assert moves.is_meta and moves.dtype == torch.long and moves.ndim == 2 and len(moves) == 8
    assert all(w.grad.is_meta for w in policy.parameters() if w.requires_grad)


def test_cuda_graphs_are_ignored_on_a_cpu():
    assert_same_training(train("gps", run_dir="eager"), train("gps", "--cuda-graphs"))


@needs_gpu
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_graph_and_eager_updates_agree(preset):
    pytest.importorskip("tensordict")
    same = {"cuda": True, "use_gumbel": False, "end_e": 1.0}  # the same data, and no noise
    eager = saved(train("gps", "--preset", preset, run_dir="eager", **same))["parts"]
    graph = saved(train("gps", "--preset", preset, "--cuda-graphs", **same))["parts"]
    for name in "policy", "critic":
        torch.testing.assert_close(eager[name], graph[name], atol=1e-3, rtol=1e-3)


@needs_gpu
@pytest.mark.parametrize("name", SCRIPTS)
def test_checkpoints_move_between_devices(name):
    for steps, cuda in (300, True), (600, False), (900, True):
        folder = train(name, total_timesteps=steps, cuda=cuda)
        [replayed] = evaluate.collect(evaluate.Args((folder,), replay=True, cuda=not cuda))
        assert replayed["step"] == steps and len(replayed["episodes"]) == 8


@needs_gpu
@pytest.mark.parametrize("name", SCRIPTS)
def test_resume_on_a_gpu(name):
    train(name, cuda=True, total_timesteps=400)
    assert_same_training(train(name, cuda=True), train(name, cuda=True, run_dir="alone"))
