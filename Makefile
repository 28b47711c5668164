PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint benchmark

demo: $(READY)
	$(BIN)/python -m xpu_extension demo

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 16 --dist worksteal tests/verify
	$(BIN)/python -m pytest -q tests/benchmark

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m tests.benchmark

# The pin is for this environment alone. The package takes any torch from 2.11 on.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[test,benchmark,lint]"
	touch $@
