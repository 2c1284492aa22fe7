"""Make this folder's files. Run it here, with a checkout of the release on PYTHONPATH."""

import dataclasses
import importlib
import json
import shutil
from pathlib import Path
from unittest import mock

import evaluate
import gps_pretrain_decoder
import maze_env

SMALL = "--total-timesteps 600 --learning-starts 100 --exploration-steps 300 --no-cuda"
SMALL += " --val-frequency 200 --val-size 5 --test-size 30 --buffer-size 16"
SMALL += " --batch-size 8 --save-seconds 0"
MAZE = "--env-id 8x8 --train-size 10"
IMAGE = "--preset paper --batch-size 16 --train-frequency 16 --env-id map.txt"
TAXI = "--env-id Taxi-v4 --step-limit 10"
commands = {}


def run(folder, name, flags):
    layers = "--actor-layers 4 --critic-layers 4" if "gps" in name else "--layers 4"
    commands[folder] = [name, *f"{SMALL} {layers} {flags}".split()]
    script = importlib.import_module(name)
    script.train(script.parse_args([*commands[folder][1:], "--run-dir", f"stored/{folder}"]))


for name in "dqn", "dar", "temporl", "dqn_her":
    run(name, name, MAZE)
for name in "gps", "gps_her":
    run(name, name, f"{MAZE} --use-gumbel")
run("paper", "gps", f"{IMAGE} --use-gumbel --position-size 8")
run("paper_dqn", "dqn", IMAGE)
run("best", "gps_plus", MAZE)
run("tiles", "gps_plus", "--preset tiles --env-id FrozenLake-v1")
run("control", "gps_plus", "--env-id Acrobot-v1 --step-limit 20")
run("plain", "gps_plus", f"{MAZE} --preset fast --use-gumbel")
for name in "dqn", "dar", "temporl", "gps", "gps_plus":
    run(f"taxi_{name}", name, TAXI)
run("continuous", "gps_continuous_action", "--decoder-steps 5 --sequence-length 3 --step-limit 8")
with mock.patch.object(maze_env.Run, "finish", lambda *_: None):
    run("unfinished", "gps", f"{MAZE} --use-gumbel --seed 2")
    run("unfinished_plus", "gps_plus", f"{MAZE} --seed 2")
evaluate.main(evaluate.Args((Path("stored"),), export=Path("export")))
sizes = {"sequence_length": 3, "latent_size": 5}
gps_pretrain_decoder.train(gps_pretrain_decoder.Args(output="decoder.pt", steps=300, **sizes))

presets = {
    name: {key: dataclasses.asdict(script.Args(preset=key)) for key in script.PRESETS}
    for name in ["gps", "dqn", "dar", "temporl"]
    for script in [importlib.import_module(name)]
}
Path("release.json").write_text(json.dumps({"commands": commands, "presets": presets}))
shutil.rmtree("runs")
for path in [*Path().glob("stored/*/events.*"), *Path().glob("stored/*/.lock")]:
    path.unlink()
