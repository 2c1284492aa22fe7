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
commands = {}


def run(folder, name, flags):
    layers = "--actor-layers 4 --critic-layers 4" if "gps" in name else "--layers 4"
    commands[folder] = [name, *f"{SMALL} {layers} {flags}".split()]
    script = importlib.import_module(name)
    script.train(script.parse_args([*commands[folder][1:], "--run-dir", f"stored/{folder}"]))


run("gps", "gps", f"{MAZE} --use-gumbel")
image = "--batch-size 16 --train-frequency 16 --env-id map.txt --position-size 8"
run("paper", "gps", f"--preset paper --use-gumbel {image}")
run("best", "gps", f"{MAZE} --preset best")
run("tiles", "gps", "--preset tiles --env-id FrozenLake-v1")
run("control", "gps", "--env-id Acrobot-v1 --use-gumbel --step-limit 20")
run("samples", "gps", f"{MAZE} --num-samples 4")
run("idle", "gps", f"{MAZE} --use-gumbel --pick-noise 0.1 --seed 3")
run("taxi", "dqn", "--env-id Taxi-v4 --step-limit 10")
run("clamped", "dqn", "--env-id CartPole-v1 --preset fast")
sizes = "--decoder-steps 5 --sequence-length 3 --step-limit 8"
run("continuous", "gps_continuous_action", f"{sizes} --preset mujoco --normalize-moves 300")
with mock.patch.object(maze_env.Run, "finish", lambda *_: None):
    run("unfinished", "gps", f"{MAZE} --preset best --seed 2")
evaluate.main(evaluate.Args((Path("stored"),), export=Path("export")))
sizes = {"sequence_length": 3, "latent_size": 5}
gps_pretrain_decoder.train(gps_pretrain_decoder.Args(output="decoder.pt", steps=300, **sizes))

presets = {
    name: {key: dataclasses.asdict(args) for key, args in vars(script)["PRESETS"].items()}
    for name in ["gps", "dqn", "dar", "temporl"]
    for script in [importlib.import_module(name)]
}
Path("release.json").write_text(json.dumps({"commands": commands, "presets": presets}))
shutil.rmtree("runs")
for path in [*Path().glob("stored/*/events.*"), *Path().glob("stored/*/.lock")]:
    path.unlink()
