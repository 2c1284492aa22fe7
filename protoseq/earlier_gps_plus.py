"""GPS+ as it was up to version 0.4, whose critic valued whole returns. It starts no new runs.

It replays, loads and resumes the stored ones, which tables label `GPS+ 0.4`. Such a run's old
command leads here by itself. All that is not in this file is gps.py's.
"""

import copy
import math
import random
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

import maze_env
from maze_env import Length, NonNegative, Share
from protoseq import gps  # type: ignore[attr-defined]

make_env = gps.make_env
Preset = Literal["fast", "paper", "best", "control", "tiles"]


@dataclass
class Args(gps.Args):
    """Continue a run of the earlier GPS+. It keeps its own values, where none is given."""

    preset: Preset = "fast"
    exp_name: str | None = "gps_plus"
    num_samples: Length = 1
    single_moves: bool = False
    pick_noise: NonNegative = 0.0
    length_bonus: NonNegative = 0.0
    price: NonNegative = 0.0
    price_unit: Literal["random-move", "reward"] = "random-move"
    success_share: Share = 0.0


Args.use_presets(dict.fromkeys(get_args(Preset), {}), lambda env_id: "fast")  # a run has its values


class Critic(gps.Critic):
    def forward(self, obs: Tensor, one_hot: Tensor) -> Tensor:
        if one_hot.ndim == 3:
            return super().forward(obs, one_hot)
        features = self.trunk(obs.float())[:, None].expand(-1, one_hot.shape[1], -1)
        return self.mlp(torch.cat([features, one_hot.flatten(-2).float()], dim=-1)).squeeze(-1)


