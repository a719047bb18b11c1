PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, each process that the tests start would compile torch's Python anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint wheel-check

demo: .venv/installed
	$(BIN)/pathsum align examples/sample.flac examples/sample.txt

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 12 --dist worksteal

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
