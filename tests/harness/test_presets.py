"""An `Args` holds its preset's values, and `train` changes nothing in it."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import pytest
from conftest import ROOT, SCRIPTS, copy_of, tiny_args

import dqn
import gps
import maze_env
from maze_env import UserError


def resolved(args):
    with maze_env.Run(args, maze_env.make, None) as run:
        return run.args


def test_the_values_are_there_from_the_start():
    assert gps.Args(preset="paper").batch_size == 256 != gps.Args().batch_size
    assert gps.Args("CartPole-v1").layer_norm and not gps.Args("CartPole-v1", "fast").layer_norm
    with pytest.raises(UserError, match="no preset 'best', only fast, paper, control, image"):
        gps.Args(preset="best")


def test_what_is_given_or_assigned_wins_even_if_it_is_the_default():
    args = gps.Args(preset="paper", mask_empty=True)
    args.logit_scale = 1.5
    args = resolved(replace(args, seed=2))
    assert (args.mask_empty, args.logit_scale, args.tau) == (True, 1.5, 0.005)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_defaults_in_the_file_are_those_of_its_usual_command(name):
    script = import_module(name)
    shown = vars(script.Args)["__annotations__"]
    assert {"env_id", "seed", "total_timesteps", "cuda"} <= shown.keys()
    usual = script.parse_args([])
    assert all(getattr(usual, flag) == getattr(script.Args, flag) for flag in shown)


def test_an_edited_default_is_what_runs():
    script = copy_of("gps_plus.py", ("    seed: Natural = 1", "    seed: Natural = 7"))
    assert resolved(script.parse_args(["--env-id", "CartPole-v1"])).seed == 7


@pytest.mark.parametrize("late", [{"preset": "paper"}, {"env_id": "CartPole-v1"}])
def test_a_preset_that_changes_afterwards_is_refused(late):
    assigned = gps.Args(use_gumbel=True)
    vars(assigned).update(late)
    for args in assigned, replace(gps.Args(use_gumbel=True), **late):
        with pytest.raises(UserError, match="values of the preset fast; build new ones"):
            resolved(args)
    assert resolved(replace(gps.Args(preset="fast"), env_id="CartPole-v1")).preset == "fast"


@pytest.mark.parametrize(
    ("name", "env_id", "preset"),
    [
        ("gps", "maze_env:RandomMaze-v0", "fast"),
        ("gps_plus", "8x8", "best"),
        ("gps_plus", "minigrid:MiniGrid-DoorKey-5x5-v0", "tiles"),
        *((name, "MinAtar/Breakout-v1", "tiles") for name in ("dqn", "dar", "temporl")),
        ("gps_continuous_action", "Hopper-v5", "mujoco"),
        ("gps_continuous_action", "Pendulum-v1", "control"),
    ],
)
def test_an_environment_gets_the_preset_that_was_made_for_it(name, env_id, preset):
    script = import_module(name)
    assert script.parse_args(["--env-id", env_id]) == script.Args(env_id, preset)


def test_a_subclass_keeps_its_own_defaults():
    @dataclass
    class Mine(gps.Args):
        gamma: float = 0.5

    args = resolved(Mine(preset="paper"))
    assert (args.gamma, args.tau) == (0.5, 0.005)


def test_a_script_that_is_not_among_the_modules():
    assert runpy.run_path(str(ROOT / "gps.py"))["Args"](preset="paper").tau == 0.005


def test_ranges_hold_in_a_copy_with_postponed_annotations():
    script = copy_of(
        "dqn.py", ("import copy\n", "from __future__ import annotations\nimport copy\n")
    )
    with pytest.raises(UserError, match="--gamma must be from 0 to 1"):
        script.train(script.Args(gamma=7))


@pytest.mark.parametrize("name", SCRIPTS)
def test_train_changes_no_argument_so_the_same_ones_start_another_run(name):
    script, args = import_module(name), tiny_args(name, total_timesteps=50, run_dir=None)
    before, results = dict(vars(args)), [script.train(args) for _ in range(2)]
    folders = {Path(result["args"]["run_dir"]) for result in results}
    assert vars(args) == before and len(folders) == 2
    assert all(json.loads((folder / "test.json").read_text()) in results for folder in folders)


@pytest.mark.parametrize(
    ("script", "absent"), [("gps_continuous_action", "--slip"), ("dqn_her", "--env-kwargs")]
)
def test_the_help_shows_no_flag_that_is_always_refused(script, absent, capsys):
    for name, shown in ("dqn", True), (script, False):
        with pytest.raises(SystemExit):
            import_module(name).parse_args(["--help"])
        assert (absent in capsys.readouterr().out) == shown


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_help_gives_each_default_once(script, capsys):
    with pytest.raises(SystemExit):
        import_module(script).parse_args(["--help"])
    flags = capsys.readouterr().out.split("--")
    assert max(flag.count("(default:") for flag in flags) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="closed pipes work differently there")
@pytest.mark.parametrize(
    "command", ["gps.py --help", "evaluate.py --help", "evaluate.py results/long.runs.jsonl"]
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
    assert 5 <= len(flags) <= 10 and flags <= set(re.findall(r"--[\w-]+", whole))
    assert ("--use-gumbel" in flags) == ("--use-gumbel" in whole)


def test_a_fraction_that_would_be_ignored_is_refused():
    with pytest.raises(UserError, match="needs --exploration-steps None"):
        dqn.train(tiny_args("dqn", exploration_fraction=0.5))