class Policy(gps.Policy):
    """The critic picks among the actor's samples and the single moves, where those are legal."""

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        super().__init__(args, observation_space, action_space)
        self.masked_space, self.action_space = action_space, None  # the actor's logits had no mask
        self.critic = Critic(args, observation_space, action_space)

    def candidates(self, obs: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        """[B, N, L], and which of them [B, N] begin with a legal move."""
        logits = self.logits(obs).repeat_interleave(samples if self.args.use_gumbel else 1, 0)
        tokens = self.with_noise(logits).argmax(2)
        tokens = tokens.masked_fill((tokens == self.eos).cumsum(1) > 0, self.eos)
        tokens = tokens.unflatten(0, (len(obs), -1))
        if self.args.single_moves:
            singles = tokens.new_full((len(obs), self.eos, tokens.shape[2]), self.eos)
            singles[:, :, 0] = torch.arange(self.eos, device=obs.device)
            tokens = torch.cat([tokens, singles], dim=1)
        moves = maze_env.legal_moves(obs, self.masked_space)
        if moves is None:
            return tokens, torch.ones_like(tokens[:, :, 0], dtype=torch.bool)
        legal = moves.gather(1, tokens[:, :, 0].clamp(max=self.eos - 1))
        return tokens, legal | ~legal.any(1, keepdim=True)

    def bonus(self, one_hot: Tensor) -> Tensor:
        return self.args.length_bonus * (1 - one_hot[..., -1]).sum(-1).clamp(min=1).log()

    def tokens(self, obs: Tensor) -> Tensor:
        tokens, legal = self.candidates(obs, self.args.num_samples)
        one_hot = F.one_hot(tokens, self.eos + 1)
        values = self.critic(obs, one_hot) + self.bonus(one_hot)
        if self.args.pick_noise and self.args.use_gumbel and tokens.shape[1] > 1:
            values += self.args.pick_noise * torch.randn_like(values)
        best = values.masked_fill(~legal, -torch.inf).argmax(1)
        return tokens.take_along_dim(best[:, None, None], dim=1).squeeze(1)


@torch.no_grad()
def td_target(batch: Any, policy: Policy, critic: Critic, ceiling: float) -> Tensor:
    """y = R(A) - price + gamma^n max Q_target(s', candidate)."""
    args = policy.args
    tokens, legal = policy.candidates(batch.next_obs, 1)
    values = critic(batch.next_obs, F.one_hot(tokens, policy.eos + 1))
    price = args.price
    if price and args.price_unit == "random-move":
        singles, is_legal = values[:, -policy.eos :], legal[:, -policy.eos :]
        best = singles.masked_fill(~is_legal, -torch.inf).amax(1)
        loss = (best - (singles * is_legal).sum(1) / is_legal.sum(1)).mean()
        price *= loss.minimum(4 * (1 - args.gamma) * best.std(correction=0))
    next_value = values.masked_fill(~legal, -torch.inf).amax(1)
    return (batch.reward - price + batch.discount * next_value).clamp(max=ceiling)


def train(args: Args) -> dict[str, Any]:
    with maze_env.Run(args, make_env, __file__) as run:
        if run.first_format > 4:
            raise maze_env.UserError("--run-dir holds no run of the earlier GPS+; see gps_plus.py")
        args, [env] = run.args, run.envs
        spaces, device = (env.observation_space, env.action_space), gps.set_up(args, [env])
        if maze_env.legal_moves(torch.zeros(1, spaces[0].sample().size), spaces[1]) is not None:
            args = replace(args, single_moves=True)  # so that a legal move is among the candidates
        ceiling = run.highest_return if args.clamp_targets else math.inf
        decoder = maze_env.load_decoder(args, spaces[1])
        policy = Policy(args, *spaces).to(device)
        critic = policy.critic
        target_policy, target_critic = copy.deepcopy((policy, critic))
        actor_optimizer, critic_optimizer = gps.make_optimizers(policy, critic, args, False)
        sizes = args.buffer_size, 1 + int(args.success_share * args.buffer_size)
        shape = (args.sequence_length,)
        buffer, successes = (gps.ReplayBuffer(size, spaces[0], shape, device) for size in sizes)

        parts = dict(policy=policy, critic=critic, buffer=buffer, successes=successes)
        parts |= dict(target_policy=target_policy, target_critic=target_critic)
        parts |= dict(actor_optimizer=actor_optimizer, critic_optimizer=critic_optimizer)
        name = "GPS" + "-D" * (not args.use_gumbel) + "+ 0.4"
        step = run.start(run.args, name, target_policy, parts, decoder)
        losses: dict[str, Tensor] = {}

        def update(step: int) -> None:
            their_turn = successes.added and random.random() < args.success_share
            batch = (successes if their_turn else buffer).sample(args.batch_size)
            target = td_target(batch, target_policy, target_critic, ceiling)
            loss, _ = gps.critic_loss(batch, critic, target, policy.eos)
            losses["td_loss"] = gps.descend(critic_optimizer, loss)
            if step % (args.train_frequency * args.policy_frequency) == 0:
                one_hot = policy.one_hot(batch.obs)
                loss = -(critic(batch.obs, one_hot) + policy.bonus(one_hot)).mean()
                losses["actor_loss"] = gps.descend(actor_optimizer, loss)

        while step < run.total_timesteps and not run.stopped:
            epsilon = gps.epsilon_at(step, args)
            played, lengths = gps.play_episodes([env], policy, decoder.pool, epsilon, args, device)
            buffer.add(played)
            if args.success_share and env.succeeded:
                successes.add(played)
            for _ in range(sum(lengths)):
                step += 1
                is_learning = step > args.learning_starts
                if is_learning and step % args.train_frequency == 0:
                    update(step)
                if is_learning and step % args.target_network_frequency == 0:
                    gps.soft_update(target_critic, critic, args.tau)
                if is_learning and step % args.actor_target_network_frequency == 0:
                    gps.soft_update(target_policy.actor, policy.actor, args.tau)
                    gps.soft_update(target_policy.decoder, policy.decoder, args.tau)
                if step % 1000 == 0:
                    run.log(step, epsilon, lengths, losses)
            run.score_and_save(step, losses)
        return run.finish(step)


def parse_args(argv: list[str] | None = None) -> Args:
    preset, argv = Args.for_flags(argv)
    return tyro.cli(Args, args=argv, default=preset)


if __name__ == "__main__":
    args = parse_args()
    with maze_env.short_errors(args):
        train(args)
