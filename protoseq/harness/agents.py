"""A checkpoint, brought back to life with the script that made it."""

import ast
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, cached_property, partial, reduce
from itertools import islice, takewhile
from operator import getitem
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.vector.utils import batch_space, iterate
from torch import nn

import mazes
from mazes import UserError, note

from . import settings, spaces, video
from .environments import on_screen, random_moves
from .files import load_results
from .flags import EnvArgs, MazeArgs, default_of, stored_fields
from .identity import make_header
from .process import own_randomness
from .scoring import Played, way_of_scoring
from .spaces import MASK, Converted
from .wrappers import Ours, for_scoring, layers, outermost, wrapper_names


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


def finished_result(checkpoint: dict[str, Any], path: Path) -> dict[str, Any] | None:
    """The test.json beside a checkpoint, if it is that checkpoint's."""
    with suppress(OSError, UserError):
        [finished] = load_results(path.with_name("test.json"))
        if path.name == "best.pt" and finished["best_step"] == checkpoint["step"]:
            return finished
    return None


def stored_args(
    checkpoint: dict[str, Any],
    script: Any,
    env_id: str | None,
    tasks: str | None,
    env_kwargs: dict | None,
) -> Any:
    """The run's settings, for its own problem or the one named. A new flag takes its default."""
    values = {each.name: default_of(each) for each in stored_fields(script.Args)}
    for name in values.keys() & checkpoint["args"].keys():
        value = checkpoint["args"][name]
        values[name] = tuple(value) if isinstance(values[name], tuple) else value
    on_maze = mazes.is_maze(env_id) if env_id else "walls" in checkpoint
    if tasks and not on_maze:
        raise UserError(f"--tasks is for mazes, not for {env_id or values['env_id']}")
    if env_kwargs and on_maze:
        raise UserError("env_kwargs is not for mazes")
    if not env_id and not on_maze:
        settings.check_imported(values["env_id"])
    moved = env_id not in (None, values["env_id"])
    values["env_id"] = env_id or values["env_id"]
    if "env_kwargs" in values:
        if env_kwargs is None and not moved:
            values["env_kwargs"] = settings.stored_kwargs(checkpoint)
        else:
            values["env_kwargs"] = env_kwargs or {}
    if "walls" in checkpoint and (env_id or tasks):
        values |= {"min_distance": None, "max_distance": None, "step_limit": None, "tasks": tasks}
        values |= {"wall_symbols": None} if moved else {}
    args = script.Args(**values, built_with=(values["preset"], True))

    if not on_maze:
        objects = "#" in (text[0] for text in (checkpoint["exact_kwargs"] or {}).values())
        as_trained = not moved and (env_kwargs is None or objects)
        return settings.with_interface(args, script.make_env, checkpoint, as_trained)
    if env_id:
        return settings.with_maze(args)
    splits = {name: [mazes.Task(*t) for t in each] for name, each in checkpoint["splits"].items()}
    args = settings.with_maze(args, maze=checkpoint["walls"].numpy(), tasks=tasks or splits)
    args.maze.marked = checkpoint["marked"]
    return args


class _OwnObservations(Ours):
    """Gives the observations from before their conversion, and any mask beside them."""

    def __init__(self, env: gymnasium.Env, layer: Converted) -> None:
        super().__init__(env)
        self._layer, self.observation_space = layer, layer.env.observation_space
        if adds_mask := _mask_is_apart(layer):
            bits = MultiBinary(sum(layer.interface["actions"]["sizes"]))
            self.observation_space = Dict({"observation": self.observation_space, MASK: bits})
        self._adds_mask = adds_mask

    def _own(self) -> Any:
        obs, mask = self._layer.own_obs, getattr(self._layer, "own_mask", None)
        if not self._adds_mask:
            return obs
        bits = spaces.mask_bits(self._layer.interface["actions"], mask).astype(np.int8)
        return {"observation": obs, MASK: bits}

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(**keywords)
        return self._own(), info

    def step(self, action: Any) -> tuple:
        _, *outcome = self.env.step(action)
        return self._own(), *outcome


def _mask_is_apart(layer: Converted) -> bool:
    keys = getattr(layer.env.observation_space, "spaces", ())
    return layer.interface["masked"] and MASK not in keys and f"{MASK}s" not in keys


