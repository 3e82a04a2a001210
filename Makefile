PYTHON ?= python3
VENV ?= .venv
# An extra requirement, such as jax==0.10.2.
JAX ?= jax
BIN := $(VENV)/bin

.PHONY: demo test test-all test-slow sweep truth conform table lint docs bench

demo: $(VENV)/installed
	$(BIN)/lastbit run examples/train.py

test: $(VENV)/group-test
	$(BIN)/python -m pytest -n 2

test-all: $(VENV)/group-test
	$(BIN)/python -m pytest -n 2 -m ""

test-slow: $(VENV)/group-test
	$(BIN)/python -m pytest -n 2 -m slow

sweep: $(VENV)/group-sweep
	$(BIN)/python -m tools.sweep

truth: $(VENV)/installed
	$(BIN)/python -m tools.truth

conform: $(VENV)/group-test
	$(BIN)/lastbit conform --results conformance.jsonl --html conformance.html

table: $(VENV)/installed
	$(BIN)/python -m tools.primitive_table

lint: $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/group-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site

bench: $(VENV)/group-bench
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable . "$(JAX)"
	touch $@

$(VENV)/group-%: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
