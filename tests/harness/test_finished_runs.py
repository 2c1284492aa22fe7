"""A run's files say what happened, and no other code rewrites or plays them unasked."""

import errno
from collections import deque
from pathlib import Path

import filelock
import habit_envs  # noqa: F401
import numpy as np
import pytest
import torch
from conftest import assert_same_training, copy_of, saved, tiny_flags, train

import dqn
import evaluate
from maze_env import UserError
from protoseq.harness import saving
from protoseq.reports.groups import group_results
from protoseq.reports.statistics import interquartile_mean

WORST = "self.legal_q_values(obs).argmax", "self.legal_q_values(obs).argmin"
HUBER = "F.mse_loss", "F.smooth_l1_loss"


def run(script, *flags):
    return script.train(script.parse_args(tiny_flags("dqn", *flags)))


def contents():
    return {path.name: path.read_bytes() for path in Path("run").iterdir()}


def collect(*paths, **flags):
    return evaluate.collect(evaluate.Args(tuple(map(Path, paths or ["run"])), **flags))


def test_repeating_a_finished_runs_command_writes_nothing():
    result, before = run(copy_of("dqn.py")), contents()
    assert run(copy_of("dqn.py")) == result
    with pytest.raises(UserError, match="a finished run of the code as it was before an edit"):
        run(copy_of("dqn.py", WORST))
    assert contents() == before


def test_an_edit_of_the_environment_counts_too(monkeypatch):
    monkeypatch.syspath_prepend(".")
    text = "import gymnasium, habit_envs\ngymnasium.register('Edited-v0', habit_envs.Sign, {})"
    Path("edited.py").write_text(text.format("max_episode_steps=5"))
    run(dqn, "--env-id", "edited:Edited-v0")
    Path("edited.py").write_text(text.format("max_episode_steps=5, kwargs={'pay': 2}"))
    with pytest.raises(UserError, match="before an edit"):
        run(dqn, "--env-id", "edited:Edited-v0")
    with pytest.raises(UserError, match="edited.py has been edited since"):
        evaluate.load("run")


def test_a_checkpoint_plays_after_an_edit_of_the_training_but_not_of_the_policy():
    result = run(copy_of("dqn.py"))
    copy_of("dqn.py", HUBER, ("gamma: Share = 0.99", "gamma: Share = 0.5"))
    assert collect(script=Path("mine.py"))[0]["per"] == result["per"]
    for edit in WORST, ("nn.LeakyReLU(0.1, inplace=True)", "nn.Tanh()"):
        copy_of("dqn.py", edit)
        with pytest.raises(UserError, match="has been edited since; .*--allow-edits"):
            collect(script=Path("mine.py"))
        assert collect(script=Path("mine.py"), allow_edits=True)[0]["replay"] == "edited code"


def test_validation_scores_are_the_stored_ones_whatever_the_code_is_now():
    results = [
        run(copy_of("dqn.py", *edits, name=f"{name}.py"), "--run-dir", f"runs/{name}")
        for name, edits in [("a", []), ("b", [WORST])]
    ]
    shown = collect("runs", split="val", script=Path("a.py"))
    assert [one["return"] for one in shown] == [result["val"]["return"] for result in results]
    with pytest.raises(UserError, match="it was trained by b.py, not by a.py"):
        collect("runs", script=Path("a.py"))


def test_a_loop_that_is_left_early_is_recorded_with_its_moves(capsys):
    last = "            run.score_and_save("
    script = copy_of("dqn.py", (last, f"            if step > 250:\n                break\n{last}"))
    result = run(script)
    assert 250 < result["step"] == result["moves_made"] < 450
    assert [entry["step"] for entry in result["history"]][-2:] == [result["step"]] * 2
    evaluate.main(evaluate.Args((Path("run"),)))
    assert f"| {result['step']} " in capsys.readouterr().out and run(script) == result


def test_a_function_keeps_all_its_seeds():
    agent = evaluate.load(train("dqn", "--env-id", "Sign-v0"))
    for seed in 1, 2, 3, 2:
        evaluate.score(lambda obs: int(obs[0]), "Rule", agent, "rule", seed)
    evaluate.score(lambda obs: 0, "Lazy", agent, "rule")
    groups = group_results(collect("rule"))
    assert {group.method: list(group.runs) for group in groups} == {"Lazy": [1], "Rule": [1, 2, 3]}


def test_another_observation_is_named_between_two_algorithms():
    train("dqn", run_dir="runs/a", total_timesteps=1)
    train("dar", "--observation", "places", run_dir="runs/b", total_timesteps=1)
    methods = [group.method for group in group_results(collect("runs"))]
    assert methods == ["DAR (observation=places)", "DQN (observation=compact)"]


def test_the_interquartile_mean_of_unequal_numbers_of_seeds():
    strata = [list(np.random.default_rng(n).random(n)) for n in (30, 29, 28)]
    repeated = np.sort(np.concatenate([np.repeat(one, 12180 // len(one)) for one in strata]))
    assert interquartile_mean(strata)[0] == pytest.approx(repeated[9135:-9135].mean())


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_takes_a_run(code, monkeypatch):
    def refuse(*_, **__):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert saved(train("dqn", total_timesteps=1))["step"]


# What a user adds to a buffer


PRIORITIES = [
    (
        "        self.size, self.added, self.device = size, 0, device\n",
        "        self.size, self.added, self.device = size, 0, device\n"
        "        self.priorities = np.zeros(size)\n",
    ),
    (
        "        self.added += len(transitions)\n",
        "        self.added += len(transitions)\n"
        "        self.priorities[rows.numpy()] = np.random.random(len(rows))\n",
    ),
    (
        "torch.randint(min(self.added, self.size), (batch_size,), device=self.device)",
        "torch.tensor(self.priorities).multinomial(batch_size, True)",
    ),
]


def test_priorities_survive_a_resume():
    script = copy_of("dqn.py", *PRIORITIES)
    for steps, folder in (300, "run"), (600, "run"), (600, "alone"):
        run(script, "--total-timesteps", steps, "--run-dir", folder)
    assert_same_training("run", "alone")


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_every_attribute_comes_back():
    def holder(number):
        return Holder(
            ends_in_zeros=np.array([number, 0, 0]),
            grows=torch.ones(number),
            tree=Holder(sums=[number, (np.float32(number), np.full(2, number))]),
            recent=deque(range(number), maxlen=9),
            counts={(1, number): {number}},
            rng=np.random.default_rng(number),
            device=torch.device("meta" if number == 3 else "cpu"),
        )

    torch.save(saving.states_of({"buffer": holder(3)}), "a.pt")
    found = holder(1)
    saving.restore({"buffer": found}, torch.load("a.pt", weights_only=True), Path("a.pt"))
    assert found.ends_in_zeros.tolist() == [3, 0, 0] and found.grows.tolist() == [1, 1, 1]
    assert repr(found.tree.sums) == "[3, (3.0, array([3, 3]))]" and found.counts == {(1, 3): {3}}
    assert found.recent == deque([0, 1, 2]) and found.recent.maxlen == 9
    assert found.rng.random() == np.random.default_rng(3).random() and found.device.type == "cpu"


def test_what_cannot_be_saved_is_named():
    with pytest.raises(UserError, match="buffer.items holds a Holder, which resume.pt cannot"):
        saving.states_of({"buffer": Holder(items=[Holder()])})
