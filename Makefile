PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK ?= requirements.lock

.PHONY: install demo test test-cluster lint test-newest lock gpu-check

install: $(VENV)/installed

# pip comes first, because older ones cannot hold the build tools to the lock.
$(VENV)/installed: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --build-constraint $(LOCK) --editable '.[dali,deepspeed,dev]'
	touch $@

demo: install
	$(BIN)/fastnoisy demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

# Real Slurm and two networked nodes, all inside namespaces. Where they cannot run, it says why and succeeds.
test-cluster: install
	OMP_NUM_THREADS=1 tests/cluster/run.sh $(BIN)/python -m pytest tests/cluster/slurm_jobs.py tests/cluster/two_hosts.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The newest releases that pyproject.toml allows, in an environment of their own.
test-newest:
	rm -rf .venv-newest
	$(MAKE) lint test VENV=.venv-newest LOCK=/dev/null

# Moves the lock to those releases, once they have passed.
lock: test-newest
	.venv-newest/bin/python -m pip freeze --all --exclude-editable > requirements.lock

# Installs nothing, because GPU machines bring their own torch and often have no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)
