"""`quick_cnn` gives the values and gradients of the plain line, whatever is done to the layers."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import BOTH_PRESETS, assert_same_training, train
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import dqn
import evaluate
import gps
import maze_env
import temporl
from protoseq import maze_cnn


@pytest.fixture
def products(monkeypatch):
    """Grows whenever the quick way is taken."""
    taken, apply = [], maze_cnn._OfImages.apply
    monkeypatch.setattr(maze_cnn._OfImages, "apply", lambda *x: taken.append(1) or apply(*x))
    return taken


def plain_line(cnn, mlp, obs, *others):
    return mlp(torch.cat([cnn(obs.float()), *others], dim=1))


def random_images(seed, observation="grid"):
    rng = np.random.default_rng(seed)
    walls = rng.random(rng.integers(4, 13, 2)) < 0.3
    walls[0, :2] = False
    env = maze_env.MazeEnv(walls, tasks=[((0, 0), (0, 1))], observation=observation)
    agent, goal, start = rng.choice(np.flatnonzero(~walls), (3, rng.integers(16, 70)))
    return env, torch.tensor(env.maze.observe(agent, goal, start))


def assert_alike(network, output, *inputs):
    """`output` is computed by the script's own `forward`, with each of the two lines in it."""
    found = []
    for line in plain_line, maze_env.quick_cnn:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(maze_env, "quick_cnn", line)
            torch.manual_seed(0)
            own = copy.deepcopy(network)
            value = output(own)
            leaves = [weights for weights in own.parameters() if weights.requires_grad]
            loss = (value * torch.randn_like(value)).sum()
            found.append([value, *torch.autograd.grad(loss, [*leaves, *inputs], allow_unused=True)])
    for plain, ours in zip(*found, strict=True):
        assert (plain is None) == (ours is None)
        assert plain is None or (ours - plain).norm() <= 1e-3 * plain.norm() + 1e-6


