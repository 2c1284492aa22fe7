import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import ROOT

import gps
from experiments import sweep
from maze_env import UserError

SMALL = sweep.Args(
    scripts=("dqn --val-size 2 --test-size 2 --buffer-size 500",),
    env_ids=("8x8",),
    seeds=(1,),
    grid=("total-timesteps=100",),
    out=Path("out"),
)


def commands(capsys, **changes):
    sweep.main(sweep.Args(dry_run=True, **changes))
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()[1:] if line]


def test_every_combination_gets_a_folder(capsys):
    grid = ("tau=0.01, 0.005", "actor_layers=512 32,512 128 32", "use-gumbel=True,false")
    found = commands(capsys, scripts=("gps",), env_ids=("all",), seeds=(1, 2), grid=grid)
    assert len({command[-1] for command in found}) == len(found) == 9 * 2 * 8
    last = gps.parse_args(found[-1][2:])
    assert (last.tau, last.actor_layers, last.use_gumbel, last.seed) == (
        0.005,
        (512, 128, 32),
        False,
        2,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scripts": ("nothing",)}, "no script 'nothing'"),
        ({"grid": ("tau",)}, "flag=value"),
        ({"grid": ("seed=1,2",)}, "sets --seed itself"),
        ({"grid": ("total-timesteps=1,2",)}, "one value"),
    ],
)
def test_bad_sweeps(changes, message):
    with pytest.raises(UserError, match=message):
        sweep.main(replace(SMALL, **changes))


def test_skips_extends_and_tidies(capsys):
    sweep.main(replace(SMALL, keep_resume=True))
    [folder] = Path("out").iterdir()
    longer = replace(SMALL, grid=("total-timesteps=2e2",))
    sweep.main(longer)
    assert json.loads((folder / "test.json").read_text())["step"] == 200
    assert "Resuming at step 1" in (log := (folder / "log.txt").read_text())
    assert not (folder / "resume.pt").exists()
    sweep.main(longer)
    assert (
        "1 finished, 0 to run" in capsys.readouterr().out
        and (folder / "log.txt").read_text() == log
    )
    sweep.main(replace(SMALL, grid=(), dry_run=True))  # a short trial is not the full run
    assert "0 finished, 1 to run" in capsys.readouterr().out


@pytest.mark.parametrize("launcher", ["cores", "submitit-local"])
def test_failures_are_listed_with_their_logs(launcher, capsys, monkeypatch):
    if launcher != "cores":
        pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with pytest.raises(UserError, match="1 of 2 runs failed"):
        sweep.main(replace(SMALL, grid=(*SMALL.grid, "gamma=0.5,7"), launcher=launcher))
    report = capsys.readouterr().err
    assert "--gamma 7" in report and "log.txt" in report and "--gamma must be from 0 to 1" in report
    assert len(list(Path().glob("out/*/test.json"))) == 1 and not list(
        Path().glob("out/*/resume.pt")
    )
