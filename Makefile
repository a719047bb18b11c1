PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 12 --dist worksteal
# Without cached bytecode, each process that the tests start would compile torch's Python anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint wheel-check

demo: .venv/installed
	$(BIN)/pathsum align examples/sample.flac examples/sample.txt

test: .venv/installed
	$(PYTEST) -m "not slow"

test-all: .venv/installed
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/installed
	.ci/check-wheel

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch $@
