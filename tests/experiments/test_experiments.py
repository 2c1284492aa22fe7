import json
import shlex
from collections import Counter
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch
import tyro
from conftest import ROOT, train
from matplotlib.figure import Figure

import evaluate
import maze_env
from experiments import _sb3_td3, paper, plot, tables
from experiments._catalogue import Method
from experiments._pool import outside_pool, random_floor
from maze_env import UserError
from protoseq.harness.decoders import DECODER_PATH
from protoseq.harness.files import load
from protoseq.harness.settings import usual_length
from protoseq.reports.figures import band
from protoseq.reports.results import caveat, export_results, read_results


def planned(capsys, name, **changes):
    """The arguments of each run of an experiment, as its script reads them."""
    paper.main(paper.Args(name=name, dry_run=True, **changes))
    commands = map(shlex.split, capsys.readouterr().out.splitlines()[1:])
    return [import_module(Path(path).stem).parse_args(flags) for _, path, *flags in commands]


@pytest.mark.parametrize(
    ("name", "flags", "values"),
    [
        ("replay", "store_prefixes store_suffixes", [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("actor-size", "actor_layers", [((512, 32),), ((512, 128, 32),)]),
        ("reward", "reward", [("map-size",), ("max-level",)]),
    ],
)
def test_each_experiment_varies_its_flags_on_two_mazes_and_three_seeds(capsys, name, flags, values):
    runs = planned(capsys, name, preset="paper")
    assert {(run.preset, run.observation) for run in runs} == {("paper", "grid")}
    found = [tuple(getattr(run, flag) for flag in flags.split()) for run in runs]
    assert sorted(found) == sorted(values * 6)


def test_table_12_has_five_methods_on_eight_mazes_beside_the_published_figures(capsys):
    runs = planned(capsys, "table-12", seeds=(1,))
    assert len(runs) == 40 and {run.train_size for run in runs} == {2000}
    labelled = [result("DAR", 1, 5, [0]) | {"label": "DAR, 2000 tasks"}]
    assert titled(labelled, "Test ASR").rows[0][:2] == ["16x16", "0.500 (0.89)"]


def test_main_has_gps_plus_except_under_the_papers_preset(capsys):
    one = {"seeds": (1,), "env_ids": ("24x24",)}
    fast, slow = (planned(capsys, "main", preset=preset, **one) for preset in ("fast", "paper"))
    assert Counter(run.preset for run in fast) == {"fast": 6, "best": 1}
    assert Counter(run.preset for run in slow) == {"paper": 6}
    assert sum(getattr(run, "explore_sequences", False) for run in fast) == 1


@pytest.mark.parametrize("name", ["main", "classic", "doorkey", "minatar", "continuous"])
def test_stored_runs_have_the_settings_that_their_commands_give_today(name):
    commands = {
        (method.label, *each.env_ids): each.scripts[0]
        for method, each in paper._runs(paper.Args(name=name))
    }
    for run in read_results(ROOT / f"results/{name}.runs.jsonl"):
        if "replay" in run:  # it has no command of its own
            continue
        script, *flags = commands[run["label"], run["env_id"]].split()
        kind = _sb3_td3._Args if "td3" in script else import_module(script).Args
        preset, flags = kind.for_flags([*flags, "--env-id", run["env_id"]])
        args = tyro.cli(kind, args=flags, default=preset)
        names = "preset learning_starts train_frequency end_e hold"
        names += " price length_bonus effort_penalty"
        for flag in run["args"].keys() & names.split():
            assert getattr(args, flag) == run["args"][flag], (run["label"], flag)
        assert (args.total_timesteps or usual_length(args)) == run["step"]


def test_our_own_experiments_have_no_paper_preset(capsys):
    with pytest.raises(UserError, match="no preset"):
        planned(capsys, "classic", preset="paper")


def test_an_experiment_trains_replays_and_exports(capsys, monkeypatch):
    mine = Method("Mine", "gps --use-gumbel", ("8x8",), replays={"greedy": {"greedy": True}})
    theirs = Method("DQN", "dqn", ("8x8",), replays={"ε 0.1": {"eval_epsilon": 0.1}})
    monkeypatch.setitem(paper.EXPERIMENTS, "main", [mine, theirs])
    grid = ("total-timesteps=100", "test-size=20", "val-size=2")
    args = paper.Args(name="main", seeds=(1,), grid=grid, export=Path("short"))
    paper.main(args)
    printed = capsys.readouterr().out
    results = read_results(Path("short.runs.jsonl"))
    assert [run["label"] for run in results] == ["Mine", "Mine, greedy", "DQN", "DQN, ε 0.1"]
    [own] = Path("runs/paper").glob("*dqn*/test.json")
    assert results[2]["asr"] == json.loads(own.read_text())["asr"]

    tables.main(tables.Args((Path("short.runs.jsonl"),)))
    assert capsys.readouterr().out == printed.split("\n", 1)[1]
    paper.main(replace(args, export=None))
    assert "2 finished, 0 to run" in capsys.readouterr().out


def result(algorithm, seed, solved, curve):
    run = {"algorithm": algorithm, "preset": "fast", "env_id": "16x16", "seed": seed, "step": 10}
    run |= {"args": {}, "asr": solved / 10, "per": 1.0, "sgf": 2.0, "task_hash": "same"}
    history = [{"step": step, "split": "val", "asr": asr} for step, asr in enumerate(curve)]
    return run | {"successes": "1" * solved + "0" * (10 - solved), "history": history}


def test_tables_by_hand():
    # Seed 1 differs on 8 tasks (exact p = 2 / 2^8), and seed 2 on 2 (p = 1 / 2).
    runs = [result("GPS", 1, 9, [0, 1]), result("GPS", 2, 7, [0, 1])]
    runs += [result("DQN", 1, 1, [0, 0.2]), result("DQN", 2, 9, [0, 0.2])]
    rows = {table.title.split(" (")[0]: table.rows[0] for table in tables.tables(runs)}
    assert rows["Test ASR"][:3] == ["16x16", "0.800 (1.00)", "0.500 (0.69)"]
    assert rows["Test ASR, with 95% intervals"][1] == "0.800 [0.000, 1.000] (1.00)"  # ± 1.271
    assert rows["Mean validation ASR over the run"][1:] == ["0.500 ± 0.000", "0.100 ± 0.000"]
    assert rows["Seeds that GPS wins : loses"] == ["16x16", "1 : 0"]


def titled(runs, title):
    return next(table for table in tables.tables(runs) if table.title.startswith(title))


def test_the_parts_of_the_lead_by_hand():
    def ladder(seed, *solved):
        runs = [
            result(a, seed, n, [0]) for a, n in zip(["DQN", "DQN-seq", "DQN-seq", "GPS"], solved)
        ]
        runs[2] |= {"replay": "ε 0.1", "label": "DQN-seq, ε 0.1"}
        return [{"label": run["algorithm"]} | run for run in runs]

    [row] = titled(ladder(1, 2, 5, 7, 6) + ladder(2, 4, 7, 9, 8), "From DQN").rows
    assert row == ["16x16", "0.300", "+0.300 ± 0.000", "+0.200 ± 0.000", "-0.100 ± 0.000", "0.700"]


def test_each_part_of_gps_plus_is_taken_away_alone(capsys):
    whole, *others = planned(capsys, "plus-parts", seeds=(1,), env_ids=("16x16_obstacles_25",))
    changed = [
        {name: getattr(run, name) for name in vars(run) if vars(run)[name] != vars(whole)[name]}
        for run in others
    ]
    assert [each.keys() - {"run_dir", "origin"} for each in changed] == [
        {"num_samples"},
        {"success_share"},
        {"pick_noise"},
    ]


def test_a_continued_run_goes_on_from_its_shorter_one(monkeypatch):
    small = "dqn --test-size 5 --val-size 2 --total-timesteps"
    short = Method("Short", f"{small} 100", ("8x8",), (1,))
    longer = Method("Long", f"{small} 200 --exp-name on", ("8x8",), (1,), continues="Short")
    monkeypatch.setitem(paper.EXPERIMENTS, "image", [short, longer])
    paper.main(paper.Args(name="image", export=Path("both")))
    first, second = read_results(Path("both.runs.jsonl"))
    assert (first["step"], second["step"]) == (100, 200)
    [log] = Path("runs/paper").glob("*exp-name*/log.txt")
    assert "Resum" in log.read_text()


@pytest.mark.parametrize("algorithm", ["DQN", "DQN-HER"])
def test_hindsight_figures_carry_their_caveat(algorithm):
    titles = [table.title for table in tables.tables([result(algorithm, 1, 9, [0, 1])])]
    assert {"not the paper's protocol" in title for title in titles} == {algorithm == "DQN-HER"}


def test_reduced_runs_state_their_share_of_the_papers_samples(capsys):
    stored = ROOT / "results/long.runs.jsonl"
    evaluate.main(evaluate.Args((stored,)))
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("###")]
    assert titles
    titles += [table.title for table in tables.tables(tables.read_all([stored]))]
    assert all("(GPS 25% of the paper" in title for title in titles)


@pytest.mark.parametrize("algorithm", ["GPS", "GPS-D", "DQN", "DAR", "TempoRL"])
def test_only_a_changed_paper_preset_states_a_share(algorithm):
    script = import_module(algorithm.lower().removesuffix("-d"))

    def share(preset, **changes):
        run = {
            "algorithm": algorithm,
            "preset": preset,
            "args": vars(script.Args(preset=preset)) | changes,
        }
        return caveat([run])

    assert share("paper") == share("fast") == ""
    assert share("paper", batch_size=64) == f" ({algorithm} 25% of the paper's samples per move)"


def test_caveats_add_up_and_skip_runs_that_have_no_share():
    reduced = {"preset": "paper", "args": {"batch_size": 64, "train_frequency": 2}}
    runs = [reduced | {"algorithm": name} for name in ("DQN", "DQN-HER", "My method")]
    runs.append({"algorithm": "GPS", "preset": "paper", "args": {}})  # a copy with other flags
    expected = " (HER is not the paper's protocol) (DQN 25% of the paper's samples per move)"
    assert caveat(runs) == expected


def test_the_band_is_students_interval():
    _, mean, low, high, _ = band([result("GPS", 1, 0, [asr]) for asr in (0.4, 0.5, 0.6)], "val/asr")
    half = 4.303 * 0.1 / 3**0.5
    assert [*low, *mean, *high] == pytest.approx([0.5 - half, 0.5, 0.5 + half], abs=1e-3)


def test_the_papers_novel_sequences_are_outside_the_pool():
    novel = "1211 110 3101 0031 332 303 1123 201 003303 3312 2113"  # Section 5
    episodes = [{"plans": [*novel.split(), "0", "1111111111", "0033", "21", "cut by the goal"]}]
    args = {"decoder_path": None, "latent_size": 16}
    assert outside_pool({"args": args, "per": 1, "episodes": episodes}) == 11 / 15
    assert outside_pool({"args": {}, "episodes": episodes}) is None


def test_the_random_floor_agrees_with_a_plain_loop():
    env = maze_env.MazeEnv("8x8", split="test")
    pool = load(DECODER_PATH, "decoder")["pool"].numpy()
    env.reset(seed=0)
    solved = 0
    for _ in range(1000):
        env.reset()
        moves = env.np_random.choice(pool, 75).ravel()
        solved += any(env.step(move)[2] for move in moves[moves != 4][:75])
    assert random_floor("8x8") == pytest.approx(solved / 1000, abs=0.06)


def test_every_figure_is_drawn_from_the_results(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    figures = saved_figures(monkeypatch)
    plot.everything(tmp_path)
    drawn = {path.name for path in tmp_path.iterdir()}
    assert drawn == {path.name for path in (ROOT / "docs/figures").iterdir()}
    for figure in figures:
        for axes in figure.axes:
            points = [line.get_xydata() for line in axes.lines if len(line.get_xdata()) > 2]
            assert points or axes.images or axes.collections or axes.patches, axes.get_title()


def saved_figures(monkeypatch):
    """The figures, as they would be saved. Rendering them all would take longer than any test."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


def test_a_curve_shows_the_mean_of_its_seeds(monkeypatch):
    runs = [result("GPS", 1, 0, [0.1, 0.5]), result("GPS", 2, 0, [0.3, 0.9])]
    figures = saved_figures(monkeypatch)
    plot.curves((export_results([{"format": 1} | run for run in runs], Path("a")),))
    [line] = figures[0].axes[0].lines
    assert line.get_label() == "GPS" and line.get_ydata() == pytest.approx([0.2, 0.7])


def test_a_held_action_is_drawn_at_its_share_of_the_decisions(monkeypatch):
    [run, *_] = read_results(ROOT / "results/continuous.runs.jsonl")
    runs = [run | {"seed": n, "moves_per_decision": n, "return": -n} for n in (2, 4)]
    figures = saved_figures(monkeypatch)
    held = runs[0] | {"label": f"{run['label']}, held", "moves_per_decision": 10, "step": 7}
    plot.decisions((export_results([*runs, held], Path("a")),), (run["env_id"],))
    [axes] = figures[0].axes
    assert axes.collections[0].get_offsets().tolist() == [[50, -2], [25, -4]]
    assert axes.lines[0].get_xydata().tolist() == [[10, -2], [37.5, -3]]


def test_plots_of_a_run_and_their_refusals():
    folder = train("dqn", "--exp-name", "$1 and $2")
    plot.curves((folder,), Path("curves.svg"))
    assert "Validation: ASR" in Path("curves.svg").read_text("utf-8")
    for draw, message in [
        (lambda: plot.curves((folder,), Path("curves.txt")), "suffix"),
        (lambda: plot.decisions((folder,)), "can be 8x8"),
        (lambda: plot.tabular(folder / "test.json"), "not a curves.npz"),
    ]:
        with pytest.raises(UserError, match=message):
            draw()


@pytest.mark.parametrize("score", ["sgf", "train/per", "charts/episodic_return"])
def test_curves_of_any_score_with_truetype_fonts(score):
    folder = train("gps", "--total-timesteps", 1000, "--max-distance", 2)
    plot.curves((folder,), Path("a.pdf"), score, ("GPS=Ours",))
    pdf = Path("a.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    with pytest.raises(UserError, match="no run here has logged luck"):
        plot.curves((folder,), Path("a.pdf"), "luck")


def test_the_claim_is_the_papers_recipe_unchanged(capsys):
    paper.main(paper.Args(name="claim", dry_run=True, seeds=(1,)))
    commands = list(map(shlex.split, capsys.readouterr().out.splitlines()[1:]))
    assert len(commands) == 3
    allowed = {"env_id", "run_dir", "total_timesteps", "use_gumbel", "origin"}
    for _, path, *flags in commands[:1]:
        script = import_module("gps" if "gps" in Path(path).name else "dqn")
        args, recipe = vars(script.parse_args(flags)), vars(script.Args(preset="paper"))
        assert {name for name in args if args[name] != recipe[name]} <= allowed


def test_the_control_sees_the_encodings_of_the_papers_actor():
    env = maze_env.MazeEnv("8x8", observation="encodings")
    obs, _ = env.reset(options={"start": (1, 2), "goal": (5, 3)})
    expected = import_module("gps").positional_encoding((8, 8), 128)[[10, 43]].flatten()
    torch.testing.assert_close(torch.as_tensor(obs), expected)


def test_the_axis_keeps_to_the_seeds_unless_it_is_given(monkeypatch):
    runs = [result("GPS", seed, 0, [0]) | {"format": 1} for seed in (1, 2)]
    for run, value in zip(runs, (100, 500)):
        run["history"] = [{"step": 10, "split": "val", "return": value}]
    path, figures = export_results(runs, Path("a")), saved_figures(monkeypatch)
    plot.curves((path,), score="return")
    plot.curves((path,), score="return", title="$1 or $2", size=(6, 3), xlim=(0, 9), ylim=(0, 600))
    usual, given = (figure.axes[0] for figure in figures)
    assert (usual.get_ylim(), given.get_ylim(), given.get_xlim()) == ((80, 520), (0, 600), (0, 9))
    assert (figures[1].get_figwidth(), figures[1].get_suptitle()) == (6, r"\$1 or \$2")
