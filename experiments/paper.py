"""The paper's experiments and ours, as named sweeps: train what is missing, then print the tables.

They share one folder, so a run that several of them need is made once.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import tyro

from mazes import MAZES, UserError
from protoseq import evaluate  # type: ignore[attr-defined]
from protoseq.harness.process import short_errors
from protoseq.reports.results import Result, export_results, read_results, without_episodes

from . import sweep
from ._pool import outside_pool
from .tables import tables


class _Experiment(NamedTuple):
    scripts: dict[str, str]  # by label
    env_ids: tuple[str, ...] = ("16x16_corridors", "24x24")
    replays: bool = False  # each run is also played with its noise taken away, or added
    flags: dict[str, str] = {}  # by environment, or by "label on environment"
    has_paper_preset: bool = True


_GPS, _BEST, _DQN_SEQ = "gps --use-gumbel", "gps_plus --preset best", "dqn --explore-sequences"
_PARTS = f"{_BEST} --exp-name parts --total-timesteps 150000"
_SHORT = "--total-timesteps 50000 --val-frequency 10000"
_SLIPPING = {"GPS": _GPS, "GPS+": _BEST, "DQN": "dqn", "TempoRL": "temporl"}
_FIVE = {"GPS": _GPS, "GPS-D": "gps", "DQN": "dqn", "DAR": "dar", "TempoRL": "temporl"}
_PLACES = "--observation places --total-timesteps 100000"
_EOS = "--total-timesteps 60000 --logit-scale 1 --no-discount-moves --no-mask-empty"
_RELEASED = "experiments/_released_eos --use-gumbel"
_AUTOREGRESSIVE = "experiments/_autoregressive --use-gumbel --decoder-path autoregressive.pt"
_CLASSIC = (
    "CartPole-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "FrozenLake-v1",
    "LunarLander-v3",
    "Taxi-v4",
)
_LANDER = {"LunarLander-v3": "--total-timesteps 300000 --val-frequency 20000"}
_SMALL, _MEDIUM = (f"minigrid:MiniGrid-DoorKey-{n}x{n}-v0" for n in (5, 6))
_LONG = "--total-timesteps 300000 --val-frequency 25000 --val-size 20 --test-frequency 300000"
_MINATAR = "--total-timesteps 500000 --val-frequency 50000 --test-frequency 500000"
_GPS_C, _TD3 = "gps_continuous_action --preset mujoco", "experiments/_sb3_td3 --preset mujoco"
_CONTINUOUS = {
    "Pendulum-v1": "--total-timesteps 50000",
    "MountainCarContinuous-v0": "--total-timesteps 50000",
    "LunarLanderContinuous-v3": "--total-timesteps 200000 --test-frequency 200000",
    "Hopper-v5": "--total-timesteps 300000 --test-frequency 300000",
}


def _on_the_image(flags: str, *labels: str) -> dict[str, str]:
    """DQN's epsilon falls over 100,000 moves, the first tenth of a run of the paper."""
    dqn = "--exploration-steps 100000"
    scripts = {"GPS": _GPS, "DQN": f"dqn {dqn}", "DQN-seq": f"{_DQN_SEQ} {dqn}"}
    scripts["DQN with encodings"] = f"experiments/_dqn_encodings {dqn}"
    flags = f"--preset paper --total-timesteps 100000 {flags}"
    return {label: f"{scripts[label]} {flags}" for label in labels or scripts}


