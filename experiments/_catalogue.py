"""What each named experiment runs."""

from typing import Any, NamedTuple

from mazes import MAZES


class Method(NamedTuple):
    label: str
    script: str  # with its flags
    env_ids: tuple[str, ...]
    seeds: tuple[int, ...] = (1, 2, 3)
    replays: dict[str, dict[str, Any]] = {}  # by the end of their label: flags of evaluate.py
    continues: str = ""  # the label of shorter runs, from which these go on


_GPS, _PLUS, _DQN_SEQ = "gps --use-gumbel", "gps_plus", "dqn --explore-sequences"
_FIVE = {"GPS": _GPS, "GPS-D": "gps", "DQN": "dqn", "DAR": "dar", "TempoRL": "temporl"}
_NINE, _TWO = tuple(MAZES), ("16x16_corridors", "24x24")
_GREEDY, _NOISY = {"greedy": {"greedy": True}}, {"ε 0.1": {"eval_epsilon": 0.1}}
_PRICES = {f"price {price}": {"price": (price,)} for price in (0, 0.1, 0.2, 0.5, 0.7, 0.9)}


def _alike(scripts: dict[str, str], env_ids: tuple[str, ...], **more: Any) -> list[Method]:
    return [Method(label, script, env_ids, **more) for label, script in scripts.items()]


def _but(*left_out: str) -> tuple[str, ...]:
    return tuple(maze for maze in MAZES if maze not in left_out)


# --- On the paper's image ---

_IMAGE = f"{_GPS} --preset image --total-timesteps 100000"
_CONTROL = "--preset image --observation encodings --tau 0.01 --exploration-steps 15000"
_CONTROL += " --total-timesteps 500000"
_PRINTED = f"{_GPS} --preset paper --total-timesteps 100000"
_ON_THE_IMAGE = {
    "image": [  # Table 2
        Method("GPS", _IMAGE, ("16x16",), replays=_GREEDY),
        Method("GPS", _IMAGE, _but("16x16"), (1,), _GREEDY),
        Method(
            "GPS, continued",
            f"{_IMAGE} --total-timesteps 500000 --exp-name continued",
            _but("8x8", "16x16", "16x16_corridors"),
            seeds=(1,),
            continues="GPS",
        ),
        Method("DQN", f"dqn {_CONTROL}", _NINE, (1,)),
        Method("DQN-seq", f"{_DQN_SEQ} {_CONTROL}", _NINE, (1,)),
    ],
    "claim": _alike(
        {
            "As printed": _PRINTED,
            "Actor's rate 0.001": f"{_PRINTED} --actor-learning-rate 1e-3",
            "Actor's rate and decay 0.001": (
                f"{_PRINTED} --actor-learning-rate 1e-3 --actor-weight-decay 1e-3"
            ),
        },
        ("16x16",),
        seeds=(1,),
    ),
    "long": [
        Method(
            "As printed, with fewer updates for 500,000 moves",
            f"{_PRINTED} --train-frequency 4 --total-timesteps 500000",
            ("16x16",),
        )
    ],
}

# --- The paper's other experiments, under any preset ---

_FIVE_SEEDS = 1, 2, 3, 4, 5
OF_THE_PAPER = {
    "main": [  # Tables 2 and 3, and Appendix J
        Method("GPS", _GPS, _NINE, _FIVE_SEEDS, _GREEDY),
        *_alike({name: _FIVE[name] for name in list(_FIVE)[1:]}, _NINE, seeds=_FIVE_SEEDS),
        Method("GPS+", _PLUS, _NINE, _FIVE_SEEDS),
        Method("DQN-seq", _DQN_SEQ, _NINE, _FIVE_SEEDS, _NOISY),
    ],
    "replay": _alike(  # Figure 3
        {
            "Both": _GPS,
            "Suffixes": f"{_GPS} --no-store-prefixes",
            "Prefixes": f"{_GPS} --no-store-suffixes",
            "Neither": f"{_GPS} --no-store-prefixes --no-store-suffixes",
        },
        _TWO,
    ),
    "actor-size": _alike(  # Figure 4
        {
            "512-32": f"{_GPS} --actor-layers 512 32",
            "512-128-32": f"{_GPS} --actor-layers 512 128 32",
        },
        _TWO,
    ),
    "reward": _alike({"Max-level": _GPS, "Map-size": f"{_GPS} --reward map-size"}, _TWO),  # H
    "table-12": _alike(  # Appendix I
        {f"{label}, 2000 tasks": f"{script} --train-size 2000" for label, script in _FIVE.items()},
        _but("24x24_obstacles_25"),
        seeds=(1,),
    ),
}

