PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs benchmarks

demo: $(VENV)/.installed
	$(BIN)/srforge demo

# One thread for each worker: the tests are small, and there is a worker for each core.
test: $(VENV)/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails the build.
docs: $(VENV)/.installed-docs
	PATH="$(abspath $(BIN)):$$PATH" zensical build --strict --clean

benchmarks: $(VENV)/.installed-benchmarks
	$(BIN)/python -m benchmarks.metrics

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@
