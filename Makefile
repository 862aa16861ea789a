PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint benchmark soak gpu-check

demo: .venv/core
	$(BIN)/python examples/demo/demo.py

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/dev
	$(BIN)/pytest -n 3 --dist loadfile -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev
	$(BIN)/python -m benchmarks

soak: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m support.soak

gpu-check: .venv/dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'error: gpu-check needs a CUDA device.')"
	$(BIN)/pytest tests/training/test_cuda.py tests/integrations/test_parity.py
	$(BIN)/python -m benchmarks speed --cuda

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/core
	$(PIP) --editable ".[dev]"
	touch $@
