# Every target sets up what it needs in .venv, but test-frameworks in .venv-frameworks.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: test test-faults test-slow test-slurm test-gpu test-frameworks lint demo bench

test: .venv/dev
	$(BIN)/pytest --numprocesses 2

test-faults: .venv/dev
	$(BIN)/pytest --numprocesses 2 -m faults

test-slow test-slurm test-gpu: test-%: .venv/dev
	$(BIN)/pytest -m $*

test-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/pytest tests/libraries

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run benchmarks/over-link launch/* slurm/*

demo: .venv/demo
	$(BIN)/python examples/digits.py

bench: .venv/dev
	$(BIN)/python benchmarks/run.py $(CASES)

.venv/torch:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	touch $@

.venv/demo: .venv/torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[demo]'
	touch $@

# s3fs needs one exact botocore, and moto takes any boto3. Left to match the two, pip searches for ages.
.venv/dev: .venv/torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[s3]'
	$(BIN)/pip install --quiet "boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# torch is named again so that pip picks a torchvision for it, and does not replace it.
.venv-frameworks/ready: pyproject.toml $(wildcard tests/libraries/requirements*.txt)
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet '$(TORCH)'
	$(@D)/bin/pip install --quiet '$(TORCH)' --editable . --requirement tests/libraries/requirements.txt
	$(@D)/bin/pip install --quiet --no-deps --requirement tests/libraries/requirements-no-deps.txt
	touch $@
