"""What release 61d2056 wrote and offered keeps working. format_1/make.py made the files."""

import dataclasses
import inspect
import json
import shutil
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from conftest import ROOT, SCRIPTS, copy_of, saved, tiny_flags, train

import evaluate
import maze_env

FIXTURES = ROOT / "tests/format_1"
RELEASE = json.loads((FIXTURES / "release.json").read_text())
FINISHED = [*SCRIPTS, "paper"]


def run_again(folder, *more):
    name, *flags = RELEASE["commands"][folder]
    shutil.copytree(FIXTURES / "stored" / folder, "run")
    shutil.copy(FIXTURES / "map.txt", ".")
    script = import_module(name)
    script.train(script.parse_args([*flags, "--run-dir", "run", *more]))
    return json.loads(Path("run/test.json").read_text())


def stored(folder):
    return json.loads((FIXTURES / "stored" / folder / "test.json").read_text())


@pytest.mark.parametrize("folder", FINISHED)
def test_results_open_whole_and_checkpoints_replay_to_them(folder):
    old, path = stored(folder), FIXTURES / "stored" / folder
    [read] = maze_env.read_results(path / "test.json")
    assert all(read[key] == old[key] for key in old.keys() - {"format", "args"})
    assert old["args"].items() <= read["args"].items()

    [again] = evaluate.collect(evaluate.Args((path,), replay=True, cuda=False))
    assert json.loads(json.dumps(again["episodes"])) == old["episodes"]
    assert all(again[key] == old[key] for key in ("asr", "per", "sgf", "step"))


@pytest.mark.parametrize("folder", FINISHED)
def test_finished_runs_extend(folder):
    old, new = stored(folder), run_again(folder, "--total-timesteps", "800")
    assert new["step"] == 800 and new["history"][: len(old["history"])] == old["history"]
    before, after = saved(FIXTURES / "stored" / folder), saved("run")
    assert after["parts"]["buffer"]["added"] > before["parts"]["buffer"]["added"]


def test_an_unfinished_run_ends(capsys):
    assert run_again("unfinished")["step"] == 600
    assert "Resuming at step 6" in capsys.readouterr().out


def test_decoder():
    folder = train("gps", "--decoder-path", FIXTURES / "decoder.pt")
    assert saved(folder)["args"]["sequence_length"] == 3


def test_an_export_gives_the_tables_of_its_runs(capsys):
    evaluate.main(evaluate.Args((FIXTURES / "export.runs.jsonl",)))
    from_export = capsys.readouterr().out
    evaluate.main(evaluate.Args((FIXTURES / "stored",)))
    assert from_export == capsys.readouterr().out and f"{stored('gps')['per']:.3f}" in from_export


@pytest.mark.parametrize("module", RELEASE["names"])
def test_every_name_and_flag_is_there(module):
    for name, parameters in RELEASE["names"][module].items():
        value = reduce(getattr, name.split("."), import_module(module))
        if dataclasses.is_dataclass(value):
            assert set(parameters) <= {field.name for field in dataclasses.fields(value)}, name
        if parameters:
            now = inspect.signature(value).parameters
            if not dataclasses.is_dataclass(value):
                assert [key for key in now if key in parameters] == parameters, name
            added = [now[key] for key in now if key not in parameters]
            assert all(p.default is not p.empty or p.kind == p.VAR_POSITIONAL for p in added), name


@pytest.mark.parametrize("name", RELEASE["presets"])
def test_fast_and_paper_keep_their_values(name):
    for preset, old in RELEASE["presets"][name].items():
        args = import_module(name).parse_args(["--preset", preset])
        now = json.loads(json.dumps(dataclasses.asdict(args)))
        if preset == "paper" and name != "gps":  # a tenth of the run, as in the paper
            del old["exploration_steps"]
        assert old.items() <= now.items()


@pytest.mark.parametrize("name", ["gps", "dqn", "gps_her"])
def test_a_copy_of_a_released_script_runs_and_replays(name):
    script = copy_of(FIXTURES / f"{name}.py.txt")
    args = script.parse_args(tiny_flags(name))
    args.run_dir = None
    script.train(args)
    result = json.loads(Path(args.run_dir, "test.json").read_text())
    [again] = evaluate.collect(evaluate.Args((Path(args.run_dir),), script=Path("mine.py")))
    assert json.loads(json.dumps(again["episodes"])) == result["episodes"]
