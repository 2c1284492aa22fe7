from functools import partial

import pytest
import torch
import user_envs  # noqa: F401
from conftest import assert_same_training, saved, train

import gps_plus
import maze_env
from maze_env import MazeEnv, UserError

Args = partial(gps_plus.Args, preset="fast")  # with every addition off


def networks(args, env):
    torch.manual_seed(0)
    policy = gps_plus.Policy(args, env.observation_space, env.action_space)
    maze_env.load_decoder(args, env.action_space).load_into(policy.decoder)
    return policy, policy.critic


def first_move_is_worth(critic, values):
    """Each further move costs 0.01."""
    critic.forward = lambda obs, one_hot: (
        one_hot[..., 0, :4].float() @ torch.tensor(values) - 0.01 * (9 - one_hot[..., 4].sum(-1))
    )


@pytest.mark.parametrize(("singles", "picked"), [(False, [1, 1, 4]), (True, [1, 4, 4])])
def test_the_critic_picks(singles, picked):
    args = Args(use_gumbel=True, num_samples=3, single_moves=singles)
    policy, _ = networks(args, MazeEnv("8x8"))
    samples = [row + [4] * 7 for row in ([0, 4, 4], [1, 1, 4], [1, 1, 1])]
    policy.tokens = lambda obs, count: torch.tensor(samples[:count] * len(obs))
    first_move_is_worth(policy.critic, [-3.0, -2.0, -4.0, -5.0])
    assert policy(torch.zeros(2, 130))[:, :3].tolist() == [picked] * 2


@pytest.mark.parametrize(("singles", "best"), [(False, 0.2 - 0.01), (True, 0.6)])
def test_target_with_single_moves_and_a_decision_cost(singles, best):
    args = Args(single_moves=singles, price=0.05, price_unit="reward")
    policy, critic = networks(args, MazeEnv("8x8"))
    policy.tokens = lambda obs, count: torch.tensor([[1, 1] + [4] * 8])
    first_move_is_worth(critic, [0.1, 0.2, 0.6, 0.3])
    batch = gps_plus.Batch(
        None, None, torch.tensor([-0.1]), torch.tensor([0.5]), torch.zeros(1, 130)
    )
    target = gps_plus.td_target(batch, policy, critic, args)
    assert target.item() == pytest.approx(-0.15 + 0.5 * best)


@pytest.mark.parametrize(("bonus", "moves"), [(0.014, 1), (0.015, 2), (0.024, 2), (0.025, 3)])
def test_the_length_bonus_buys_moves_by_its_logarithm(bonus, moves):
    """A further move costs 0.01, and 0.01 / ln 2 = 0.0144, 0.01 / ln 1.5 = 0.0247."""
    args = Args(use_gumbel=True, num_samples=3, length_bonus=bonus)
    policy, _ = networks(args, MazeEnv("8x8"))
    policy.tokens = lambda obs, count: torch.tensor([[1] * n + [4] * (10 - n) for n in (1, 2, 3)])
    first_move_is_worth(policy.critic, [0.0] * 4)
    assert (policy(torch.zeros(1, 130)) != 4).sum() == moves


def test_the_length_bonus_lengthens_the_actors_sequences():
    args = Args(use_gumbel=True, length_bonus=0.1)
    policy, _ = networks(args, MazeEnv("8x8"))
    obs, optimizer = torch.randn(64, 130), torch.optim.Adam(policy.actor.parameters(), 0.003)
    before = (policy(obs) != 4).sum(1).float().mean()
    for _ in range(60):
        optimizer.zero_grad()
        gps_plus.actor_loss(obs, policy, lambda *_: torch.zeros(64)).backward()
        optimizer.step()
    assert (policy(obs) != 4).sum(1).float().mean() > before + 1


@pytest.mark.parametrize(("sampled", "share"), [(True, 0.24), (False, 0)])
def test_pick_noise_takes_the_second_best_as_often_as_the_normal_law_says(sampled, share):
    """With a gap of one standard deviation, that is Phi(-1 / sqrt 2). Greedy play has no noise."""
    args = Args(use_gumbel=sampled, num_samples=2, pick_noise=0.1)
    policy, _ = networks(args, MazeEnv("8x8"))
    policy.tokens = lambda obs, count: torch.tensor([[0] + [4] * 9, [1] + [4] * 9] * len(obs))
    first_move_is_worth(policy.critic, [0.1, 0.0, 0.0, 0.0])
    assert policy(torch.zeros(4000, 130))[:, 0].float().mean() == pytest.approx(share, abs=0.02)


