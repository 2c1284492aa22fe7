import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import ROOT, copy_of

import gps
from experiments import _launchers, sweep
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
        ({"grid": ("exp-name=it's",)}, "put quotes around"),
        ({"grid": ("seed=1,2",)}, "sets --seed itself"),
        ({"grid": ("total-timesteps=1,2",)}, "one value"),
    ],
)
def test_bad_sweeps(changes, message):
    with pytest.raises(UserError, match=message):
        sweep.main(replace(SMALL, **changes))


def test_skips_extends_and_deletes_no_file_that_was_kept(capsys):
    sweep.main(replace(SMALL, keep_resume=True))
    [folder] = Path("out").iterdir()
    longer = replace(SMALL, grid=("total-timesteps=2e2",))
    sweep.main(longer)
    assert json.loads((folder / "test.json").read_text())["step"] == 200
    assert "Resuming at step 1" in (log := (folder / "log.txt").read_text())
    sweep.main(replace(longer, seeds=(1, 2)))
    assert [path.parent for path in Path().glob("out/*/resume.pt")] == [folder]  # it was kept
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


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("exp-name=my run,\"it's\",'a, b',#1", [["my run"], ["it's"], ["a, b"], ["#1"]]),
        ("exp-name='say \"hi\"',C:\\new", [['say "hi"'], ["C:\\new"]]),
        ("exp-name=true,1 2", [["true"], ["1 2"]]),
        ("layers=512 32,8", [["512", "32"], ["8"]]),
        ("env-kwargs='a=1 b=[1, 2]',a=x y", [["a=1", "b=[1, 2]"], ["a=x y"]]),
    ],
)
def test_grid_values_arrive_as_typed(entry, expected):
    assert [words[1:] for words in sweep._choices(entry)] == expected


