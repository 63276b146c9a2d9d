PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without bytecode, every import of torch_xla takes over 15 s.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt

.PHONY: setup demo lint test test-all bench

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/python -m xlatrain recipes/digits.yaml cores=8

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

bench: setup
	$(INSTALL) -e ".[bench]"
	$(BIN)/python -m benchmarks

test-all: lint
	$(BIN)/pytest -n 2 --dist loadgroup -m ""
