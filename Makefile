# Each target first makes .venv, with the GPU packages if this machine has an NVIDIA driver.
PYTHON ?= python3
GPU := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA[A-Z ]* Version: *12\..*/cuda12/p; s/.*CUDA[A-Z ]* Version: *1[3-9]\..*/cuda13/p')
# The tests' PyTorch is built for CUDA 13.
TEST_GPU := $(filter cuda13,$(GPU))
BIN := .venv/bin
comma := ,
# In the default mode, a script beside the clone would import the clone's folder as the package.
INSTALL := $(BIN)/pip install -q --config-settings editable_mode=compat -e

.PHONY: demo test coverage lint stress fuzz sanitize

demo: .venv/demo$(GPU).ready
	$(BIN)/python benchmarks/demo.py $(if $(MATRIX),"$(MATRIX)")

test: .venv/test$(TEST_GPU).ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

coverage: .venv/test$(TEST_GPU).ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --cov

lint: .venv/test$(TEST_GPU).ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

stress: .venv/test$(TEST_GPU).ready
	$(BIN)/python tests/stress.py 100000

fuzz: .venv/test$(TEST_GPU).ready
	$(BIN)/python tests/fuzz.py 20000

# Needs a GPU, and compute-sanitizer from the CUDA toolkit.
sanitize: .venv/test$(TEST_GPU).ready
	$(BIN)/python tests/sanitize.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo$(GPU).ready: setup.cfg | $(BIN)/pip
	$(INSTALL) ".$(if $(GPU),[$(GPU)])"
	@touch $@

.venv/test$(TEST_GPU).ready: setup.cfg | $(BIN)/pip
	$(INSTALL) ".[test$(if $(TEST_GPU),$(comma)$(TEST_GPU))]"
	@touch $@
