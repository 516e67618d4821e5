PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test test-slow lint bench

run: $(READY)
	$(BIN)/esper-train preset=digits

test: $(READY)
	$(BIN)/pytest -m "not slow" -n auto --maxprocesses 4 --dist worksteal

test-slow: $(READY)-extras
	$(BIN)/pytest -m slow

lint: $(READY)-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m experiments.bench

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@

$(READY)-extras: $(READY)
	$(BIN)/pip install -e ".[joblib,optuna,ray,slurm]"
	touch $@