_LONG_ON_THE_IMAGE = _on_the_image("--train-frequency 4 --total-timesteps 500000", "GPS", "DQN")
_EXPERIMENTS = {
    "main": _Experiment(  # Tables 2 and 3, Appendix J
        _FIVE | {"GPS+": _BEST, "DQN-seq": _DQN_SEQ}, env_ids=("all",), replays=True
    ),
    "unmarked": _Experiment(  # Table 2 at 100,000 moves, without the start's mark
        _on_the_image("--observation unmarked --train-frequency 4"),
        ("16x16", "16x16_corridors"),
        replays=True,
    ),
    "long": _Experiment(  # Table 2 at 500,000 moves
        {f"{label} with the mark": script for label, script in _LONG_ON_THE_IMAGE.items()},
        ("16x16",),
    ),
    "claim": _Experiment(_on_the_image("", "GPS"), ("16x16",)),  # the unchanged recipe
    "eos": _Experiment(
        {"Our rule": f"{_GPS} {_EOS}", "The released rule": f"{_RELEASED} {_EOS}"},
        env_ids=("16x16",),
        has_paper_preset=False,
    ),
    "decoders": _Experiment(  # docs/decoders.md makes the autoregressive one
        {
            f"{kind}, {state}": f"{script} --total-timesteps 40000 --decoder-learning-rate {rate}"
            for kind, script in [("MLP", _GPS), ("Autoregressive", _AUTOREGRESSIVE)]
            for state, rate in [("frozen", 0), ("trained", 2e-4)]
        },
        env_ids=("16x16", "16x16_corridors"),
        has_paper_preset=False,
    ),
    "places": _Experiment(
        {"GPS": f"{_GPS} {_PLACES}", "DQN": f"dqn {_PLACES}", "DQN-seq": f"{_DQN_SEQ} {_PLACES}"},
        env_ids=("16x16", "16x16_corridors", "16x16_rooms"),
        has_paper_preset=False,
    ),
    "hindsight": _Experiment(  # not the paper's protocol
        {"GPS-HER": "gps_her --use-gumbel", "DQN-HER": "dqn_her"},
        env_ids=("all",),
        replays=True,
        has_paper_preset=False,
    ),
    "replay": _Experiment(  # Figure 3
        {
            "Both": _GPS,
            "Suffixes": f"{_GPS} --no-store-prefixes",
            "Prefixes": f"{_GPS} --no-store-suffixes",
            "Neither": f"{_GPS} --no-store-prefixes --no-store-suffixes",
        }
    ),
    "actor-size": _Experiment(  # Figure 4
        {
            "512-32": f"{_GPS} --actor-layers 512 32",
            "512-128-32": f"{_GPS} --actor-layers 512 128 32",
        }
    ),
    "reward": _Experiment(  # Appendix H
        {"Max-level": _GPS, "Map-size": f"{_GPS} --reward map-size"}
    ),
    "train-size": _Experiment(
        {
            "GPS, 100 tasks": _GPS,
            "GPS, 2000 tasks": f"{_GPS} --train-size 2000",
            "DQN, 100 tasks": "dqn",
            "DQN, 2000 tasks": "dqn --train-size 2000",
        },
        env_ids=("24x24", "24x24_obstacles_25"),  # corridors has fewer than 2000 training tasks
    ),
    "table-12": _Experiment(  # Appendix I
        {f"{label}, 2000 tasks": f"{script} --train-size 2000" for label, script in _FIVE.items()},
        env_ids=tuple(maze for maze in MAZES if maze != "24x24_obstacles_25"),
    ),
    "plus-parts": _Experiment(
        {
            "GPS+": _PARTS,
            "No success replay": f"{_PARTS} --success-share 0",
            "No single moves": f"{_PARTS} --no-single-moves",
            "No length bonus": f"{_PARTS} --length-bonus 0",
            "No pick noise": f"{_PARTS} --pick-noise 0",
            "One sample": f"{_PARTS} --num-samples 1",
            "ε and γ of fast": f"{_PARTS} --end-e 0.1 --exploration-steps 8000 --gamma 0.99",
        },
        env_ids=("16x16_obstacles_25",),
        has_paper_preset=False,
    ),
    "unseen": _Experiment(
        {"GPS+": _BEST, "GPS": _GPS, "DQN": "dqn", "DQN-seq": _DQN_SEQ}
        | {"DAR": "dar", "TempoRL": "temporl"},
        env_ids=("maze_env:RandomMaze-v0",),
        replays=True,
        flags={
            "maze_env:RandomMaze-v0": "--total-timesteps 200000 --val-frequency 20000",
            "GPS+ on maze_env:RandomMaze-v0": "--total-timesteps 500000",
        },
        has_paper_preset=False,
    ),
    "slip": _Experiment(
        {
            f"{label}, slip {slip}": f"{script} --slip {slip} {_SHORT}"
            for label, script in _SLIPPING.items()
            for slip in (0, 0.1, 0.2, 0.4)
        },
        env_ids=("16x16", "16x16_corridors"),
        has_paper_preset=False,
    ),
    "classic": _Experiment(
        {"GPS+": "gps_plus", "DQN": "dqn", "DAR": "dar", "TempoRL": "temporl"},
        env_ids=_CLASSIC,
        flags=_LANDER,
        has_paper_preset=False,
    ),
    "price": _Experiment(  # more methods for `classic`
        {f"GPS+, price {price}": f"gps_plus --price {price}" for price in (0.2, 2)}
        | {f"DQN, held {moves}": f"dar --repeats {moves}" for moves in (2, 4)}
        | {"DQN, ε to 0.02": "dqn --end-e 0.02"},
        env_ids=("Acrobot-v1", "LunarLander-v3"),
        flags=_LANDER,
        has_paper_preset=False,
    ),
    "doorkey": _Experiment(
        {"GPS+": "gps_plus", "DQN": "dqn", "DQN-seq": _DQN_SEQ},
        env_ids=(_SMALL, _MEDIUM),
        flags={_MEDIUM: _LONG, f"GPS+ on {_MEDIUM}": "--total-timesteps 150000"},
        has_paper_preset=False,
    ),
    "demonstrations": _Experiment(  # docs/results-parts.md makes the decoder
        {"DQN-seq, demonstrations": f"{_DQN_SEQ} --decoder-path doorkey.pt"},
        env_ids=(_MEDIUM,),
        has_paper_preset=False,
    ),
    "minatar": _Experiment(
        {"GPS+": "gps_plus", "GPS+, price 0.2": "gps_plus --price 0.2", "DQN": "dqn"},
        env_ids=("MinAtar/Breakout-v1",),
        flags={"MinAtar/Breakout-v1": _MINATAR},
        has_paper_preset=False,
    ),
    "continuous": _Experiment(
        {"GPS-C": "gps_continuous_action", "TD3": "experiments/_sb3_td3"},
        env_ids=("Pendulum-v1", "MountainCarContinuous-v0"),
        flags=_CONTINUOUS | {"TD3 on MountainCarContinuous-v0": "--correlated-noise --noise 0.5"},
        has_paper_preset=False,
    ),
    "mujoco": _Experiment(
        {"GPS-C": _GPS_C, "TD3": _TD3},
        env_ids=("Hopper-v5", "LunarLanderContinuous-v3"),
        flags=_CONTINUOUS,
        has_paper_preset=False,
    ),
    "hopper": _Experiment(  # more rivals for `mujoco`
        {
            "TD3, held 2": f"{_TD3} --hold 2 --learning-starts 10000",
            "TD3, held 4": f"{_TD3} --hold 4 --learning-starts 10000",
            "TD3, defaults": "experiments/_sb3_td3 --layers 400 300 --batch-size 256"
            " --learning-starts 100 --train-frequency 1 --tau 0.005",
        },
        env_ids=("Hopper-v5",),
        flags=_CONTINUOUS,
        has_paper_preset=False,
    ),
}
_Name = tyro.extras.literal_type_from_choices(_EXPERIMENTS)


