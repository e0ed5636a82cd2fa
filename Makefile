# Every target sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: test test-slow test-slurm test-gpu lint demo bench

test: .venv/dev
	$(BIN)/pytest

test-slow test-slurm test-gpu: test-%: .venv/dev
	$(BIN)/pytest -m $*

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/* slurm/*

demo: .venv/demo
	$(BIN)/python examples/digits.py

bench: .venv/dev
	$(BIN)/python benchmarks/run.py $(CASES)

.venv/dev .venv/demo: .venv/%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
