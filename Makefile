PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --editable

.PHONY: demo test test-slow lint package floors foreign spills

demo: .venv/demo-installed
	$(BIN)/coopmat devices
	@echo
	$(BIN)/coopmat matmul

test: .venv/test-installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet -rfEs $(ARGUMENTS)

# A real model, torchrun and PyTorch's compiler. They need PyTorch and transformers in .venv.
test-slow: .venv/test-installed
	$(BIN)/python -m pytest -m slow --numprocesses 2 --dist worksteal --quiet -rfEs $(ARGUMENTS)

lint: .venv/lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:
	PYTHON=$(PYTHON) .ci/package

# A short set of tests with the oldest dependencies that pyproject.toml allows.
floors:
	PYTHON=$(PYTHON) .ci/floors

# The same on Windows (Wine) and AArch64 (qemu). This and `spills` need Debian 12.
TOUR := -m pytest --quiet -rfEs -p no:cacheprovider -m slow tests/platforms/test_anywhere.py
foreign: foreign-windows foreign-arm
foreign-windows:
	PYTHON=$(PYTHON) .ci/foreign/python windows $(TOUR)
foreign-arm:
	PYTHON=$(PYTHON) COOPMAT_EXPECT_EXTENSIONS="dotprod i8mm bf16" .ci/foreign/python arm $(TOUR)

# Registers that "auto" plans spill under AMD's and Intel's own compilers: Mesa's for RDNA3, RDNA4 and the Arc B580, and
# clang's for HIP. Mesa's version cannot be pinned, so CI does not run this.
spills: $(addprefix spills-mesa-,navi31 gfx1201 intel-e20b) $(addprefix spills-hip-,gfx90a gfx942 gfx1100 gfx1201)
spills-mesa-%: .venv/test-installed
	PYTHON=$(BIN)/python .ci/foreign/python $* tests/platforms/spills.py vulkan
spills-hip-%: .venv/test-installed
	$(BIN)/python tests/platforms/spills.py $*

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
