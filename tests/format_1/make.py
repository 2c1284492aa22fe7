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

SCRIPTS = ["gps", "dqn", "dar", "temporl", "gps_her", "dqn_her"]
SMALL = "--env-id 8x8 --total-timesteps 600 --learning-starts 100 --exploration-steps 300 --no-cuda"
SMALL += " --val-frequency 200 --train-size 10 --val-size 5 --test-size 30 --buffer-size 16"
SMALL += " --batch-size 8 --save-seconds 0"
commands = {}


def run(folder, name, flags=""):
    layers = "--use-gumbel --actor-layers 4 --critic-layers 4" if "gps" in name else "--layers 4"
    commands[folder] = [name, *f"{SMALL} {layers} {flags}".split()]
    script = importlib.import_module(name)
    script.train(script.parse_args([*commands[folder][1:], "--run-dir", f"stored/{folder}"]))


for name in SCRIPTS:
    run(name, name)
run("paper", "dqn", "--preset paper --batch-size 8 --train-frequency 16 --env-id map.txt")
with mock.patch.object(maze_env.Run, "finish", lambda *_: None):
    run("unfinished", "gps", "--seed 2")
evaluate.main(evaluate.Args((Path("stored"),), export=Path("export")))
sizes = {"sequence_length": 3, "latent_size": 5}
gps_pretrain_decoder.train(gps_pretrain_decoder.Args(output="decoder.pt", steps=300, **sizes))

presets = {
    name: {key: dataclasses.asdict(args) for key, args in vars(script)["PRESETS"].items()}
    for name in SCRIPTS[:4]
    for script in [importlib.import_module(name)]
}
release = {"commands": commands, "presets": presets}
Path("release.json").write_text(json.dumps(release))
shutil.rmtree("runs")
for path in [*Path().glob("stored/*/events.*"), *Path().glob("stored/*/.lock")]:
    path.unlink()
