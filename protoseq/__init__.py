"""The code beside the scripts: `harness` makes one run, and `reports` compares many.

The wheel puts the scripts and `experiments` into this package. In a checkout they lie one folder
up, so that folder is searched too, and `protoseq.gps` is the script's name everywhere.
"""

from pathlib import Path

if not Path(__file__).with_name("gps.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
