"""One run of a sweep: its command, its folder, and how far it is."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import mazes
from mazes import UserError
from protoseq.harness.files import load, load_results
from protoseq.harness.identity import code_hash, edited_modules


@cache
def maze_hash(env_id: str, settings: tuple) -> str | None:
    with suppress(UserError, OSError):
        return mazes.Maze(env_id, **dict(settings)).hashes()["maze_hash"]
    return None


def _stored_run(folder: Path) -> dict[str, Any]:
    """What the run in a folder says about itself; nothing, if there is none."""
    with suppress(UserError):
        return load_results(folder / "test.json")[0]
    with suppress(UserError):
        return load(folder / "best.pt", "checkpoint")
    return {}


@dataclass
class Job:
    command: list[str]
    folder: Path
    steps: float | None  # if the command sets the run's length
    keep_resume: bool
    process: subprocess.Popen | None = field(default=None, init=False)

    def finished(self) -> bool:
        run = _stored_run(self.folder)
        if "history" not in run:
            return False
        planned = run["args"]["total_timesteps"]  # it may have stopped earlier by itself
        return (self.steps or run["usual_steps"]) in (planned, run["step"])

    def edited(self) -> list[str]:
        """The files that the run in the folder was made from, and that have changed since."""
        if not (stored := _stored_run(self.folder)):
            return []
        args, script = stored["args"], Path(self.command[1])
        changed = [str(script)] * (stored["script_hash"] != code_hash(script.read_bytes()))
        changed += map(str, edited_modules(stored, script.parent))  # the run looks there first
        if decoder := args.get("decoder_path"):
            now = mazes.digest(Path(decoder).read_bytes()) if Path(decoder).is_file() else None
            changed += [decoder] * (now != args["decoder_hash"])
        if "maze_hash" in stored and (args["env_id"] not in mazes.MAZES or args["tasks"]):
            settings = mazes.maze_settings(args) | {
                "slip": 0,
                "test_size": args["test_size"] or 1000,
            }
            if maze_hash(args["env_id"], tuple(settings.items())) != stored["maze_hash"]:
                changed.append(" or ".join(filter(None, [args["env_id"], args["tasks"]])))
        return changed

    def start(self, gpu: str | None = None) -> None:
        env = os.environ | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log.txt").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=env)

    def wait(self) -> bool:
        assert self.process
        done = self.process.wait() == 0 and (self.folder / "test.json").exists()
        if done and not self.keep_resume:
            (self.folder / "resume.pt").unlink(missing_ok=True)
        return done

    def stop(self) -> None:
        """The run loses its work since its latest save, and no file."""
        if self.process:
            self.process.terminate()
            self.process.wait()

    def __call__(self) -> bool:
        self.start()
        try:
            return self.wait()
        finally:
            self.stop()

    def checkpoint(self) -> Any:
        """submitit calls this when Slurm warns the job that it is about to be stopped."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(Job(self.command, self.folder, self.steps, self.keep_resume))
