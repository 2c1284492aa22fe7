import numpy as np
import pytest
import torch
from conftest import constant, play_one, train

import dqn_her
import gps_her
import maze_env
from maze_env import MazeEnv, UserError

CPU = torch.device("cpu")


def filled_buffer(script, env, args):
    policy = script.Policy(args, env.observation_space, env.action_space)
    pool = [maze_env.load_decoder(args, env.action_space).pool] if script is gps_her else []
    buffer = script.ReplayBuffer(5000, *[10] * len(pool))
    for _ in range(5):
        rest = [*pool, 1.0, args] if pool else [1.0]
        buffer.add(play_one(script, env, policy, *rest, CPU)[0])
    return buffer


def seeded_env(name):
    gps_her.random.seed(0)
    np.random.seed(0)
    env = MazeEnv(name)
    env.reset(seed=0)
    return env


@pytest.mark.parametrize("script", [gps_her, dqn_her])
def test_relabelling_agrees_with_a_replay_in_the_environment(script):
    env, args = seeded_env("16x16_obstacles_25"), script.Args(gamma=0.9)
    path, action, real, future = filled_buffer(script, env, args).sample(400)
    middle = path[:, min(2, path.shape[1] - 1)]
    goals = np.choose(np.arange(400) % 3, [real, future, middle])
    keep = (goals != path[:, 0]) & (goals >= 0)
    path, action, goals = path[keep], action[keep], goals[keep]
    batch = script.relabel(path, action, goals, env.maze, args)

    cut = 0
    for k, (obs, tokens, reward, discount, next_obs) in enumerate(zip(*batch)):
        task = {"start": divmod(path[k, 0], 16), "goal": divmod(goals[k], 16)}
        assert (env.reset(options=task)[0] == obs).all()
        moves, made, total = [m for m in np.atleast_1d(action[k]) if m != 4], [], 0
        for move, cell in zip(moves, path[k, 1:]):
            if cell < 0:  # the real goal came first
                break
            seen, gain, terminated, _, _ = env.step(move)
            total += 0.9 ** len(made) * gain
            made.append(move)
            if terminated:
                break
        cut += len(made) < len(moves)
        stored = moves if terminated else made
        assert np.atleast_1d(tokens).tolist() == stored + [4] * (np.size(tokens) - len(stored))
        assert reward == pytest.approx(total - getattr(args, "decision_cost", 0), abs=1e-6)
        assert discount == pytest.approx(0 if terminated else 0.9 ** len(made))
        assert (seen == next_obs).all()
    assert (batch[3] == 0).sum() > 20 and (cut > 20 or script is dqn_her)


def test_future_goals_come_from_later_in_the_episode():
    transitions = gps_her.subsequences(list(range(9)), [3] * 8, [5, 3], 99, 4, gps_her.Args())
    assert len(transitions) == 12 + 6
    assert all(path[0] < future <= 8 and goal == 99 for path, _, goal, future in transitions)
    assert not any(path[0] < 5 < path[-1] for path, *_ in transitions)  # within one sequence


@pytest.mark.parametrize("script", [gps_her, dqn_her])
def test_shares_of_the_goals(script, monkeypatch):
    args = script.Args(batch_size=4000, future_share=0.2, random_share=0.7)
    buffer = script.ReplayBuffer(1) if script is dqn_her else script.ReplayBuffer(1, 1)
    buffer.add([([0, 1], [3] if script is gps_her else 3, 2, 3)])
    goals, relabel = [], script.relabel
    monkeypatch.setattr(script, "relabel", lambda *a: goals.append(a[2]) or relabel(*a))
    script.hindsight_batch(buffer, MazeEnv("8x8").maze, args, CPU)
    assert np.bincount(goals[0]) / 4000 == pytest.approx([0, 0.7, 0.1, 0.2], abs=0.03)
    with pytest.raises(UserError, match="more than 1"):
        train(script.__name__, "--future-share", 0.6, "--random-share", 0.6)


@pytest.mark.parametrize("script", [gps_her, dqn_her])
@pytest.mark.parametrize("nearness, weights", [(0, [1, 1, 1]), (2, [1 / 4, 1 / 9, 1 / 16])])
def test_goals_are_drawn_from_near_the_agent(script, nearness, weights):
    np.random.seed(0)
    visited = np.array([9, 10, 16, 33])  # on a map 8 wide, 0, 1, 2 and 3 away from cell 9
    goals = script.nearby_cells(np.full(5000, 9), visited, 8, script.Args(nearness=nearness))
    shares = (goals[:, None] == visited).mean(0)
    assert shares == pytest.approx([0, *np.divide(weights, sum(weights))], abs=0.025)


def test_the_critic_picks_among_the_samples():
    torch.manual_seed(0)
    env = MazeEnv("8x8")
    args = gps_her.Args(use_gumbel=True, num_samples=64)
    policy = gps_her.Policy(args, env.observation_space, env.action_space)
    constant(policy.decoder[:7], [0.0] * 50)  # every token is as likely as any other
    policy.critic.forward = lambda obs, one_hot: (one_hot[:, :, 0, :4] * obs[:, None, :4]).sum(2)
    obs = torch.eye(4, env.observation_space.shape[0])
    assert policy(obs)[:, 0].tolist() == [0, 1, 2, 3]
