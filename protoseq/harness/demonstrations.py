"""Read a user's episodes of actions, for a decoder to learn from."""

import ast
import csv
import json
import math
import re
import zipfile
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

import mazes
from mazes import UserError, read_text
from protoseq.adapt.actions import action_number, signature
from protoseq.adapt.making import bare_env, registered

from .files import load_results
from .loading import load_agent
from .replaying import score_agent

Episodes = dict[str, list[Any]]  # each under the place where it stands
Actions = dict[str, list]  # the signature of an action space
_COMMENT = re.compile(r"(?m)#(?![A-Z/0]+[!?]|N/A).*")  # but no error of a spreadsheet
_MOVES = signature(Discrete(len(mazes.MOVES)))


def read_demonstrations(
    source: str | None,
    env_id: str | None,
    env_kwargs: dict,
    num_actions: int | None,
    script: str | None = None,
) -> tuple[list[list[int]], int | None]:
    """The episodes of `source`, with their actions numbered from 0; and the number of actions, or
    None for a maze's four moves. Without an environment or a number, the source must tell.
    """
    if env_id and num_actions:
        raise UserError("give --env-id or --num-actions, not both")
    given = signature(Discrete(num_actions)) if num_actions else None
    given = _actions_of(env_id, env_kwargs) if env_id else given
    episodes, own = _episodes(source, script, env_id) if source else ({}, None)
    if own and given and own != given and (env_id or _count(own) != num_actions):
        raise UserError(f"{source} has the actions {own}, not {given}")
    actions = own or given or _MOVES
    count = None if actions is _MOVES and not num_actions else _count(actions)
    if source is None:
        return [], count

    numbered = [_numbered(place, each, actions) for place, each in episodes.items() if len(each)]
    if not numbered:
        raise UserError(f"{source}: there is no episode to learn from")
    lengths = sorted(map(len, numbered))
    first = next(filter(len, episodes.values()))
    shown = [np.array(action, float).astype(int).squeeze().tolist() for action in first[:12]]
    start = " ".join(map(str, shown))
    print(f"Read {len(numbered)} episodes of {lengths[0]} to {lengths[-1]} moves from {source}")
    print(f"The first begins: {start}")
    return numbered, count


def _count(actions: Actions) -> int:
    if "sizes" not in actions:
        raise UserError("a decoder of this script needs discrete actions")
    return math.prod(actions["sizes"])


def _actions_of(env_id: str, env_kwargs: dict) -> Actions:
    if mazes.is_maze(env_id) or env_id.endswith("RandomMaze-v0"):
        return _MOVES
    with closing(bare_env(env_id, env_kwargs)) as env:
        return signature(env.action_space)


def _numbered(place: str, episode: Any, actions: Actions) -> list[int]:
    low, sizes = np.array(actions["starts"]), np.array(actions["sizes"])
    wanted = f"from {low[0]} to {low[0] + sizes[0] - 1}"
    if len(low) > 1:
        wanted = f"from {low.tolist()} to {(low + sizes - 1).tolist()}"
    for action in episode:
        parts, advice = np.zeros(0), "remove what is no action"
        with suppress(TypeError, ValueError):
            parts, advice = np.array(action, float).ravel(), "see --env-id or --num-actions"
        if len(low) == 1 < len(parts) and sorted(parts) == [0] * (len(parts) - 1) + [1]:
            advice = "save the actions' numbers, not one-hot vectors"
        if (
            len(parts) != len(low)
            or ((parts != parts.round()) | (parts < low) | (parts >= low + sizes)).any()
        ):
            raise UserError(f"{place}: {str(action)[:30]!r} is no action {wanted}; {advice}")
    return [action_number(actions, np.array(action, float)) for action in episode]


def _episodes(
    source: str, script: str | None, env_id: str | None
) -> tuple[Episodes, Actions | None]:
    path = Path(source)
    if not path.exists() or (path / "data" / "metadata.json").exists():
        return _minari(source)
    if runs := [path] if path.name == "test.json" else sorted(path.rglob("test.json")):
        return _runs(runs, script, env_id)
    if not path.is_dir():
        return _file(path, alone=True), None
    found = [_file(each, alone=False) for each in sorted(path.glob("[!.]*")) if each.is_file()]
    return {place: episode for each in found for place, episode in each.items()}, None


# --- Files ---


def _file(path: Path, alone: bool) -> Episodes:
    if path.suffix.lower() in (".npy", ".npz"):
        return _nested(path, _arrays(path))
    text = read_text(path)
    if _COMMENT.sub("", text).lstrip().startswith(("[", "(", "{")):
        return _nested(path, _parsed(path, text))
    return _table(path, text, alone)