@pytest.mark.parametrize("edited", ["mine.py", "map.txt"])
def test_stale_runs_are_named_and_redone(edited, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copy(ROOT / "dqn.py", "mine.py")
    Path("map.txt").write_text("....\n....\n")
    args = replace(SMALL, scripts=("mine --buffer-size 500",), env_ids=("map.txt",))
    sweep.main(args)
    sweep.main(args)
    with open("mine.py", "a") as file:
        file.write('# A comment,\n"""and a docstring, make no new version."""\n')
    sweep.main(args)
    with open(edited, "a") as file:
        file.write("#...\n" if edited == "map.txt" else "changed = True\n")
    with pytest.raises(UserError, match="1 runs are stale; add --stale redo"):
        sweep.main(args)
    assert f"is stale: {edited} changed" in capsys.readouterr().err
    sweep.main(replace(args, stale="keep"))
    assert "0 to run" in capsys.readouterr().out
    if edited == "map.txt":
        sweep.main(replace(args, stale="redo"))
        sweep.main(args)
        assert len(list(Path().glob("out*/*/test.json"))) == 2  # the old one is set aside


def write_card_script(runs):
    """It prints its card, and waits until all the runs are up, so that none inherits a place."""
    Path("card.py").write_text(
        "import glob, os, time\n"
        "open(f'{os.getpid()}.up', 'w')\n"
        "print(end=os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "for _ in range(600):\n"
        f"    if len(glob.glob('*.up')) == {runs}: break\n"
        "    time.sleep(0.1)\n"
    )


@pytest.mark.parametrize(("visible", "cards"), [("", "0011"), ("3,5", "3355")])
def test_the_runs_are_spread_over_the_gpus(visible, cards, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    write_card_script(runs=4)
    with pytest.raises(UserError, match="4 of 4 runs failed"):
        sweep.main(replace(SMALL, scripts=("card.py",), seeds=(1, 2, 3, 4), workers=4))
    assert "".join(sorted(log.read_text() for log in Path().glob("out/*/log.txt"))) == cards


def test_the_cores_that_find_no_room_on_a_card_work_too(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    write_card_script(runs=6)
    with pytest.raises(UserError, match="6 of 6 runs failed"):
        sweep.main(replace(SMALL, scripts=("card.py",), seeds=tuple(range(6))))
    assert sorted(log.read_text() for log in Path().glob("out/*/log.txt")) == [*["-1"] * 2, *"0000"]


def test_an_environment_that_lies_beside_the_script_is_watched(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("exp").mkdir()
    shutil.copy(ROOT / "dqn.py", "exp/my_dqn.py")
    text = "import gymnasium\n"
    text += "gymnasium.register('Pole-v0', 'gymnasium.envs.classic_control:CartPoleEnv', {})"
    Path("exp/beside.py").write_text(text.format("max_episode_steps=5"))
    args = replace(SMALL, scripts=("exp/my_dqn.py --buffer-size 500",), env_ids=("beside:Pole-v0",))
    sweep.main(args)
    Path("exp/beside.py").write_text(text.format("max_episode_steps=6"))
    with pytest.raises(UserError, match="1 runs are stale"):
        sweep.main(args)
    assert "beside.py changed since" in capsys.readouterr().err


def test_no_array_is_larger_than_slurm_allows(monkeypatch):
    sizes, executor = [], Mock()
    executor.submit_array = lambda jobs: sizes.append(len(jobs)) or []
    monkeypatch.setattr(_launchers, "_executor", lambda *_: executor)
    list(_launchers.on_submitit([None] * 2001, replace(SMALL, launcher="submitit-local")))
    assert sizes == [1000, 1000, 1]


def start_sweep(script, *flags):
    command = [sys.executable, "-m", "experiments.sweep", "--scripts", script, "--seeds", "1"]
    command += ["--out", "out", "--env-ids", "8x8", *map(str, flags)]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def wait_for(pattern):
    for _ in range(1200):
        if found := list(Path().glob(pattern)):
            return found[0]
        time.sleep(0.1)
    raise TimeoutError(pattern)


SLEEPER = "import os, pathlib, time; pathlib.Path('p').write_text(str(os.getpid()))"
SLEEPER += "; os.rename('p', 'pid'); time.sleep(100)"


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sigterm_stops_the_children():
    Path("sleeper.py").write_text(SLEEPER)
    process = start_sweep("sleeper.py")
    child = int(wait_for("pid").read_text())
    process.terminate()
    process.communicate(timeout=30)
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout


def slurm_works():
    try:
        slurm("sbatch", "--test-only", "--wrap", "true")
    except (OSError, subprocess.SubprocessError):
        return False
    return True


needs_slurm = pytest.mark.skipif(not slurm_works(), reason="needs a Slurm that takes jobs")


def our_jobs():
    name = _launchers.job_name(Path("out"))
    return slurm("squeue", "-h", "-r", "-o", "%i", f"--name={name}").split()


@needs_slurm
def test_slurm_jobs_end_with_their_sweep_and_are_never_submitted_twice():
    Path("sleeper.py").write_text(SLEEPER)
    process = start_sweep("sleeper.py", "--launcher", "slurm")
    wait_for("pid")
    assert "still has jobs" in start_sweep("sleeper.py", "--launcher", "slurm").communicate()[1]
    assert len(our_jobs()) == 1
    process.send_signal(signal.SIGINT)
    assert "sacct" not in process.communicate(timeout=90)[1] and not our_jobs()


@needs_slurm
@pytest.mark.parametrize("cause", ["requeue", "time limit"])
def test_a_slurm_job_that_is_stopped_ends_with_the_same_result(cause):
    """The script waits in its first attempt, so Slurm stops it however fast the machine is."""
    wait = "            if step > 1500 and not os.path.exists('waited'):\n"
    wait += "                open('waited', 'w').close(), time.sleep(600)\n"
    edits = (
        ("import copy\n", "import copy, os, time\n"),
        ("\n        return run.finish", wait + "\n        return run.finish"),
    )
    script = copy_of("dqn.py", *edits)
    flags = (
        "--total-timesteps 3000 --val-frequency 500 --test-size 20 --save-seconds 0 --num-envs 1"
    )
    minutes = 1 if cause == "time limit" else 10
    process = start_sweep(f"mine.py {flags}", "--launcher", "slurm", "--minutes", minutes)
    try:
        wait_for("waited")
        if cause == "requeue":
            slurm("scontrol", "requeue", *our_jobs())
        errors = process.communicate(timeout=500)[1]
    finally:
        process.terminate()
    assert process.returncode == 0 and "sacct" not in errors, errors
    resumed = json.loads(wait_for("out/*/test.json").read_text())
    assert "Resuming at step 15" in wait_for("out/*/log.txt").read_text()
    alone = script.train(script.parse_args([*flags.split(), "--env-id", "8x8"]))
    assert all(alone[key] == resumed[key] for key in ("history", "episodes"))