def test_successes_are_replayed_in_their_share_of_the_batches(monkeypatch):
    sizes, sample, reached = [], gps_plus.ReplayBuffer.sample, []
    play_episode = gps_plus.play_episode

    def spy(env, *rest):
        transitions, lengths = play_episode(env, *rest)
        reached.append(len(transitions) * (env.unwrapped.cell == env.unwrapped.goal))
        return transitions, lengths

    monkeypatch.setattr(gps_plus, "play_episode", spy)
    monkeypatch.setattr(
        gps_plus.ReplayBuffer, "sample", lambda b, n: sizes.append(b.size) or sample(b, n)
    )
    folder = train("gps_plus", "--success-share", 0.25, "--train-frequency", 2, "--step-limit", 20)
    assert 0 in reached and saved(folder)["parts"]["successes"]["added"] == sum(reached) > 0
    assert sizes.count(500) / len(sizes) == pytest.approx(0.75, abs=0.1)


def test_best_resumes_exactly():
    flags = "--preset", "best", "--max-distance", 3
    whole = train("gps_plus", *flags, run_dir="whole")
    train("gps_plus", *flags, total_timesteps=400)
    assert saved(whole)["parts"]["successes"]["added"]
    assert_same_training(whole, train("gps_plus", *flags))


def price_paid(values, **settings):
    """`values` has those of the four single moves, in each state."""
    args = Args(single_moves=True, **settings)
    policy, _ = networks(args, MazeEnv("8x8"))
    values = torch.cat([values.amin(1, keepdim=True) - 9, values], 1)  # after the actor's sequence
    batch = gps_plus.Batch(None, None, torch.zeros(2), torch.zeros(2), torch.zeros(2, 130))
    return (-gps_plus.td_target(batch, policy, lambda *_: values, args)).tolist()


@pytest.mark.parametrize(("scale", "jackpot"), [(1, 1000), (1, 9000), (10, -7000)])
def test_the_price_is_a_share_of_what_a_random_move_loses(scale, jackpot):
    """The best of 0, 0, 0 and 4 is 3 above their mean, in a poor state as in a rich one."""
    values = scale * torch.tensor([0.0, 0, 0, 4]) + torch.tensor([[0], [jackpot]])
    assert price_paid(values, price=0.5) == pytest.approx([1.5 * scale] * 2)


@pytest.mark.parametrize(("best", "spread"), [([4.0, 4.0], 0), ([4.0, 10.0], 3)])
def test_the_prices_of_a_whole_horizon_stay_within_four_spreads(best, spread):
    values = torch.tensor([[0, 0, 0, each] for each in best])
    assert price_paid(values, price=1, gamma=0.95) == pytest.approx([4 * spread / 20] * 2)


def test_illegal_moves_enter_neither_the_pick_nor_the_target_nor_the_price():
    """The legal moves are worth 1 and 3 in one state, and 3 and 103 in the other."""
    args = Args(single_moves=True, price=0.5, clamp_targets=False, interface={"masked": True})
    args.gamma = 0.5
    policy, critic = networks(args, MazeEnv("8x8"))
    policy.tokens = lambda obs, count: torch.tensor([[2, 2] + [4] * 8] * len(obs))
    first_move_is_worth(critic, [1.0, 3.0, 500.0, 103.0])
    obs = torch.tensor([[0.0] * 126 + mask for mask in ([1, 1, 0, 0], [0, 1, 0, 1])])
    assert policy(obs)[:, :2].tolist() == [[1, 4], [3, 4]]
    batch = gps_plus.Batch(None, None, torch.zeros(2), torch.ones(2), obs)
    price = 0.5 * (1 + 50) / 2
    targets = gps_plus.td_target(batch, policy, critic, args)
    assert targets.tolist() == pytest.approx([3 - price, 103 - price])


def test_a_price_without_a_unit_is_refused():
    with pytest.raises(UserError, match="--price needs --single-moves"):
        train("gps_plus", "--price", 0.5, "--no-single-moves")


def test_a_jackpot_does_not_drown_the_cue():
    """Following the cue earns 20 and chance 10, beside a jackpot that no action changes."""
    flags = "--env-id Cue-v0 --env-kwargs jackpot=8 --total-timesteps 9000 --gamma 0.9 --no-cuda"
    flags += " --exploration-steps 2000 --val-frequency 1000 --val-size 10 --test-size 20"
    flags += " --train-frequency 4 --target-network-frequency 4"
    result = gps_plus.train(gps_plus.parse_args(flags.split()))
    assert sum(episode["return"] % 160 for episode in result["episodes"]) / 20 > 18


@pytest.mark.parametrize(("env_id", "replayed"), [("Risk-v0", False), ("Code-v0", True)])
def test_deaths_are_no_successes(env_id, replayed):
    folder = train("gps_plus", "--env-id", env_id, "--success-share", 0.25, total_timesteps=1500)
    parts = saved(folder)["parts"]
    assert (parts["buffer"]["columns"][3] == 0).any()  # episodes did terminate
    assert bool(parts["successes"]["added"]) == replayed
