import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import gps
import maze_env
from maze_env import Maze, MazeEnv, UserError
from mazes.generate import generate
from mazes.maze import load_map
from protoseq.harness.copies import Copies
from protoseq.harness.problem import Problem
from protoseq.harness.scoring import ByTasks
from protoseq.harness.video import frames

# Open cells, test tasks, Table 1's mean paths, the first train task and the first test task.
TABLE = {
    "8x8": (64, 1000, (5.14, 5.49, 5.31), ((6, 3), (2, 7)), ((2, 0), (2, 3))),
    "16x16": (196, 1000, (18.04, 18.00, 17.98), ((14, 7), (4, 14)), ((5, 1), (14, 14))),
    "16x16_obstacles_15": (167, 210, (21.02, 21.35, 21.31), ((8, 14), (1, 1)), ((14, 11), (1, 2))),
    "16x16_obstacles_25": (147, 402, (21.63, 21.34, 21.54), ((10, 7), (1, 14)), ((13, 10), (1, 8))),
    "16x16_rooms": (160, 586, (20.93, 21.01, 21.02), ((8, 1), (8, 13)), ((3, 11), (13, 3))),
    "16x16_corridors": (64, 545, (12.84, 12.76, 13.14), ((5, 1), (1, 12)), ((14, 2), (9, 14))),
    "24x24": (484, 1000, (23.39, 23.26, 23.56), ((19, 21), (9, 2)), ((21, 11), (1, 21))),
    "24x24_obstacles_15": (412, 1000, (15.04, 14.58, 14.73), ((17, 12), (8, 1)), ((5, 20), (3, 8))),
    "24x24_obstacles_25": (
        363,
        1000,
        (15.8, 15.05, 15.11),
        ((10, 22), (18, 17)),
        ((15, 10), (4, 2)),
    ),
}
RANGES = [(1, 14), (16, 26), (20, 30), (20, 30), (20, 30), (10, 30), (20, 30), (10, 20), (10, 20)]


def flood(walls, start):
    """A plain breadth-first search, as a twin of the library's."""
    seen, queue = {start: 0}, [start]
    for r, c in queue:
        for cell in (r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1):
            inside = 0 <= cell[0] < walls.shape[0] and 0 <= cell[1] < walls.shape[1]
            if inside and not walls[cell] and cell not in seen:
                seen[cell] = seen[r, c] + 1
                queue.append(cell)
    return seen


def assert_sound(maze):
    tasks = [task for split in maze.splits.values() for task in split]
    assert all(maze.splits.values()) and len({task[:2] for task in tasks}) == len(tasks)
    assert all(
        maze.min_distance <= t.distance <= maze.max_distance <= maze.step_limit for t in tasks
    )
    for task in tasks[:: len(tasks) // 5 + 1]:
        assert flood(maze.walls, task.start)[task.goal] == task.distance


@pytest.mark.parametrize(("name", "distances"), list(zip(TABLE, RANGES)))
def test_task_table(name, distances):
    cells, tests, means, first_train, first_test = TABLE[name]
    env = gymnasium.make("maze_env:Maze-v0", maze=name, split="test").unwrapped
    splits = env.maze.splits
    assert (~env.walls).sum() == cells
    assert (env.maze.min_distance, env.maze.max_distance, env.maze.step_limit) == (*distances, 75)
    assert [len(tasks) for tasks in splits.values()] == [100, 100, tests]
    found = [np.mean([task.distance for task in tasks]) for tasks in splits.values()]
    assert found == pytest.approx(means, abs=0.01)
    assert (splits["train"][0][:2], env.tasks[0][:2]) == (first_train, first_test)
    assert_sound(env.maze)


def test_more_training_tasks_leave_the_rest_alone():
    few, many = (
        Maze("16x16_obstacles_15").splits,
        Maze("16x16_obstacles_15", train_size=2000).splits,
    )
    assert len(many["train"]) == 346 and many["train"][:100] == few["train"]
    assert (many["val"], many["test"]) == (few["val"], few["test"])


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("16x16_obstacles_15", ("obstacles", 16, 3, 0.15)),
        ("16x16_obstacles_25", ("obstacles", 16, 103, 0.25)),
        ("24x24_obstacles_15", ("obstacles", 24, 103, 0.15)),
        ("24x24_obstacles_25", ("obstacles", 24, 803, 0.25)),
        ("16x16_rooms", ("rooms", 16, 2024)),
        ("24x24", ("empty", 24)),
    ],
)
def test_generator_rebuilds_the_shipped_mazes(name, recipe):
    assert (generate(*recipe) == load_map(name).walls).all()


@pytest.mark.parametrize("kind", ["empty", "obstacles", "rooms", "corridors"])
@pytest.mark.parametrize("size", [6, 7, 13, 64])
def test_generated_mazes_are_connected(kind, size):
    for seed in range(2):
        walls = generate(kind, size, seed, share=0.25)
        assert walls.shape == (size, size) and walls[[0, -1]].all() and walls[:, [0, -1]].all()
        assert len(flood(walls, tuple(np.argwhere(~walls)[0]))) == (~walls).sum() > size
        if kind == "corridors":
            rows = np.flatnonzero(~walls[:, 1:-1].any(axis=1))
            assert 2 <= len(rows) <= 4 and np.diff(rows).min() > 1


