"""What every method is put through: validate, keep the best, test, and write the run's files."""

import copy
import inspect
import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
from torch import nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from mazes import UserError, note

from . import errors, files, video, warm_start
from .devices import note_unused_card
from .environments import MakeEnv
from .flags import Args
from .header import make_header, script_of
from .observations import describe_input
from .on_maze import way_of_scoring
from .playing import Played
from .presets import is_preset
from .resuming import RandomStreams, check_same_run, restore
from .scoring import Scores, describe
from .sparse_cnn import plain_copy, swap_layout
from .tracking import check_tracking, start_tracking
from .upgrade import FORMAT
from .wrappers import for_scoring, restore_wrappers, wrapper_state


class Run:
    """A run's folder and protocol. A script calls `resume`, `end_episode` and `finish`.

    `env` is the one that is trained on, and `policy` the network that is validated, kept and
    tested. It is scored on environments from `make_env`, or without that on copies of `env`.
    """

    def __init__(
        self,
        args: Args,
        env: gymnasium.Env,
        algorithm: str,
        policy: nn.Module,
        make_env: MakeEnv | None = None,
    ) -> None:
        assert args.total_timesteps, "maze_env.resolve fills in the run's length"
        self.total_timesteps = args.total_timesteps
        self._args, self._env, self._policy = args, env, policy
        self._make_env = make_env or _copier(env)
        self._statistics: dict[str, Any] = {}  # of the wrappers, for the policy that is scored
        self._scoring = way_of_scoring(args, lambda: self._new_env(args), env)
        check_tracking(args)
        if args.capture_video:
            video.check_filming(self._scoring, self._new_env)
        width = self._scoring.width  # this tries copies of the environment

        args.exp_name = args.exp_name or Path(script_of(policy)[0]).stem
        begun = args.run_dir and any(Path(args.run_dir).glob("*.pt"))
        self._source: dict[str, Any] = {}  # the checkpoint of --weights-from
        if args.weights_from and not begun:
            self._source = warm_start.read_source(args, policy)
        if args.run_dir is None:
            args.run_dir = str(files.new_run_dir(Path(args.env_id).stem, args.exp_name, args.seed))
            if hasattr(args, "_origin") and not is_preset(args._origin):
                args._origin.run_dir = args._origin.chosen_dir = args.run_dir
        self.dir = Path(args.run_dir)
        self._header = make_header(args, env, algorithm, policy) | self._scoring.fingerprints()
        self._history: list[dict[str, Any]] = []
        self._best: dict[str, Any] = {}
        self._result: dict[str, Any] = {}  # of a run that was finished before
        self._tested: tuple[int, Sequence[Played]] = -1, []  # a kept policy's step, and its test
        self._evaluated = 0  # the round number of the latest evaluation
        print(f"{algorithm}, preset {args.preset}, on {self._header['device']}, seed {args.seed}")
        print(f"{self._scoring}\nInput: {describe_input(env.observation_space)}", flush=True)
        if width == 1 and "maze_hash" not in self._header:
            print("Its copies affect each other, or ignore seeds, so they are scored one at a time")
        if args.cuda and self._header["device"] == "cpu":
            note_unused_card()

    def _new_env(self, args: Args) -> gymnasium.Env:
        return for_scoring(self._make_env(args), self._statistics)

    def resume(self, **parts: Any) -> int:
        """Restore `parts` (anything with a `state_dict`), and return the step: 0 in a new folder.

        The same parts go into every later resume.pt.
        """
        self._parts = {**parts, "random streams": RandomStreams(self._env)}
        self._lock, step = files.lock(self.dir), 0
        if (self.dir / "resume.pt").exists():
            step = self._restore(files.load(self.dir / "resume.pt", "resume"))
        elif (self.dir / "test.json").exists():
            try:
                [self._result] = files.load_results(self.dir / "test.json")
            except UserError as error:
                advice = "without resume.pt, delete the folder to run it again"
                raise UserError(f"{error}; {advice}") from error
            self._refuse_another(self._result, step := self._result["step"])
            if step < self.total_timesteps:
                raise UserError(f"{self.dir} has no resume.pt to extend; use a new --run-dir")
        elif (self.dir / "best.pt").exists():
            raise UserError(f"{self.dir} holds a run without its resume.pt; use a new --run-dir")
        else:
            self._begin()
        errors.begun.append(self.dir)
        self._tracker = start_tracking(self._args, self._header, self.dir)
        self._saved, self._first = time.perf_counter(), (step, time.perf_counter())
        self._bar = tqdm(total=self.total_timesteps, initial=step, unit="move", disable=None)
        return step

    def _begin(self) -> None:
        if self._source:
            warm_start.load_networks(str(self._args.weights_from), self._source, self._parts)
            restore_wrappers(self._env, self._source["statistics"], generators=False)
            self._header |= warm_start.origin(self._source)
            with SummaryWriter(self.dir) as writer:
                self._evaluate([0], writer)
        self._save(0)
        if hasattr(self._args, "_decoder"):
            with files.replacing(self.dir / "decoder.pt") as file:
                file.write(self._args._decoder.read_bytes())

    def _restore(self, state: dict[str, Any]) -> int:
        self._refuse_another(state, state["evaluated"])
        restore(self._parts, state["parts"], self.dir / "resume.pt")
        self._evaluated, self._history = state["evaluated"], state["history"]
        self._best = state["best"]
        self._header |= {key: state[key] for key in ("start", "start_hash") if key in state}

        # The files name every version of the script that has trained the run, and no other.
        versions = state["script_hash"].split("+") if state["step"] else []
        changed = versions[-1:] not in ([], [self._header["script_hash"]])
        if not versions or (changed and state["step"] < self.total_timesteps):
            versions.append(self._header["script_hash"])
        self._header["script_hash"] = "+".join(versions)

        # TensorBoard orders its files by the second in their names: ours must come last.
        if any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        if self._best and self._best["merit"] is None:  # an earlier version scored it
            self._best["merit"] = self._scoring.merit(self._scoring.scores(self._play_best("val")))
        if self._best:  # best.pt may be from after this save
            self._write_best()
        print(f"Resuming at step {state['step']}" + "; the script has changed since" * changed)
        return state["step"]

    def _refuse_another(self, stored: dict[str, Any], reached: int) -> None:
        # Version 0.2 named the file of `forward`, which may be a decorator's or a base class's.
        if stored["script"] == Path(inspect.getfile(type(self._policy).forward)).name:
            stored = stored | {"script": self._header["script"]}
        check_same_run(stored, self._header, self.dir)
        if self.total_timesteps < reached:
            raise UserError(f"{self.dir} is at step {reached}; --total-timesteps cannot be lower")

    def steps_per_second(self, step: int) -> float:
        return (step - self._first[0]) / (time.perf_counter() - self._first[1])

    def log_episodes(self, step: int, lengths: Sequence[int], writer: SummaryWriter) -> None:
        """CleanRL's charts, as means of the last 100 episodes; and the moves per decision, of
        the policy in its latest validation and of the latest episode, whose `lengths` are given.
        """
        for name in "return", "length":
            recent = self._env.get_wrapper_attr(f"{name}_queue")
            writer.add_scalar(f"charts/episodic_{name}", fmean(recent), step)
        validated = [e for e in self._history if e["split"] == "val" and "moves_per_decision" in e]
        if validated:
            writer.add_scalar("charts/sequence_length", validated[-1]["moves_per_decision"], step)
        writer.add_scalar("charts/exploring_sequence_length", fmean(lengths), step)
        writer.add_scalar("charts/SPS", self.steps_per_second(step), step)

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
        if due:
            self._bar.set_postfix_str(f"validation {describe(self._validated)}", refresh=False)
        if save:
            writer.flush()
            self._save(step)

    def finish(self, step: int, writer: SummaryWriter) -> dict[str, Any]:
        """Test the kept policy, write test.json, and return its content."""
        if not self._result:
            self._evaluate(self._due(step), writer)
            writer.flush()
            self._save(step)
            self._write_best()
            self._result = self._write_result(step)
            if step > 1.1 * self.total_timesteps:
                note(f"episodes are played whole, so this run made {step} moves")
        self._bar.close()
        writer.close()
        self._lock.close()
        if self._tracker:
            self._tracker.finish()
        print(f"Test: {describe(self._result)} (the policy of step {self._result['best_step']})")
        print(f"Files: {self.dir}")
        return self._result

    def _write_result(self, step: int) -> dict[str, Any]:
        episodes = self._test()
        result = {
            "format": FORMAT,
            **self._header,
            "step": self.total_timesteps,
            "moves_made": step,
            "best_step": self._best["step"],
            **self._scoring.scores(episodes),
            "history": self._history,
            "episodes": self._scoring.to_json(episodes),
        }
        text = json.dumps(result)
        with files.replacing(self.dir / "test.json") as file:
            file.write(text.encode())
        if self._args.capture_video:
            env = self._new_env(self._scoring.rendering())
            video.write_gif(self.dir / "test.gif", self._scoring, env, episodes[: video.EPISODES])
        return json.loads(text)

    def _due(self, step: int) -> list[int]:
        """The round numbers that the run has passed since the latest evaluation."""
        last = min(step, self.total_timesteps)
        marks = {last} if self._evaluated < last == self.total_timesteps else set()
        for every in (self._args.val_frequency, self._args.test_frequency):
            marks.update(range((self._evaluated // every + 1) * every, last + 1, every))
        return sorted(marks)

    def _evaluate(self, marks: list[int], writer: SummaryWriter) -> None:
        for mark in marks:
            self._statistics = wrapper_state(self._env)
            for split in self._scoring.logged_splits:  # "val" comes last
                episodes = self._scoring.play(self._policy, self._scoring.episodes(split))
                scores = self._record(mark, split, episodes, writer)
            self._validated = scores
            merit = self._scoring.merit(scores)
            if not self._best or merit > self._best["merit"]:
                self._best = {"step": mark, "merit": merit, "statistics": self._statistics}
                self._best["policy"] = _weights(self._policy)
                if "target_critic" in self._parts:  # for a run that starts from this one
                    self._best["critic"] = _weights(self._parts["target_critic"])
                with suppress(files.InUse):  # `finish` writes it again
                    self._write_best()
            if (mark and mark % self._args.test_frequency == 0) or mark == self.total_timesteps:
                self._record(mark, "test", self._test(), writer)
            self._evaluated = mark

    def _record(
        self, step: int, split: str, episodes: Sequence[Played], writer: SummaryWriter
    ) -> Scores:
        scores = self._scoring.scores(episodes)
        self._history.append({"step": step, "split": split, **scores})
        for name, value in scores.items():
            if value is not None:
                writer.add_scalar(f"{split}/{name}", value, step)
        return scores

    def _test(self) -> Sequence[Played]:
        """The kept policy's test episodes, which are played once for each policy."""
        self._statistics = self._best["statistics"]
        if self._tested[0] != self._best["step"]:
            self._tested = self._best["step"], self._play_best("test")
        return self._tested[1]

    def _play_best(self, split: str) -> Sequence[Played]:
        self._statistics, kept = self._best["statistics"], plain_copy(self._policy)
        kept.load_state_dict(self._best["policy"])
        return self._scoring.play(kept, self._scoring.episodes(split))

    def _write_best(self) -> None:
        content = {**self._header, **self._scoring.for_checkpoint(), **self._best}
        files.save(self.dir / "best.pt", "checkpoint", content)

    def _save(self, step: int) -> None:
        state = {
            "step": step,
            "evaluated": self._evaluated,
            "history": self._history,
            "best": self._best,
            "parts": {name: _state(part) for name, part in self._parts.items()},
        }
        try:
            files.save(self.dir / "resume.pt", "resume", {**self._header, **state})
        except files.InUse as error:
            note(f"{error}; the run goes on without this save")
        self._saved = time.perf_counter()


def _state(part: Any) -> dict[str, Any]:
    state = part.state_dict()
    return swap_layout(part, state) if isinstance(part, Optimizer) else state


def _weights(network: nn.Module) -> dict[str, Any]:
    return {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}


def _copier(env: gymnasium.Env) -> MakeEnv:
    while isinstance(env, gymnasium.wrappers.RecordEpisodeStatistics):
        env = env.env
    untouched = copy.deepcopy(env)
    return lambda args: copy.deepcopy(untouched)
