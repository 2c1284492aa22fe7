"""What every method is put through: validate, keep the best, test, and write the run's files."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from mazes import UserError, note

from . import files, process, resuming, video
from .decoders import Decoder
from .environments import MakeEnv, on_screen
from .flags import RunArgs
from .identity import make_header
from .scoring import Played, Scores, describe, way_of_scoring
from .settings import read_source
from .sparse_cnn import plain_copy
from .wrappers import for_scoring, restore_wrappers, wrapper_state

Result = dict[str, Any]  # the content of a test.json, or of a line of an export


class Run:
    """A run's folder and protocol. A script calls `resume`, `end_episode` and `finish`.

    `env` is the one that is trained on. `policy` is the network that is validated, kept and tested,
    on environments from `make_env`. `script` is the file that runs, or None in a notebook.
    """

    def __init__(
        self,
        args: RunArgs,
        env: gymnasium.Env,
        algorithm: str,
        policy: nn.Module,
        make_env: MakeEnv,
        script: str | None,
        decoder: Decoder | None = None,
    ) -> None:
        assert args.total_timesteps, "maze_env.resolve fills in the run's length"
        self.total_timesteps = args.total_timesteps
        self._args, self._env, self._policy, self._make_env = args, env, policy, make_env
        self._decoder = decoder.trained_for_run if decoder else b""
        self._statistics: dict[str, Any] = {}  # of the wrappers, for the policy that is scored
        self._scoring = way_of_scoring(args, self._new_env, env)
        self._source: dict[str, Any] = {}  # the checkpoint of --weights-from
        self._history: list[dict[str, Any]] = []
        self._best: dict[str, Any] = {}
        self._result: Result = {}  # of a run that was finished before
        self._tested: tuple[int, list[Played]] = -1, []  # a kept policy's step, and its test
        self._evaluated = 0  # the round number of the latest evaluation
        self._check()

        device = next(policy.parameters()).device.type
        self._header: dict[str, Any] = make_header(args, env, make_env, script)
        self._header |= {"algorithm": algorithm, "device": device} | self._scoring.fingerprints()
        names = Path(args.env_id).stem, self._header["args"]["exp_name"], args.seed
        self.dir = Path(args.run_dir) if args.run_dir else files.new_run_dir(*names)
        self._header["args"]["run_dir"] = str(self.dir)
        self._introduce()

    def _check(self) -> None:
        """Fail now, before anything is written, rather than after the training."""
        args, copies = self._args, self._scoring.copies
        if args.track:
            try:
                import wandb  # noqa: F401
            except ImportError:
                raise UserError("--track needs: pip install wandb") from None
        if args.capture_video:
            video.check_filming(self._new_env, self._scoring.episodes("test")[0])
        if args.info_keywords:
            self._scoring.play(self._policy, self._scoring.episodes("val")[:1])
        if not copies.repeat:
            note(
                f"{args.env_id} does not repeat from the seed of its reset, so neither a run nor "
                "its test may repeat, and the test may share episodes with the validation"
            )
        if args.run_dir and any(Path(args.run_dir, n).exists() for n in ("resume.pt", "test.json")):
            return
        if copies.differ:
            raise UserError(
                f"each copy of {args.env_id} is another environment, so it would be scored on "
                "others than it is trained on; fix its draw with --env-kwargs, or draw in reset"
            )
        if args.weights_from:
            self._source = read_source(args.weights_from)
            resuming.check_source(args.weights_from, self._source, args, self._policy)

    def _introduce(self) -> None:
        print("{algorithm}, preset {preset}, on {device}, seed {seed}".format(**self._header))
        shape, interface = self._env.observation_space.shape or (), self._args.interface or {}
        seen = f"a vector of shape {shape}{', flattened' * (len(shape) > 1)}, for the MLP"
        if len(shape) == 3:
            seen = f"an image of shape {shape}, channels first, for the CNN"
        seen += ", with the mask of legal actions" * interface.get("masked", False)
        print(f"{self._scoring}\nInput: {seen}", flush=True)
        if self._source and interface.get("bounds"):
            print("Actions: from {} to {}, as in --weights-from".format(*interface["bounds"]))
        if self._scoring.width == 1 and self._args.maze is None:
            print("Its copies affect each other, or ignore seeds, so they are scored one at a time")
        if self._args.cuda and self._header["device"] == "cpu":
            process.note_unused_card()

    def _new_env(self, render_mode: str | None = None) -> gymnasium.Env:
        return for_scoring(on_screen(self._make_env, self._args, render_mode), self._statistics)

    def resume(self, **parts: Any) -> int:
        """Restore `parts` (anything with a `state_dict`), and return the step: 0 in a new folder.

        The same parts go into every later resume.pt.
        """
        self._parts = {**parts, "random streams": resuming.RandomStreams(self._env)}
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
        elif (best := self.dir / "best.pt").exists() and files.load(best, "checkpoint")["step"]:
            raise UserError(f"{self.dir} holds a run without its resume.pt; use a new --run-dir")
        else:
            self._begin()
        process.begun.append(self.dir)
        self._tracker = self._start_tracking() if self._args.track else None
        self._saved, self._first = time.perf_counter(), (step, time.perf_counter())
        self._bar = tqdm(total=self.total_timesteps, initial=step, unit="move", disable=None)
        return step

    def _begin(self) -> None:
        if self._source:
            resuming.load_networks(str(self._args.weights_from), self._source, self._parts)
            restore_wrappers(self._env, self._source["statistics"], generators=False)
            self._header |= resuming.origin(self._source)
            with SummaryWriter(self.dir) as writer:
                self._evaluate([0], writer)
        if self._decoder:
            with files.replacing(self.dir / "decoder.pt") as file:
                file.write(self._decoder)
        self._save(0)

    def _start_tracking(self) -> Any:
        """Mirror the logs to Weights & Biases. A resumed run continues its mirror."""
        import wandb

        if not (name := self.dir / "wandb-id.txt").exists():
            name.write_text(uuid.uuid4().hex)
        if wandb.patched["tensorboard"]:  # by an earlier run of this process, for its own folder
            wandb.tensorboard.unpatch()  # type: ignore[attr-defined]
        try:
            return wandb.init(
                project=self._args.wandb_project_name,
                entity=self._args.wandb_entity,
                name=self.dir.name,
                id=name.read_text(),
                resume="allow",
                reinit="finish_previous",
                config=self._header["args"] | {"algorithm": self._header["algorithm"]},
                dir=self.dir,
                sync_tensorboard=True,
            )
        except wandb.Error as error:
            raise UserError(f"--track: {' '.join(str(error).split())}") from error

    def _restore(self, state: dict[str, Any]) -> int:
        self._refuse_another(state, state["evaluated"])
        resuming.restore(self._parts, state["parts"], self.dir / "resume.pt")
        self._evaluated, self._history = state["evaluated"], state["history"]
        self._best = state["best"]
        self._header |= {key: state[key] for key in state if key.startswith("start")}

        # The files name every version of the script and the environment that has trained the run.
        changed = False
        for key in "script_hash", "env_hash":
            versions = state[key].split("+") if state["step"] and key in state else []
            is_new = versions[-1:] not in ([], [self._header[key]])
            if not versions or (is_new and state["step"] < self.total_timesteps):
                versions.append(self._header[key])
            self._header[key], changed = "+".join(versions), changed or is_new

        # TensorBoard orders its files by the second in their names: ours must come last.
        if any(self.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        if self._best and self._best["merit"] is None:  # an earlier version scored it
            self._best["merit"] = self._scoring.merit(self._scoring.scores(self._play_best("val")))
        if self._best:  # best.pt may be from after this save
            self._write_best()
        print(f"Resuming at step {state['step']}" + "; its code has changed since" * changed)
        return state["step"]

    def _refuse_another(self, stored: dict[str, Any], reached: int) -> None:
        resuming.check_same_run(stored, self._header, self.dir)
        if self.total_timesteps < reached:
            raise UserError(f"{self.dir} is at step {reached}; --total-timesteps cannot be lower")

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
        speed = (step - self._first[0]) / (time.perf_counter() - self._first[1])
        writer.add_scalar("charts/SPS", speed, step)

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

    def finish(self, step: int, writer: SummaryWriter) -> Result:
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
        self._lock.release(force=True)
        if self._tracker:
            self._tracker.finish()
        print(f"Test: {describe(self._result)} (the policy of step {self._result['best_step']})")
        print(f"Files: {self.dir}")
        return self._result

    def _write_result(self, step: int) -> Result:
        episodes = self._test()
        result = {
            **self._header,
            "step": self.total_timesteps,
            "moves_made": step,
            "best_step": self._best["step"],
            **self._scoring.scores(episodes),
            "history": self._history,
            "episodes": self._scoring.to_json(episodes),
        }
        result = files.save_result(self.dir, result)
        if self._args.capture_video:
            video.write_gif(self.dir / "test.gif", self._new_env, episodes)
        return result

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
            plans = [plan for episode in episodes for plan in episode.plans]
            writer.add_histogram("plans/length", np.array(list(map(len, plans))), mark)
            different = {np.asarray(plan).tobytes() for plan in plans}
            writer.add_scalar("plans/different", len(different), mark)
            merit = self._scoring.merit(scores)
            if not self._best or merit >= self._best["merit"]:  # of equals, the later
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

    def _test(self) -> list[Played]:
        """The kept policy's test episodes, which are played once for each policy."""
        self._statistics = self._best["statistics"]
        if self._tested[0] != self._best["step"]:
            self._tested = self._best["step"], self._play_best("test")
        return self._tested[1]

    def _play_best(self, split: str) -> list[Played]:
        self._statistics, kept = self._best["statistics"], plain_copy(self._policy)
        kept.load_state_dict(self._best["policy"])
        return self._scoring.play(kept, self._scoring.episodes(split))

    def _write_best(self) -> None:
        content = {**self._header, **self._scoring.for_checkpoint(), **self._best}
        files.save(
            self.dir / "best.pt", "checkpoint", content | {"interface": self._args.interface}
        )

    def _save(self, step: int) -> None:
        state = {
            "step": step,
            "evaluated": self._evaluated,
            "history": self._history,
            "best": self._best,
            "parts": resuming.states_of(self._parts),
            "interface": self._args.interface,
        }
        try:
            files.save(self.dir / "resume.pt", "resume", {**self._header, **state})
        except files.InUse as error:
            note(f"{error}; the run goes on without this save")
        self._saved = time.perf_counter()


def _weights(network: nn.Module) -> dict[str, Any]:
    return {
        name: value.to("cpu", copy=True).contiguous()
        for name, value in network.state_dict().items()
    }
