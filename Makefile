PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test lint benchmark

setup: $(VENV)/installed

$(VENV)/installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/mhr train --config=demo --workdir=runs/demo

test: setup
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# As in: make benchmark FLAGS='--data=hotpot_dev.json --model=facebook/bart-base'
benchmark: setup
	$(BIN)/pip install --quiet --editable '.[peers]'
	$(BIN)/python benchmarks/speed.py $(FLAGS)