@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients_on_any_map_and_batch(seed, products):
    torch.manual_seed(seed)
    env, images = random_images(seed, ["grid", "unmarked"][seed % 2])
    spaces, layers = (env.observation_space, env.action_space), ([24, 300][seed // 4], 8)
    length = 10 - seed % 2  # an odd number of inputs takes another way
    args = gps.Args(preset="paper", actor_layers=layers, critic_layers=layers)
    args.sequence_length, plans = length, torch.rand(len(images), length, 5, requires_grad=True)
    assert_alike(gps.Actor(args, spaces[0]), lambda actor: actor(images))
    assert_alike(gps.Critic(args, *spaces), lambda critic: critic(images, plans), plans)
    assert_alike(dqn.Policy(dqn.Args(layers=layers), *spaces), lambda q: q.q_values(images))
    both = temporl.Policy(temporl.Args(layers=layers), *spaces)
    assert_alike(both, lambda q: q.q_values(images) * q.q_values(images.flip(0)))
    assert len(products) == 5


def small_dqn():
    torch.manual_seed(0)
    env, images = random_images(0)
    return dqn.Policy(dqn.Args(layers=(8,)), env.observation_space, env.action_space), images


@pytest.mark.parametrize("silent", [0.99, 1.0])
def test_silent_features(silent, products):
    policy, images = small_dqn()
    with torch.no_grad():
        before_relu = policy.trunk[:5](images.float()).transpose(0, 1).flatten(1)
        policy.trunk[4].bias -= before_relu.quantile(silent, dim=1) + 1e-3
    assert_alike(policy, lambda q: q.q_values(images))
    assert products


def test_a_channel_that_is_the_same_everywhere_still_learns():
    """Its features differ from the map's by 0, as a silent channel's do."""
    policy, images = small_dqn()
    nn.init.zeros_(policy.trunk[4].weight)
    nn.init.ones_(policy.trunk[4].bias)
    assert_alike(policy, lambda q: q.q_values(images))


@pytest.mark.parametrize("change", ["several maps", "other colour", "few", "floats"])
def test_other_images_take_the_plain_way(change, products):
    policy, images = small_dqn()
    if change == "other colour":
        images[0, 2, 0, 0] = 1
    mixed = torch.cat([images, images.flip(2)])
    images = {"several maps": mixed, "few": images[:3], "floats": images / 2}.get(change, images)
    assert_alike(policy, lambda q: q.q_values(images))
    assert not products


# What researchers do to a critic. Each takes the critic, and returns its values or a loss.

ENV, IMAGES = random_images(1)
ARGS = gps.Args(preset="paper", critic_layers=(16, 8))
PLANS = F.one_hot(torch.arange(len(IMAGES) * 10).view(-1, 10) % 5).float()


def new_critic():
    return gps.Critic(ARGS, ENV.observation_space, ENV.action_space)


def values(critic):
    return critic(IMAGES, PLANS)


def after(edit):
    return lambda critic: (edit(critic), values(critic))[1]


def layer_becomes(part, place, make):
    return after(lambda c: getattr(c, part).__setitem__(place, make(getattr(c, part)[place])))


def logged(critic):
    with torch.no_grad():
        (critic.trunk(IMAGES.float()) == 0).float().mean()
    return values(critic)


def hooked(place):
    def output(critic):
        seen = []
        place(critic).register_forward_hook(lambda module, inputs, out: seen.append(out))
        return values(critic) + seen[0].mean()

    return output


def halved_gradient(critic):
    critic.trunk.register_forward_hook(lambda _, __, out: 0.5 * out + 0.5 * out.detach())
    return values(critic)


def gradient_penalty(critic):
    plans = PLANS.clone().requires_grad_()
    [grad] = torch.autograd.grad(critic(IMAGES, plans).sum(), plans, create_graph=True)
    return grad.square().sum() + critic(IMAGES, plans).sum()


def autocast(critic):
    with torch.autocast("cpu", torch.bfloat16):
        return values(critic).float()


def max_norm(critic):
    critic.mlp[0].weight.data = torch.renorm(critic.mlp[0].weight.data, 2, 0, 0.5)


def one_observation(critic):
    with torch.no_grad():
        alone = critic(IMAGES[:1], PLANS[:1])
    return values(critic) + alone


def l2(critic):
    linears = [layer for layer in critic.modules() if isinstance(layer, nn.Linear)]
    return values(critic) + sum(layer.weight.square().sum() for layer in linears)


EDITS = {
    "a frozen trunk": after(lambda critic: critic.trunk.requires_grad_(False)),
    "a frozen first layer": after(lambda critic: critic.mlp[0].requires_grad_(False)),
    "a trunk without gradients": after(
        lambda critic: setattr(critic.trunk, "forward", torch.no_grad()(critic.trunk.forward))
    ),
    "logged features": logged,
    "a scaled gradient": halved_gradient,
    "an L2 penalty": l2,
    "a gradient penalty": gradient_penalty,
    "dropout": after(lambda critic: critic.trunk.append(nn.Dropout(0.1))),
    "two passes": lambda critic: values(critic) * critic(IMAGES.flip(0), PLANS),
    "checkpointing": lambda critic: checkpoint(critic, IMAGES, PLANS, use_reentrant=False),
    "a hook on a ReLU": hooked(lambda critic: critic.trunk[5]),
    "a hook on the first layer": hooked(lambda critic: critic.mlp[0]),
    "a hook on a later layer": hooked(lambda critic: critic.mlp[2]),
    "autocast": autocast,
    "ELU": layer_becomes("trunk", 1, lambda _: nn.ELU()),
    "tanh": layer_becomes("mlp", 1, lambda _: nn.Tanh()),
    "one activation used twice": after(lambda critic: critic.mlp.__setitem__(3, critic.mlp[1])),
    "no bias": layer_becomes("mlp", 0, lambda old: nn.Linear(old.in_features, 16, bias=False)),
    "one observation": one_observation,
    "spectral norm": layer_becomes("mlp", 0, parametrizations.spectral_norm),
    "weight norm": layer_becomes("mlp", 0, parametrizations.weight_norm),
    "the old spectral norm": layer_becomes("mlp", 0, nn.utils.spectral_norm),
    "the old weight norm": layer_becomes("mlp", 0, nn.utils.weight_norm),
    "a reset": after(lambda critic: critic.mlp[0].reset_parameters()),
    "new first weights": after(lambda critic: critic.apply(gps.kaiming_init)),
    "a max norm": after(max_norm),
    "shrink and perturb": after(lambda critic: gps.soft_update(critic, new_critic(), 0.2)),
    "torch.compile": lambda critic: torch.compile(critic, backend="eager")(IMAGES, PLANS),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_critic_has_the_plain_values_and_gradients(edit):
    torch.manual_seed(1)
    assert_alike(new_critic(), EDITS[edit])


def test_a_second_derivative_of_the_cnn_names_the_way_out():
    critic = new_critic()
    with pytest.raises(RuntimeError, match="write the plain line"):
        torch.autograd.grad(values(critic).sum(), critic.trunk[0].weight, create_graph=True)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "NAdam", "Adafactor", "Muon"])
def test_any_optimizer_takes_the_plain_steps(name):
    def after_two_steps(critic):
        optimizer = getattr(torch.optim, name)([critic.mlp[0].weight], 1e-4)
        for _ in range(2):
            optimizer.zero_grad()
            values(critic).square().mean().backward()
            nn.utils.clip_grad_norm_(critic.parameters(), 1)
            optimizer.step()
        return critic.mlp[0].weight

    torch.manual_seed(1)
    assert_alike(new_critic(), after_two_steps)


QUICK = "--preset", "paper", "--batch-size", 16, "--total-timesteps", 300, "--step-limit", 20


@pytest.mark.parametrize("name", BOTH_PRESETS)
def test_a_run_uses_it_resumes_exactly_and_replays(name, products):
    train(name, *QUICK, total_timesteps=200)
    assert_same_training(train(name, *QUICK), train(name, *QUICK, run_dir="alone"))
    stored, again = evaluate.collect(evaluate.Args((Path("run/test.json"), Path("run/best.pt"))))
    assert products and (stored["return"], stored["per"]) == (again["return"], again["per"])
