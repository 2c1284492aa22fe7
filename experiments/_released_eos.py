"""gps.py with the rule for EOS of the paper's released code. It is run like gps.py.

Noise may put EOS first. The second token then takes its place, and only two leading EOS are the
empty sequence, which costs 20. The tokens after an EOS stay as they were sampled: in the replayed
plans and their suffixes, in the target, and in the actor's loss.
"""

import random
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.append(str(Path(__file__).parents[1]))  # this file is run by its path, below maze_env

import maze_env
from protoseq import gps  # type: ignore[attr-defined]

Args, make_env = gps.Args, gps.make_env


class Policy(gps.Policy):
    def logits(self, obs: Tensor) -> Tensor:
        logits = self.decoder(self.actor(obs)) * self.args.logit_scale
        if self.args.use_gumbel:
            logits = logits - (-torch.rand_like(logits).log()).log()
        eos_first = logits[:, :1].argmax(2, keepdim=True) == self.eos
        return torch.cat([torch.where(eos_first, logits[:, 1:2], logits[:, :1]), logits[:, 1:]], 1)

    def tokens(self, obs: Tensor) -> Tensor:
        return self.logits(obs).argmax(2)

    def one_hot(self, obs: Tensor) -> Tensor:
        logits = self.logits(obs)
        soft = (logits / self.args.temperature).softmax(2)
        return F.one_hot(logits.argmax(2), self.eos + 1) + (soft - soft.detach())


@torch.inference_mode()
def play_episode(
    env: Any, policy: Policy, pool: list, epsilon: float, args: Any, device: torch.device
) -> tuple[list[tuple], list[int]]:
    transitions, lengths, eos = [], [], policy.eos
    obs, _ = env.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        if random.random() < epsilon:
            tokens = random.choice(pool)
        else:
            tokens = policy.tokens(torch.as_tensor(obs[None], device=device)).tolist()[0]
        sequence = list(takewhile(lambda token: token != eos, tokens))

        states, rewards = [obs], []
        for move in sequence or [gps.FALLBACK_MOVE]:
            obs, reward, terminated, truncated, _ = env.step(move)
            states.append(obs)
            rewards.append(reward)
            if terminated or truncated:
                break
        if truncated and not terminated and len(rewards) < len(sequence):
            sequence = sequence[: len(rewards)]
            tokens = sequence + [eos] * (len(tokens) - len(sequence))
        stored = gps.subsequences(sequence, states, rewards, terminated, eos, args)
        for (i, j), (first, action, *outcome) in zip(gps.spans(len(sequence), args), stored):
            action = tokens[i:] + [eos] * i if j == len(sequence) else action
            transitions.append((first, action, *outcome))
        lengths.append(len(rewards))
    return transitions, lengths


if __name__ == "__main__":
    gps.Policy, gps.play_episode, gps.SCRIPT = Policy, play_episode, __file__
    with maze_env.short_errors(args := gps.parse_args()):
        gps.train(args)