def _arrays(path: Path) -> Any:
    try:
        content = np.load(path, allow_pickle=False)
        content = {name.lower(): content[name] for name in getattr(content, "files", ())} or content
    except (ValueError, EOFError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is no file of plain arrays; pickles are not read") from error
    if not isinstance(content, dict):
        return content.tolist()
    if "actions" not in content:
        raise UserError(f"{path} has no array named actions, only {', '.join(content)}")
    actions = content.pop("actions")
    cuts = {
        cut for name, marks in content.items() for cut in _cuts(path, name, marks, len(actions))
    }
    if not cuts:
        raise UserError(f"{path} does not say where episodes end; add dones or episode_ends")
    return [episode.tolist() for episode in np.split(actions, sorted(cuts))]


def _cuts(path: Path, name: str, marks: np.ndarray, moves: int) -> list[int]:
    """The places at which an array of this name says that a new episode begins."""
    is_flag = re.fullmatch(r"dones?|terminals?|terminat\w+|truncat\w+|timeouts?", name)
    if not is_flag and name not in ("episode_starts", "episode_ends"):
        return []
    marks = marks.ravel()
    if len(marks) == moves and np.isin(marks, (0, 1)).all():
        return (np.flatnonzero(marks) + (name != "episode_starts")).tolist()
    if is_flag:
        raise UserError(f"{path} has {moves} actions, so {name} needs as many 0s and 1s")
    are_places = len(marks) and (marks % 1 == 0).all() and (np.diff(marks) > 0).all()
    if are_places and name == "episode_starts" and marks[0] == 0 and marks[-1] < moves:
        return marks.astype(int).tolist()
    if are_places and name == "episode_ends" and marks[0] >= 0 and marks[-1] == moves:
        return marks.astype(int).tolist()
    meaning = "from 0" if name == "episode_starts" else f"one past each end, up to {moves}"
    raise UserError(f"the {name} of {path} must be rising indices of its actions, {meaning}")


def _parsed(path: Path, text: str) -> Any:
    """JSON or Python, as a whole or with an episode on each line."""
    lines = [line.strip(" \t,") for line in text.splitlines() if line.partition("#")[0].strip()]
    for read in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError):
            return read(text.strip())
        with suppress(ValueError, SyntaxError):
            return list(map(read, lines))
    advice = "a printed array lacks commas and wraps its lines, so use json.dump or numpy.save"
    raise UserError(f"{path} has brackets, but is neither JSON nor Python; {advice}")


def _nested(path: Path, content: Any) -> Episodes:
    """A list of episodes, or one episode. Objects may hold them as `episodes` or `actions`."""

    def inside(value: Any) -> Any:
        return value.get("episodes", value.get("actions")) if isinstance(value, dict) else value

    if not isinstance(content := inside(content), list | tuple):
        raise UserError(f"{path} holds no list of episodes, or of actions")
    episodes = list(map(inside, content))
    if not all(isinstance(each, list | tuple) for each in episodes):
        episodes = [content]
    return _checked(path, {f"{path}, episode {k}": each for k, each in enumerate(episodes, 1)})


def _long(
    rows: dict[str, list[str]], episode: list[int], step: list[int], action: list[int]
) -> Episodes:
    """Rows with a move each, and the columns of its action, and of its episode and step if any."""
    moves: dict[str, dict[float, list[str]]] = {}  # by episode, and by step
    firsts: dict[str, str] = {}  # the place of each episode's first row
    for count, (place, row) in enumerate(rows.items()):
        if len(row) <= max(episode + step + action):
            raise UserError(f"{place}: this row has fewer cells than the header")
        name = row[episode[0]] if episode else "only"
        if not name or name.isdigit() != next(iter(firsts), name).isdigit():
            raise UserError(f"{place}: {name!r} is unlike the names of the other episodes")
        if not step and name in firsts and name != next(reversed(firsts)):
            raise UserError(f"{place}: this mixes the rows of two episodes; sort them by episode")
        so_far = moves.setdefault(firsts.setdefault(name, place), {})
        when = row[step[0]] if step else str(count)
        if not re.fullmatch(r"\d+(\.\d*)?(e[-+]?\d+)?", when) or float(when) in so_far:
            raise UserError(f"{place}: the step {when!r} is no number, or stands twice")
        so_far[float(when)] = [row[column] for column in action]
    return {place: [by_step[k] for k in sorted(by_step)] for place, by_step in moves.items()}


def _columns(header: list[str], pattern: str) -> list[int]:
    """Those with this name, also as `episode_id` or `step index`, but not as `episode_return`."""
    name = re.compile(rf"({pattern})([ _-]?(id|idx|index|no|nr|num|number))?")
    return [k for k, title in enumerate(header) if name.fullmatch(title)]