@dataclass(kw_only=True)
class Args(sweep.Args):
    """Run one of the paper's experiments, or what is left of it, and print its tables."""

    name: tyro.conf.Positional[_Name]  # type: ignore[valid-type]
    """the experiment"""
    preset: Literal["fast", "paper"] = "fast"
    """the scripts' preset; `paper` takes hours for each run"""
    export: Path | None = None
    """also save the results, in short, as NAME.runs.jsonl"""
    scripts: tyro.conf.Suppress[tuple[str, ...]] = ()
    env_ids: tuple[str, ...] = ()
    """mazes or map files, or `all` for the paper's nine; if empty, the experiment's"""
    out: Path = Path("runs/paper")
    """the folder for the runs"""


def _results(label: str, folder: Path, experiment: _Experiment) -> list[Result]:
    """A run's result; and its replay without noise if it samples, or with noise if it does not."""
    results: list[Result] = [read_results(folder / "test.json")[0] | {"label": label}]
    if experiment.replays:
        sampled = results[0]["args"].get("use_gumbel", False)
        other = evaluate.Args((), greedy=sampled, eval_epsilon=0 if sampled else 0.1)
        if (variant := Path(__file__).with_name(results[0]["script"])).exists():
            other.script = variant
        name = f"{label}, greedy" if sampled else f"{label}, ε 0.1"
        results.append(evaluate.replay(folder / "best.pt", other) | {"label": name})
    results = [result | {"outside_pool": outside_pool(result)} for result in results]
    return list(map(without_episodes, results))


def _runs(args: Args) -> Iterator[tuple[str, sweep.Args]]:
    """The experiment as a sweep for each method and environment."""
    experiment = _EXPERIMENTS[args.name]
    if args.preset == "paper" and not experiment.has_paper_preset:
        raise UserError(f"the experiment {args.name} has no preset `paper`")
    for label, script in experiment.scripts.items():
        if args.preset == "paper" and script == _BEST:  # GPS+ is a preset of its own
            continue
        for env_id in args.env_ids or experiment.env_ids:
            words = [
                script,
                experiment.flags.get(env_id, ""),
                experiment.flags.get(f"{label} on {env_id}", ""),
            ]
            words += ["--preset paper"] * (args.preset == "paper")
            yield label, replace(args, scripts=(" ".join(words).strip(),), env_ids=(env_id,))


def main(args: Args) -> None:
    runs = list(_runs(args))
    sweep.run_all([each for _, each in runs], args)
    if args.dry_run:
        return

    torch.set_num_threads(1)
    results = [
        result
        for label, each in runs
        for folder in sweep.folders(each)
        for result in _results(label, folder, _EXPERIMENTS[args.name])
    ]
    for table in tables(results):
        print(table.render())
    if args.export:
        print(f"Saved {export_results(results, args.export)}", file=sys.stderr)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for ±, on Windows
    with short_errors():
        main(tyro.cli(Args))
