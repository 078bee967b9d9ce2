PYTHON ?= python3
BIN := .venv/bin
# What `test-fast` runs: the unit tests, and an event's path from the emit to the inbox.
TESTS ?= tests/unit tests/integration/receiving \
	$(patsubst %,tests/integration/sending/test_%.py,attempts deliveries endpoints events python_api routing schedule)

.PHONY: demo test test-fast lint generate

demo: .venv/.installed
	$(BIN)/hookctl demo

test: .venv/.installed-dev .venv/schemathesis/.installed
	$(BIN)/pytest -q -n 8 --dist worksteal

test-fast: .venv/.installed-dev
	$(BIN)/pytest -q -n 4 --dist worksteal -m 'not slow' $(TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The shell completions and the command reference; a test fails when they are out of date.
generate: .venv/.installed
	$(BIN)/python scripts/generate.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/.installed

.venv/schemathesis/.installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --without-pip .venv/schemathesis
	$(BIN)/pip --python .venv/schemathesis/bin/python install --quiet --no-compile --group schemathesis
	touch $@
