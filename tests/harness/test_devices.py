"""Two things stand in for a GPU: one that computes on the CPU, and torch's `meta` device, which has
no values, so that an update which reads one back fails. A real GPU is used too, if there is one.
"""

import inspect
import json
import os
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import (
    BOTH_PRESETS,
    ROOT,
    SCRIPTS,
    assert_same_training,
    command,
    copy_of,
    saved,
    tiny_args,
    tiny_flags,
    train,
)
from cuda_stand_in import stand_in
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import evaluate
import gps_pretrain_decoder as pretrain
import maze_env
from protoseq.harness.files import load

META = torch.device("meta")
needs_gpu = pytest.mark.usefixtures("real_gpu")


@pytest.fixture(params=["stand-in", "real"])
def gpu(request):
    """A context in which there is a GPU."""
    if request.param == "real":
        request.getfixturevalue("real_gpu")
    return stand_in if request.param == "stand-in" else nullcontext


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


def test_the_meta_device_catches_faults():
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
    + [(name, "--preset control") for name in BOTH_PRESETS]
    + [("gps_plus", "--env-id CartPole-v1"), ("gps", "--preset image")],
)
def test_the_real_updates_and_the_policy_stay_on_the_device(name, flags, monkeypatch):
    def stop(*_):
        raise Built(inspect.currentframe().f_back.f_locals)

    script, args = import_module(name), tiny_args(name, *flags.split())
    adam = torch.optim.Adam
    with monkeypatch.context() as patch, pytest.raises(Built) as built:
        patch.setattr(script, "torch", OnMeta())
        patch.setattr(script, "Adam", lambda *a, **k: adam(*a, **k | {"fused": False}))
        patch.setattr(maze_env.Run, "start", stop)
        script.train(args)
    local = SimpleNamespace(**built.value.args[0])

    if "her" in name:  # their buffer is on the host
        local.buffer.add([(0, 0, 1, 1)])
        batch = script.hindsight_batch(local.buffer, local.maze, local.args, META)
    with OnDevice():
        if "her" not in name:
            local.buffer.added = 1
            batch = local.buffer.sample(8)
        if name == "gps_plus":
            losses = local.update(batch, 0)
        elif "gps" in name:
            losses = local.update_critic(batch) | local.update_actor(batch.obs)
        else:
            losses = local.update(batch)
        if name == "temporl":
            local.skip_buffer.added = 1
            losses |= local.update_skip(local.skip_buffer.sample(8))
        script.soft_update(local.target_policy, local.policy, 0.1)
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


SHORT = [
    "--learning-starts",
    "50",
    "--val-frequency",
    "100",
    "--step-limit",
    "14",
    "--test-size",
    "2",
    "--val-size",
    "2",
]


@pytest.mark.parametrize(
    "words",
    [
        *SCRIPTS,
        "gps --preset paper",
        "gps_plus --preset control",
        "gps_continuous_action --preset mujoco",
    ],
)
def test_a_script_trains_resumes_on_the_other_device_replays_and_films(words, gpu):
    name, *flags = words.split()
    if "continuous" in name:
        pytest.importorskip("pygame")
    for steps, cuda in (100, True), (150, False), (200, True):
        with gpu() if cuda else nullcontext():
            folder = train(name, *SHORT, *flags, total_timesteps=steps, cuda=cuda)
        stored = json.loads((folder / "test.json").read_text())
        assert stored["device"] == ("cuda" if cuda else "cpu")
    with gpu():
        [same] = evaluate.collect(evaluate.Args((folder,), replay=True))
        evaluate.main(evaluate.Args((folder,), video=Path("a.gif")))
    [other] = evaluate.collect(evaluate.Args((folder,), replay=True, cuda=False))
    assert (same["device"], other["device"], len(other["episodes"])) == ("cuda", "cpu", 2)
    assert same["return"] == stored["return"] and Path("a.gif").exists()


@pytest.mark.parametrize("name", ["gps", "dqn_her", "gps_continuous_action"])
def test_a_resumed_run_equals_one_left_alone(name, gpu):
    with gpu():
        for steps, folder in (100, "run"), (200, "run"), (200, "alone"):
            train(name, *SHORT, cuda=True, total_timesteps=steps, run_dir=folder)
    assert_same_training("run", "alone")


def test_the_decoder_trains(gpu):
    with gpu():
        pretrain.train(pretrain.Args(steps=3, balance_lengths=True, output="d.pt"))
    assert len(load("d.pt", "decoder")["pool"]) == 400


@pytest.mark.parametrize(
    "fault",
    [
        ("Policy(args, *spaces).to(device)", "Policy(args, *spaces)"),
        ("Critic(args, *spaces).to(device)", "Critic(args, *spaces)"),
        ("running.values())), device=device)", "running.values())))"),
        ("nn.Buffer(torch.zeros(shape))", "torch.zeros(shape)"),
        ("tokens(obs).tolist()", "tokens(obs).numpy()"),
    ],
)
def test_a_planted_fault_fails(fault):
    script = copy_of("gps.py", fault)
    with stand_in(), pytest.raises((RuntimeError, TypeError), match="same device|to numpy"):
        script.train(script.parse_args(tiny_flags("gps", "--cuda")))


@pytest.mark.parametrize(("built_for", "cause"), [(None, "without CUDA"), ("13.0", "CUDA 13.0")])
def test_a_card_that_goes_unused_is_explained(built_for, cause, monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda name: name == "nvidia-smi")
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for cuda in False, True:
        train("dqn", total_timesteps=10, cuda=cuda)
        assert (cause in capsys.readouterr().err) == cuda


@pytest.mark.parametrize("script", ["dqn.py", "gps_pretrain_decoder.py"])
@pytest.mark.parametrize("flag", ["--cuda", "--no-cuda"])
def test_no_cuda_hides_the_cards_from_adam(script, flag, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    seen, step = set(), torch.optim.Adam.step
    spy = lambda self: seen.add(os.environ["CUDA_VISIBLE_DEVICES"]) or step(self)  # noqa: E731
    monkeypatch.setattr(torch.optim.Adam, "step", spy)
    flags = tiny_flags("dqn", "--total-timesteps", 150) if script == "dqn.py" else ["--steps", 1]
    command(ROOT / script, *flags, flag)
    assert seen == {"0" if flag == "--cuda" else "-1"}