@pytest.mark.parametrize("mode", ["ansi", "rgb_array"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Maze-v0", {}),
        ("Maze-v0", {"observation": "grid", "slip": 0.3}),
        ("RandomMaze-v0", {}),
        ("RandomMaze-v0", {"observation": "grid", "kind": "rooms", "size": 11}),
        ("Cliff-v0", {}),
    ],
)
def test_check_env_with_rendering(name, settings, mode):
    env = gymnasium.make(f"maze_env:{name}", render_mode=mode, **settings).unwrapped
    check_env(env)
    env.reset(seed=0)
    first = env.render()
    assert first.count("A") == 1 if mode == "ansi" else first.ndim == 3


@pytest.mark.parametrize("shape", [(3, 5), (9, 13), (7, 127), (1, 401)])
def test_frames_have_even_sides(shape):
    env = MazeEnv(np.zeros(shape), tasks=[((0, 0), (0, 1))], render_mode="rgb_array")
    env.reset()
    assert [side % 2 for side in env.render().shape[:2]] == [0, 0]


def test_a_slip_replaces_the_move_by_a_random_one():
    env, cells = MazeEnv("8x8", slip=0.4), []
    for seed in range(3000):
        env.reset(seed=seed, options={"start": (3, 3), "goal": (7, 7)})
        cells.append(env.step(0)[4]["cell"])
    shares = [cells.count(cell) / 3000 for cell in (19, 35, 26, 28)]  # up, down, left, right
    assert shares == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.025)


def test_random_mazes_never_share_a_layout_between_splits():
    """These settings have only 120 layouts, so chance alone would repeat them."""
    env = gymnasium.make("maze_env:RandomMaze-v0", size=6, share=0.13).unwrapped
    layouts = []
    for first in 0, 10_000, 20_000:
        layouts.append(set())
        for seed in range(first, first + 150):
            env.reset(seed=seed if first or not seed else None)
            [task] = env.tasks
            assert 1 <= flood(env.walls, task.start)[task.goal] == task.distance <= 30
            layouts[-1].add(env.walls.tobytes())
    assert min(map(len, layouts)) > 10 and len(set.union(*layouts)) == sum(map(len, layouts))
    with pytest.raises(UserError, match="too few layouts"):
        gymnasium.make("maze_env:RandomMaze-v0", kind="empty").reset(seed=10_000)


@pytest.mark.parametrize(("reward", "unit"), [("max-level", 1 / 14), ("map-size", 1 / 64)])
def test_rewards(reward, unit):
    env = MazeEnv("8x8", reward=reward)
    env.reset(options={"start": (0, 0), "goal": (1, 1)})
    outcomes = [env.step(move)[1:4] for move in (0, 2, 1, 3)]
    assert [r for r, _, _ in outcomes] == pytest.approx([-3 * unit, -3 * unit, -unit, 1])
    assert [ends for _, *ends in outcomes] == [[False, False]] * 3 + [[True, False]]


@pytest.mark.parametrize(("last", "ends"), [(0, (False, True)), (3, (True, False))])
def test_move_75_counts(last, ends):
    env = MazeEnv("8x8")
    env.reset(options={"start": (0, 0), "goal": (0, 1)})
    assert not any(any(env.step(0)[2:4]) for _ in range(74))
    assert env.step(last)[2:4] == ends


def test_grid_observation_and_rendering():
    env = MazeEnv("16x16_corridors", observation="grid", render_mode="ansi")
    obs, _ = env.reset(options={"start": (5, 1), "goal": (1, 12)})
    assert obs[:, 5, 1].tolist() == [10, 5, 0]
    obs = env.step(3)[0]
    cells = [obs[:, r, c].tolist() for r, c in [(5, 1), (5, 2), (1, 12), (0, 0), (5, 3)]]
    assert cells == [[11, 1, 0], [10, 5, 0], [8, 2, 0], [2, 7, 0], [1, 0, 0]]
    assert env.render().splitlines()[5] == "#SA............#"


def test_compact_observation():
    obs, _ = MazeEnv("16x16_corridors").reset(options={"start": (5, 1), "goal": (1, 2)})
    assert obs[:8].tolist() == [-0.5, 0.5, -1, -1, 0.125, 0.125, 0.5, 1]
    assert obs[8:57].reshape(7, 7)[3].tolist() == [1, 1, 1, 0, 0, 0, 0]  # the agent's row
    assert obs[57:73].tolist() == [1] * 5 + [0] * 11 and obs[73:89].sum() == 1


def test_bad_tasks_are_refused():
    with pytest.raises(UserError, match=r"\(0, 0\) is not an open cell"):
        MazeEnv().reset(options={"start": (0, 0), "goal": (5, 1)})
    with pytest.raises(UserError, match="no moves lead"):
        MazeEnv([[0, 1, 0]], tasks=[((0, 0), (0, 2))])


