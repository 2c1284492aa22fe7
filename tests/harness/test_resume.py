import io
import json
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SCRIPTS, assert_same_training, copy_of, tiny_flags, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import evaluate
import maze_env
from maze_env import UserError
from protoseq.harness.decoders import DECODER_PATH
from protoseq.harness.files import load


def outcome(folder):
    result = json.loads(Path(folder, "test.json").read_text())
    del result["args"]["run_dir"], result["seconds"], result["first_length"]
    return result


def logged_steps(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [e.step for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def stop_at(monkeypatch, limit):
    """Interrupt the next run once it is past `limit`, after its logs and best.pt are written."""
    score_and_save = maze_env.Run.score_and_save

    def interrupted(run, step, losses):
        score_and_save(run, step, losses)
        if step >= limit:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(maze_env.Run, "score_and_save", interrupted)


@pytest.mark.parametrize("name", SCRIPTS)
def test_extended_and_interrupted_run_equals_one_left_alone(name):
    train(name, run_dir="alone", total_timesteps=1200)
    train(name, total_timesteps=400)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 1050)
        train(name, total_timesteps=1200)
    assert outcome("run")["step"] == 400  # the old result stays until the new one is written
    train(name, total_timesteps=1200)

    assert_same_training("alone", "run")
    resumed, steps = outcome("run"), logged_steps("run")
    resumed["history"] = [e for e in resumed["history"] if (e["step"], e["split"]) != (400, "test")]
    assert resumed == outcome("alone")
    assert steps["val/return"] == [200, 400, 600, 800, 1000, 1200] and steps["charts/SPS"] == [1000]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sigkill_and_ctrl_c_then_the_printed_command():
    flags = "--env-id 8x8 --total-timesteps 9000 --val-frequency 500 --buffer-size 1000 --no-cuda"
    flags += " --val-size 5 --test-size 5 --save-seconds 0.1 --use-gumbel"
    command = [sys.executable, str(ROOT / "gps.py"), *flags.split()]

    def start(words):
        before = {file: file.stat().st_mtime_ns for file in Path().glob("runs/*/resume.pt")}
        process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
        while process.poll() is None and not any(
            file.stat().st_mtime_ns != before.get(file) and file.with_name("best.pt").exists()
            for file in Path().glob("runs/*/resume.pt")
        ):
            time.sleep(0.01)
        return process

    process = start(command)
    process.send_signal(signal.SIGINT)
    message = process.communicate()[1]
    assert process.returncode == 130, message
    again = shlex.split(message.splitlines()[-1])
    assert again[:-1] == [*command, "--run-dir"]
    process = start(again)
    process.kill()
    process.communicate()
    assert not Path(again[-1], "test.json").exists()

    import gps

    gps.train(gps.parse_args(again[2:]))
    gps.train(gps.parse_args([*command[2:], "--run-dir", "alone"]))
    assert_same_training("alone", again[-1])
    assert outcome("alone") == outcome(again[-1])
    assert logged_steps("alone") == logged_steps(again[-1])


@pytest.mark.parametrize("keep_resume", [True, False])
def test_other_settings_never_touch_a_used_folder(keep_resume):
    Path("map").write_text("....\n....\n")
    train("dqn", env_id="map")
    if not keep_resume:
        Path("run/resume.pt").unlink()
    before = contents("run")
    with pytest.raises(UserError, match="--seed was 1, not 2; --gamma was 0.99, not 0.5"):
        train("dqn", env_id="map", seed=2, gamma=0.5)
    with pytest.raises(UserError, match="made by dqn.py"):
        train("dar", env_id="map")
    with pytest.raises(UserError, match="cannot be lower"):
        train("dqn", env_id="map", total_timesteps=300)
    Path("map").write_text("....\n#...\n")
    with pytest.raises(UserError, match="map or its tasks have changed"):
        train("dqn", env_id="map")
    assert contents("run") == before


def test_finished_run_without_resume_file(capsys):
    (train("dqn") / "resume.pt").unlink()
    train("dqn")
    assert capsys.readouterr().out.count("Test: ASR") == 2
    with pytest.raises(UserError, match="no resume.pt to extend"):
        train("dqn", total_timesteps=900)


@pytest.mark.parametrize("damage", ["cut", "zeroed", "empty", "header"])
def test_damaged_checkpoint(damage):
    path = train("dqn") / "resume.pt"
    data = path.read_bytes()
    half = len(data) // 2
    path.write_bytes(
        {
            "cut": data[:half],
            "zeroed": data[:half] + bytes(4096) + data[half + 4096 :],
            "empty": b"",
            "header": bytes(64) + data[64:],
        }[damage]
    )
    before = contents("run")
    with pytest.raises(UserError, match="resume.pt is damaged"):
        train("dqn", total_timesteps=900)
    assert contents("run") == before


def test_failed_write_harms_no_earlier_file(monkeypatch):
    def full_disk(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    maze_env.save("out/a.pt", "checkpoint", {"step": 1})
    before = contents("out")
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(UserError, match="cannot write out/a.pt: .*No space left"):
        maze_env.save("out/a.pt", "checkpoint", {"step": 2})
    assert contents("out") == before


@pytest.mark.parametrize("byte", [0, 100, 1000, 3000])
def test_ctrl_c_in_the_middle_of_a_save_comes_once_the_file_is_whole(monkeypatch, byte):
    class Interrupted(io.FileIO):
        def write(self, data):
            if self.tell() <= byte < self.tell() + len(data):
                signal.raise_signal(signal.SIGINT)
            return super().write(data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "open", lambda path, mode: Interrupted(path, mode))
        maze_env.save("a.pt", "checkpoint", {"weights": torch.ones(1000)})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert load("a.pt", "checkpoint")["weights"].sum() == 1000


def test_another_thread_can_save():
    with ThreadPoolExecutor() as pool:
        pool.submit(maze_env.save, "a.pt", "checkpoint", {"step": 1}).result()
    assert load("a.pt", "checkpoint")["step"] == 1


def test_newer_format_is_named():
    torch.save({"format": 99, "kind": "checkpoint"}, "a.pt")
    with pytest.raises(UserError, match="format 99"):
        load("a.pt", "checkpoint")


def test_two_processes_never_train_in_one_folder():
    Path("run").mkdir()
    hold = (
        "import filelock; lock = filelock.FileLock('run/.lock'); lock.acquire(); print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", hold], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match="another process"):
            train("dqn")
        other.communicate(b"\n")


def test_optimizer_saved_for_cuda_graphs_resumes_on_a_cpu():
    path = train("gps") / "resume.pt"
    state = torch.load(path)
    state["parts"]["critic_optimizer"]["param_groups"][0]["capturable"] = True
    torch.save(state, path)
    train("gps", total_timesteps=800)
    assert torch.load(path)["parts"]["critic_optimizer"]["param_groups"][0]["capturable"] is False


def test_flags_that_do_not_change_learning_never_block_a_resume():
    Path("map").write_text("....\n....\n")
    train("gps", env_id="map", total_timesteps=400, decoder_path=str(DECODER_PATH))
    other = {"save_seconds": 5, "capture_video": True, "exp_name": "new", "test_frequency": 200}
    assert outcome(train("gps", env_id=str(Path("map").resolve()), **other))["step"] == 600


def test_a_new_flag_never_strands_a_run():
    def run(script, *flags):
        return script.train(script.parse_args(tiny_flags("dqn", *flags)))

    first = run(copy_of("dqn.py"), "--total-timesteps", 400)
    added = copy_of("dqn.py", ("    gamma: Share", "    bonus: float = 0.0\n    gamma: Share"))
    assert evaluate.load("run", script="mine.py").args.bonus == 0
    with pytest.raises(UserError, match="--bonus was 0.0, not 0.5"):
        run(added, "--bonus", 0.5)
    assert run(added)["script_hash"].startswith(first["script_hash"] + "+")  # both trained it
    assert json.loads(Path("run/test-at-400.json").read_text()) == first

    run(added, "--bonus", 0.5, "--run-dir", "other")
    with pytest.raises(UserError, match="--bonus was 0.5, not 0.0"):
        run(copy_of("dqn.py"), "--run-dir", "other")


def test_a_truncated_result_is_written_again():
    before = outcome(train("gps"))
    Path("run/test.json").write_bytes(Path("run/test.json").read_bytes()[:500])
    assert outcome(train("gps")) == before


def test_a_run_outlives_a_program_that_holds_its_files_open(monkeypatch):
    """Windows refuses to replace a file while it is being read."""
    replace, refusals = Path.replace, iter(range(100))

    def on_windows(path, target):
        if Path(target).suffix == ".pt" and next(refusals, None) is not None:
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", on_windows)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert outcome(train("dqn", save_seconds=0))["best_step"] == torch.load("run/best.pt")["step"]
    assert next(refusals, None) is None
