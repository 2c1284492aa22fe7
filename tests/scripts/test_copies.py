"""The scripts repeat each other on purpose."""

import ast
import re

import pytest
import torch
from conftest import MAZE_SCRIPTS, ROOT, SCRIPTS, saved, train

ON_DEVICE = ["gps", "gps_plus", "dqn", "dar", "temporl"]
COPIES = {
    "make_mlp Batch soft_update": SCRIPTS,
    "make_env": MAZE_SCRIPTS,
    "make_trunk ReplayBuffer.add ReplayBuffer.sample": [*ON_DEVICE, "gps_continuous_action"],
    "ReplayBuffer parse_args": ON_DEVICE,
    "normalised make_decoder": ["gps", "gps_plus", "gps_her", "gps_pretrain_decoder"],
    "mask_after_eos Policy.one_hot spans critic_loss": ["gps", "gps_plus", "gps_her"],
    "Policy.tokens": ["gps_plus", "gps_her"],
    "Actor kaiming_init positional_encoding subsequences": ["gps", "gps_plus"],
    "td_target actor_loss": ["gps", "gps_her"],
    "td_target td_loss": ["dqn", "dqn_her"],
    "nearby_cells hindsight_batch ReplayBuffer.sample": ["gps_her", "dqn_her"],
}


def text_of(script):
    return (ROOT / f"{script}.py").read_text("utf-8")


def definition(script, name):
    node = ast.parse(text_of(script))
    for part in name.split("."):
        [node] = [each for each in node.body if getattr(each, "name", "") == part]
    first = min(each.lineno for each in [node, *node.decorator_list])
    return text_of(script).splitlines()[first - 1 : node.end_lineno]


@pytest.mark.parametrize("names", COPIES)
def test_the_copies_are_line_for_line_alike(names):
    first, *others = COPIES[names]
    for name in names.split():
        for script in others:
            assert definition(script, name) == definition(first, name), (script, name)


def test_every_script_seeds_in_the_same_way():
    blocks = {re.search(r"random.seed.*?\n\n", text_of(name), re.S)[0] for name in SCRIPTS}
    assert len(blocks) == 1


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_without_its_additions_gps_plus_is_gps(preset):
    plain, plus = (train(name, "--preset", preset, run_dir=name) for name in ("gps", "gps_plus"))
    for part in "actor_optimizer", "critic":
        first, second = (saved(each)["parts"][part] for each in (plain, plus))
        torch.testing.assert_close(
            first.get("state", first), second.get("state", second), rtol=0, atol=0
        )
