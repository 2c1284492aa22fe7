"""An `Args` holds its preset's values, and `train` changes nothing in it but the folder."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path

import pytest
from conftest import ROOT, SCRIPTS, copy_of, tiny_args

import dqn
import gps
import maze_env
from maze_env import UserError


@pytest.fixture(params=["gps.py", "tests/format_2/gps.py.txt"])
def script(request):
    return copy_of(request.param)


def resolved(script, args):
    return maze_env.resolve(args, script.PRESETS)


def test_the_values_are_there_from_the_start(script):
    assert script.Args(preset="best") == script.PRESETS["best"] != script.Args()
    assert script.Args("CartPole-v1") == replace(script.PRESETS["control"], env_id="CartPole-v1")
    assert script.Args("CartPole-v1", "fast").clamp_targets


def test_what_is_given_or_assigned_wins_even_if_it_is_the_default(script):
    args = script.Args(preset="best", gamma=0.99)
    args.success_share = 0
    args = resolved(script, args)
    assert (args.gamma, args.success_share, args.num_samples) == (0.99, 0, 16)


@pytest.mark.parametrize("changes", [{"batch_size": 32}, {"seed": 2}])
def test_replace_keeps_the_preset(script, changes):
    args = resolved(script, replace(script.Args(preset="paper"), **changes))
    assert args == resolved(script, replace(script.PRESETS["paper"], **changes))
    assert args.observation == "grid"
    with pytest.raises(UserError, match=r"start from Args\(preset='paper'\)"):
        resolved(script, replace(script.Args(), preset="paper", **changes))


@pytest.mark.parametrize("late", [{"preset": "best"}, {"env_id": "CartPole-v1"}])
def test_a_preset_or_an_environment_can_be_assigned_later(script, late):
    args = script.Args(tau=0.5)
    vars(args).update(late)
    assert resolved(script, args) == resolved(script, script.Args(tau=0.5, **late))


def test_a_subclass_keeps_its_own_defaults():
    @dataclass
    class Mine(gps.Args):
        tau: float = 0.5

    args = resolved(gps, Mine(preset="best"))
    assert (args.tau, args.gamma) == (0.5, 0.96)


def test_a_script_that_is_not_among_the_modules():
    names = runpy.run_path(str(ROOT / "gps.py"))
    assert maze_env.resolve(names["Args"](preset="best"), names["PRESETS"]).gamma == 0.96


def test_nothing_changes_a_preset():
    script = copy_of("dqn.py")
    script.PRESETS["fast"] = preset = script.Args(**vars(tiny_args("dqn", run_dir=None)))
    before = asdict(preset)
    script.make_env(preset), script.train(preset)
    assert asdict(preset) == before


@pytest.mark.parametrize("name", SCRIPTS)
def test_train_leaves_the_folder_and_the_same_arguments_start_another_run(name):
    script, args = import_module(name), tiny_args(name, total_timesteps=50, run_dir=None)
    folders = []
    for each in lambda: args, lambda: args, lambda: replace(args, seed=2):
        result = script.train(used := each())
        assert json.loads(Path(used.run_dir, "test.json").read_text()) == result
        folders.append(used.run_dir)
    assert len(set(folders)) == 3
    assert replace(args, run_dir=None) == tiny_args(name, total_timesteps=50, run_dir=None)


def test_a_folder_that_train_chose_can_be_named_to_extend_its_run():
    dqn.train(first := tiny_args("dqn", total_timesteps=200, run_dir=None))
    dqn.train(tiny_args("dqn", run_dir=first.run_dir))
    assert len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_help_gives_each_default_once(script, capsys):
    with pytest.raises(SystemExit):
        import_module(script).parse_args(["--help"])
    flags = capsys.readouterr().out.split("--")
    assert max(flag.count("(default:") for flag in flags) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="closed pipes work differently there")
@pytest.mark.parametrize(
    "command", ["gps.py --help", "evaluate.py --help", "evaluate.py results/image.runs.jsonl"]
)
def test_a_reader_that_stops_early_causes_no_traceback(command, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, *command.split()]
    done = subprocess.run(words, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode and "Error" not in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGPIPE")
def test_a_program_that_shows_the_help_keeps_its_errors_for_pipes(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gps.py", "--help"])
    with pytest.raises(SystemExit), maze_env.short_errors():
        gps.parse_args()
    assert signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_help_begins_with_a_few_flags_that_exist(script, capsys):
    with pytest.raises(SystemExit):
        import_module(script).parse_args(["--help"])
    first, whole = capsys.readouterr().out.split("usage:")
    flags = set(re.findall(r"--[\w-]+", first))
    assert 7 <= len(flags) <= 10 and flags <= set(re.findall(r"--[\w-]+", whole))
    assert ("--use-gumbel" in flags) == ("--use-gumbel" in whole)
