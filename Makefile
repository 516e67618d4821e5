PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal
# The tests start many processes, and each would compile Esper anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-all lint docs bench gpu-check

run: .venv/.run
	$(BIN)/esper-train preset=digits

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.all
	$(PYTEST) -m slow

test-all: .venv/.all
	$(PYTEST)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python docs/reference.py

bench: .venv/.all
	$(BIN)/python -m experiments.benchmarks.bench $(ARGS)

gpu-check: .venv/.dev
	$(BIN)/pytest tests/cuda
	$(BIN)/python -m experiments.benchmarks.gpu_check

# Each of these three installs holds those before it.
.venv/.run .venv/.dev .venv/.all: .venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/install.py $*
	touch .venv/.run $(if $(filter all,$*),.venv/.dev) $@
