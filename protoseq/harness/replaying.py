"""Score or film a loaded agent, or a function in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

import mazes
from mazes import UserError
from protoseq.adapt.layers import wrapper_names

from . import devices, video
from .agents import Agent
from .copies import Copies, NewCopies
from .flags import EnvArgs, MazeArgs
from .identity import make_header
from .playing import Played
from .scoring import BySeeds, way_of_scoring


@contextmanager
def _scoring(agent: Agent, films: bool = False) -> Iterator[BySeeds]:
    """In the way in which its run was scored."""
    kind = NewCopies if agent.checkpoint["stored_format"] < 5 else Copies
    with kind(agent.problem, films) as copies:
        yield way_of_scoring(copies)


def _result(agent: Agent, scoring: BySeeds, played: list[Played]) -> dict[str, Any]:
    result = scoring.fingerprints() | scoring.scores(played) | devices.describe(agent.device)
    result["wrappers"] = wrapper_names(scoring.copies.first)
    return result | {"episodes": scoring.to_json(played)}


def _play(
    agent: Agent, scoring: BySeeds, episodes: list[Played], greedy: bool, epsilon: float
) -> list[Played]:
    policy = agent.greedy_policy if greedy else agent.policy
    means = agent.checkpoint["statistics"]
    return scoring.play(policy, episodes, means, epsilon, agent.first_moves)


def score_agent(agent: Agent, split: str, greedy: bool, epsilon: float) -> dict[str, Any]:
    """The part of a result that playing gives."""
    with _scoring(agent) as scoring:
        played = _play(agent, scoring, scoring.episodes(split), greedy, epsilon)
        return _result(agent, scoring, played)


def score_function(agent: Agent, function: Callable[[Any], Any]) -> dict[str, Any]:
    """The same for a function from an observation to an action, on the agent's test episodes."""
    space = agent.action_space

    def checked(obs: Any) -> Any:
        answer = function(obs)
        with suppress(TypeError, ValueError):
            action = np.reshape(answer, space.shape).astype(space.dtype)[()]
            if action in space and np.allclose(action, answer):
                return action if space.shape else int(action)
        raise UserError(f"the function gave {answer!r:.60}, which is no action of {space}")

    with _scoring(agent) as scoring:
        episodes, means = scoring.episodes("test"), agent.checkpoint["statistics"]
        played = scoring.play_function(checked, episodes, means, agent.inputs.view)
        result = _result(agent, scoring, played)
        script = getattr(agent.script, "__file__", None)
        header = make_header(agent.args, agent.problem, scoring.copies.first, script)
    shared = {setting.name for kind in (MazeArgs, EnvArgs) for setting in fields(kind)}
    flags = {name: x for name, x in header["args"].items() if name in shared - {"exp_name"}}
    problem = {key: header[key] for key in ("env_id", "env_hash", "exact_kwargs", "actions")}
    return result | problem | {"args": flags, "defaults": {}}


def film(agent: Agent, path: Path, pair: Any, split: str, greedy: bool, epsilon: float) -> None:
    """The start and goal that are given, or else marked in the map; or a split's first episodes."""
    maze = agent.problem.maze
    if pair and not maze:
        raise UserError(f"--start and --goal are for mazes, not for {agent.args.env_id}")
    with _scoring(agent, films=True) as scoring:
        episodes = scoring.episodes(split)
        if maze and (pair := pair or maze.marked):
            episodes = [Played(0, mazes.Maze(maze.walls, tasks=[pair]).splits["test"][0])]
        video.check_filming(scoring.copies, episodes[0])
        played = _play(agent, scoring, episodes, greedy, epsilon)
        video.write_gif(path, scoring.copies, played, agent.checkpoint["statistics"])
