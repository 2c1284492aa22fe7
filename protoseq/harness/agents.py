"""A checkpoint, brought back to life with the script that made it."""

import ast
import sys
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from mazes import UserError, digest, is_maze, note

from . import on_maze, video
from .actions import own_plans, policy_space
from .environments import MakeEnv
from .files import load_results
from .presets import default_of
from .wrappers import for_scoring, wrapper_names


def import_script(script: str | Path | ModuleType) -> ModuleType:
    """The script as it is now, even if an earlier version of it was imported before."""
    if not isinstance(script, ModuleType):
        if not Path(script).is_file():
            raise UserError(f"there is no script {script}; say where it is with --script")
        script = _run_script(Path(script).resolve(), Path(script).read_bytes())
    if not hasattr(script, "Args") or not hasattr(script, "Policy"):
        raise UserError(
            f"{getattr(script, '__file__', script)} does not define both Args and Policy"
        )
    return script


def defines_policy(path: Path) -> bool:
    """Whether this file is an algorithm, found out without running it."""
    if path.suffix != ".py" or not path.is_file():
        return False
    statements = ast.parse(path.read_bytes(), path).body
    return any(isinstance(each, ast.ClassDef) and each.name == "Policy" for each in statements)


@cache
def _run_script(path: Path, source: bytes) -> ModuleType:
    module = sys.modules[f"_script_{path.stem}"] = ModuleType(f"_script_{path.stem}")
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:  # it may import its neighbours
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def note_changes(checkpoint: dict[str, Any], script: Path, path: Path) -> None:
    if not checkpoint["script_hash"].endswith(digest(script.read_bytes())):
        note(f"{script.name} has changed since {path} was written")


def finished_result(checkpoint: dict[str, Any], path: Path) -> dict[str, Any] | None:
    """The test.json beside a checkpoint, if it is that checkpoint's."""
    with suppress(OSError, UserError):
        [finished] = load_results(path.with_name("test.json"))
        if path.name == "best.pt" and finished["best_step"] == checkpoint["step"]:
            return finished
    return None


def _stored_kwargs(checkpoint: dict[str, Any]) -> dict[str, Any]:
    keywords = dict(checkpoint["args"].get("env_kwargs", {}))
    for name, text in (checkpoint["exact_kwargs"] or {}).items():
        if text.startswith("#"):
            advice = "give the keywords again: evaluate.load(run, env_kwargs=...)"
            raise UserError(f"the environment's {name} was an object that no file holds; {advice}")
        keywords[name] = ast.literal_eval(text)
    return keywords


def stored_args(
    checkpoint: dict[str, Any],
    script: Any,
    env_id: str | None,
    tasks: str | None,
    env_kwargs: dict | None,
) -> Any:
    """The run's arguments, for its own problem or the one named. A new flag takes its default."""
    known = {flag.name: flag for flag in fields(script.Args)}
    values = {
        name: tuple(value) if isinstance(known[name].default, tuple) else value
        for name, value in checkpoint["args"].items()
        if name in known
    }
    args = script.Args(**{name: default_of(flag) for name, flag in known.items()} | values)
    if env_kwargs is not None:
        args.env_kwargs = env_kwargs
    elif env_id not in (None, checkpoint["env_id"]):
        args.env_kwargs = {}
    elif checkpoint["exact_kwargs"]:
        args.env_kwargs = _stored_kwargs(checkpoint)
    module = args.env_id.rpartition(":")[0]
    if "walls" not in checkpoint and not env_id and module not in ("", "maze_env", *sys.modules):
        raise UserError(f"to let it import {module}, name the environment: --env-id {args.env_id}")
    if tasks and not (is_maze(env_id) if env_id else "walls" in checkpoint):
        raise UserError(f"--tasks is for mazes, not for {env_id or args.env_id}")
    if "walls" in checkpoint and (env_id or tasks):
        args = replace(args, min_distance=None, max_distance=None, step_limit=None, tasks=tasks)
    if env_id:
        args.env_id = env_id
        if env_id != checkpoint["env_id"]:
            args.wall_symbols = None
        if is_maze(env_id):
            on_maze.pin(args)
    elif "walls" in checkpoint:
        on_maze.pin(args, checkpoint, tasks)
    return args


