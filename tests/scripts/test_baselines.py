from importlib import import_module

import pytest
import torch
from conftest import constant, play_one, saved, train

import dar
import dqn
import temporl
from maze_env import MazeEnv

CPU = torch.device("cpu")
UNIT = 1 / 14  # a move's cost on 8x8


def setup(script, goal=(0, 5), limit=75, **settings):
    args = script.Args(gamma=0.5, **settings)
    env = MazeEnv("8x8", tasks=[((0, 0), goal)], max_distance=14, step_limit=limit)
    return args, env, script.Policy(args, env.observation_space, env.action_space)


def batch_of(script, env, transitions, shape=()):
    buffer = script.ReplayBuffer(len(transitions), env.observation_space, shape, CPU)
    buffer.add(transitions)
    return script.Batch(*buffer.columns)


@pytest.mark.parametrize(
    ("goal", "last"), [((0, 2), 1), ((1, 0), -UNIT + 0.5 * 0.8)], ids=["goal", "time limit"]
)
def test_dqn_target_and_loss(goal, last):
    args, env, policy = setup(dqn, goal, limit=2)
    constant(policy.mlp, [0.1, 0.2, 0.3, 0.8])
    batch = batch_of(dqn, env, play_one(dqn, env, policy, [[0]], 0, args, CPU)[0])
    assert dqn.td_target(batch, policy, 1).tolist() == pytest.approx([-UNIT + 0.4, last])
    assert dqn.td_loss(batch, policy, torch.tensor([0.8, 3.8]))[0].item() == pytest.approx(4.5)


@pytest.mark.parametrize(("action", "repeats"), [(3, 1), (7, 5), (11, 10)])
def test_dar_repeats_exactly(action, repeats):
    args, env, policy = setup(dar, (7, 0), limit=20)
    constant(policy.mlp, [float(k == action) for k in range(12)])
    transitions, lengths = play_one(dar, env, policy, 0, args, CPU)
    assert lengths == [repeats] * (20 // repeats) and len(transitions) == len(lengths)
    moves = policy(torch.tensor(env.reset()[0])[None])
    assert moves.tolist() == [[3] * repeats + [4] * (10 - repeats)]


@pytest.mark.parametrize(
    ("goal", "last"), [((0, 7), -UNIT + 0.5), ((1, 0), -1.5 * UNIT + 0.25 * 0.8)]
)
def test_dar_target_and_loss(goal, last):
    args, env, policy = setup(dar, goal, limit=7)
    constant(policy.mlp, [0.8 * (k == 7) for k in range(12)])
    batch = batch_of(dar, env, play_one(dar, env, policy, 0, args, CPU)[0])
    first = -(31 / 16) * UNIT + 0.8 / 32
    assert dar.td_target(batch, policy, 1).tolist() == pytest.approx([first, last])
    assert dar.td_loss(batch, policy, torch.tensor([0.8, 3.8]))[0].item() == pytest.approx(1.25)


def temporl_skips(goal, limit, skip):
    """The sub-skips of an agent that moves right, as (column, moves, target)."""
    args, env, policy = setup(temporl, goal, limit)
    target_policy = setup(temporl)[2]
    constant(policy.action_head, [0, 0, 0, 1.0])
    constant(policy.skip_head, [float(k + 1 == skip) for k in range(10)])
    constant(target_policy.action_head, [0.9, 0.9, 0.9, 0.8])  # Double DQN must take the 0.8
    singles, skips, lengths = play_one(temporl, env, policy, 0, args, CPU)
    assert len(singles) == sum(lengths)
    assert policy(torch.tensor(env.reset()[0])[None]).tolist() == [[3] * skip + [4] * (10 - skip)]
    batch = batch_of(temporl, env, skips, (2,))
    columns = (goal[1] - 8 * batch.obs[:, 4]).long().tolist()
    targets = temporl.td_target(batch, policy, target_policy, 1).tolist()
    assert len(set(zip(columns, batch.action[:, 1].tolist()))) == len(skips)
    return dict(zip(zip(columns, (batch.action[:, 1] + 1).tolist()), targets))


ONE, TWO, THREE = -UNIT + 0.4, -1.5 * UNIT + 0.2, -1.75 * UNIT + 0.1


@pytest.mark.parametrize("skip", [3, 8], ids=["whole", "cut by the time limit"])
def test_temporl_sub_skips(skip):
    expected = {(0, 1): ONE, (1, 1): ONE, (2, 1): ONE, (0, 2): TWO, (1, 2): TWO, (0, 3): THREE}
    assert temporl_skips((1, 0), 3, skip) == pytest.approx(expected, abs=1e-6)


def test_temporl_skip_cut_by_the_goal():
    expected = {(0, 1): ONE}  # any longer skip within the plan reaches the goal
    expected |= {(0, k): -UNIT + 0.5 for k in range(2, 9)} | {(1, k): 1 for k in range(1, 8)}
    assert temporl_skips((0, 2), 75, 8) == pytest.approx(expected)


def test_temporl_skip_loss():
    _, env, policy = setup(temporl)
    constant(policy.skip_head, [k / 10 for k in range(10)])
    obs = env.reset()[0]
    batch = batch_of(temporl, env, [(obs, (1, 7), 0, 0, obs)], (2,))
    assert temporl.skip_loss(batch, policy, torch.tensor([3.7])).item() == pytest.approx(2.5)


@pytest.mark.parametrize(("script", "heads"), [(dqn, [4]), (dar, [12]), (temporl, [4, 10])])
def test_layers_of_the_paper_preset(script, heads):
    env = MazeEnv("8x8", observation="grid")
    policy = script.Policy(script.Args(preset="paper"), env.observation_space, env.action_space)
    expected = [(16, 3, 2, 2), (32, 16, 2, 2), (64, 32, 2, 2), (512, 64 * 5 * 5)]
    for joined, outputs in zip((0, 4), heads):  # the move joins the skip head
        expected += [(128, 512 + joined), (32, 128), (outputs, 32)]
    assert [tuple(w.shape) for w in policy.parameters() if w.ndim > 1] == expected


@pytest.mark.parametrize("sharing", [True, False])
def test_temporl_weight_sharing(sharing):
    policy = setup(temporl, weight_sharing=sharing)[2]
    assert (policy.stem[1].weight is policy.skip_stem[1].weight) == sharing


def test_dqn_explores_with_sequences_and_stores_their_moves():
    args, env, policy = setup(dqn, (1, 2), limit=5)
    transitions, lengths = play_one(dqn, env, policy, [[3, 1]], 1, args, CPU)
    assert [move for _, move, *_ in transitions] == [3, 1, 3] and sum(lengths) == 3
    assert [discount for *_, discount, _ in transitions] == [0.5, 0.5, 0]
    assert saved(train("dqn", "--explore-sequences"))["algorithm"] == "DQN-seq"


@pytest.mark.parametrize("name", ["dqn", "dar", "temporl"])
def test_epsilon_falls_over_a_fraction_of_the_first_run(name):
    flags = ["--preset", "paper", "--exploration-steps", "None", "--exploration-fraction", 0.3]
    assert saved(train(name, *flags, total_timesteps=200))["args"]["exploration_steps"] == 60
    assert saved(train(name, *flags, total_timesteps=400))["args"]["exploration_steps"] == 60
    assert import_module(name).Args(preset="paper").exploration_steps is None
