import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, copy_of, tiny_args, train

import evaluate
import protoseq
from maze_env import UserError
from protoseq.harness.warm_start import origin
from protoseq.reports.tables import Table


def write(algorithm, seed, successes, goals=(1, 2, 3, 4), val=(0.9, 0.95), top=None, **args):
    episodes = [
        {"start": [0, 0], "goal": [0, g], "success": s == "1"} for g, s in zip(goals, successes)
    ]
    history = [{"step": 10 * k, "split": "val", "asr": asr} for k, asr in enumerate(val, 1)]
    asr = successes.count("1") / 4
    result = {"format": 1, "algorithm": algorithm, "preset": "fast", "env_id": "8x8", "seed": seed}
    result |= {"step": 20, "asr": asr, "per": asr or None, "sgf": asr or None, "episodes": episodes}
    result |= {"args": {"gamma": 0.99, "seed": seed, **args}}
    result["history"] = [*history, {"step": 10, "split": "test", "asr": 0.25}]
    result |= top or {}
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
        "0.750 [0.129, 1.000]",
    ]  # ± 0.621, with t = 4.303
    assert scores[0][6:] == ["0.500 (1 of 2 seeds)", "0.500 (1 of 2 seeds)", "20, >20"]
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


def methods(capsys, *paths, **flags):
    return [(row[1], row[3]) for row in tables(capsys, *paths, **flags)[1]]


def test_versions_of_a_script_are_kept_apart(capsys):
    write("DQN", 1, "1111", top={"script": "my.py", "script_hash": "aaaaaaaa"})
    new = {"format": 2, "script": "my.py", "script_hash": "bbbbbbbb", "defaults": {}}
    write("DQN", 2, "0000", top=new, bonus=0.0)
    write("DQN", 3, "0000", top=new | {"defaults": {"bonus": 0.0}}, bonus=0.5)
    assert len(methods(capsys)) == 3 and "--merge-versions" in tables(capsys)[3]
    assert ("DQN (bonus=0.0, version=aaaaaa)", "1") in methods(capsys)
    merged = methods(capsys, merge_versions=True)
    assert merged == [("DQN (bonus=0.0)", "1 2"), ("DQN (bonus=0.5)", "3")]


@pytest.mark.parametrize(
    ("other", "label"),
    [
        ({"top": {"step": 30}}, "DQN (total_timesteps=30)"),
        ({"step_limit": 99}, "DQN (step_limit=99)"),
        ({"train_size": 7}, "DQN (train_size=7)"),
    ],
)
def test_unequal_conditions_are_named_in_a_pair(capsys, other, label):
    write("GPS", 1, "1111", step_limit=75, train_size=100)
    write("DQN", 1, "1100", **{"step_limit": 75, "train_size": 100} | other)
    assert tables(capsys)[2][0][2] == label


def test_replays_of_agents_from_maps_of_one_name_are_kept_apart(capsys):
    for seed, row in (1, "...."), (2, ".#.."):
        Path(f"{seed}").mkdir()
        Path(f"{seed}/map.txt").write_text(f"....\n{row}\n....")
        train("dqn", env_id=f"{seed}/map.txt", seed=seed, run_dir=f"runs/{seed}", max_distance=4)
    assert len(methods(capsys, env_id="8x8")) == 2


def test_runs_behind_links_are_found_once(capsys):
    write("GPS", 1, "1111")
    Path("top").mkdir()
    for name, target in ("a", "runs"), ("b", "runs"), ("loop", "top"):
        Path("top", name).symlink_to(Path(target).resolve())
    assert methods(capsys, "top") == [("GPS", "1")] and not tables(capsys, "top")[3]


def test_a_grid_gives_a_row_for_each_run(capsys):
    for k in range(12):
        write("GPS", 1, "1100", tau=k)
    *_, tests, notes = tables(capsys)
    assert len(tests) == 11 and "--reference" in notes
    assert {row[1] for row in tables(capsys, reference="GPS (tau=5)")[2]} == {"GPS (tau=5)"}


