PYTHON ?= python3
VENV ?= .venv
# The pin is for this environment alone. The package takes any torch from 2.11 on.
TORCH ?= 2.13.0
SEEDS ?= 5000
JOBS ?= 16
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest -q
PARALLEL := -n auto --maxprocesses 16 --dist worksteal

.PHONY: demo quick test test-verify test-benchmarks test-oldest test-newest random-graphs families lint benchmark

demo: $(READY)
	$(BIN)/python -m xpu_extension demo

quick: $(READY)
	$(PYTEST) $(PARALLEL) -m quick tests/verify

test: $(READY)
	$(MAKE) -j2 --output-sync test-verify test-benchmarks

test-verify: $(READY)
	$(PYTEST) $(PARALLEL) tests/verify

test-benchmarks: $(READY)
	$(PYTEST) tests/benchmark

test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=2.11.0

# The benchmarks need torch_geometric, which cannot be imported on this version.
test-newest:
	$(MAKE) test-verify VENV=.venv-newest TORCH=2.16.0

random-graphs: $(READY)
	$(BIN)/python -m tests.verify.compiler.random_graphs --seeds $(SEEDS) --jobs $(JOBS)

families: $(READY)
	$(BIN)/python -m tests.verify.compiler.families --jobs $(JOBS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m tests.benchmark

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable ".[test,benchmark,recipes,lint]"
	touch $@
