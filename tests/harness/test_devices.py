"""The `meta` device stands in for a GPU: it has no values, so reading one back fails."""

import inspect
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from conftest import BOTH_PRESETS, SCRIPTS, assert_same_training, saved, tiny_args, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import evaluate
import maze_env

META = torch.device("meta")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class OnMeta:
    """torch, as a script sees it on a machine whose device is `meta`."""

    def __getattr__(self, name):
        return (lambda _: META) if name == "device" else getattr(torch, name)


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


class Built(Exception):
    """Carries the variables of a script's `train`, once it has built its networks and updates."""


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, "") for name in SCRIPTS]
    + [(name, "--preset paper") for name in BOTH_PRESETS]
    + [(name, "--preset control") for name in BOTH_PRESETS],
)
def test_the_real_updates_and_the_policy_stay_on_the_device(name, flags, monkeypatch):
    def stop(*_):
        raise Built(inspect.currentframe().f_back.f_locals)

    script, args = import_module(name), tiny_args(name, *flags.split())
    adam = torch.optim.Adam
    with monkeypatch.context() as patch, pytest.raises(Built) as built:
        patch.setattr(script, "torch", OnMeta())
        patch.setattr(torch.optim, "Adam", lambda *a, **k: adam(*a, **k | {"fused": False}))
        patch.setattr(maze_env, "check_sizes", lambda *_, **__: None)
        patch.setattr(maze_env, "Run", stop)
        script.train(args)
    local = SimpleNamespace(**built.value.args[0])

    if "her" in name:  # their buffer is on the host
        local.buffer.add([(0, 0, 1, 1)])
        batch = script.hindsight_batch(local.buffer, local.maze, local.args, META)
    with OnDevice():
        if "her" not in name:
            local.buffer.added = 1
            batch = local.buffer.sample(8)
        if "gps" in name:
            losses = local.update_critic(batch) | local.update_actor(batch.obs)
        else:
            losses = local.update(batch)
        if name == "temporl":
            local.skip_buffer.added = 1
            losses |= local.update_skip(local.skip_buffer.sample(8))
        script.soft_update(local.critic_pairs if "gps" in name else local.pairs, 0.1)
        moves = local.policy(batch.obs)
    assert moves.is_meta and len(moves) == 8 and all(loss.is_meta for loss in losses.values())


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
