# Each target sets up .venv first, so that it works on a fresh machine.
PYTHON ?= python3
BOOTSTRAP := $(CURDIR)/.uv
UV ?= $(or $(shell command -v uv),$(BOOTSTRAP)/bin/uv)
BIN := .venv/bin

.PHONY: setup demo test test-unit test-floor lint lock

setup: .venv/installed

# From another directory, because pyenv would look for the version in .python-version, which uv has yet to install.
$(BOOTSTRAP)/bin/uv:
	cd / && $(PYTHON) -m venv $(BOOTSTRAP)
	$(BOOTSTRAP)/bin/pip install --quiet uv

# With CUDA_HOME set, fairseq would also compile CUDA extensions that mmnmt does not use.
.venv/installed: uv.lock pyproject.toml setup.py .python-version mmnmt/fairseq_integration/import_hook.py | $(filter /%,$(UV))
	@command -v $(firstword $(CXX)) >/dev/null || { \
		echo "fairseq is built from source, but the C++ compiler $(CXX) is missing; install g++ or set CXX" >&2; exit 1; }
	env -u CUDA_HOME UV_PROJECT_ENVIRONMENT=.venv $(UV) sync --locked
	touch $@

demo: setup
	$(BIN)/mmnmt demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-unit: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/unit

# The oldest supported Python and torch, from a wheel and outside the checkout. PYENV_VERSION lets uv find pyenv's 3.12.
test-floor: | $(filter /%,$(UV))
	PYENV_VERSION=3.12 $(UV) run --isolated --no-project --python 3.12 --with torch==2.11.0 --with . \
		--reinstall-package mmnmt --compile-bytecode bash tests/smoke.sh

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: | $(filter /%,$(UV))
	$(UV) lock --upgrade
