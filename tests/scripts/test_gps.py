import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_training, constant, play_one, saved, train
from gymnasium.spaces import Discrete
from torch import nn

import gps
import gps_pretrain_decoder as pretrain
import maze_env
from maze_env import MazeEnv
from protoseq.harness.decoders import DECODER_PATH
from protoseq.harness.files import load

CPU = torch.device("cpu")
UNIT = 1 / 14  # a move's cost on 8x8


def networks(args, env):
    torch.manual_seed(0)
    spaces = env.observation_space, env.action_space
    policy = gps.Policy(args, *spaces)
    maze_env.load_decoder(args, env.action_space).load_into(policy.decoder)
    return policy, gps.Critic(args, *spaces)


def episode(sequence, goal, limit=75, **settings):
    """Repeat one sequence from the top left corner. Return the transitions and their targets."""
    args = gps.Args(gamma=0.5, **settings)
    env = MazeEnv("8x8", tasks=[((0, 0), goal)], max_distance=14, step_limit=limit)
    policy, critic = networks(args, env)
    constant(critic.mlp, [0.8])
    transitions, _ = play_one(gps, env, policy, [sequence], 1.0, args, CPU)
    buffer = gps.ReplayBuffer(len(transitions), env.observation_space, (10,), CPU)
    buffer.add(transitions)
    targets = gps.td_target(gps.Batch(*buffer.columns), policy, critic, 1)
    return ["".join(map(str, t[1])).rstrip("4") for t in transitions], targets.tolist()


WHOLE = {"store_singles": False, "store_prefixes": False, "store_suffixes": False}


def test_target_in_the_open_and_at_the_goal():
    actions, targets = episode([3, 3, 3], (0, 5), **WHOLE)
    assert actions == ["333", "333"]  # the last move is not made, and is kept
    assert targets == pytest.approx([-1.75 * UNIT + 0.125 * 0.8, -UNIT + 0.5])


def test_target_at_the_time_limit_is_bootstrapped():
    actions, targets = episode([0, 3, 3], (1, 0), limit=2, **WHOLE)
    assert actions == ["03"]
    assert targets == pytest.approx([-3 * UNIT - 0.5 * UNIT + 0.25 * 0.8])


def test_target_with_one_discount_per_sequence():
    _, targets = episode([3, 3, 3], (0, 5), discount_moves=False, **WHOLE)
    assert targets == pytest.approx([-3 * UNIT + 0.5 * 0.8, 1 - UNIT])


@pytest.mark.parametrize(("ceiling", "expected"), [(1, 1), (torch.inf, 2.5)])
def test_clamped_target(ceiling, expected):
    args, env = gps.Args(), MazeEnv("8x8")
    policy, critic = networks(args, env)
    constant(critic.mlp, [5.0])
    obs = torch.tensor(env.reset()[0])[None]
    batch = gps.Batch(obs, None, torch.zeros(1), torch.tensor([0.5]), obs)
    assert gps.td_target(batch, policy, critic, ceiling).tolist() == [expected]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("store_singles", ["0", "0123", "1", "2", "3"]),
        ("store_prefixes", ["0", "01", "012", "0123"]),
        ("store_suffixes", ["0123", "123", "23", "3"]),
    ],
)
def test_each_kind_of_subsequence(kind, expected):
    assert episode([0, 1, 2, 3], (2, 2), limit=4, **WHOLE | {kind: True})[0] == expected


def test_all_subsequences_of_one_that_ends_at_the_goal():
    args = gps.Args(gamma=0.5, sequence_length=5)
    assert gps.subsequences([3, 1, 2, 0], "abcd", [-1, -2, 8], True, 4, args) == [
        ("a", [3, 4, 4, 4, 4], -1, 0.5, "b"),
        ("a", [3, 1, 4, 4, 4], -2, 0.25, "c"),
        ("a", [3, 1, 2, 4, 4], 0, 0, "d"),
        ("a", [3, 1, 2, 0, 4], 0, 0, "d"),
        ("b", [1, 4, 4, 4, 4], -2, 0.5, "c"),
        ("b", [1, 2, 0, 4, 4], 2, 0, "d"),
        ("c", [2, 4, 4, 4, 4], 8, 0, "d"),
        ("c", [2, 0, 4, 4, 4], 8, 0, "d"),
    ]


def test_empty_sequence_moves_down_and_is_punished():
    assert episode([4] * 10, (2, 0)) == (["", ""], pytest.approx([-20 + 0.5 * 0.8, -20]))