def test_holms_correction_by_hand(capsys):
    goals = range(1, 7)
    for name, successes in ("GPS", "111111"), ("DQN", "000000"), ("DAR", "100000"):
        write(name, 1, successes, goals, top={"asr": successes.count("1") / 6})
    tests = {row[2]: row[-2:] for row in tables(capsys)[2]}
    assert tests == {"DQN": ["0.0312", "0.0625"], "DAR": ["0.0625", "0.0625"]}


def test_named_columns_with_the_best_in_bold_compile(capsys):
    for maze, ours, theirs in ("8x8", "1111", "1100"), ("a_b & 5%", "1000", "1100"):
        write("GPS", 1, ours, top={"env_id": maze})
        write("DQN", 1, theirs, top={"env_id": maze})
    names = ("GPS=Ours, é [1]", "DQN")
    evaluate.main(
        evaluate.Args((Path("runs"),), "latex", methods=names, columns=True, interval="se")
    )
    latex = re.sub(" +", " ", capsys.readouterr().out)
    assert r"8x8 & \textbf{1.000} & 0.500 \\" in latex and r"8x8 & 1.00 & \textbf{0.500}" in latex
    assert "Maze & Ours, é {[}1]" in latex and "standard error" in latex and r"\toprule" in latex
    labels = re.findall(r"\\label{(.*)}", latex)
    assert len(set(labels)) == len(labels) == 5
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("a.tex").write_text(start + latex + r"\end{document}", "utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-800:]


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
    assert (val["asr"], val["per"], val["split"]) == (best["asr"], best["per"], "val")
    assert replay(folder, split="val", replay=True)["successes"] == val["successes"]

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
    script = copy_of("gps.py", name="my_gps.py")
    script.train(script.Args(**vars(tiny_args("gps", run_dir="runs/mine"))))
    train("gps", run_dir="runs/ours")
    with pytest.raises(UserError, match="my_gps.py; say where it is with --script"):
        replay("runs/mine/best.pt")

    copy.write_text(copy.read_text() + "changed = True\n")
    scores = tables(capsys, script=copy)[1]
    assert [row[1] for row in scores] == ["GPS (exp_name=gps)", "GPS (exp_name=my_gps)"]
    assert scores[0][5:] == scores[1][5:]
    monkeypatch.setattr("protoseq.__path__", [*protoseq.__path__, str(copy.parent)])
    assert replay("runs/mine/best.pt")["asr"] == replay("runs/ours")["asr"]


def printed(capsys, *paths, **flags):
    evaluate.main(evaluate.Args(tuple(map(Path, paths or ["runs"])), **flags))
    out, notes = capsys.readouterr()
    return re.sub(" +", " ", out), notes


def test_our_own_results_fit_two_screens(capsys):
    evaluate.main(evaluate.Args((ROOT / "results/main.runs.jsonl",)))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 90 and max(map(len, lines)) <= 120
    assert not any("total_timesteps" in line for line in lines)


def test_the_summary_by_hand(capsys):
    for maze, steps, theirs in ("8x8", 20, "00000000"), ("16x16", 30, "11111100"):
        for seed in range(6):
            for name, successes in ("GPS", "11111111"), ("DQN", theirs):
                top = {"env_id": maze, "step": steps * (4 if name == "DQN" else 3)}
                write(name, seed, successes, range(8), top=top | {"asr": successes.count("1") / 8})
    out, _ = printed(capsys)
    assert "| Maze | DQN | GPS |" in out and "| 16x16 | 0.750±0.000 | 1.000±0.000 |" in out
    assert "| DQN | fast | 6 | 80–120 | 0.375 [0.375, 0.375] |" in out
    assert "| 8x8 | 6 : 0 |\n| 16x16 | 0 : 0 |" in out  # p is 2 / 2^8, and 2 / 2^2
    assert "by training step" in printed(capsys, full=True)[0]


def test_unlike_tests_are_not_ranked_and_a_note_stands_once(capsys):
    write("GPS", 1, "1111")
    write("DQN", 1, "110", goals=(1, 2, 3))
    out, notes = printed(capsys, columns=True)
    assert "**" not in out and notes.count("are not ranked") == 1


def test_a_method_is_named_by_some_of_its_flags(capsys):
    write("GPS", 1, "1111", sequence_length=4, decoder_hash="a")
    write("GPS", 1, "1100", sequence_length=10, decoder_hash="b")
    assert tables(capsys, methods=("GPS (sequence_length=4)=L4",))[1][0][1:6:4] == ["L4", "1.000"]


@pytest.mark.parametrize(("path", "seeds"), [(None, ["1 2"]), ("own.pt", ["1", "2"])])
def test_the_usual_decoder_is_one_decoder_on_any_processor(path, seeds, capsys):
    origins = set()
    for seed, fingerprint in (1, "a"), (2, "b"):
        flags = {"decoder_path": path, "decoder_hash": fingerprint}
        write("GPS", seed, "1111", **flags)
        origins.add(
            origin({"algorithm": "GPS", "env_id": "8x8", "args": flags, "policy": {}})["start_hash"]
        )
    assert [row[3] for row in tables(capsys)[1]] == seeds
    assert len(origins) == len(seeds)


def test_a_title_stays_one_line(capsys):
    write("GPS", 1, "1111")
    write("DQN", 1, "1100")
    assert "test of GPS against the others" in printed(capsys, reference="GPS\n")[0]


def test_a_run_whose_extension_crashed_is_named(capsys, monkeypatch):
    train("dqn", total_timesteps=200, run_dir="runs")
    assert "unfinished" not in printed(capsys)[1]
    monkeypatch.setattr("dqn.play_episodes", None)
    with pytest.raises(TypeError):
        train("dqn", run_dir="runs")
    assert "unfinished: its score is of step 200, not 600" in printed(capsys)[1]


def write_returns(algorithm, returns, seed=1):
    episodes = [{"seed": k, "return": value} for k, value in enumerate(returns)]
    result = {
        "format": 3,
        "algorithm": algorithm,
        "preset": "control",
        "env_id": "A-v0",
        "args": {},
    }
    result |= {"seed": seed, "step": 1, "history": [], "return": sum(returns) / len(returns)}
    Path(f"runs/{algorithm}{seed}").mkdir(parents=True)
    Path(f"runs/{algorithm}{seed}/test.json").write_text(
        json.dumps(result | {"episodes": episodes})
    )


def test_the_winner_is_the_side_that_the_test_leans_to(capsys):
    """GPS has the higher mean, by one lucky episode, and trails in the other nineteen."""
    for seed in range(11):
        write_returns("GPS", [100] + [0] * 19, seed)
        write_returns("DQN", [0] + [1] * 19, seed)
    assert "| A-v0 | 0 : 11 |" in printed(capsys)[0]
    assert tables(capsys)[2][0][4:8] == ["5.00", "0.950", "4.05", "B"]


def test_small_returns_and_intervals_keep_their_digits(capsys):
    write_returns("GPS", [0.002, 0.002])
    for seed, value in enumerate([0.965, 0.9651]):
        write_returns("DQN", [value] * 2, seed)
    assert [row[5] for row in tables(capsys)[1]] == ["0.965 ± 0.0006", "0.00200"]


def test_a_score_over_few_solved_tasks_is_never_bold(capsys):
    write("GPS", 1, "1111", top={"per": 0.7})
    write("DQN", 1, "1000", top={"per": 1.0})
    assert "| 8x8 | 1.000 | **0.700** |" in printed(capsys, columns=True)[0]


def test_more_runs_never_remove_a_comparison(capsys):
    main, more = (ROOT / f"results/{name}.runs.jsonl" for name in ("main", "reward"))
    before, after = tables(capsys, main)[2], tables(capsys, main, more)[2]
    runs = len(main.read_text().splitlines())
    assert len(before) == runs - 9 * 5  # each is tested, but for the reference's own
    assert {(row[0], *row[3:9]) for row in before} <= {(row[0], *row[3:9]) for row in after}
