PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-quick test-slow test-gpu lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,serve]'
	touch $@

demo: install
	$(BIN)/python train.py

test: install
	$(MAKE) --jobs 2 lint test-quick

# One thread a worker: more would fight over the cores.
test-quick: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: install
	$(BIN)/python -m pytest --quiet -m slow

# Without a GPU, the tests run under its rules and the benchmark is small.
test-gpu: install
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest --quiet tests/test_cuda.py
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu
