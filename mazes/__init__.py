"""The benchmark behind `maze_env`, one job a file. Nothing here imports a script."""
