PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --editable

.PHONY: demo test test-slow lint package

demo: .venv/demo-installed
	$(BIN)/coopmat devices
	@echo
	$(BIN)/coopmat matmul

test: .venv/test-installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet -rfEs $(ARGUMENTS)

# A real model, torchrun and PyTorch's compiler. They need PyTorch and transformers in .venv.
test-slow: .venv/test-installed
	$(BIN)/python -m pytest -m slow --quiet -rfEs $(ARGUMENTS)

lint: .venv/lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:
	PYTHON=$(PYTHON) .ci/package

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "coopmat needs Python 3.11 or later; run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The CUDA wheels are large, so the demo takes them only where there is an NVIDIA driver.
.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) "$(if $(shell command -v nvidia-smi),.[cuda],.)"
	@touch $@

.venv/test-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[test]"
	@touch $@

.venv/lint-installed: .venv/test-installed
	$(INSTALL) ".[lint]"
	@touch $@