class Agent:
    """A trained policy and its environment. `evaluate.load` makes one."""

    def __init__(
        self,
        checkpoint: dict[str, Any],
        script: Any,
        args: Any,
        make_env: MakeEnv,
        device: str,
        first_moves: int | None,
    ) -> None:
        self.args, self._checkpoint, self._script = args, checkpoint, script
        self._make_env, self._device, self._first_moves = make_env, device, first_moves
        with self.make_env() as env:
            self._spaces: Any = env.observation_space, env.action_space
            self._scoring = on_maze.way_of_scoring(args, self.make_env, env)
            self._wrappers = wrapper_names(env)
        if set(checkpoint["wrappers"]) - set(self._wrappers) and not hasattr(script, "make_env"):
            raise UserError(
                f"this agent was trained with the wrappers {', '.join(checkpoint['wrappers'])}; "
                f"give {checkpoint['script']} a function make_env(args) that adds them"
            )
        if self._wrappers != checkpoint["wrappers"] and args.env_id == checkpoint["env_id"]:
            note(
                f"trained with the wrappers {checkpoint['wrappers']}, played with {self._wrappers}"
            )
        self.policy = self._build(args)

    def _build(self, args: Any) -> nn.Module:
        with torch.random.fork_rng([]):
            policy = self._script.Policy(args, self._spaces[0], policy_space(self._spaces[1]))
        try:
            policy.load_state_dict(self._checkpoint["policy"])
        except RuntimeError as error:
            name, shape = self._checkpoint["script"], self._spaces[0].shape
            raise UserError(
                f"the checkpoint does not fit {name}'s Policy for inputs {shape}"
            ) from error
        if self._first_moves:
            policy.register_forward_hook(lambda _, __, plans: plans[:, : self._first_moves])
        return policy.to(self._device).eval()

    @cached_property
    def _greedy(self) -> nn.Module:
        samples = getattr(self.args, "use_gumbel", False)
        return self._build(replace(self.args, use_gumbel=False)) if samples else self.policy

    def make_env(self) -> gymnasium.Env:
        """A new environment like the one that it was trained on."""
        return self._new_env(self.args)

    def _new_env(self, args: Any) -> gymnasium.Env:
        return for_scoring(self._make_env(args), self._checkpoint["statistics"])

    def plan(self, obs: Any, deterministic: bool = False) -> list[Any]:
        """The next sequence of actions. GPS samples it, unless `deterministic`."""
        if np.shape(obs) != self._spaces[0].shape:
            wanted = f"one observation of make_env(), of shape {self._spaces[0].shape}"
            raise UserError(f"plan takes {wanted}, not of shape {np.shape(obs)}")
        batch = torch.as_tensor(np.array([obs], self._spaces[0].dtype), device=self._device)
        with torch.no_grad():
            output = (self._greedy if deterministic else self.policy)(batch)
        return own_plans(self._spaces[1], output.cpu().numpy())[0]

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """One action for each observation, as in Stable-Baselines3.

        The state is what is left of each plan. A new one is made when nothing is, or when an
        episode starts.
        """
        single = np.shape(observation) == self._spaces[0].shape
        batch = [observation] if single else list(observation)
        starts = np.broadcast_to(False if episode_start is None else episode_start, len(batch))
        rests: Any = state or [()] * len(batch)
        plans: list[Any] = [
            np.array(self.plan(obs, deterministic)) if start or not len(rest) else rest
            for obs, start, rest in zip(batch, starts, rests, strict=True)
        ]
        actions = np.array([plan[0] for plan in plans])
        return actions[0] if single else actions, tuple(np.array(plan[1:]) for plan in plans)


def score_agent(agent: Agent, split: str, greedy: bool, epsilon: float) -> dict[str, Any]:
    """The part of a result that playing gives."""
    scoring = agent._scoring
    played = scoring.play(
        agent._greedy if greedy else agent.policy, scoring.episodes(split), epsilon
    )
    result = scoring.fingerprints() | scoring.scores(played) | {"wrappers": agent._wrappers}
    return result | {"device": agent._device, "episodes": scoring.to_json(played)}


def film(agent: Agent, path: Path, task: tuple, split: str, greedy: bool, epsilon: float) -> None:
    """The task that is given, or else marked in the map; or else a split's first episodes."""
    scoring = agent._scoring
    episodes = scoring.to_film(*task) or scoring.episodes(split)
    video.check_filming(scoring, agent._new_env)
    played = scoring.play(agent._greedy if greedy else agent.policy, episodes, epsilon)
    video.write_gif(path, scoring, agent._new_env(scoring.rendering()), played[: video.EPISODES])
