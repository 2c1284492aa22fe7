"""The scripts repeat each other on purpose, and GPS+ can be taken out of gps.py."""

import ast
import re
from pathlib import Path

import pytest
import torch
from conftest import MAZE_SCRIPTS, ROOT, SCRIPTS, copy_of, saved, tiny_flags, train

ON_DEVICE = ["gps", "dqn", "dar", "temporl"]
COPIES = {
    "make_mlp Batch soft_update": SCRIPTS,
    "make_env": MAZE_SCRIPTS,
    "make_trunk ReplayBuffer.add ReplayBuffer.sample": [*ON_DEVICE, "gps_continuous_action"],
    "ReplayBuffer parse_args": ON_DEVICE,
    "normalised make_decoder": ["gps", "gps_her", "gps_pretrain_decoder"],
    "mask_after_eos Policy.tokens Policy.one_hot spans": ["gps", "gps_her"],
    "td_target critic_loss actor_loss": ["gps", "gps_her"],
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
def test_without_gps_plus_the_papers_method_is_left(preset):
    text = re.sub(r"# --- Beyond the paper.*# --- End of GPS\+ ---", "", text_of("gps"), flags=re.S)
    text = re.sub(r"    # The flags of GPS\+.*?\n\n\n", "\n\n", text, flags=re.S)
    text = re.sub(r'    "best": .*?\n\n\n', "}\n\n\n", text, flags=re.S)
    text = re.sub(r"(= |return ).* if .* else (.*)  # GPS\+\n", r"\1\2\n", text)
    Path("plain.py").write_text(re.sub(r".*  # GPS\+\n", "", text), "utf-8")
    script = copy_of(Path("plain.py").resolve())
    assert not hasattr(script.Args(), "length_bonus") and not hasattr(script, "pick")

    script.train(script.parse_args(tiny_flags("gps", "--preset", preset, "--run-dir", "plain")))
    whole = saved(train("gps", "--preset", preset))["parts"]
    for name in "policy", "critic":
        torch.testing.assert_close(saved("plain")["parts"][name], whole[name], rtol=0, atol=0)
