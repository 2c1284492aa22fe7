import pytest
import torch
import user_envs  # noqa: F401
from conftest import assert_same_training, constant, saved, train

import evaluate
import gps_plus
import maze_env
from maze_env import MazeEnv

OBS = torch.zeros(1, 130)


def policy_with(values, **settings):
    """Its values are fixed, and its regrets are counted in units of 1."""
    torch.manual_seed(0)
    args, env = gps_plus.Args(**{"pick_noise": 0.0} | settings), MazeEnv("8x8")
    policy = gps_plus.Policy(args, env.observation_space, env.action_space)
    maze_env.load_decoder(args, env.action_space).load_into(policy.decoder)
    constant(policy.values.mlp, values)
    policy.random_loss.fill_(1)
    policy.usual_reward.fill_(1000)
    return policy


def proposes(policy, *sequences):
    one_hot = torch.eye(4)[torch.tensor(sequences)]
    policy.noisy_logits = lambda obs, _: one_hot.expand(len(obs), -1, -1, -1)


def plan(policy):
    return [move for move in policy(OBS)[0].tolist() if move != 4]


@pytest.mark.parametrize(
    ("price", "moves"), [(0.05, 1), (0.15, 2), (0.25, 2), (0.35, 4), (1.5, 10)]
)
def test_the_prefix_that_is_worth_most_is_played(price, moves):
    """The third move loses 0.5. The fourth makes up for that once the price passes 0.3."""
    policy = policy_with([0.0, 0, 1, 0], price=price, num_samples=0)
    constant(policy.critic.mlp, [0.1, 0.5, 0.1] + [1.0] * 6)
    assert plan(policy) == [2] * moves


@pytest.mark.parametrize(("second_best", "chosen"), [(0.5, [1, 3, 3]), (0.3, [2])])
def test_a_worse_first_move_must_be_paid_for(second_best, chosen):
    """The sample earns two prices, or 0.6, and the held move none."""
    policy = policy_with([0.0, second_best, 1, 0], price=0.3)
    proposes(policy, [1, 3, 3] + [0] * 7)
    policy.critic.forward = lambda obs, one_hot: 9.0 * (one_hot.argmax(3)[:, :, 1:] != 3)
    assert plan(policy) == chosen


def test_pick_noise_takes_the_second_best_as_often_as_the_normal_law_says():
    """With a gap of one standard deviation, that is Phi(-1 / sqrt 2). Greedy play has no noise."""
    for sampled, share in (True, 0.24), (False, 0):
        policy = policy_with([0.1, 0, -9, -9], pick_noise=0.1, num_samples=0, use_gumbel=sampled)
        first_moves = policy(OBS.expand(4000, -1))[:, 0]
        assert first_moves.float().mean() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("scale", "jackpot"), [(1, 0), (1, 9000), (10, -7000)])
def test_regrets_are_counted_in_what_a_random_move_loses(scale, jackpot):
    """The best of 0, 0, 0 and 4 is 3 above their mean, in a poor state as in a rich one."""
    policy = policy_with([0.0] * 4)
    values = scale * torch.tensor([0.0, 0, 0, 4]) + torch.tensor([[0], [jackpot]])
    batch = gps_plus.Batch(None, None, torch.full([2], 100.0), None, None)
    for _ in range(300):
        gps_plus.update_units(policy, batch, values)
    expected = torch.tensor([4 / 3, 4 / 3, 4 / 3, 0]).expand(2, -1)
    torch.testing.assert_close(policy.regrets(values), expected, atol=1e-3, rtol=0)


def test_a_move_that_only_waits_has_a_whole_regret():
    """It loses 1 - gamma of the value, which is far less than a random move does."""
    policy = policy_with([0.0] * 4)
    policy.usual_reward.zero_()
    regrets = policy.regrets(torch.tensor([[0.5, 0.99 * 0.5, 0, 0]]))
    assert regrets[0, 1] == pytest.approx(1, abs=1e-3)


def test_a_forbidden_move_is_no_part_of_the_unit():
    policy = policy_with([0.0] * 4)
    batch = gps_plus.Batch(None, None, torch.zeros(1), None, None)
    gps_plus.update_units(policy, batch, torch.tensor([[1, 7, -torch.inf, -torch.inf]]))
    assert policy.random_loss == pytest.approx(0.95 * 1 + 0.05 * 3)


