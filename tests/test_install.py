import ast
import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, python


def test_wheel_works_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert {name for name in os.listdir("site") if "dist-info" not in name} == {
        "maze_env",
        "protoseq",
    }
    scripts = {path.name for path in ROOT.glob("*.py")} - {"maze_env.py"}
    assert scripts <= set(os.listdir("site/protoseq"))

    def run(*words):
        done = python(*words, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
        assert done.returncode == 0, done.stderr
        return done.stdout

    short = ["--env-id", "16x16_corridors", "--use-gumbel", "--total-timesteps", "100"]
    assert "Test: ASR" in run("-m", "protoseq.gps", *short)
    assert "| GPS " in run("-m", "protoseq.evaluate", "runs/", "--replay")
    assert "Test: ASR" in run(shutil.copy("site/protoseq/gps.py", "my_gps.py"), *short)
    assert "protoseq/gps.py" in run("-m", "protoseq.experiments.sweep", "--dry-run").replace(
        "\\", "/"
    )
    assert "24 runs" in run("-m", "protoseq.experiments.paper", "replay", "--dry-run")
    assert "Wrote" in run("-m", "protoseq.experiments.plot", "curves", "runs/")
    assert "Wrote" in run("-m", "protoseq.evaluate", "shipped", "--video", "a.gif")
    short = ["--total-timesteps", "100", "--val-size", "1", "--test-size", "1"]
    assert "Test: return" in run("-m", "protoseq.gps", "--env-id", "CartPole-v1", *short)
    program = "import gymnasium; env = gymnasium.make('maze_env:Maze-v0', split='test')"
    program += "; print(len(env.unwrapped.tasks))"
    assert run("-c", program).strip() == "545"


SHORTER = {
    "evaluate.py": [],
    "mazes.generate": [],
    "gps_pretrain_decoder.py": ["--steps", "10"],
    "temporl_tabular.py": ["--episodes", "3", "--num-seeds", "1"],
    "experiments.paper": ["--dry-run"],
    "experiments.tables": [],
    "experiments.plot": ["--help"],  # test_experiments.py draws them all
}


def test_readme_commands_run():
    lines = re.findall(
        r"^python (?!-m (?:venv|pip|pytest|protoseq))(.*)",
        (ROOT / "README.md").read_text("utf-8"),
        re.M,
    )
    assert len(lines) >= 5
    for line in dict.fromkeys(lines):
        first, *words = shlex.split(line, comments=True)
        extra = SHORTER.get(
            words[0] if first == "-m" else first,
            ["--total-timesteps", "50", "--test-size", "5", "--val-size", "2"],
        )
        words = [ROOT / word if word.startswith("results") else word for word in words]
        done = python(first if first == "-m" else ROOT / first, *words, *extra)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
    assert list(Path("runs").glob("*/test.json"))


def imports(path):
    """The top-level names that a file imports, also as a sibling of its package."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            assert all(alias.name != "*" for alias in node.names), path
            if node.level != 1:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                yield from (name.split(".")[0] for name in names)


def test_imports_point_one_way():
    scripts = {path.stem for path in ROOT.glob("*.py")} - {"maze_env"}
    ours = scripts | {"maze_env", "mazes", "harness", "reports", "experiments"}
    allowed = dict.fromkeys((f"{name}.py" for name in scripts), {"maze_env"}) | {
        "experiments/*.py": scripts | {"maze_env"},
        "maze_env.py": {"reports", "harness", "mazes"},
        "reports/*.py": {"harness", "mazes"},
        "harness/*.py": {"mazes"},
        "mazes/*.py": set(),
    }
    for pattern, below in allowed.items():
        found = {name for path in ROOT.glob(pattern) for name in imports(path)}
        assert found and found & ours <= below, pattern
    assert python("-c", "import sys, mazes; sys.exit('torch' in sys.modules)").returncode == 0


def test_an_editable_install_points_at_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    program = f"import hatchling.build as b; b.build_editable({str(tmp_path)!r})"
    assert python("-c", program, cwd=ROOT).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    program = "import site; site.addsitedir('site'); import protoseq.gps as g"
    done = python("-c", program + "; print(g.__file__, g.maze_env.__file__)", env=None)
    assert done.stdout.split() == [str(ROOT / "gps.py"), str(ROOT / "maze_env.py")], done.stderr
