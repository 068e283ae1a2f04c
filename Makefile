PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint requirements.lock

.PHONY: train test test-thorough test-lengthy test-all quick lint gpu-check
.PHONY: test-device test-oldest test-newest lock

train: .venv/.base
	$(BIN)/python src/train.py $(value ARGS)

# Three workers, even on two cores: many tests wait for a timeout or for SLURM.
IN_PARALLEL := pytest --numprocesses=3 --dist=loadgroup
PYTEST := $(BIN)/python -m $(IN_PARALLEL)

test: .venv/.dev
	$(PYTEST) -m "not thorough and not lengthy" $(value ARGS)

test-thorough: .venv/.dev
	$(PYTEST) -m "thorough and not lengthy" $(value ARGS)

test-lengthy: .venv/.dev
	$(PYTEST) -m lengthy $(value ARGS)

# The tests for a GPU, on the made-up one of tests/spare. Then some on one like Apple's.
test-device: .venv/.dev
	SPARE_DEVICE=gpu $(PYTEST) -m "gpu and not lengthy" $(value ARGS)
	SPARE_DEVICE=laptop $(PYTEST) tests/engine/test_device.py -k "shipped or float64 or moves"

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

# ---- Versions. All other targets install those of requirements.lock.

lock: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version=3.11 \
		--no-header --no-annotate --quiet --output-file=requirements.lock $(value ARGS)

# Each lower bound of what users install, as an exact version.
FLOORS = sed -n '/^dependencies/,/^hf/p' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+'
test-oldest: WANTED = $(subst >=,==,$(shell $(FLOORS)))
test-newest: WANTED = --upgrade 'hydra-core>=1.4.0rc1' 'hydra-optuna-sweeper>=1.4.0rc1'
test-oldest test-newest: $(BIN)/uv
	$(BIN)/uv venv --allow-existing --python=$(BIN)/python .venv/$@
	$(BIN)/uv pip install --python=.venv/$@ --compile-bytecode --editable '.[dev]' $(WANTED)
	.venv/$@/bin/python -m $(IN_PARALLEL) -m "not thorough and not lengthy" $(value ARGS)

$(BIN)/uv: | $(BIN)/python
	$(INSTALL) uv

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info[:2] <= (3, 13) \
		else "This needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.base

.venv/.benchmark: .venv/.dev
	$(INSTALL) --editable '.[dev,benchmark]'
	touch $@
