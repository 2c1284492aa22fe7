"""A checkpoint, brought back to life with the script that made it."""

from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from mazes import UserError, note
from protoseq.adapt import actions
from protoseq.adapt.carried import freeze
from protoseq.adapt.conversion import Conversion, next_legal
from protoseq.adapt.layers import wrapper_names

from . import export
from .inputs import Inputs, Seen
from .playing import ask, first_memory
from .problem import Problem
from .saving import completed


class Agent:
    """A trained policy and its environment. `evaluate.load` makes one.

    Where the checkpoint says all about its spaces, no environment is made until one is asked for.
    """

    def __init__(
        self,
        checkpoint: dict[str, Any],
        script: Any,
        problem: Problem,
        device: torch.device,
        first_moves: int | None,
        is_as_trained: bool,
    ) -> None:
        self.checkpoint, self.script, self.problem = checkpoint, script, problem
        self.args, self.device, self.first_moves = problem.args, device, first_moves
        interface = problem.interface if isinstance(problem.interface, dict) else {}
        if is_as_trained and interface.get("checked") and not checkpoint.get("is_reshaped", True):
            conversion = Conversion(interface)
            self.inputs = Inputs(conversion.space, conversion)
            stated = interface["actions"], interface["bounds"], interface["action_dtype"]
            self.action_space: Any = actions.space_of(*stated)
        else:
            with closing(self._new_env()) as env:
                self._check_wrappers(wrapper_names(env))
                self.inputs, self.action_space = Inputs.of(env), env.action_space
        self.policy = self._build(self.args)
        self._memory: Tensor | None = None  # of the episode that `plan` is in

    def _new_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """As the policy sees it."""
        env = self.problem.new_env(render_mode)
        freeze(env, self.checkpoint["statistics"])
        return env

    def _check_wrappers(self, played: list[str]) -> None:
        trained = self.checkpoint["wrappers"]
        if self.args.env_id != self.checkpoint["env_id"] or trained == played:
            return
        if missing := sorted(set(trained) - set(played)):
            advice = f"the make_env of {self.checkpoint['script']} must add them"
            raise UserError(f"this agent was trained with {', '.join(missing)}; {advice}")
        note(f"trained with the wrappers {trained}, played with {played}")

    def _build(self, args: Any) -> nn.Module:
        checkpoint, seen = self.checkpoint, self.inputs.space
        picks_legal_moves = checkpoint.get("picks_legal_moves", not self.problem.replaces_moves)
        space = actions.policy_space(
            self.action_space, self.problem.is_masked and picks_legal_moves
        )
        with torch.random.fork_rng([]):
            policy = self.script.Policy(args, seen, space)
        try:
            weights = completed(policy, checkpoint["policy"])
            policy.load_state_dict(weights, strict=not checkpoint.get("partial"))
        except RuntimeError as error:
            cause = f"does not fit {checkpoint['script']}'s Policy for inputs {seen.shape}"
            raise UserError(f"the checkpoint {cause}") from error
        return policy.to(self.device).eval()

    @cached_property
    def greedy_policy(self) -> nn.Module:
        samples = getattr(self.args, "use_gumbel", False)
        return self._build(replace(self.args, use_gumbel=False)) if samples else self.policy

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """A new environment like the one that it was trained on, with its own observations."""
        return self.inputs.view(self._new_env(render_mode))

    @cached_property
    def _has_memory(self) -> bool:
        return hasattr(self.policy, "initial_state")

    def _plans(
        self, batch: list[Seen], deterministic: bool, memory: Tensor | None, rows: list[int]
    ) -> list[list[Any]]:
        obs = torch.from_numpy(np.array([seen.obs for seen in batch])).to(self.device)
        with torch.inference_mode():
            moves = ask(self.greedy_policy if deterministic else self.policy, obs, memory, rows)
        plans = actions.own_plans(self.action_space, moves)
        for plan, seen in zip(plans, batch) if self.problem.replaces_moves else ():
            if seen.legal is not None and not self._is_legal(plan[0], seen):
                plan[0] = next_legal(self.action_space, self._number(plan[0]), seen.legal)
        return [plan[: self.first_moves] for plan in plans]

    def _number(self, action: Any) -> int:
        return actions.action_number(self.problem.interface["actions"], action)

    def _is_legal(self, action: Any, seen: Seen) -> bool:
        return seen.legal is None or seen.legal[self._number(action)]

    def plan(
        self,
        obs: Any,
        deterministic: bool = False,
        action_masks: Any = None,
        episode_start: bool | None = None,
    ) -> list[Any]:
        """The next sequence of actions, whose first is legal. GPS samples it, unless
        `deterministic`. `obs` is one observation, as the environment gives it. An agent with a
        memory must be told whether it is an `episode_start`.
        """
        batch, is_batch = self.inputs.read(obs, action_masks)
        if is_batch:
            raise UserError("plan takes one observation; predict takes a batch")
        if self._has_memory and episode_start is None:
            raise UserError("this agent has a memory; give plan episode_start=True or False")
        if self._has_memory and (episode_start or self._memory is None):
            self._memory = first_memory(self.policy, 1, self.device)
        return self._plans(batch, deterministic, self._memory, [0])[0]

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """One action for each observation, as in Stable-Baselines3.

        The state is what is left of each plan, and then the policy's memory if it has one. A new
        plan is made when nothing is left, when its next action is illegal, or at an episode_start.
        """
        batch, is_batch = self.inputs.read(observation, action_masks)
        starts = np.broadcast_to(False if episode_start is None else episode_start, len(batch))
        memory = first_memory(self.policy, len(batch), self.device)
        if state and memory is not None:
            goes_on = torch.tensor(np.flatnonzero(starts == 0), device=self.device)
            memory[goes_on] = torch.tensor(state[-1], device=self.device)[goes_on]
            state = state[:-1]

        plans: list[Any] = list(state or [()] * len(batch))
        deciding = [
            row
            for row, (rest, start, seen) in enumerate(zip(plans, starts, batch, strict=True))
            if start or not len(rest) or not self._is_legal(rest[0], seen)
        ]
        if deciding:
            new = self._plans([batch[row] for row in deciding], deterministic, memory, deciding)
            for row, plan in zip(deciding, new):
                plans[row] = np.array(plan)
        chosen = np.array([plan[0] for plan in plans])
        left = [np.array(plan[1:]) for plan in plans]
        if memory is not None:
            left.append(memory.cpu().numpy())
        return chosen if is_batch else chosen[0], tuple(left)

    def export(self, path: str | Path, deterministic: bool = False) -> None:
        """Write a .pt2 file of torch.export, or an .onnx file, that plays without this project.

        It takes one observation as the environment gives it. It returns the actions of a plan of
        the greatest length, and how many of them to make.
        """
        policy = self.greedy_policy if deterministic else self.policy
        export.write(Path(path), policy, self.inputs, self.action_space, self.first_moves)