# --- Ours ---

_CLASSIC = "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"
_CHANCY = "FrozenLake-v1", "Taxi-v4"
_HELD = {f"DQN, held {moves}": f"dar --repeats {moves}" for moves in (2, 4)}
_DOORKEY = "minigrid:MiniGrid-DoorKey-6x6-v0"
_MINATAR = "MinAtar/Breakout-v1", "MinAtar/SpaceInvaders-v1"
_TD3 = "experiments/_sb3_td3"
_OURS = {
    "plus-parts": [
        *_alike(
            {"GPS+": _PLUS, "The held move alone": f"{_PLUS} --num-samples 0"},
            ("16x16_obstacles_25", "16x16_corridors", "Acrobot-v1", "LunarLander-v3"),
        ),
        *_alike(
            {
                "No replay of successes": f"{_PLUS} --success-share 0",
                "No noise in the pick": f"{_PLUS} --pick-noise 0",
            },
            ("16x16_obstacles_25",),
        ),
    ],
    "classic": [
        Method("GPS+", _PLUS, _CLASSIC, replays=_PRICES),
        Method("GPS+", _PLUS, _CHANCY),
        *_alike({"DQN": "dqn", "DAR": "dar", "TempoRL": "temporl"}, _CLASSIC + _CHANCY),
        *_alike(_HELD, ("Acrobot-v1", "LunarLander-v3")),
    ],
    "doorkey": [
        Method("GPS+", f"{_PLUS} --total-timesteps 150000", (_DOORKEY,)),
        *_alike({"DQN": "dqn", "DQN-seq": _DQN_SEQ}, (_DOORKEY,)),
    ],
    "minatar": _alike({"GPS+": _PLUS, "DQN": "dqn"}, _MINATAR),
    "continuous": [
        Method("GPS-C", "gps_continuous_action", ("Pendulum-v1", "MountainCarContinuous-v0")),
        Method("TD3", _TD3, ("Pendulum-v1",)),
        Method("TD3", f"{_TD3} --correlated-noise --noise 0.5", ("MountainCarContinuous-v0",)),
        Method(
            "GPS-C",
            "gps_continuous_action --preset mujoco",
            ("Hopper-v5", "LunarLanderContinuous-v3"),
        ),
        Method("TD3", f"{_TD3} --preset mujoco", ("Hopper-v5",)),
        *_alike(
            {
                f"TD3, held {moves}": f"{_TD3} --preset mujoco --hold {moves} --learning-starts 1e4"
                for moves in (2, 4)
            },
            ("Hopper-v5",),
        ),
        Method(
            "TD3, defaults",
            f"{_TD3} --layers 400 300 --batch-size 256 --learning-starts 100 --train-frequency 1"
            " --tau 0.005",
            ("Hopper-v5",),
            seeds=(1,),
        ),
    ],
}
EXPERIMENTS: dict[str, list[Method]] = _ON_THE_IMAGE | OF_THE_PAPER | _OURS

# Where a run is longer or shorter than its preset's. A method's own flags win over these.
_MINATAR_FLAGS = "--total-timesteps 500000 --val-frequency 50000 --test-frequency 500000"
FLAGS_BY_ENVIRONMENT = dict.fromkeys(_MINATAR, _MINATAR_FLAGS) | {
    "LunarLander-v3": "--total-timesteps 300000 --val-frequency 20000",
    _DOORKEY: "--total-timesteps 3e5 --val-frequency 25000 --val-size 20 --test-frequency 300000",
    "Pendulum-v1": "--total-timesteps 50000",
    "MountainCarContinuous-v0": "--total-timesteps 50000",
    "LunarLanderContinuous-v3": "--total-timesteps 200000 --test-frequency 200000",
    "Hopper-v5": "--total-timesteps 300000 --test-frequency 300000",
}