@pytest.mark.parametrize(("discount", "loss"), [(0.99, (0.5**2 + 8 * 0.2**2) / 9), (0.0, 0)])
def test_the_critics_target_by_hand(discount, loss):
    """The second move has its regret in the next state, and the others the target critic's."""
    policy, target = policy_with([0.0] * 4), policy_with([0.0] * 4)
    proposes(policy, [0, 3] + [1] * 8)
    constant(policy.critic.mlp, [0.0] * 9)
    constant(target.critic.mlp, [0.2] * 8 + [7.0])
    batch = gps_plus.Batch(OBS, torch.tensor([2]), None, torch.tensor([discount]), OBS)
    next_q = torch.tensor([[1, 0, 0, 0.5]])
    assert gps_plus.critic_loss(batch, policy, target, next_q).item() == pytest.approx(loss)


def test_the_actor_learns_the_moves_without_regret():
    policy = policy_with([0.0] * 4)
    policy.critic.forward = lambda obs, one_hot: 1 - one_hot[:, :, 1:, 3]
    obs, q_values = torch.randn(64, 130), torch.tensor([0.0, 1, 0, 0]).expand(64, -1)
    optimizer = torch.optim.Adam(policy.actor.parameters(), 0.003)
    for _ in range(100):
        gps_plus.descend(optimizer, gps_plus.actor_loss(obs, policy, q_values))
    usual = policy.noisy_logits(obs, 1).argmax(3)[:, 0].mode(0).values
    assert usual[:4].tolist() == [1, 3, 3, 3]


def test_successes_are_replayed_in_their_share_of_the_batches(monkeypatch):
    sizes, sample, reached = [], gps_plus.ReplayBuffer.sample, []
    play_episodes = gps_plus.play_episodes

    def spy(envs, *rest):
        episodes, lengths = play_episodes(envs, *rest)
        for env, transitions in zip(envs, episodes):
            reached.append(len(transitions) * (env.unwrapped.cell == env.unwrapped.goal))
        return episodes, lengths

    monkeypatch.setattr(gps_plus, "play_episodes", spy)
    monkeypatch.setattr(
        gps_plus.ReplayBuffer, "sample", lambda b, *n: sizes.append(b.size) or sample(b, *n)
    )
    folder = train("gps_plus", "--train-frequency", 2, "--step-limit", 20)
    assert 0 in reached and saved(folder)["parts"]["successes"]["added"] == sum(reached) > 0
    assert sizes.count(500) / len(sizes) == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize(("env_id", "replayed"), [("Risk-v0", False), ("Code-v0", True)])
def test_deaths_are_no_successes(env_id, replayed):
    folder = train("gps_plus", "--env-id", env_id, "--success-share", 0.25, "--end-e", 1)
    parts = saved(folder)["parts"]
    assert (parts["buffer"]["columns"][3]["filled"] == 0).any()  # episodes did terminate
    assert bool(parts["successes"]["added"]) == replayed


def test_best_resumes_exactly():
    whole = train("gps_plus", "--max-distance", 3, run_dir="whole")
    train("gps_plus", "--max-distance", 3, total_timesteps=400)
    assert saved(whole)["parts"]["successes"]["added"]
    assert_same_training(whole, train("gps_plus", "--max-distance", 3))


def test_the_price_can_be_turned_after_training():
    folder = train("gps_plus")
    low, high = evaluate.collect(evaluate.Args((folder,), price=(0, 50)))
    assert low["moves_per_decision"] == 1 and high["moves_per_decision"] > 5
    agent = evaluate.load(folder, price=50)
    assert len(agent.plan(agent.make_env().reset(seed=0)[0])) == 10


def learnt(env_id, *more):
    flags = f"--env-id {env_id} --total-timesteps 6000 --exploration-steps 2000 --no-cuda"
    flags += " --val-frequency 1000 --val-size 10 --test-size 20 --train-frequency 4"
    flags += " --layers 32 32 --batch-size 64"
    return gps_plus.train(gps_plus.parse_args([*flags.split(), *more]))["episodes"]


def test_a_jackpot_does_not_drown_the_cue():
    """Following the cue earns 20 and chance 10, beside a jackpot that no action changes."""
    episodes = learnt("Cue-v0", "--env-kwargs", "jackpot=8", "--gamma", "0.9")
    assert sum(episode["return"] % 160 for episode in episodes) / 20 > 18


def test_a_rent_does_not_make_the_agent_blind():
    """Each of the 40 cues can be repeated, and chance gets a third of them."""
    episodes = learnt("Rent-v0", "--gamma", "0.9", "--info-keywords", "right")
    assert sum(episode["info"]["right"] for episode in episodes) / 20 > 39


def test_the_agent_does_not_idle_for_the_price():
    """Six jumps are the shortest way over the stones."""
    episodes = learnt("Stones-v0")
    assert all(episode["return"] == 1 for episode in episodes)
    assert sum(len(plan) for episode in episodes for plan in episode["plans"]) / 20 < 7
