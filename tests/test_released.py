"""What the releases stored keeps working. The make.py of each folder made its files.

Format 1 is 61d2056, 2 is f9f288e, 3 is f84a174, and 4 is c80c424.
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
from conftest import ROOT, command, copy_of, saved, train
from gymnasium.envs.classic_control import AcrobotEnv

import evaluate
from maze_env import UserError
from protoseq.reports.results import read_results

FORMATS = {number: ROOT / f"tests/format_{number}" for number in (1, 2, 3, 4)}
RELEASES = {n: json.loads((folder / "release.json").read_text()) for n, folder in FORMATS.items()}
GPS_PLUS = {(n, name) for n in FORMATS for name in ("best", "samples", "control", "tiles", "idle")}
GPS_PLUS |= {(3, "unfinished"), (4, "unfinished_plus"), (4, "plain"), (4, "taxi_gps_plus")}
RUNS = [(n, name) for n in FORMATS for name in RELEASES[n]["commands"]]
each_format = pytest.mark.parametrize("number", FORMATS)
each_finished = pytest.mark.parametrize(
    ("number", "folder"), [run for run in RUNS if "unfinished" not in run[1]]
)


def run_again(number, folder, *more):
    """The very command that made it."""
    name, *flags = RELEASES[number]["commands"][folder]
    if not Path("run").exists():
        shutil.copytree(FORMATS[number] / "stored" / folder, "run")
    shutil.copy(FORMATS[number] / "map.txt", ".")
    command(ROOT / f"{name}.py", *flags, "--run-dir", "run", *more)
    return json.loads(Path("run/test.json").read_text())


def stored(number, folder):
    return json.loads((FORMATS[number] / "stored" / folder / "test.json").read_text())


@each_finished
def test_results_open_whole_and_checkpoints_replay_to_them(number, folder):
    old, path = stored(number, folder), FORMATS[number] / "stored" / folder
    [read] = read_results(path / "test.json")
    renamed = {"script": old["script"], "algorithm": old["algorithm"]}
    if (number, folder) in GPS_PLUS:
        label = old["algorithm"].rstrip("+") + "+ 0.4"
        renamed = {"script": "earlier_gps_plus.py", "algorithm": label}
    kept = {key: value for key, value in old.items() if key not in ("format", "args", "defaults")}
    assert (kept | renamed).items() <= read.items()
    if (number, folder) in GPS_PLUS and number < 4:
        assert (old["args"].pop("exp_name"), read["args"]["exp_name"]) == ("gps", "gps_plus")
        assert bool(old["args"].pop("decision_cost")) == old["args"].pop("relative_cost")
        assert read["args"]["price"] == (0.75 if folder in ("control", "tiles") else 0)
    if folder == "continuous" and number < 4:  # at its preset's values, then as now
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
    [read] = read_results(FORMATS[number] / "stored" / folder / "test.json")
    for name in read["args"].keys() & new["args"].keys() - {"run_dir", "total_timesteps"}:
        assert new["args"][name] == read["args"][name], name
    assert json.loads(Path("run/test-at-600.json").read_text()) == old


@pytest.mark.parametrize("folder", ["gps", "best"])
def test_a_finished_run_is_shown_again_and_left_as_it_is(folder, capsys):
    assert run_again(4, folder) == stored(4, folder)
    assert (FORMATS[4] / "stored" / folder / "best.pt").read_bytes() == Path(
        "run/best.pt"
    ).read_bytes()
    assert f"Test: ASR {stored(4, folder)['asr']:.3f}" in capsys.readouterr().out


def test_once_this_release_has_extended_a_run_an_edit_is_refused():
    result = run_again(4, "dqn", "--total-timesteps", "700")
    assert run_again(4, "dqn", "--total-timesteps", "700") == result
    edited = copy_of("dqn.py", ("F.mse_loss", "F.smooth_l1_loss"), name="dqn.py")
    flags = [*RELEASES[4]["commands"]["dqn"][1:], "--run-dir", "run"]
    with pytest.raises(UserError, match="as it was before an edit"):
        edited.train(edited.parse_args([*flags, "--total-timesteps", "700"]))


def test_a_run_keeps_its_own_values_at_each_resume_but_none_that_is_given():
    for steps in "700", "800":
        result = run_again(4, "dqn", "--total-timesteps", steps)
        assert (result["args"]["train_frequency"], result["args"]["num_envs"]) == (16, 1)
    assert import_module("dqn").Args().train_frequency != 16
    with pytest.raises(AssertionError, match="--train-frequency was 16, not 32"):
        run_again(4, "dqn", "--total-timesteps", "900", "--train-frequency", "32")


@pytest.mark.parametrize("folder", ["dqn", "dar", "temporl", "gps", "dqn_her", "gps_her"])
def test_a_seed_gives_the_test_episodes_of_the_release(folder):
    name, *flags = RELEASES[4]["commands"][folder]
    script, old = import_module(name), stored(4, folder)
    args = script.parse_args([*flags, "--num-envs", "1"])
    changed = "train_frequency learning_rate tau target_network_frequency actor_learning_rate"
    for flag in old["args"].keys() & {*changed.split(), "actor_target_network_frequency"}:
        setattr(args, flag, old["args"][flag])
    new = script.train(args)
    assert new["history"][:6] == old["history"][:6]
    assert new["episodes"] == old["episodes"] or new["best_step"] > old["best_step"]  # a tie


def test_a_masked_run_replays_with_its_replaced_moves_and_loads():
    agent = evaluate.load(FORMATS[4] / "stored/taxi_dqn")
    env = gymnasium.make("Taxi-v4")
    for episode in stored(4, "taxi_dqn")["episodes"]:
        obs, info = env.reset(seed=episode["seed"])
        assert agent.plan(obs, action_masks=info["action_mask"]) == episode["plans"][0]


def test_the_earlier_gps_plus_starts_no_run_and_has_no_dial():
    script = import_module("protoseq.earlier_gps_plus")
    with pytest.raises(UserError, match="holds no run of the earlier GPS"):
        script.train(script.Args())
    with pytest.raises(UserError, match="GPS. 0.4 has no price to turn"):
        evaluate.load(FORMATS[4] / "stored/best", price=0.1)


@each_format
def test_the_stored_validation_is_shown(number):
    old = stored(number, "gps")
    [val] = evaluate.collect(evaluate.Args((FORMATS[number] / "stored/gps",), split="val"))
    kept = [e for e in old["history"] if (e["step"], e["split"]) == (old["best_step"], "val")]
    assert (val["asr"], val["per"]) == (kept[0]["asr"], kept[0]["per"])


def test_a_stored_agent_keeps_its_scale_in_other_bounds():
    """Acrobot's last number is declared within ±9 pi, and a subclass declares ±99."""

    class Wider(AcrobotEnv):
        MAX_VEL_2 = 99

    gymnasium.register("Wider-v0", Wider)
    agent = evaluate.load(FORMATS[3] / "stored/control", env_id="Wider-v0")
    assert agent.problem.interface["parts"][0]["scale"][-1] == pytest.approx(9 * math.pi)


