PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-thorough test-lengthy test-all quick lint gpu-check

train: .venv/.base
	$(BIN)/python src/train.py $(value ARGS)

# Three workers, even on two cores: many tests wait for a timeout or for SLURM.
PYTEST := $(BIN)/python -m pytest --numprocesses=3 --dist=loadgroup

test: .venv/.dev
	$(PYTEST) -m "not thorough and not lengthy" $(value ARGS)

test-thorough: .venv/.dev
	$(PYTEST) -m "thorough and not lengthy" $(value ARGS)

test-lengthy: .venv/.dev
	$(PYTEST) -m lengthy $(value ARGS)

test-all: .venv/.dev
	$(PYTEST) $(value ARGS)

quick: .venv/.dev
	$(BIN)/python -m pytest --numprocesses=2 -m "not slow" $(value ARGS)

gpu-check: .venv/.benchmark
	$(BIN)/python scripts/gpu_check.py $(value ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# The link lets mypy see src/ under the name that tasks import.
	@mkdir -p .venv/typed && ln -sfn ../../src .venv/typed/instep
	MYPYPATH=.venv/typed $(BIN)/mypy --package instep
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info[:2] <= (3, 13) \
		else "This needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/.base

.venv/.benchmark: .venv/.dev
	$(BIN)/python -m pip install --editable '.[dev,benchmark]'
	touch $@
