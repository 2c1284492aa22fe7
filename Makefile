PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/ready
	$(BIN)/python gps.py --env-id 16x16_corridors --use-gumbel

test: .venv/ready
	$(BIN)/python -m pytest -n auto

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@