def test_gps_plus_whose_critic_was_no_part_of_its_policy():
    checkpoint = torch.load(FORMATS[3] / "stored/gps/best.pt")
    checkpoint["args"]["length_bonus"] = 0.1  # it changed only the training
    for content in checkpoint, {key: checkpoint[key] for key in checkpoint.keys() - {"critic"}}:
        torch.save(content, "a.pt")
        [again] = evaluate.collect(evaluate.Args((Path("a.pt"),)))
        assert again["script"] == "earlier_gps_plus.py" and again["per"] == stored(3, "gps")["per"]


def test_a_cost_in_plain_reward_stays_one():
    run = stored(3, "control")
    run["args"] |= {"decision_cost": 0.1, "relative_cost": False}
    Path("test.json").write_text(json.dumps(run))
    [read] = read_results(Path("test.json"))
    assert (read["args"]["price"], read["args"]["price_unit"]) == (0.1, "reward")


@pytest.mark.parametrize(("number", "folder"), [run for run in RUNS if "unfinished" in run[1]])
def test_an_unfinished_run_ends(number, folder, capsys):
    assert run_again(number, folder)["step"] == 600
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
def test_the_preset_paper_keeps_its_values(number):
    for name, presets in RELEASES[number]["presets"].items():
        if old := presets.get("paper"):
            now = dataclasses.asdict(import_module(name).Args(preset="paper"))
            now = json.loads(json.dumps(now, default=str))
            if number == 1 and name != "gps":  # now a tenth of the run
                now["exploration_steps"] = old["exploration_steps"]
            shared = old.keys() & now.keys() - {"run_lengths"}
            assert len(shared) > 30 and all(now[key] == old[key] for key in shared)


def test_an_experiments_label_tells_the_earlier_gps_plus_from_todays():
    Path("a.runs.jsonl").write_text(json.dumps(stored(4, "best") | {"label": "GPS+, greedy"}))
    assert read_results(Path("a.runs.jsonl"))[0]["label"] == "GPS+ 0.4, greedy"
