"""What the releases stored keeps working. Format 1 is 61d2056, 2 is f9f288e, and 3 is f84a174.

The make.py of each folder made its files.
"""

import dataclasses
import json
import math
import shutil
from importlib import import_module
from pathlib import Path

import gymnasium
import pytest
import torch
from conftest import ROOT, saved, train
from gymnasium.envs.classic_control import AcrobotEnv

import evaluate
from experiments import sweep
from protoseq.reports.results import read_results

FORMATS = {number: ROOT / f"tests/format_{number}" for number in (1, 2, 3)}
RELEASES = {n: json.loads((folder / "release.json").read_text()) for n, folder in FORMATS.items()}
GPS_PLUS = {(n, name) for n in (2, 3) for name in ("best", "samples", "control", "tiles", "idle")}
GPS_PLUS.add((3, "unfinished"))
each_format = pytest.mark.parametrize("number", FORMATS)
each_finished = pytest.mark.parametrize(
    ("number", "folder"),
    [(n, name) for n in FORMATS for name in RELEASES[n]["commands"] if name != "unfinished"],
)


def run_again(number, folder, *more):
    name, *flags = RELEASES[number]["commands"][folder]
    shutil.copytree(FORMATS[number] / "stored" / folder, "run")
    shutil.copy(FORMATS[number] / "map.txt", ".")
    script = import_module("gps_plus" if (number, folder) in GPS_PLUS else name)
    if (number, folder) in GPS_PLUS and "--preset" not in flags and "8x8" in flags:
        flags += ["--preset", "fast"]  # on a maze, gps_plus.py would take `best`
    if folder == "tiles":  # the upgrade steps of CHANGELOG.md
        flags += ["--length-bonus", "0.04"]
    if folder == "control":
        flags += ["--end-e", "0.1"]
    if folder == "continuous" and "mujoco" not in flags:
        flags += ["--no-single-moves"]
    return script.train(script.parse_args([*flags, "--run-dir", "run", *more]))


def stored(number, folder):
    return json.loads((FORMATS[number] / "stored" / folder / "test.json").read_text())


@each_finished
def test_results_open_whole_and_checkpoints_replay_to_them(number, folder):
    old, path = stored(number, folder), FORMATS[number] / "stored" / folder
    [read] = read_results(path / "test.json")
    assert all(
        read[key] == old[key] for key in old.keys() - {"format", "args", "script", "defaults"}
    )
    assert read["script"] == ("gps_plus.py" if (number, folder) in GPS_PLUS else old["script"])
    if (number, folder) in GPS_PLUS:
        assert (old["args"].pop("exp_name"), read["args"]["exp_name"]) == ("gps", "gps_plus")
        assert bool(old["args"].pop("decision_cost")) == old["args"].pop("relative_cost")
        assert read["args"]["price"] == (0.75 if folder in ("control", "tiles") else 0)
    if folder == "continuous":  # at its preset's values, then as now
        del old["args"]["length_bonus"], old["args"]["effort_penalty"]
        now = import_module("gps_continuous_action").Args(preset=old["preset"])
        assert (read["args"]["price"], read["args"]["effort_penalty"]) == (0.2, now.effort_penalty)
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
    assert new["args"].get("clamp_targets") == old["args"].get("clamp_targets")


def test_a_stored_agent_keeps_its_scale_in_other_bounds():
    """Acrobot's last number is declared within ±9 pi, and a subclass declares ±99."""

    class Wider(AcrobotEnv):
        MAX_VEL_2 = 99

    gymnasium.register("Wider-v0", Wider)
    agent = evaluate.load(FORMATS[3] / "stored/control", env_id="Wider-v0")
    assert agent.args.interface["parts"][0]["scale"][-1] == pytest.approx(9 * math.pi)


def test_gps_plus_whose_critic_was_no_part_of_its_policy():
    checkpoint = torch.load(FORMATS[3] / "stored/gps/best.pt")
    checkpoint["args"]["length_bonus"] = 0.1  # it changed only the training
    for content in checkpoint, {key: checkpoint[key] for key in checkpoint.keys() - {"critic"}}:
        torch.save(content, "a.pt")
        [again] = evaluate.collect(evaluate.Args((Path("a.pt"),)))
        assert again["script"] == "gps_plus.py" and again["per"] == stored(3, "gps")["per"]


def test_a_cost_in_plain_reward_stays_one():
    run = stored(3, "control")
    run["args"] |= {"decision_cost": 0.1, "relative_cost": False}
    Path("test.json").write_text(json.dumps(run))
    [read] = read_results(Path("test.json"))
    assert (read["args"]["price"], read["args"]["price_unit"]) == (0.1, "reward")


def test_a_sweep_finds_its_runs_of_gps_plus(capsys):
    old = sweep.Args(("gps --preset best",), ("8x8",), (1,), ("total-timesteps=600",), Path("out"))
    shutil.copytree(FORMATS[3] / "stored/best", *sweep.folders(old))
    sweep.main(dataclasses.replace(old, scripts=("gps_plus --preset best",), stale="keep"))
    assert "1 finished, 0 to run" in capsys.readouterr().out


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
def test_the_papers_presets_and_best_keep_their_values(number):
    for name, presets in RELEASES[number]["presets"].items():
        for preset in presets.keys() & {"fast", "paper", "best"}:
            script, old = import_module("gps_plus" if preset == "best" else name), presets[preset]
            now = json.loads(json.dumps(dataclasses.asdict(script.Args(preset=preset))))
            if (number, preset) == (1, "paper") and name != "gps":  # now a tenth of the run
                now["exploration_steps"] = old["exploration_steps"]
            assert {key: now[key] for key in old if key in now}.items() <= old.items()
            assert not any(old[key] for key in old.keys() - now.keys() - {"num_samples"})