@pytest.mark.parametrize(
    ("mask", "eos_logit", "firsts"),
    [(True, 50, {0, 1, 2, 3}), (False, 50, {4}), (False, -0.1, {0, 1, 2, 3})],
)
def test_only_the_actor_itself_can_choose_the_empty_sequence(mask, eos_logit, firsts):
    policy, _ = networks(gps.Args(use_gumbel=True, mask_empty=mask), MazeEnv("8x8"))
    policy.actor = policy.decoder = nn.Identity()
    logits = torch.tensor([0, 0, 0, 0, eos_logit]).expand(200, 10, 5)
    assert set(policy.tokens(logits)[:, 0].tolist()) == firsts
    assert set(policy(logits)[:, 0].tolist()) == ({1} if firsts == {4} else firsts)


def test_gumbel_noise_samples_the_softmax():
    policy, _ = networks(gps.Args(use_gumbel=True, logit_scale=1), MazeEnv("8x8"))
    policy.actor = policy.decoder = nn.Identity()
    shares = torch.tensor([0.1, 0.2, 0.3, 0.4, 1e-9])
    firsts = policy(shares.log().expand(20_000, 10, 5))[:, 0]
    torch.testing.assert_close(firsts.bincount() / 20_000, shares[:4], atol=0.015, rtol=0)


def test_eos_mask_by_hand():
    tokens = torch.tensor([[0, 4, 1, 4], [4, 2, 2, 2], [3, 2, 1, 0]])
    expected = torch.tensor([[0, 4, 4, 4], [4, 4, 4, 4], [3, 2, 1, 0]])
    masked = gps.mask_after_eos(F.one_hot(tokens).float())
    torch.testing.assert_close(masked, F.one_hot(expected).float())


