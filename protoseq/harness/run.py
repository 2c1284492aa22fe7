"""One run, as a script sees it: its settings, its environments, its protocol and its files."""

import math
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from mazes import UserError, note
from protoseq.adapt.carried import carried_state, restore_means

from . import devices, endings, files, resuming, saving, tracking, training, video, warm_start
from .copies import Copies
from .identity import make_header, script_name
from .introduction import introduce
from .keeping import Keeper
from .problem import MakeEnv, new_problem
from .scoring import Scores, describe, way_of_scoring
from .settings import resolve
from .upgrade import FORMAT

Result = dict[str, Any]  # the content of a test.json, or of a line of an export
OnValidation = Callable[[int, Scores], Any]
_in_progress = threading.Lock()


class Run:
    """A script enters it, calls `start`, then `score_and_save` between episodes, and `finish`.

    `script` is the file that runs, or None in a notebook. `on_validation(step, scores)` is called
    after each validation, and stops the run by returning true. However the `with` block ends, the
    run's environments, files and lock are closed.
    """

    def __init__(
        self,
        args: Any,
        make_env: MakeEnv,
        script: str | None,
        on_validation: OnValidation | None = None,
        continuous: bool = False,
    ) -> None:
        if not _in_progress.acquire(blocking=False):
            cause = (
                "another run is in progress in this process, and they would share random numbers"
            )
            raise UserError(f"{cause}; give each its own process")
        with ExitStack() as self._closing:
            self._closing.callback(_in_progress.release)
            self._script, self._on_validation = script, on_validation
            self._prepare(args, make_env, continuous)
            self._closing = self._closing.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._closing.close()

    # --- Before the training ---

    def _prepare(self, args: Any, make_env: MakeEnv, continuous: bool) -> None:
        stored = files.stored_run(Path(args.run_dir)) if args.run_dir else {}
        self._is_new = not stored
        if stored.get("script") != script_name(self._script):
            stored = {}  # `start` refuses it
        args = resolve(args, stored)
        if args.track:
            tracking.check_installed()
        self._source: dict[str, Any] = {}
        if args.weights_from and self._is_new:
            self._source = warm_start.read_source(args.weights_from)

        self._problem = new_problem(args, make_env, stored, self._source)
        self._copies = self._closing.enter_context(Copies(self._problem, args.capture_video))
        training.check_spaces(self._copies.first, continuous)
        training.check_masks(self._copies)
        num_envs = args.num_envs or training.usual_num_envs(self._copies)
        self._problem.args = replace(self._problem.args, num_envs=num_envs)
        self._scoring = way_of_scoring(self._copies)
        self._episodes = training.Episodes()
        is_maze = training.has_a_mazes_rewards(self._copies.first)
        self._episodes.reward_sizes.is_watching = not is_maze

        # What a script reads. The `args` are checked, and what they left open is filled in.
        self.args = self._problem.args
        self.envs: list[Any] = training.training_envs(self._copies, num_envs, self._episodes)
        self.highest_return = 1.0 if is_maze else math.inf
        self.total_timesteps: int = self.args.total_timesteps
        self.first_length: int = stored.get("first_length", self.total_timesteps)  # if extended
        self.first_format = self._problem.first_format  # that of the release which began it
        self.stopped = False

    @property
    def reward_unit(self) -> float:
        """1, unless the task's rewards are too small or too large to be learnt as they are."""
        return self._episodes.reward_sizes.unit

    def check_buffer(self, size: int, batch_size: int, device: Any, buffers: float = 1) -> None:
        """Refuse replay buffers of observations that the memory cannot hold."""
        space = self.envs[0].observation_space
        devices.check_buffer(size, batch_size, space, device.type == "cuda", buffers)

    def start(
        self, args: Any, algorithm: str, scored: nn.Module, parts: dict, decoder: Any = None
    ) -> int:
        """Return the step: that of the run in --run-dir, whose `parts` are restored, or else 0.

        `scored` is the policy that is validated, kept and tested. With --weights-from, a new run's
        parts `policy` and `critic`, and their targets, get that run's weights.
        """
        self.args, self._policy, self._decoder = args, scored, decoder
        streams, sizes = saving.RandomStreams(self.envs), self._episodes.reward_sizes
        self._parts = parts | {"random streams": streams, "reward sizes": sizes}
        self._keeper = Keeper(self._scoring, scored, parts.get("target_critic"))
        self._result: Result = {}  # of a run that was finished before
        self._earlier_seconds = 0.0
        self._header = make_header(args, self._problem, self._copies.first, self._script, decoder)
        self._header |= {"algorithm": algorithm, "first_length": self.first_length}
        self._header |= self._scoring.fingerprints()
        self._header |= devices.describe(next(scored.parameters()).device)
        self._check()

        names = Path(args.env_id).stem, self._header["args"]["exp_name"], args.seed
        self.dir = Path(args.run_dir) if args.run_dir else files.new_run_dir(*names)
        self._header["args"]["run_dir"] = str(self.dir)
        introduce(self._header, self._scoring, args, is_warm=bool(self._source))
        self._closing.enter_context(files.locked(self.dir))
        step = self._take_up()
        if not self._result:
            self._open_logs(step)
        if not self._result and not (self.dir / "resume.pt").exists():
            self._begin()
        return step

    def _check(self) -> None:
        """Fail now, before anything is written, rather than after the training."""
        args, scoring = self.args, self._scoring
        if args.capture_video:
            video.check_filming(self._copies, scoring.episodes("val")[0])
        if args.info_keywords:
            scoring.play(self._policy, scoring.episodes("val")[:1], {})
        if self._is_new and self._copies.habits.differ:
            raise UserError(
                f"each copy of {args.env_id} is another environment, so it would be scored on "
                "others than it is trained on; fix its draw with --env-kwargs, or draw in reset"
            )
        if self._source:
            warm_start.check_source(self._source, self._header, self._policy)

    def _take_up(self) -> int:
        """The step that the folder's run has reached."""
        finished, can_resume = self._finished_result(), (self.dir / "resume.pt").exists()
        wanted = self.total_timesteps
        if finished:
            planned = finished["args"]["total_timesteps"]
            self._refuse_another(finished, finished["step"] if wanted != planned else wanted)
            if wanted in (planned, finished["step"]):
                return self._show_again(finished)
            if not can_resume:
                raise UserError(f"{self.dir} has no resume.pt to extend; use a new --run-dir")
        if can_resume:
            state = files.load(self.dir / "resume.pt", "resume")
            self._refuse_another(state, state["evaluated"])
            return self._restore(state, finished)
        if (best := self.dir / "best.pt").exists() and files.load(best, "checkpoint")["step"]:
            raise UserError(f"{self.dir} holds a run without its resume.pt; use a new --run-dir")
        return 0

    def _finished_result(self) -> Result:
        if not (self.dir / "test.json").exists():
            return {}
        try:
            return files.load_results(self.dir / "test.json")[0]
        except UserError as error:
            if (self.dir / "resume.pt").exists():  # it is written again from that
                return {}
            advice = "without resume.pt, delete the folder to run it again"
            raise UserError(f"{error}; {advice}") from error

    def _refuse_another(self, stored: dict[str, Any], reached: int) -> None:
        resuming.check_same_run(stored, self._header, self.dir)
        if self.total_timesteps < reached:
            raise UserError(f"{self.dir} is at step {reached}; --total-timesteps cannot be lower")

    def _show_again(self, finished: Result) -> int:
        """Nothing is trained, and nothing is written."""
        is_this_releases = files.result_format(self.dir / "test.json") == FORMAT
        if is_this_releases and resuming.code_has_changed(finished, self._header):
            cause = f"{self.dir} holds a finished run of the code as it was before an edit"
            raise UserError(f"{cause}; use a new --run-dir")
        self._result, self.stopped = finished, True
        return finished["step"]

    def _restore(self, state: dict[str, Any], finished: Result) -> int:
        saving.restore(self._parts, state["parts"], self.dir / "resume.pt")
        keeper, step = self._keeper, state["step"]
        keeper.evaluated, keeper.history = state["evaluated"], state["history"]
        keeper.best, self._earlier_seconds = state["best"], state.get("seconds", 0.0)
        if keeper.best:
            keeper.best["policy"] = saving.completed(self._policy, keeper.best["policy"])
        changed = resuming.code_has_changed(state, self._header)
        if finished and resuming.code_has_changed(finished, self._header):
            self._set_aside(finished["step"])
        self._header |= {key: state[key] for key in state if key.startswith("start")}
        self._header |= resuming.all_versions(state, self._header)

        if keeper.best and (changed or state["stored_format"] < FORMAT):
            keeper.validate_best_again()
        if keeper.best:  # best.pt may be from after this save
            self._write_best()
        print(f"Resuming at step {step}" + "; its code has changed since" * changed)
        return step

    def _set_aside(self, step: int) -> None:
        """Other code extends a finished run, so its result and its policy stay beside the new."""
        for path in self.dir / "test.json", self.dir / "best.pt":
            copy = path.with_stem(f"{path.stem}-at-{step}")
            if path.exists() and not copy.exists():
                with path.open("rb") as old, files.replacing(copy) as new:
                    shutil.copyfileobj(old, new)

    def _open_logs(self, step: int) -> None:
        endings.begun.append(self.dir)
        if self.args.track:
            self._closing.callback(tracking.start(self.dir, self._header).finish)
        # TensorBoard orders its files by the second in their names: ours must come last.
        if any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        self.writer = SummaryWriter(self.dir, purge_step=step + 1 if step else 0)
        self._closing.callback(self.writer.close)
        self.writer.add_text("args", str(self.args), step + 1)
        self._bar = tqdm(total=self.total_timesteps, initial=step, unit="move", disable=None)
        self._closing.callback(self._bar.close)
        self._first_step, self._began = step, time.perf_counter()
        self._saved = self._began

    def _begin(self) -> None:
        if self._source:
            warm_start.load_networks(self.args.weights_from, self._source, self._parts)
            restore_means(self.envs[0], self._source["statistics"])
            if self._source["reward_sizes"]["chosen"]:  # its values are in that unit
                self._episodes.reward_sizes.load_state_dict(self._source["reward_sizes"])
            self._header |= warm_start.origin(self._source)
            self._evaluate([0])
        if self._decoder and self._decoder.trained_for_run:
            with files.replacing(self.dir / "decoder.pt") as file:
                file.write(self._decoder.trained_for_run)
        self._save(0)

    # --- During the training ---

    def log(
        self, step: int, epsilon: float, lengths: Sequence[int], losses: Mapping[str, Any]
    ) -> None:
        """CleanRL's charts, as means of the last 100 episodes; the `losses`; and the moves per
        decision, of the latest validation and of the latest episodes, whose `lengths` are given.
        """
        charts = {
            "epsilon": epsilon,
            "episodic_return": fmean(self._episodes.returns),
            "episodic_length": fmean(self._episodes.lengths),
            "exploring_sequence_length": fmean(lengths),
            "SPS": (step - self._first_step) / (time.perf_counter() - self._began),
        }
        validations = [entry for entry in self._keeper.history if entry["split"] == "val"]
        if validations and "moves_per_decision" in validations[-1]:
            charts["sequence_length"] = validations[-1]["moves_per_decision"]
        for name, value in charts.items():
            self.writer.add_scalar(f"charts/{name}", value, step)
        for name, loss in losses.items():
            self.writer.add_scalar(f"losses/{name}", float(loss), step)

    def score_and_save(self, step: int, losses: Mapping[str, Any]) -> None:
        """Validate, test and save, when they are due. `losses` are the latest ones."""
        self._bar.update(min(step, self.total_timesteps) - self._bar.n)
        due = self._keeper.due(step, self.total_timesteps)
        save = time.perf_counter() - self._saved >= self.args.save_seconds
        if not due and not save:
            return
        # Reading a loss waits for the device, so it is done only before something is written.
        bad = [name for name, loss in losses.items() if not math.isfinite(loss)]
        if bad or not all(weights.isfinite().all() for weights in self._policy.parameters()):
            what = bad[0] if bad else "the policy"
            raise UserError(f"{what} is not finite at step {step}; the checkpoints are from before")
        self._evaluate(due)
        if save:
            self._save(step)

    def _evaluate(self, marks: list[int]) -> None:
        for mark in marks:
            scores = self._keeper.validate(mark, carried_state(self.envs[0]), self.writer)
            self._bar.set_postfix_str(f"validation {describe(scores)}", refresh=False)
            if self._keeper.best["step"] == mark:
                with suppress(files.InUse):  # `finish` writes it again
                    self._write_best()
            if mark and mark % self.args.test_frequency == 0:
                self._keeper.record_test(mark, self.writer)
            if self._on_validation and self._on_validation(mark, dict(scores)):
                self.stopped = True
                return

    # --- After it ---

    def finish(self, step: int) -> Result:
        """Test the kept policy, write test.json, and return its content."""
        if not self._result:
            length = min(step, self.total_timesteps)  # less, if the run has stopped early
            if not self.stopped:
                self._evaluate(self._keeper.due(step, length) or [0] * (not self._keeper.best))
            self._keeper.record_test(length, self.writer)
            self._save(step)
            self._write_best()
            self._result = self._write_result(length, step)
            self._bar.close()
        result = self._result
        if result["args"]["test_size"]:
            scores = f"Test: {describe(result)}"
        else:
            scores = f"Validation: {describe(result['val'])}"
        print(f"{scores} (the policy of step {result['best_step']})")
        print(f"Files: {self.dir}")
        return result

    def _write_result(self, length: int, moves_made: int) -> Result:
        best = self._keeper.best
        result = self._header | {"step": length, "moves_made": moves_made}
        result |= {"seconds": self._seconds(), "best_step": best["step"]}
        episodes = self._keeper.test() if self.args.test_size else []
        if episodes:
            result |= self._scoring.scores(episodes) | {"episodes": self._scoring.to_json(episodes)}
        result |= {"val": best["val"], "val_episodes": best["val_episodes"]}
        result = files.save_result(self.dir, result | {"history": self._keeper.history})
        if self.args.capture_video:
            filmed = episodes or self._keeper.play_best("val")
            video.write_gif(self.dir / "test.gif", self._copies, filmed, best["statistics"])
        if moves_made > 1.1 * length:
            note(f"episodes are played whole, so this run made {moves_made} moves")
        return result

    def _seconds(self) -> float:
        return round(self._earlier_seconds + time.perf_counter() - self._began, 1)

    def _write_best(self) -> None:
        content = self._header | self._scoring.for_checkpoint() | self._keeper.best
        content["interface"] = self._problem.interface
        content["reward_sizes"] = self._episodes.reward_sizes.state_dict()
        files.save(self.dir / "best.pt", "checkpoint", content)

    def _save(self, step: int) -> None:
        self.writer.flush()
        state = {
            "step": step,
            "seconds": self._seconds(),
            "evaluated": self._keeper.evaluated,
            "history": self._keeper.history,
            "best": self._keeper.best,
            "parts": saving.states_of(self._parts),
            "interface": self._problem.interface,
        }
        try:
            files.save(self.dir / "resume.pt", "resume", self._header | state)
        except files.InUse as error:
            note(f"{error}; the run goes on without this save")
        self._saved = time.perf_counter()