class Agent:
    """A trained policy and its environment. `evaluate.load` makes one."""

    def __init__(
        self,
        checkpoint: dict[str, Any],
        script: Any,
        args: Any,
        device: str,
        first_moves: int | None,
    ) -> None:
        self.args, self._checkpoint, self._script = args, checkpoint, script
        self._device, self._first_moves = device, first_moves
        with self._new_env() as env:
            self._env: Any = env
            self._layer = self._conversion(env)
        self._scoring = way_of_scoring(args, self._new_env, env)
        trained, played = checkpoint["wrappers"], wrapper_names(env)
        if args.env_id == checkpoint["env_id"] and (missing := set(trained) - set(played)):
            advice = f"the make_env of {checkpoint['script']} must add them"
            raise UserError(f"this agent was trained with {', '.join(sorted(missing))}; {advice}")
        if args.env_id == checkpoint["env_id"] and trained != played:
            note(f"trained with the wrappers {trained}, played with {played}")
        self.policy = self._build(args)

    def _new_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """As the policy sees it."""
        env = on_screen(self._script.make_env, self.args, render_mode)
        return for_scoring(env, self._checkpoint["statistics"])

    def _conversion(self, env: gymnasium.Env) -> Converted | None:
        """Our layer, if the policy's input follows from the observation beneath it. A wrapper
        above it that has a memory, such as a stack of frames, rules that out.
        """
        if (layer := outermost(env, Converted)) is None:
            return None
        above = [*takewhile(lambda each: each is not layer, layers(env))][::-1]
        self._above = [each for each in above if isinstance(each, gymnasium.ObservationWrapper)]
        with own_randomness():
            for move in islice(random_moves(env, 1), 5):
                if not np.array_equal(move.obs, self._see(layer, layer.own_obs, layer.mask)):
                    return None
        return layer

    def _see(self, layer: Converted, obs: Any, mask: np.ndarray | None) -> np.ndarray:
        return reduce(lambda x, each: each.observation(x), self._above, layer.convert(obs, mask))

    def _build(self, args: Any) -> nn.Module:
        seen, actions = self._env.observation_space, spaces.policy_space(self._env.action_space)
        with torch.random.fork_rng([]):
            policy = self._script.Policy(args, seen, actions)
        try:
            policy.load_state_dict(self._checkpoint["policy"], not self._checkpoint.get("partial"))
        except RuntimeError as error:
            cause = f"does not fit {self._checkpoint['script']}'s Policy for inputs {seen.shape}"
            raise UserError(f"the checkpoint {cause}") from error
        if self._first_moves:
            policy.register_forward_hook(lambda _, __, plans: plans[:, : self._first_moves])
        return policy.to(self._device).eval()

    @cached_property
    def _greedy(self) -> nn.Module:
        samples = getattr(self.args, "use_gumbel", False)
        return self._build(replace(self.args, use_gumbel=False)) if samples else self.policy

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """A new environment like the one that it was trained on, with its own observations."""
        env = self._new_env(render_mode)
        layer = outermost(env, Converted)
        return _OwnObservations(env, layer) if layer and self._layer else env

    def _own_space(self) -> Any:
        return (self._layer.env if self._layer else self._env).observation_space

    def _apart(self, obs: Any, mask: Any) -> tuple[Any, Any]:
        """The environment's own observation, and its mask. Either may be a batch."""
        if not (self._layer and self._layer.interface["masked"]):
            return obs, None
        inside = obs.get(MASK, obs.get(f"{MASK}s")) if isinstance(obs, Mapping) else None
        if inside is None and mask is None:
            raise UserError("this agent was trained with an action mask; give it as action_masks")
        if inside is not None and _mask_is_apart(self._layer):
            obs = obs["observation"]
        return obs, inside if mask is None else mask

    def _legal(self, mask: Any) -> np.ndarray | None:
        actions = self._layer and self._layer.interface["actions"]
        return spaces.numbered_mask(actions, mask) if actions and mask is not None else None

    def plan(self, obs: Any, deterministic: bool = False, action_masks: Any = None) -> list[Any]:
        """The next sequence of actions, whose first is legal. GPS samples it, unless
        `deterministic`. `obs` is one observation, as the environment gives it.
        """
        obs, mask = self._apart(obs, action_masks)
        mask, space, seen = self._legal(mask), self._env.observation_space, None
        with suppress(LookupError, TypeError, ValueError):
            seen = self._see(self._layer, obs, mask) if self._layer else obs
        if seen is None or np.shape(seen) != space.shape:
            raise UserError(f"plan takes one observation of the space {self._own_space()}")
        batch = torch.as_tensor(np.array([seen], space.dtype), device=self._device)
        with torch.no_grad():
            output = (self._greedy if deterministic else self.policy)(batch)
        first, *rest = spaces.own_plans(self._env.action_space, output.cpu().numpy())[0]
        return [self._layer.legal(first, mask) if self._layer else first, *rest]

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """One action for each observation, as in Stable-Baselines3.

        The state is what is left of each plan. A new one is made when nothing is, when its next
        action is illegal, or when an episode starts.
        """
        (observation, masks), space = self._apart(observation, action_masks), self._own_space()
        path, part = next(each for each in spaces.parts_of(space) if not spaces.is_text(each[1]))
        shape = np.shape(reduce(getitem, path, observation))
        if single := len(shape) <= len(part.shape):
            batch, masks = [observation], [masks]
        else:
            batch = list(iterate(batch_space(space, shape[0]), observation))
            masks = [None] * len(batch) if masks is None else masks
        starts = np.broadcast_to(False if episode_start is None else episode_start, len(batch))
        rests: Any = state or [()] * len(batch)
        plans = []
        for obs, mask, start, rest in zip(batch, masks, starts, rests, strict=True):
            goes_on, legal = len(rest) and not start, self._legal(mask)
            if goes_on and self._layer and legal is not None:
                goes_on = legal[self._layer.number(rest[0])]
            plans.append(rest if goes_on else np.array(self.plan(obs, deterministic, mask)))
        actions = np.array([plan[0] for plan in plans])
        return actions[0] if single else actions, tuple(np.array(plan[1:]) for plan in plans)


