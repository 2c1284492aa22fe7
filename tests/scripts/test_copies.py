"""The scripts repeat each other on purpose."""

import ast
import re

import pytest
from conftest import MAZE_SCRIPTS, ROOT, SCRIPTS

ON_DEVICE = ["gps", "gps_plus", "dqn", "dar", "temporl"]
COPIES = {
    "make_mlp Batch soft_update set_up": SCRIPTS,
    "make_env": MAZE_SCRIPTS,
    "descend": [name for name in SCRIPTS if name != "temporl"],  # it clips its gradients
    "PhotoCNN make_trunk ReplayBuffer.add ReplayBuffer.sample": [
        *ON_DEVICE,
        "gps_continuous_action",
    ],
    "ReplayBuffer follow parse_args": ON_DEVICE,
    "random_sequence": ["gps", "gps_plus", "dqn"],
    "normalised make_decoder": ["gps", "gps_plus", "gps_her", "gps_pretrain_decoder"],
    "mask_after_eos Policy.with_noise Policy.one_hot spans": ["gps", "gps_her"],
    "td_target critic_loss actor_loss": ["gps", "gps_her"],
    "Policy.legal_q_values": ["dqn", "temporl"],
    "td_loss": ["dqn", "dqn_her"],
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


def test_a_reader_of_gps_takes_ten_names_on_trust():
    assert len(set(re.findall(r"maze_env\.(\w+)", text_of("gps")))) <= 10
