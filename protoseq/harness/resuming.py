"""Whether a command may continue the run that is in its folder."""

from pathlib import Path
from typing import Any

from mazes import UserError

from .flags import BOOKKEEPING
from .identity import plain
from .ranges import flag
from .warm_start import origin, read_source

_MAY_CHANGE = BOOKKEEPING | {"total_timesteps", "exp_name", "val_frequency", "test_frequency"}
CODE_HASHES = "script_hash", "env_hash"


def check_same_run(saved: dict[str, Any], wanted: dict[str, Any], folder: Path) -> None:
    """Refuse, by name, every difference between the run in a folder and the one asked for."""
    if difference := _difference(saved, wanted):
        raise UserError(f"{folder} holds another run ({difference}); use a new --run-dir")


def _difference(saved: dict[str, Any], wanted: dict[str, Any]) -> str:
    """A flag that only one of them has must be at its default there."""
    knows_defaults = saved["defaults"] is not None  # format 1 does not
    old = wanted["args"] | wanted["defaults"] | plain(saved["args"])
    new = wanted["args"]
    if knows_defaults:
        new = saved["args"] | saved["defaults"] | new
    on_mazes = "maze_hash" in saved and "maze_hash" in wanted

    if saved["script"] != wanted["script"]:
        return f"it was made by {saved['script']}"
    if saved["env_id"] != wanted["env_id"] and not on_mazes:
        return f"--env-id was {saved['env_id']}, not {wanted['env_id']}"
    if saved.get("walls_hash") != wanted.get("walls_hash"):
        return f"its map or its tasks have changed; it was trained on {saved['env_id']}"
    if not _same_start(saved, old.get("weights_from"), new["weights_from"]):
        return f"--weights-from was {old.get('weights_from')}, not {new['weights_from']}"
    if knows_defaults and saved["wrappers"] != wanted["wrappers"]:
        return f"its wrappers were {saved['wrappers']}, not {wanted['wrappers']}"
    if changed := [name for name in new if name not in _MAY_CHANGE and old[name] != new[name]]:
        return "; ".join(f"{flag(name)} was {old[name]}, not {new[name]}" for name in changed)
    if saved.get("maze_hash") != wanted.get("maze_hash"):
        return "its map or its tasks have changed"
    if saved["exact_kwargs"] not in (None, wanted["exact_kwargs"]):
        return "its --env-kwargs had other values"
    return ""


def _same_start(saved: dict[str, Any], old: str | None, new: str | None) -> bool:
    """The source may have been deleted since, or moved."""
    if not old or not new or Path(old).resolve() == Path(new).resolve():
        return bool(old) == bool(new)
    return saved.get("start_weights") == origin(read_source(new))["start_weights"]


def code_has_changed(saved: dict[str, Any], header: dict[str, Any]) -> bool:
    """Since the stored run was last trained."""
    return any(key in saved and saved[key].split("+")[-1] != header[key] for key in CODE_HASHES)


def all_versions(saved: dict[str, Any], header: dict[str, Any]) -> dict[str, str]:
    """The files name every version of the script and the environment that had a part in them."""
    hashes = {}
    for key in CODE_HASHES:
        versions = saved[key].split("+") if saved["step"] and key in saved else []
        if versions[-1:] != [header[key]]:
            versions.append(header[key])
        hashes[key] = "+".join(versions)
    return hashes
