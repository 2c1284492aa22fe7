"""Make this folder's files. Run it here, with a checkout of the release on PYTHONPATH."""

import dataclasses
import importlib
import inspect
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import evaluate
import gps_pretrain_decoder
import maze_env

SCRIPTS = ["gps", "dqn", "dar", "temporl", "gps_her", "dqn_her", "gps_continuous_action"]
MODULES = [*SCRIPTS, "gps_pretrain_decoder", "temporl_tabular", "evaluate", "maze_env"]
MODULES += [f"experiments.{name}" for name in ("paper", "plot", "speed", "sweep", "tables")]
MODULES += ["mazes.generate"]
SMALL = "--total-timesteps 600 --learning-starts 100 --exploration-steps 300 --no-cuda"
SMALL += " --val-frequency 200 --val-size 5 --test-size 30 --buffer-size 16"
SMALL += " --batch-size 8 --save-seconds 0"
MAZE = "--env-id 8x8 --train-size 10"
PASSED_ON = re.findall(r"\w+", " ".join(re.findall(r"(?m)^(.+) = _", inspect.getsource(maze_env))))
commands = {}


def run(folder, name, flags):
    layers = "--actor-layers 4 --critic-layers 4" if "gps" in name else "--layers 4"
    commands[folder] = [name, *f"{SMALL} {layers} {flags}".split()]
    script = importlib.import_module(name)
    script.train(script.parse_args([*commands[folder][1:], "--run-dir", f"stored/{folder}"]))


def parameters(value):
    return list(inspect.signature(value).parameters)


def interface(name):
    """Each public name, with its parameters and those of its public methods."""
    module, found = importlib.import_module(name), {}
    for key, value in vars(module).items():
        home = getattr(value, "__module__", "")
        passed_on = name == "maze_env" and key in PASSED_ON
        constant = key.isupper() and key not in ("F", "TYPE_CHECKING") and "." not in name
        if key.startswith("_") or not (home == name or passed_on or constant):
            continue
        found[key] = parameters(value) if inspect.isfunction(value) else []
        if inspect.isclass(value) and not issubclass(value, Exception):
            found[key] = parameters(value)
            for method, function in vars(value).items():
                if inspect.isfunction(function) and not method.startswith("_"):
                    found[f"{key}.{method}"] = parameters(function)
        if dataclasses.is_dataclass(value):
            found[key] = [field.name for field in dataclasses.fields(value)]
    return found


for name in SCRIPTS[:-1]:
    run(name, name, MAZE + " --use-gumbel" * ("gps" in name))
run("paper", "dqn", "--preset paper --batch-size 8 --train-frequency 16 --env-id map.txt")
run("best", "gps", f"{MAZE} --preset best --slip 0.1")
run("samples", "gps", f"{MAZE} --num-samples 4")
run("control", "gps", "--env-id FrozenLake-v1 --use-gumbel --env-kwargs is_slippery=False")
run("continuous", SCRIPTS[-1], "--decoder-steps 5 --sequence-length 3 --step-limit 8")
with mock.patch.object(maze_env.Run, "finish", lambda *_: None):
    run("unfinished", "gps", f"{MAZE} --use-gumbel --seed 2")
evaluate.main(evaluate.Args((Path("stored"),), export=Path("export")))
sizes = {"sequence_length": 3, "latent_size": 5}
gps_pretrain_decoder.train(gps_pretrain_decoder.Args(output="decoder.pt", steps=300, **sizes))

for name in SCRIPTS:
    shutil.copy(Path(maze_env.__file__).with_name(f"{name}.py"), f"{name}.py.txt")
presets = {
    name: {key: dataclasses.asdict(args) for key, args in vars(script)["PRESETS"].items()}
    for name in SCRIPTS[:4]
    for script in [importlib.import_module(name)]
}
names = {name: interface(name) for name in MODULES}
release = {"commands": commands, "presets": presets, "names": names}
Path("release.json").write_text(json.dumps(release))
shutil.rmtree("runs")
for path in [*Path().glob("stored/*/events.*"), *Path().glob("stored/*/.lock")]:
    path.unlink()
