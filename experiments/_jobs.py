"""One run of a sweep: its command, its folder, and how far it is."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import maze_env
from maze_env import Result, UserError
from protoseq.harness.files import load_results


@cache
def maze_hash(env_id: str, settings: tuple) -> str | None:
    with suppress(UserError, OSError):
        return maze_env.Maze(env_id, **dict(settings)).hashes()["maze_hash"]
    return None


@dataclass
class Job:
    command: list[str]
    folder: Path
    steps: float | None  # if the command sets the run's length
    keep_resume: bool
    process: subprocess.Popen | None = field(default=None, init=False)
    gpu: str | None = field(default=None, init=False)

    def _result(self) -> Result | None:
        with suppress(OSError, UserError):
            return load_results(self.folder / "test.json")[0]
        return None

    def finished(self) -> bool:
        if (result := self._result()) is None:
            return False
        usual = maze_env.run_length(result["env_id"], result["preset"])
        known = {} if result["defaults"] is None else result["args"] | result["defaults"]
        own = known.get("total_timesteps")  # a script may have a default of its own
        return result["step"] == (self.steps or own or usual)

    def edited(self) -> list[str]:
        """The files that the run in the folder was made from, and that have changed since."""
        stored = self._result()
        with suppress(UserError):
            stored = stored or maze_env.load(self.folder / "best.pt", "checkpoint")
        if not stored:
            return []
        args, script = stored["args"], Path(self.command[1])
        changed = [str(script)] * (stored["script_hash"] != maze_env.digest(script.read_bytes()))
        if decoder := args.get("decoder_path"):
            now = maze_env.digest(Path(decoder).read_bytes()) if Path(decoder).is_file() else None
            changed += [decoder] * (now != args["decoder_hash"])
        if "maze_hash" in stored and (args["env_id"] not in maze_env.MAZES or args["tasks"]):
            settings = maze_env.maze_settings(args) | {"slip": 0}
            if maze_hash(args["env_id"], tuple(settings.items())) != stored["maze_hash"]:
                changed.append(" or ".join(filter(None, [args["env_id"], args["tasks"]])))
        return changed

    def tidy(self) -> None:
        """Delete resume.pt, unless it is that of an extension that has begun."""
        resume, result = self.folder / "resume.pt", self.folder / "test.json"
        extending = resume.exists() and resume.stat().st_mtime > result.stat().st_mtime
        if not self.keep_resume and not extending:
            resume.unlink(missing_ok=True)

    def start(self, gpu: str | None = None) -> subprocess.Popen:
        self.gpu, env = gpu, os.environ | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log.txt").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=env)
        return self.process

    def wait(self) -> bool:
        assert self.process
        if done := self.process.wait() == 0 and (self.folder / "test.json").exists():
            self.tidy()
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
        """submitit calls this when Slurm pre-empts the job or its time is up."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(Job(self.command, self.folder, self.steps, self.keep_resume))