class Fixed(torch.nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.moves = torch.tensor(moves)

    def forward(self, obs):
        return self.moves.expand(len(obs), -1)


def scoring_of(maze):
    problem = Problem(maze_env.Args(), lambda _: MazeEnv(maze), maze)
    return ByTasks(Copies(problem, films=True))


def test_scores_by_hand():
    scoring = scoring_of(Maze("8x8", tasks=[((0, 0), (0, 3)), ((0, 0), (0, 1)), ((0, 0), (7, 7))]))
    episodes = scoring.play(Fixed([0, 3, 3, 4, 1]), scoring.episodes("test"), {})
    assert [e["plans"] for e in scoring.to_json(episodes)] == [["033", "03"], ["03"], ["033"] * 25]
    first, failed = (list(scoring.scores(each).values())[:3] for each in (episodes, episodes[2:]))
    assert first == pytest.approx([2 / 3, 0.55, 1.5]) and failed == [0, None, None]


def test_batched_episodes_agree_with_the_environment():
    class Noise(torch.nn.Module):
        def forward(self, obs):
            return torch.cat([torch.randint(4, (len(obs), 1)), torch.randint(5, (len(obs), 9))], 1)

    scoring = scoring_of((env := MazeEnv("8x8")).maze)
    episodes = scoring.play(Noise(), scoring.episodes("val"), {}, epsilon=0.2)
    assert 0 < scoring.scores(episodes)["asr"] < 1
    for episode in episodes:
        env.reset(options=episode.task._asdict())
        steps = [env.step(move) for plan in episode.plans for move in plan]
        assert not any(any(step[2:4]) for step in steps[:-1])
        assert steps[-1][2:4] == (episode.success, not episode.success)
        assert sum(step[1] for step in steps) == pytest.approx(episode.total_reward)


def test_frames_mark_the_decisions():
    scoring = scoring_of(Maze("8x8", tasks=[((0, 0), (0, 4))]))
    [episode] = scoring.play(Fixed([3, 3]), scoring.episodes("test"), {})
    *_, last = frames(scoring.copies, episode, {})
    centres = [last.getpixel((48 * column + 24, 24)) for column in range(4)]
    assert [colour == (243, 156, 18) for colour in centres] == [True, False, True, False]


def test_the_unmarked_and_the_local_image_are_parts_of_the_papers():
    envs = [MazeEnv("16x16_rooms", observation=name) for name in ("grid", "unmarked", "local")]
    rng, kinds = np.random.default_rng(0), set()
    for _ in range(20):
        start, goal = rng.permutation(np.argwhere(~envs[0].walls[:6, :6]))[:2]
        for env in envs:
            env.reset(options={"start": tuple(start), "goal": tuple(goal)})
        for move in rng.integers(4, size=10):
            whole, unmarked, local = (env.step(move)[0] for env in envs)
            assert (unmarked == np.where(whole[0] == 11, [[[1]], [[0]], [[0]]], whole)).all()
            walled = np.stack([np.pad(x, 3, constant_values=v) for x, v in zip(whole, (2, 7, 0))])
            row, column = divmod(envs[0].cell, 16)
            assert (local == walled[:, row : row + 7, column : column + 7]).all()
            kinds |= set(local[0].ravel())
    assert kinds == {1, 2, 8, 10, 11}


def test_a_side_slip_never_goes_back():
    env = maze_env.SideSlip(MazeEnv("8x8"), 0.4)
    env.reset(seed=0)
    for move, shares in (0, [0.6, 0, 0.2, 0.2]), (3, [0.2, 0.2, 0, 0.6]):
        made = np.bincount([env.action(move) for _ in range(3000)], minlength=4)
        assert made / 3000 == pytest.approx(shares, abs=0.03) and 0 in made


@pytest.mark.parametrize("walls", [[[0, 0, 0]], [[0, 0, 1, 0, 0]], np.zeros((2, 3)), np.eye(5)])
def test_tiny_and_disconnected_maps(walls):
    assert_sound(Maze(walls))


def test_too_few_pairs():
    with pytest.raises(UserError, match="three tasks"):
        Maze([[0, 0]])


def test_large_maps_sample_their_tasks():
    walls = np.random.default_rng(0).random((256, 256)) < 0.3
    maze = Maze(walls, test_size=200)
    assert_sound(maze)
    more = Maze(walls, train_size=150, test_size=200).splits
    assert more["train"][:100] == maze.splits["train"] and more["test"] == maze.splits["test"]


def test_step_limit_follows_the_range():
    assert Maze(np.zeros((1, 150)), max_distance=142).step_limit == 355
    with pytest.raises(UserError, match="--step-limit 20"):
        Maze("16x16", step_limit=20)


def test_places_are_the_encodings_of_the_actor_and_show_no_wall():
    task = {"start": (1, 2), "goal": (5, 3)}
    expected = gps.positional_encoding((7, 9), 32)[[1 * 9 + 2, 5 * 9 + 3]].flatten().numpy()
    for walls in np.zeros((7, 9)), np.eye(7, 9):
        env = maze_env.MazeEnv(walls, observation="places")
        obs, _ = env.reset(options=task)
        assert obs == pytest.approx(expected, abs=1e-6) and obs in env.observation_space
