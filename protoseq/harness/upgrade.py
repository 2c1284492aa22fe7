"""The one place that knows how stored files have changed. Every reader passes through it."""

from pathlib import Path
from typing import Any

from mazes import EASY_MAZES, UserError

FORMAT = 5  # of checkpoints, decoder files, test.json and exports; each release has its own
EARLIER_GPS_PLUS = "earlier_gps_plus.py"
_GPS_PLUS_OFF = {"num_samples": 1, "single_moves": False, "pick_noise": 0, "length_bonus": 0}
_GPS_PLUS_OFF |= {"decision_cost": 0, "relative_cost": False, "success_share": 0}


def upgrade(path: str | Path, content: dict[str, Any]) -> dict[str, Any]:
    """Give the content of a stored file today's form. The file itself is left as it is.

    A flag that a stored run lacks is not filled in here, since it may be a user's own: whoever
    reads it takes the flag's default (see `flags.default_of` and a result's `defaults`).
    """
    if content.get("format") not in range(1, FORMAT + 1):
        found = content.get("format")
        raise UserError(f"{path} has format {found}; this version reads formats 1 to {FORMAT}")
    if content["format"] == 1 and "algorithm" in content:
        # Format 1 was scored on the bare maze, and knew no flag beyond those in its `args`.
        content |= {"wrappers": [], "defaults": None}
        if "walls" in content:
            content |= {"marked": None, "statistics": {}}
        if "parts" in content:
            content["parts"]["random streams"]["wrappers"] = {}
            content["best"] = content["best"] and content["best"] | {"statistics": {}}
    if content["format"] <= 2 and "algorithm" in content:
        content["exact_kwargs"] = None  # unknown
    if content["format"] <= 3 and "algorithm" in content:
        _upgrade_run_of_format_3(content)
    if content["format"] <= 4 and "algorithm" in content:
        _upgrade_run_of_format_4(content)
    if content["format"] <= 3 and content.get("kind") == "decoder":
        first, *_, last = content["decoder"].values()
        width, latent_size = first.shape
        length = content["pool"].shape[1]
        content["num_actions"] = len(last) // length - 1
        content["sizes"] = {"latent_size": latent_size, "sequence_length": length}
        content["sizes"]["decoder_width"] = width
    return content | {"format": FORMAT}


def _upgrade_run_of_format_3(run: dict[str, Any]) -> None:
    args, preset = run.get("args"), run.get("preset", "")
    if not isinstance(args, dict):  # the reader reports the damage
        return
    if "kind" in run:
        run["interface"] = None if "maze_hash" in run else "declared"
    lengths = {"best": (150_000, 500_000), "paper": (1_000_000, 1_500_000)}
    lengths["control"] = lengths["tiles"] = 100_000, 100_000
    usual = lengths.get(preset, (100_000, 300_000))[run.get("env_id") not in EASY_MAZES]
    own = run.get("defaults") is not None and (args | run["defaults"]).get("total_timesteps")
    run["usual_steps"] = own or usual

    # The continuous script counted in spreads of the values. Each preset's terms become today's.
    if "effort_penalty" in args and "length_bonus" in args:
        for_price, for_effort = (20, 20) if preset == "mujoco" else (0.2 / 0.06, 2)
        args["price"] = round(args.pop("length_bonus") * for_price, 6)
        args["effort_penalty"] = round(args["effort_penalty"] * for_effort, 6)
        args.setdefault("single_moves", False)
        _replace_defaults(run, ["length_bonus"], price=0.2, effort_penalty=0.2, single_moves=True)

    # gps.py held GPS+ too. Its flags tell, since a run whose additions were idle is labelled GPS.
    plus = any(args.get(name, off) != off for name, off in _GPS_PLUS_OFF.items())
    if (
        "num_samples" in args and "single_moves" in args and (plus or preset in ("best", "tiles"))
    ):  # also in a user's copy
        if run["script"] == "gps.py":
            run["script"] = "gps_plus.py"
            args["exp_name"] = "gps_plus" if args["exp_name"] == "gps" else args["exp_name"]
        cost, relative = args.pop("decision_cost", 0), args.pop("relative_cost", False)
        cap = 4 * (1 - args["gamma"])  # the most that today's unit can be, in spreads of the values
        args["price"] = round(cost / cap, 6) if relative and cap else cost
        args["price_unit"] = "reward" if cost and not relative else "random-move"
        _replace_defaults(
            run, ["decision_cost", "relative_cost"], price=0, price_unit="random-move"
        )
        parts = run.get("parts", {})
        kept = [run, run.get("best") or {}]
        pairs = [(part["policy"], part.get("critic")) for part in kept if "policy" in part]
        pairs += [(parts[f"{x}policy"], parts[f"{x}critic"]) for x in ("", "target_") if parts]
        for policy, critic in pairs:  # only a critic that had something to pick from was in it
            if not any(name.startswith("critic.") for name in policy):
                critic = critic or parts.get("target_critic", {})
                policy |= {f"critic.{name}": weights for name, weights in critic.items()}
                run["partial"] = not critic


def _upgrade_run_of_format_4(run: dict[str, Any]) -> None:
    if not isinstance(args := run.get("args"), dict):
        return
    run["first_format"] = run["format"]
    if "script" in run:  # and not the score of a function
        args["num_envs"] = 1
        _replace_defaults(run, [], num_envs=None)
    if "price_unit" in args:  # GPS+ had a critic of whole returns
        run["script"] = EARLIER_GPS_PLUS if run["script"] == "gps_plus.py" else run["script"]
        run["algorithm"] = f"{run['algorithm'].rstrip('+')}+ 0.4"
        if "label" in run:  # an experiment's export
            run["label"] = run["label"].replace("GPS+", "GPS+ 0.4")
        run["picks_legal_moves"] = True  # the other scripts left that to the environment

    as_they_are = {"is_watching": False, "chosen": 1.0}
    if run.get("kind") == "checkpoint":
        run["reward_sizes"] = as_they_are
    if "parts" in run:
        parts = run["parts"]
        parts["reward sizes"] = as_they_are
        streams = parts["random streams"]
        streams["envs"], streams["carried"] = [streams.pop("env")], [streams.pop("wrappers")]
        for buffer in (part for part in parts.values() if "columns" in part):
            buffer["columns"] = [_as_saved_now(filled, None) for filled in buffer["columns"]]
            if "visited" in buffer:
                buffer["visited"] = _as_saved_now(buffer["visited"], [len(buffer["visited"])])


def _as_saved_now(filled: Any, shape: list[int] | None) -> dict[str, Any]:
    return {"filled": filled, "shape": shape, "numpy": True}


def _replace_defaults(run: dict[str, Any], gone: list[str], **new: Any) -> None:
    if run.get("defaults") is not None:
        run["defaults"] = {name: x for name, x in run["defaults"].items() if name not in gone} | new
