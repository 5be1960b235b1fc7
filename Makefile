PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin
SPEED_BENCHMARKS = $(basename $(notdir $(wildcard benchmarks/speed_*.py)))

# Compiling only the modules that get imported, and keeping the result, saves minutes of installing.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test checks pytest doc bench bench-gpu install-check test-oldest

demo: $(VENV)/.plot
	$(BIN)/python doc/demo.py

# The checks use one core, so they run beside the tests.
test: $(VENV)/.test
	$(MAKE) --jobs=2 --no-print-directory checks pytest

checks: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q

doc: $(VENV)/.doc
	$(BIN)/sphinx-build --fail-on-warning --builder html doc doc/_build/html

# torchensemble asks for torchvision, which it does not use here and which would replace torch.
bench: $(VENV)/.bench
	$(BIN)/pip install --quiet --no-deps torchensemble
	set -e; for name in $(SPEED_BENCHMARKS); do OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.$$name; done

bench-gpu: $(VENV)/.test
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(BIN)/pytest -q tests/test_devices.py tests/test_saved_models.py
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.collages_table1 --device cuda --members 128

install-check:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/install-check

# The README prints exact figures, which need the current scikit-learn's trees.
test-oldest: $(OLDEST_VENV)/.test
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/pytest -n 2 --dist worksteal -q tests skunderspec doc

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.plot $(VENV)/.test $(VENV)/.doc $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# Each lower bound in pyproject.toml becomes an exact version. The oldest scikit-learn cannot read
# the column names of polars 2.
$(OLDEST_VENV)/.test: pyproject.toml
	$(PYTHON) -m venv $(OLDEST_VENV)
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | grep -v setuptools | sed 's/>=/==/' > $(OLDEST_VENV)/oldest.txt
	$(OLDEST_VENV)/bin/pip install --quiet --constraint $(OLDEST_VENV)/oldest.txt --editable ".[test]" "polars<2"
	touch $@
