"""Read a user's action sequences, for a decoder to learn from."""

import re
from pathlib import Path
from typing import Any

from mazes import UserError, read_text

from .files import load_results


def read_sequences(source: str, num_actions: int) -> list[list[int]]:
    """The episodes in a text file, in a test.json or a folder of runs, or in a Minari dataset."""
    path = Path(source)
    if not path.exists() or (path / "data" / "metadata.json").exists():
        episodes = _minari(source)
    elif path.is_dir() or path.name == "test.json":
        episodes = _runs(sorted(path.rglob("test.json")) if path.is_dir() else [path])
    else:
        episodes = _text(path, num_actions)
    if not any(episodes.values()):
        place = f"{source}, line 1" if path.is_file() and path.name != "test.json" else source
        raise UserError(f"{place}: there is no episode to learn from")

    for place, episode in episodes.items():
        if wrong := [word for word in episode if _number(word) not in range(num_actions)]:
            cause = f"{str(wrong[0])[:20]!r} is no action from 0 to {num_actions - 1}"
            advice = "see --num-actions" if str(wrong[0]).isdigit() else "remove what is no action"
            raise UserError(f"{place}: {cause}; {advice}")
    return [[int(_number(word)) for word in episode] for episode in episodes.values() if episode]


def _number(word: Any) -> float:
    try:
        return float(word)
    except (TypeError, ValueError):
        return -1


def _text(path: Path, num_actions: int) -> dict[str, list[Any]]:
    """One episode a line. With up to ten actions, digits need nothing between them."""
    episodes = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        for k, part in enumerate(line.partition("#")[0].split("]")):  # for a list of lists
            words = re.findall(r"""[^\s,;|()\["']+""", part)
            if len(words) == 1 and words[0].isdigit() and num_actions <= 10:
                words = list(words[0])
            episodes[f"{path}, line {number}" + f", list {k + 1}" * bool(k)] = words
    if max(map(len, episodes.values()), default=0) == 1:
        raise UserError(f"{path} has one action a line; put each episode on one line")
    return episodes


def _runs(files: list[Path]) -> dict[str, list[Any]]:
    """Their test episodes, without those that are known to have failed."""
    return {
        f"{file}, episode {number}": [action for plan in episode["plans"] for action in plan]
        for file in files
        for number, episode in enumerate(load_results(file)[0]["episodes"], 1)
        if episode.get("success", True)
    }


def _minari(source: str) -> dict[str, list[Any]]:
    try:
        import minari

        data = Path(source, "data")
        dataset = minari.MinariDataset(data) if data.is_dir() else minari.load_dataset(source)
    except ImportError as error:
        advice = "a Minari dataset needs: pip install 'minari[hdf5]'"
        raise UserError(f"{source} is no file; {advice}") from error
    except FileNotFoundError as error:
        raise UserError(f"{source} is no file, and no Minari dataset on this machine") from error
    return {f"{source}, episode {each.id}": list(each.actions) for each in dataset}
