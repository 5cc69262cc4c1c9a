PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint setup

train: setup
	$(BIN)/python train.py recipe=ctc_conformer

test: setup
	@# Many tests start a process, and each would compile the source again where bytecode is not written.
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Harken needs Python 3.11 or newer. Run: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev,onnx]'
	@# flashlight-text has no wheel for every Python. Without it, the n-gram tests skip, and .ci/run fails.
	$(BIN)/python -m pip install --constraint constraints.txt --only-binary :all: flashlight-text \
		|| echo "Warning: flashlight-text did not install, so the n-gram tests will be skipped." >&2
	touch $@
