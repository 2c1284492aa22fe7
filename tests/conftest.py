import os
import re
import runpy
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch

from protoseq.harness.training import TrainingEnv

ROOT = Path(__file__).parents[1]
HAS_GPU, VISIBLE = torch.cuda.is_available(), os.environ.get("CUDA_VISIBLE_DEVICES", "0")
BOTH_PRESETS = ["gps", "dqn", "dar", "temporl"]
MAZE_SCRIPTS = [*BOTH_PRESETS, "gps_plus", "gps_her", "dqn_her"]
SCRIPTS = [*MAZE_SCRIPTS, "gps_continuous_action"]
ONE_SIZE = "dqn", "dar", "temporl", "dqn_her", "gps_plus"  # they have --layers

# Its first import closes the streams of all log handlers. Later, one of them may be pytest's.
with suppress(ImportError):
    import submitit  # noqa: F401


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def cpu_only(monkeypatch):
    """The tests compare exact numbers, so they see a GPU only if they ask for it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")


@pytest.fixture
def real_gpu(monkeypatch):
    if not HAS_GPU:
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_works():
    """A shell starts `pytest &` with Ctrl-C ignored, and child processes would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def tiny_flags(name, *flags):
    """The flags of a run that takes a fraction of a second. Later flags win."""
    networks = ["--layers"] if name in ONE_SIZE else ["--actor-layers", "--critic-layers"]
    small = "--total-timesteps 600 --learning-starts 100 --exploration-steps 300"
    small += " --val-frequency 200 --val-size 5 --test-size 8 --buffer-size 500"
    small += " --batch-size 8 --train-frequency 16 --no-cuda --run-dir run"
    words = small.split() + [word for flag in networks for word in (flag, "16", "8")]
    if "continuous" in name:
        words += ["--decoder-steps", "5", "--step-limit", "25"]
    else:
        words += ["--use-gumbel"] if "gps" in name else []
        named = flags[flags.index("--env-id") + 1] if "--env-id" in flags else None
        if "-v" not in str(named):
            words += ["--env-id", "8x8", "--train-size", "10", "--num-envs", "2"]
    return [*words, *map(str, flags)]


@cache
def parsed(name, *words):
    return import_module(name).parse_args(list(words))


def tiny_args(name, *flags, **changes):
    return replace(parsed(name, *tiny_flags(name, *flags)), **changes)


def copy_of(source, *edits, name="mine.py"):
    """Copy a script here as a user would, replace each (old, new) in it, and import it."""
    text = Path(ROOT, source).read_text("utf-8")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(name).write_text(text, "utf-8")
    module = ModuleType(f"copy_{len(sys.modules)}")
    sys.modules[module.__name__] = module
    module.__file__ = str(Path(name).resolve())
    exec(compile(text, module.__file__, "exec"), vars(module))
    return module


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def edits(text):
    """The (old, new) of each hunk of a page's diffs, for `copy_of`."""
    diffs = re.findall(r"^```diff\n(.*?)^```", text, re.M | re.S)
    hunks = [hunk for diff in diffs for hunk in diff.split("@@\n")]
    return [[re.sub(rf"(?m)^\{sign}.*\n|^.", "", hunk) for sign in "+-"] for hunk in hunks]


def train(name, *flags, **changes):
    result = import_module(name).train(tiny_args(name, *flags, **changes))
    return Path(result["args"]["run_dir"])


def saved(folder):
    return torch.load(Path(folder, "resume.pt"), weights_only=True)


def columns(folder, buffer="buffer"):
    """The filled rows of a run's replay buffer, field by field."""
    state = saved(folder)["parts"][buffer]
    rows = min(state["added"], state["size"])
    whole = [column["filled"].new_zeros(column["shape"]) for column in state["columns"]]
    for column, stored in zip(whole, state["columns"]):
        column[: len(stored["filled"])] = stored["filled"]
    return [column[:rows] for column in whole]


def play_one(script, env, *rest):
    """What a script's `play_episodes` gives for one episode of this environment."""
    return script.play_episodes([TrainingEnv(env)], *rest)


def assert_same_training(first, second):
    first, second = saved(first)["parts"], saved(second)["parts"]
    for name in first:
        if "policy" in name or "critic" in name and "optimizer" not in name or "buffer" in name:
            torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)


def python(*words, **options):
    """Run Python as a user would, with the checkout on its path."""
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}} | options
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def command(*words):
    """Run `python WORDS` in this process, which saves importing torch again."""
    name, *flags = map(str, words[1:] if words[0] == "-m" else words)
    with mock.patch.object(sys, "argv", [name, *flags]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* found in sys.modules")
        try:
            if words[0] == "-m":
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(name, run_name="__main__")
        except SystemExit as end:
            assert not end.code, end.code


def constant(network, values):
    """Make a network whose last layer is linear answer `values`, whatever it is asked."""
    with torch.no_grad():
        network[-1].weight.zero_()
        network[-1].bias.copy_(torch.tensor(values))
