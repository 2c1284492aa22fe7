import csv
import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, tiny_args, train

import evaluate
from maze_env import Table, UserError


@pytest.mark.parametrize(
    ("b", "c", "chi2"),
    [(25, 1, 22.1538), (54, 11, 28.4462), (766, 2, 760.0208), (322, 53, 192.9627), (54, 0, 54)],
)
def test_published_mcnemar_statistics(b, c, chi2):
    statistic, p, exact = evaluate.mcnemar_test(b, c)
    assert statistic == pytest.approx(chi2, abs=5e-5) and max(p, exact) < 1e-4


def test_mcnemar_by_hand():
    assert evaluate.mcnemar_test(0, 0) == (0, 1, 1)
    assert evaluate.mcnemar_test(4, 0) == pytest.approx((4, 0.0455, 2 / 16), abs=1e-4)


def write(algorithm, seed, successes, goals=(1, 2, 3, 4), val=(0.9, 0.95), **args):
    episodes = [
        {"start": [0, 0], "goal": [0, g], "success": s == "1"} for g, s in zip(goals, successes)
    ]
    history = [{"step": 10 * k, "split": "val", "asr": asr} for k, asr in enumerate(val, 1)]
    asr = successes.count("1") / 4
    result = {"format": 1, "algorithm": algorithm, "preset": "fast", "env_id": "8x8", "seed": seed}
    result |= {"step": 20, "asr": asr, "per": asr or None, "sgf": asr or None, "episodes": episodes}
    result |= {"args": {"gamma": 0.99, "seed": seed, **args}}
    result["history"] = [*history, {"step": 10, "split": "test", "asr": 0.25}]
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    (folder / "test.json").write_text(json.dumps(result))


def tables(capsys, *paths, **flags):
    capsys.readouterr()
    evaluate.main(evaluate.Args(tuple(map(Path, paths or ["runs"])), format="csv", **flags))
    out, notes = capsys.readouterr()
    blocks = [list(csv.reader(block.splitlines()))[2:] for block in out.strip().split("\n\n")]
    return *(blocks + [[]])[:3], notes


def test_tables_by_hand(capsys):
    for seed, successes in enumerate(["1100", "1110", "1111"], 1):
        write("GPS", seed, successes)
    write("DQN", 1, "0101", goals=(4, 3, 2, 1))  # paired by task, not by position
    write("DQN", 2, "0000", val=(0.1, 0.2))
    by_step, scores, tests, notes = tables(capsys)
    assert by_step[1] == [
        "8x8",
        "GPS",
        "fast",
        "1 2 3",
        "0.250 ± 0.000",
        "0.750 ± 0.621",
    ]  # t = 4.303
    assert scores[0][6:] == ["0.500 (1 of 2 seeds)", "0.50 (1 of 2 seeds)", "20, >20"]
    assert scores[1][-1] == "20 ± 0"
    assert [row[3:9] for row in tests] == [
        ["1", "1", "1", "1", "1", "0.0000"],
        ["2", "0", "3", "0", "1", "3.0000"],
    ]
    assert "do not share seeds [3]" in notes
    assert tables(capsys, reference="dqn")[2][1][1:7] == ["DQN", "GPS", "2", "0", "0", "3"]

    tables(capsys, export=Path("kept/all"))
    assert tables(capsys, "kept")[:3] == (by_step, scores, tests)


def test_what_is_never_averaged_or_paired(capsys):
    write("GPS", 1, "1111")
    write("GPS", 2, "0000", gamma=0.5)
    write("GPS", 1, "0001")
    write("DQN", 1, "1111", goals=(1, 2, 3, 5))
    Path("runs/cut").mkdir()
    Path("runs/cut/resume.pt").touch()
    _, scores, tests, notes = tables(capsys, "runs", "runs/0")
    assert [(row[1], row[5]) for row in scores] == [
        ("DQN", "1.000"),
        ("GPS (gamma=0.5)", "0.000"),
        ("GPS (gamma=0.99)", "1.000"),
    ]
    assert not any("DQN" in row for row in tests) and "different tasks" in notes
    assert "cut is unfinished" in notes and notes.count("repeats the settings and seed") == 1


def test_names_stay_text():
    table = Table("T", ["a"], [["=x_1|*b*\n& 5%"]])
    assert r"| =x_1\|\*b\* \& 5% |" in table.render("markdown")
    assert table.render("csv").splitlines()[-1] == "'=x_1|*b* & 5%"
    assert r"=x\_1\textbar{}{*}b{*} \& 5\% \\" in table.render("latex")


def test_bad_input(capsys):
    with pytest.raises(UserError, match="no file or folder runs"):
        tables(capsys)
    with pytest.raises(UserError, match="no finished run"):
        tables(capsys, ".")
    write("GPS", 1, "1111")
    with pytest.raises(UserError, match="--reference DQN is none of GPS"):
        tables(capsys, reference="DQN")
    Path("runs/0/test.json").write_text("[]")
    with pytest.raises(UserError, match="test.json is damaged"):
        tables(capsys)


def replay(path, **flags):
    return evaluate.collect(evaluate.Args((Path(path),), cuda=False, **flags))[0]


def test_replay_controls():
    folder = train("gps")
    stored = replay(folder)
    best = next(
        e for e in stored["history"] if (e["step"], e["split"]) == (stored["best_step"], "val")
    )
    val = replay(folder, split="val")
    assert (val["asr"], val["per"], val["replay"]) == (best["asr"], best["per"], "val split")

    plans = [plan for e in replay(folder, eval_epsilon=1)["episodes"] for plan in e["plans"]]
    assert set(plans) == set("0123")
    stuck = [e["plans"] for e in replay(folder, greedy=True)["episodes"] if not e["success"]]
    assert stuck and all(len(set(plans[:-1])) < len(plans) / 2 for plans in stuck)  # in a loop

    Path("map.txt").write_text("0 0 0\n0 1 0\n")
    other = replay(folder, env_id="map.txt")
    assert other["env_id"] == "map.txt" and all(e["goal"][0] < 2 for e in other["episodes"])
    with pytest.raises(UserError, match="does not fit"):
        replay(train("dqn", "--observation", "grid", run_dir="cnn"), env_id="16x16")


def test_renamed_copy_of_a_script(capsys, monkeypatch):
    copy = Path(shutil.copy(ROOT / "gps.py", "my_gps.py")).resolve()
    script = evaluate._import(copy)
    script.train(script.Args(**vars(tiny_args("gps", run_dir="runs/mine"))))
    train("gps", run_dir="runs/ours")
    with pytest.raises(UserError, match="my_gps.py; say where it is with --script"):
        replay("runs/mine/best.pt")

    copy.write_text(copy.read_text() + "# changed\n")
    _, scores, _, notes = tables(capsys, script=copy)
    assert [row[1] for row in scores] == ["GPS (exp_name=gps)", "GPS (exp_name=my_gps)"]
    assert scores[0][5:] == scores[1][5:] and "my_gps.py has changed" in notes
    monkeypatch.setattr(evaluate, "__file__", str(copy.with_name("evaluate.py")))
    assert replay("runs/mine/best.pt")["asr"] == replay("runs/ours")["asr"]