def test_eos_mask_has_the_gradient_of_a_product():
    torch.manual_seed(0)
    one_hot = F.one_hot(torch.randint(5, (200, 10))).float().requires_grad_()
    alive = (1 - one_hot[:, :, 4:]).cumprod(1)
    before = torch.cat([torch.ones(200, 1, 1), alive[:, :-1]], 1)
    twin, weights = torch.cat([one_hot[:, :, :4] * before, 1 - alive], 2), torch.randn(200, 10, 5)
    ours, theirs = (
        torch.autograd.grad(y, one_hot, weights) for y in (gps.mask_after_eos(one_hot), twin)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("use_gumbel", [False, True])
def test_gradient_reaches_the_actor_through_the_decoder(use_gumbel):
    env = MazeEnv("8x8")
    policy, critic = networks(gps.Args(use_gumbel=use_gumbel), env)
    obs = torch.stack([torch.tensor(env.reset(seed=seed)[0]) for seed in range(16)])
    gps.actor_loss(obs, policy, critic).backward()
    assert all(weights.grad.abs().sum() > 0 for weights in policy.actor.parameters())
    assert all(weights.grad is None for weights in policy.decoder.parameters())

    torch.manual_seed(1)
    one_hot = policy.one_hot(obs)
    torch.manual_seed(1)
    torch.testing.assert_close(one_hot, F.one_hot(policy.tokens(obs), 5).float())


def test_training_leaves_the_decoder_unchanged():
    state = torch.load(train("gps", "--weight-decay", 0.1) / "resume.pt")["parts"]
    for name, weights in torch.load(DECODER_PATH)["decoder"].items():
        assert torch.equal(state["policy"][f"decoder.{name}"], weights)
        assert torch.equal(state["target_policy"][f"decoder.{name}"], weights)


def shapes(network):
    return [tuple(w.shape) for name, w in network.named_parameters() if "weight" in name]


def test_layers_of_the_paper_preset():
    env = MazeEnv("16x16", observation="grid")
    policy, critic = networks(gps.Args(preset="paper"), env)
    cnn, flat, hidden = (
        [(16, 3, 2, 2), (32, 16, 2, 2), (64, 32, 2, 2)],
        64 * 13 * 13,
        [(128, 512), (32, 128)],
    )
    assert shapes(policy.actor) == [*cnn, (512, flat + 2 * 128), *hidden, (16, 32)]
    assert shapes(critic) == [*cnn, (512, flat + 50), *hidden, (1, 32)]
    assert shapes(policy.decoder) == [(16, 16), (32, 16), (50, 32)]
    assert shapes(pretrain.make_encoder(16, 10, 5)) == [(32, 50), (16, 32), (16, 16), (2 * 16, 16)]


def test_positional_encoding_by_hand():
    angles = torch.tensor([1, 0.01, 2, 0.02])  # row 1, column 2; frequencies 1 and 1 / 100
    expected = torch.stack([angles.sin(), angles.cos()], 1).flatten()
    torch.testing.assert_close(gps.positional_encoding((3, 5), 8)[1 * 5 + 2], expected)


def test_a_flag_wins_over_the_preset():
    args = gps.parse_args(["--train-frequency", "16", "--preset", "paper", "--seed", "1e3"])
    assert args == gps.Args(preset="paper", train_frequency=16, seed=1000)


def test_pool():
    pool = ["".join(map(str, row)).rstrip("4") for row in pretrain.make_pool(10).tolist()]
    assert len(set(pool)) == len(pool) == 400
    assert sum(len(set(moves)) == 1 for moves in pool) == 40
    assert not any(set(moves) in ({"0", "1"}, {"2", "3"}) for moves in pool)
    assert max(sum(a != b for a, b in zip(moves, moves[1:])) for moves in pool) == 1


def test_shipped_decoder_reaches_the_papers_exact_match():
    file = load(DECODER_PATH, "decoder")
    encoder, decoder = pretrain.make_encoder(16, 10, 5), gps.make_decoder(16, 10, 5)
    encoder.load_state_dict(file["encoder"])
    decoder.load_state_dict(file["decoder"])
    assert torch.equal(file["pool"].long(), pretrain.make_pool(10))
    assert pretrain.accuracies(encoder, decoder, file["pool"].long(), 5)[0] >= 0.978


@pytest.mark.parametrize("name", ["gps", "gps_her"])
def test_own_decoder_of_another_size(name, capsys):
    sizes = {"sequence_length": 3, "latent_size": 5, "balance_lengths": True}
    pretrain.train(pretrain.Args(output="own/d.pt", steps=300, **sizes))
    assert float(capsys.readouterr().out.split("Exact match ")[1][:5]) > 0.9
    checkpoint = torch.load(train(name, "--decoder-path", "own/d.pt") / "best.pt")
    assert checkpoint["policy"]["decoder.6.weight"].shape == (15, 32)


def test_mismatched_decoder():
    file = load(DECODER_PATH, "decoder")
    maze_env.save("d.pt", "decoder", file | {"decoder": {"other": torch.ones(3)}})
    for path, more, message in [
        ("d.pt", [], "d.pt does not fit this script's make_decoder"),
        (DECODER_PATH.with_stem("decoder_6"), [], "is a decoder for 6 actions, not 4"),
        (DECODER_PATH, ["--sequence-length", 4], "--sequence-length 10, not 4"),
    ]:
        with pytest.raises(maze_env.UserError, match=message):
            train("gps", "--decoder-path", path, *more)
    with pytest.raises(maze_env.UserError, match="for --latent-size 16, not 32"):
        train("gps", latent_size=32)
    with pytest.raises(maze_env.UserError, match="is not a decoder file"):
        train("gps", "--decoder-path", train("dqn") / "best.pt")


@pytest.mark.parametrize("actions", range(2, 9))
def test_shipped_decoders_for_other_environments(actions):
    args = gps.Args(env_id="Other-v0")
    weights, pool, settings, *_ = maze_env.load_decoder(args, Discrete(actions))
    assert len({*map(tuple, pool)}) == len(pool) == 10 * actions + 45 * actions * (actions - 1)
    sizes = 16, 10, actions + 1, settings["decoder_width"]
    encoder, decoder = pretrain.make_encoder(*sizes), gps.make_decoder(*sizes)
    decoder.load_state_dict(weights)
    file = load(DECODER_PATH.with_stem(f"decoder_{actions}"), "decoder")
    encoder.load_state_dict(file["encoder"])
    assert pretrain.accuracies(encoder, decoder, torch.tensor(pool), actions + 1)[0] >= 0.98


@pytest.mark.parametrize("actions", [12, 40, 256])
def test_the_pool_is_bounded_and_has_every_run(actions):
    pool = pretrain.make_general_pool(10, actions).tolist()
    assert 10 * actions <= len(pool) <= 4000 + 10 * actions
    assert all([actions - 1] * n + [actions] * (10 - n) in pool for n in range(1, 11))


def test_a_trained_decoder_changes_is_followed_by_its_target_and_is_labelled():
    flags = "--decoder-learning-rate", 0.01
    train("gps", *flags, total_timesteps=400)
    assert_same_training(train("gps", *flags), train("gps", *flags, run_dir="alone"))
    state, first = saved("run"), torch.load(DECODER_PATH)["decoder"]["0.weight"]
    online, target = (state["parts"][x]["decoder.0.weight"] for x in ("policy", "target_policy"))
    assert 0 < (target - first).norm() < (online - first).norm()
    assert state["algorithm"] == "GPS-E2E"