def _result(agent: Agent, played: list[Played]) -> dict[str, Any]:
    scoring = agent._scoring
    result = scoring.fingerprints() | scoring.scores(played)
    result |= {"wrappers": wrapper_names(agent._env), "device": agent._device}
    return result | {"episodes": scoring.to_json(played)}


def score_agent(agent: Agent, split: str, greedy: bool, epsilon: float) -> dict[str, Any]:
    """The part of a result that playing gives."""
    policy = agent._greedy if greedy else agent.policy
    return _result(agent, agent._scoring.play(policy, agent._scoring.episodes(split), epsilon))


def score_function(agent: Agent, function: Callable[[Any], Any]) -> dict[str, Any]:
    """The same for a function from an observation to an action, on the agent's test episodes."""
    space = agent._env.action_space

    def decide(observations: list[Any]) -> list[list[Any]]:
        answer = function(observations[0])
        with suppress(TypeError, ValueError):
            action = np.reshape(answer, space.shape).astype(space.dtype)[()]
            if action in space and np.allclose(action, answer):
                return [[action if space.shape else int(action)]]
        raise UserError(f"the function gave {answer!r:.60}, which is no action of {space}")

    play = partial(agent._scoring.play_by, new_env=agent.make_env, width=1)  # it may have a memory
    with own_randomness():
        result = _result(agent, play(decide, agent._scoring.episodes("test")))
    header = make_header(
        agent.args, agent._env, agent._script.make_env, getattr(agent._script, "__file__", None)
    )
    own = {each.name for kind in (MazeArgs, EnvArgs) for each in fields(kind)} - {"exp_name"}
    flags = {name: value for name, value in header["args"].items() if name in own}
    problem = {key: header[key] for key in ("env_id", "env_hash", "exact_kwargs", "actions")}
    return result | problem | {"args": flags, "defaults": {}}


def film(agent: Agent, path: Path, pair: Any, split: str, greedy: bool, epsilon: float) -> None:
    """The start and goal that are given, or else marked in the map; or a split's first episodes."""
    scoring, maze = agent._scoring, agent.args.maze
    if pair and not maze:
        raise UserError(f"--start and --goal are for mazes, not for {agent.args.env_id}")
    episodes = scoring.episodes(split)
    if pair := pair or (maze and maze.marked):
        episodes = [Played(0, mazes.Maze(maze.walls, tasks=[pair]).splits["test"][0])]
    video.check_filming(agent._new_env, episodes[0])
    played = scoring.play(agent._greedy if greedy else agent.policy, episodes, epsilon)
    video.write_gif(path, agent._new_env, played)