def _table(path: Path, text: str, alone: bool) -> Episodes:
    """An episode on each line; or a move on each, below a header with `episode` and `action`."""
    separator = next((each for each in ";\t,|" if each in _COMMENT.sub("", text)), " ")
    rows: dict[str, list[str]] = {}
    for number, line in enumerate(text.splitlines(), 1):
        is_header = not rows and re.fullmatch(r"(?i)#\s*episode\w*\W+actions?\s*", line)
        line = line.lstrip("# ") if is_header else _COMMENT.sub("", line).strip(" ")
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
        if any(cells := [cell.strip().lower().replace(",", ".") for cell in cells]):
            rows[f"{path}, line {number}"] = cells
    header, below = next(iter(rows.values()), []), dict(list(rows.items())[1:])
    episode, step = _columns(header, "episodes?"), _columns(header, "t|(time_?)?steps?")
    action = _columns(header, r"actions?([\W_]*\d+\W?)?")
    if action and len(episode) > 1:
        raise UserError(f"{path} has several columns that may name the episode; keep one")
    if action and (episode or not alone) and (episode or "episode" not in "".join(header)):
        return _long(below, episode, step, action)
    if any("action" in name for name in header):
        raise UserError(f"{path} needs the columns episode and action, or action_0, action_1, ...")

    counting = list(map(str, range(len(header))))
    if header == ["", *counting[:-1]]:  # pandas writes a header and an index
        rows = {place: row[1:] for place, row in below.items()}
    elif header == counting and below and separator != " " and len(header) > 1:
        advice = "delete it, or if it is an episode move it down"
        raise UserError(f"{next(iter(rows))} may be the header that pandas writes; {advice}")
    for place, row in rows.items():
        while row and not row[-1]:  # a shorter episode; a gap in the middle is refused later
            row.pop()
        if row and re.fullmatch(r"\d+[.):]", row[0]) and not all(x.endswith(".") for x in row):
            raise UserError(f"{place}: {row[0]!r} numbers the line; leave only the actions")
    if rows and max(map(len, rows.values())) == 1:
        words = [word for row in rows.values() for word in row]
        if not alone:
            return {str(path): words}
        if not all(word.isdigit() for word in words) or max(map(len, words)) < 3 - (len(words) < 3):
            raise UserError(f"{path} has one action a line; put each episode on one line")
        return {place: list("".join(row)) for place, row in rows.items()}  # digits, run together
    return _checked(path, rows)


def _checked(path: Path, episodes: Episodes) -> Episodes:
    """Refuse rows that are likely to be something else than episodes."""
    try:
        rows = [np.array(each, float) for each in episodes.values() if len(each)]
    except (TypeError, ValueError):  # `_numbered` names the place
        return episodes
    if len(rows) < 3 or any(row.ndim > 1 for row in rows):
        return episodes
    steps, lengths = set(np.diff([row[0] for row in rows])), set(map(len, rows))
    if len(lengths) == 1 and all(sorted(row) == [0] * (len(row) - 1) + [1] for row in rows):
        raise UserError(f"{path} seems to hold one-hot vectors; save the actions' numbers")
    numbered = all(a[0] != b[0] or np.array_equal(a[1:2] + 1, b[1:2]) for a, b in pairwise(rows))
    one_move_each = lengths == {2} or numbered  # episode and action; or episode, step and more
    if rows[0][0] in (0, 1) and (steps == {1} or (steps == {0, 1} and one_move_each)):
        advice = "delete it, add a header such as episode,action, or reorder the episodes"
        raise UserError(f"the first column of {path} counts up, as an index does; {advice}")
    return episodes


# --- Runs and datasets, which know their actions ---


def _runs(paths: list[Path], script: str | None, env_id: str | None) -> tuple[Episodes, Actions]:
    """Each run's kept policy plays training episodes, since nothing may learn from its test.

    Those count that succeeded; where none tells, those with the upper half of the returns.
    """
    runs = [load_results(path)[0] for path in paths]
    names = {"a maze" if "maze_hash" in run else run["env_id"] for run in runs}
    if len(names) > 1:
        raise UserError(f"these runs are of several environments: {', '.join(sorted(names))}")
    if env_id and ":" in env_id:
        registered(env_id)  # the user has named its module, so it may be imported
    episodes: dict[str, Any] = {}
    for path in paths:
        agent = load_agent(path.with_name("best.pt"), Path(script) if script else None, cuda=False)
        played = score_agent(agent, "train", greedy=False, epsilon=0)["episodes"]
        episodes |= {f"{path}, episode {k}": episode for k, episode in enumerate(played, 1)}
    returns = [episode.get("return", 0) for episode in episodes.values()]
    middle = (min(returns) + max(returns)) / 2
    good = {
        place: [action for plan in episode["plans"] for action in plan]
        for place, episode in episodes.items()
        if episode.get("success", episode.get("return", 0) >= middle)
    }
    return good, _MOVES if names == {"a maze"} else signature(agent.action_space)


def _minari(source: str) -> tuple[Episodes, Actions]:
    try:
        import minari
    except ImportError as error:
        advice = "a Minari dataset needs: pip install 'minari[hdf5]'"
        raise UserError(f"{source} is no file; {advice}") from error
    try:
        data = Path(source, "data")
        dataset = minari.MinariDataset(data) if data.is_dir() else minari.load_dataset(source)
        episodes = {f"{source}, episode {each.id}": list(each.actions) for each in dataset}
    except FileNotFoundError as error:
        raise UserError(f"{source} is no file, and no Minari dataset on this machine") from error
    except (ImportError, ValueError) as error:  # another format, or a newer version
        raise UserError(f"Minari cannot read {source}: {' '.join(str(error).split())}") from error
    return episodes, signature(dataset.action_space)
