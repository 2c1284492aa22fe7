"""What every method is put through: validate, keep the best, test, and write the run's files."""

import copy
import inspect
import json
import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from . import files
from .errors import UserError
from .flags import Args
from .maze import Maze
from .results import read_results
from .resuming import RandomStreams, check_same_run, restore
from .scoring import Episode, describe, play, score
from .video import write_gif


class Run:
    """A run's folder and protocol. A script calls `resume`, `end_episode` and `finish`.

    `policy` is the network that is validated, kept and tested.
    """

    def __init__(self, args: Args, env: gymnasium.Env, algorithm: str, policy: nn.Module) -> None:
        assert args.total_timesteps, "maze_env.make fills in the run's length"
        self.total_timesteps = args.total_timesteps
        self._args, self._env, self._policy = args, env, policy
        self._maze: Maze = env.get_wrapper_attr("maze")
        self._device = next(policy.parameters()).device
        script = Path(inspect.getfile(type(policy).forward))
        args.exp_name = args.exp_name or script.stem
        if args.run_dir is None:
            args.run_dir = str(files.new_run_dir(Path(args.env_id).stem, args.exp_name, args.seed))
        self.dir = Path(args.run_dir)
        self._header = {
            "algorithm": algorithm,
            "preset": args.preset,
            "env_id": args.env_id,
            "seed": args.seed,
            "script": script.name,
            "script_hash": files.digest(script.read_bytes()),
            **self._maze.hashes(),
            "args": json.loads(json.dumps(asdict(args), default=str)),  # plain values only
        }
        self._history: list[dict[str, Any]] = []
        self._best: dict[str, Any] = {}
        self._evaluated = 0  # the round number of the latest evaluation
        print(f"{algorithm}, preset {args.preset}, on {self._device}, seed {args.seed}")
        print(f"Maze {args.env_id}: {self._maze}", flush=True)

    def resume(self, **parts: Any) -> int:
        """Restore `parts` (anything with a `state_dict`), and return the step: 0 in a new folder.

        The same parts go into every later resume.pt.
        """
        self._parts = {**parts, "random streams": RandomStreams(self._env)}
        self._lock, step = files.lock(self.dir), 0
        path, result = self.dir / "resume.pt", self.dir / "test.json"
        if path.exists():
            state = files.load(path, "resume")
            check_same_run(state, self._header, self.dir)
            self._refuse_shorter(state["evaluated"])
            restore(self._parts, state["parts"], path)
            step, self._evaluated = state["step"], state["evaluated"]
            self._history, self._best = state["history"], state["best"]
            if self._evaluated < self.total_timesteps:
                result.unlink(missing_ok=True)
            # TensorBoard orders its files by the second in their names: ours must come last.
            if any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
                time.sleep(1)
            if self._best:  # best.pt may be from after this save
                self._write_best()
            changed = state["script_hash"] != self._header["script_hash"]
            print(
                f"Resuming at step {step}" + ("; the script has changed since" if changed else "")
            )
        elif result.exists():
            finished = read_results(result)[0]
            check_same_run(finished, self._header, self.dir)
            self._refuse_shorter(finished["step"])
            if finished["step"] < self.total_timesteps:
                raise UserError(f"{self.dir} has no resume.pt to extend; use a new --run-dir")
            self._report(finished)
            raise SystemExit(0)
        elif (self.dir / "best.pt").exists():
            raise UserError(f"{self.dir} holds a run without its resume.pt; use a new --run-dir")
        else:
            self._save(step)
        self._saved, self._first = time.perf_counter(), (step, time.perf_counter())
        self._bar = tqdm(total=self.total_timesteps, initial=step, unit="move", disable=None)
        return step

    def _refuse_shorter(self, reached: int) -> None:
        if self.total_timesteps < reached:
            raise UserError(f"{self.dir} is at step {reached}; --total-timesteps cannot be lower")

    def steps_per_second(self, step: int) -> float:
        return (step - self._first[0]) / (time.perf_counter() - self._first[1])

    def end_episode(self, step: int, losses: Mapping[str, Any], writer: SummaryWriter) -> None:
        """Validate, test and save, when they are due. `losses` are the latest ones."""
        self._bar.update(min(step, self.total_timesteps) - self._bar.n)
        due = self._due(step)
        save = time.perf_counter() - self._saved >= self._args.save_seconds
        if not due and not save:
            return
        # Reading a loss waits for the device, so it is done only before something is written.
        bad = [name for name, loss in losses.items() if not math.isfinite(loss)]
        if bad or not all(weights.isfinite().all() for weights in self._policy.parameters()):
            self._bar.close()
            what = bad[0] if bad else "the policy"
            raise UserError(f"{what} is not finite at step {step}; the checkpoints are from before")
        self._evaluate(due, writer)
        if save:
            writer.flush()
            self._save(step)

    def finish(self, step: int, writer: SummaryWriter) -> None:
        """Test the kept policy and write test.json."""
        self._evaluate(self._due(step), writer)
        self._bar.close()
        writer.close()
        self._save(step)
        episodes = self._test()
        if self._args.capture_video:
            write_gif(self.dir / "test.gif", self._maze, episodes[:5])
        result = {
            "format": files.FORMAT,
            **self._header,
            "step": self.total_timesteps,
            "best_step": self._best["step"],
            **score(episodes),
            "history": self._history,
            "episodes": [episode.to_json() for episode in episodes],
        }
        with files.replacing(self.dir / "test.json") as file:
            file.write(json.dumps(result).encode())
        self._lock.close()
        self._report(result)

    def _report(self, result: dict[str, Any]) -> None:
        print(f"Test: {describe(result)} (the policy of step {result['best_step']})")
        print(f"Files: {self.dir}")

    def _due(self, step: int) -> list[int]:
        """The round numbers that the run has passed since the latest evaluation."""
        last = min(step, self.total_timesteps)
        marks = {last} if self._evaluated < last == self.total_timesteps else set()
        for every in (self._args.val_frequency, self._args.test_frequency):
            marks.update(range((self._evaluated // every + 1) * every, last + 1, every))
        return sorted(marks)

    def _evaluate(self, marks: list[int], writer: SummaryWriter) -> None:
        for mark in marks:
            train = play(self._maze, self._policy, self._maze.splits["train"])
            self._record(mark, "train", train, writer)
            val = play(self._maze, self._policy, self._maze.splits["val"])
            asr = self._record(mark, "val", val, writer)["asr"]
            self._bar.set_postfix_str(f"validation ASR {asr:.2f}", refresh=False)
            merit = [asr, fmean(episode.total_reward for episode in val)]
            if not self._best or merit > self._best["merit"]:
                weights = {k: v.to("cpu", copy=True) for k, v in self._policy.state_dict().items()}
                self._best = {"step": mark, "merit": merit, "policy": weights}
                self._write_best()
            if mark % self._args.test_frequency == 0 or mark == self.total_timesteps:
                self._record(mark, "test", self._test(), writer)
            self._evaluated = mark

    def _record(
        self, step: int, split: str, episodes: list[Episode], writer: SummaryWriter
    ) -> dict[str, Any]:
        scores = score(episodes)
        self._history.append({"step": step, "split": split, **scores})
        for name, value in scores.items():
            if value is not None:
                writer.add_scalar(f"{split}/{name}", value, step)
        return scores

    def _test(self) -> list[Episode]:
        kept = copy.deepcopy(self._policy)
        kept.load_state_dict(self._best["policy"])
        return play(self._maze, kept, self._maze.splits["test"])

    def _write_best(self) -> None:
        splits = {split: list(map(tuple, tasks)) for split, tasks in self._maze.splits.items()}
        maze = {"walls": torch.from_numpy(self._maze.walls), "splits": splits}
        files.save(self.dir / "best.pt", "checkpoint", {**self._header, **maze, **self._best})

    def _save(self, step: int) -> None:
        state = {
            "step": step,
            "evaluated": self._evaluated,
            "history": self._history,
            "best": self._best,
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }
        files.save(self.dir / "resume.pt", "resume", {**self._header, **state})
        self._saved = time.perf_counter()
