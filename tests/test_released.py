"""What the releases wrote and offered keeps working. Format 1 is 61d2056, and format 2 f9f288e.

The make.py of each folder made its files.
"""

import dataclasses
import inspect
import json
import shutil
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from conftest import ROOT, SCRIPTS, assert_same_training, copy_of, saved, tiny_flags, train

import evaluate
import maze_env

FORMATS = {number: ROOT / f"tests/format_{number}" for number in (1, 2)}
RELEASES = {n: json.loads((folder / "release.json").read_text()) for n, folder in FORMATS.items()}
each_format = pytest.mark.parametrize("number", FORMATS)
each_finished = pytest.mark.parametrize(
    ("number", "folder"),
    [(n, name) for n in FORMATS for name in RELEASES[n]["commands"] if name != "unfinished"],
)


def run_again(number, folder, *more):
    name, *flags = RELEASES[number]["commands"][folder]
    shutil.copytree(FORMATS[number] / "stored" / folder, "run")
    shutil.copy(FORMATS[number] / "map.txt", ".")
    script = import_module(name)
    return script.train(script.parse_args([*flags, "--run-dir", "run", *more]))


def stored(number, folder):
    return json.loads((FORMATS[number] / "stored" / folder / "test.json").read_text())


@each_finished
def test_results_open_whole_and_checkpoints_replay_to_them(number, folder):
    old, path = stored(number, folder), FORMATS[number] / "stored" / folder
    [read] = maze_env.read_results(path / "test.json")
    assert all(read[key] == old[key] for key in old.keys() - {"format", "args"})
    assert old["args"].items() <= read["args"].items()

    [again] = evaluate.collect(evaluate.Args((path,), replay=True, cuda=False))
    if folder != "continuous":  # the last digits of real actions depend on the processor
        assert json.loads(json.dumps(again["episodes"])) == old["episodes"]
    for key in old.keys() & {"asr", "per", "sgf", "return", "step"}:
        assert again[key] == pytest.approx(old[key], rel=1e-4)


@each_finished
def test_finished_runs_extend(number, folder):
    old, new = stored(number, folder), run_again(number, folder, "--total-timesteps", "800")
    assert new["step"] == 800 and new["history"][: len(old["history"])] == old["history"]
    before, after = saved(FORMATS[number] / "stored" / folder), saved("run")
    assert after["parts"]["buffer"]["added"] > before["parts"]["buffer"]["added"]


@each_format
def test_an_unfinished_run_ends(number, capsys):
    assert run_again(number, "unfinished")["step"] == 600
    assert "Resuming at step 6" in capsys.readouterr().out


@each_format
def test_decoder(number):
    folder = train("gps", "--decoder-path", FORMATS[number] / "decoder.pt")
    assert saved(folder)["args"]["sequence_length"] == 3


@each_format
def test_an_export_gives_the_tables_of_its_runs(number, capsys):
    evaluate.main(evaluate.Args((FORMATS[number] / "export.runs.jsonl",)))
    from_export = capsys.readouterr().out
    evaluate.main(evaluate.Args((FORMATS[number] / "stored",)))
    assert from_export == capsys.readouterr().out
    assert f"{stored(number, 'gps')['per']:.3f}" in from_export


@each_format
def test_every_name_and_flag_is_there(number):
    for module, names in RELEASES[number]["names"].items():
        for name, parameters in names.items():
            value = reduce(getattr, name.split("."), import_module(module))
            if dataclasses.is_dataclass(value):
                assert set(parameters) <= {field.name for field in dataclasses.fields(value)}, name
            if parameters:
                function = value.__init__ if dataclasses.is_dataclass(value) else value
                now = dict(inspect.signature(function).parameters)
                if dataclasses.is_dataclass(value):
                    del now["self"]
                else:
                    assert [key for key in now if key in parameters] == parameters, name
                added = [now[key] for key in now if key not in parameters]
                assert all(p.default is not p.empty or p.kind == p.VAR_POSITIONAL for p in added), (
                    name
                )


@each_format
def test_the_presets_keep_their_values(number):
    for name, presets in RELEASES[number]["presets"].items():
        for preset, old in presets.items():
            args = import_module(name).parse_args(["--preset", preset])
            now = json.loads(json.dumps(dataclasses.asdict(args)))
            if (number, preset) == (
                1,
                "paper",
            ) and name != "gps":  # now a tenth of the run
                now["exploration_steps"] = old["exploration_steps"]
            assert old.items() <= now.items()


@pytest.mark.parametrize("name", ["gps", "dqn", "gps_her"])
def test_a_copy_of_a_first_script_runs_and_replays(name):
    script = copy_of(FORMATS[1] / f"{name}.py.txt")
    args = script.parse_args(tiny_flags(name))
    args.run_dir = None
    script.train(args)
    result = json.loads(Path(args.run_dir, "test.json").read_text())
    [again] = evaluate.collect(evaluate.Args((Path(args.run_dir),), script=Path("mine.py")))
    assert json.loads(json.dumps(again["episodes"])) == result["episodes"]


@pytest.mark.parametrize(
    "words",
    [
        *SCRIPTS,
        "gps --preset paper",
        "gps --preset best --max-distance 3",
        "gps --preset control --env-id CartPole-v1",
        "gps --preset paper --no-use-gumbel --success-share 0.5",
        "gps_her --no-use-gumbel",
        "gps_continuous_action --one-move",
        "dqn --explore-sequences",
    ],
)
def test_a_seed_gives_the_weights_and_scores_of_the_second_release(words):
    name, *flags = words.split()
    script = copy_of(FORMATS[2] / f"{name}.py.txt")
    old = script.train(script.parse_args(tiny_flags(name, *flags, "--run-dir", "old")))
    assert_same_training("old", train(name, *flags))
    assert json.loads(Path("run/test.json").read_text())["episodes"] == old["episodes"]
    [again] = evaluate.collect(evaluate.Args((Path("old"),), script=Path("mine.py"), cuda=False))
    assert again["return"] == old["return"]
