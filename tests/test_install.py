import ast
import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, command, python

IN_ONE_PROCESS = """
import runpy, sys, gymnasium
for line in sys.stdin:
    name, *sys.argv[1:] = line.split()
    runpy.run_module(name, run_name="__main__", alter_sys=True)
    print("END")
print(len(gymnasium.make("maze_env:Maze-v0", split="test").unwrapped.tasks))
"""


def unpacked(kind):
    pytest.importorskip("hatchling")
    program = f"import hatchling.build as b; b.build_{kind}({os.getcwd()!r})"
    assert python("-c", program, cwd=ROOT).returncode == 0
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    return {name for name in os.listdir("site") if "dist-info" not in name}


def test_wheel_works_outside_the_checkout():
    assert unpacked("wheel") == {"maze_env.py", "mazes", "protoseq"}
    scripts = {path.name for path in ROOT.glob("*.py")} - {"maze_env.py"}
    assert scripts <= set(os.listdir("site/protoseq"))
    shutil.copy("site/protoseq/gps.py", "my_gps.py")
    short = "--use-gumbel --total-timesteps 100 --val-size 1 --test-size 1"
    printed = {
        f"protoseq.gps {short}": "Test: ASR",
        "protoseq.evaluate runs/ --replay": "| GPS ",
        f"my_gps {short}": "Test: ASR",
        "protoseq.experiments.sweep --dry-run": str(Path("protoseq/gps.py")),
        "protoseq.experiments.paper replay --dry-run": "24 runs",
        "protoseq.experiments.plot curves runs/": "Wrote",
        "protoseq.evaluate shipped --video a.gif": "Wrote",
        f"protoseq.gps_plus --env-id CartPole-v1 {short}": "Test: return",
        "mazes.generate empty --size 4": "#..#",
    }
    env = os.environ | {"PYTHONPATH": os.path.abspath("site")}
    done = python("-c", IN_ONE_PROCESS, input="\n".join(printed), env=env)
    *outputs, tasks = done.stdout.split("END\n")
    assert tasks == "545\n", done.stderr
    for expected, output in zip(printed.values(), outputs, strict=True):
        assert expected in output


SHORTER = {
    "evaluate.py": [],
    "gps_continuous_action.py": ["--decoder-steps=5", "--total-timesteps=50", "--test-size=1"],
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
        command(first if first == "-m" else ROOT / first, *words, *extra)
    assert list(Path("runs").glob("*/test.json"))


def imports(path):
    """The modules of the project that a file imports, other than those of its own folder."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    scripts = {path.stem for path in ROOT.glob("*.py")} - {"maze_env", "evaluate"}
    layers = [
        ["mazes"],
        ["adapt"],
        ["harness"],
        ["reports"],
        ["maze_env"],
        [*scripts, "evaluate"],
        ["experiments"],
    ]
    height = {name: k for k, names in enumerate(layers) for name in names}
    for pattern in "*.py", "mazes/*.py", "protoseq/*/*.py", "experiments/*.py":
        for path in ROOT.glob(pattern):
            own = path.stem if path.parent == ROOT else path.parent.name
            found = {name.removeprefix("protoseq.").split(".")[0] for name in imports(path)}
            found = found & height.keys() - {own}
            assert all(height[name] < height[own] for name in found), path
            assert own not in scripts or found == {"maze_env"}, path
    assert python("-c", "import sys, mazes; sys.exit('torch' in sys.modules)").returncode == 0


def test_an_editable_install_points_at_the_checkout():
    unpacked("editable")
    program = "import site; site.addsitedir('site'); from protoseq import gps as g"
    done = python("-c", program + "; print(g.__file__, g.maze_env.__file__)", env=None)
    assert done.stdout.split() == [str(ROOT / "gps.py"), str(ROOT / "maze_env.py")], done.stderr
