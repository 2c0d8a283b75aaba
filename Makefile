PYTHON ?= python3
VENV ?= .venv
# More for pip to install, such as torch==2.16.0.
REQUIRE ?=
PYTEST_ARGS ?= -n auto --maxprocesses 8 --dist loadfile
TESTS ?= tests
RESULTS ?= results
CASES ?= 50000
MODELS ?= 2000
SEED ?= 0
COMMIT ?= $(shell git describe --always --dirty 2>/dev/null)

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.fastcnn-installed
DEMO_INSTALLED := $(VENV)/.fastcnn-demo-installed
BUILD_INPUTS = pyproject.toml setup.py $(shell find csrc)
NATIVE = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# pip compiles no bytecode here, as most of torch's modules are never imported. Python caches the rest.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test stress lint gpu-check

demo: $(or $(wildcard $(INSTALLED)),$(DEMO_INSTALLED))
	$(BIN)/fastcnn train lenet --compare

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PYTEST_ARGS) $(TESTS)

# One test at a time, as the largest holds 11 GB.
stress: $(INSTALLED)
	$(BIN)/python -m tests.stress.fuzz --cases $(CASES) --seed $(SEED)
	$(BIN)/python -m tests.stress.fuzz --cases 2000 --seed $(SEED) --fail-allocations
	$(BIN)/python -m tests.models.fuzz --cases $(MODELS) --seed $(SEED)
	$(BIN)/python -m pytest --stress tests/stress

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Uses $(PYTHON) as it is, with no network. STAGES picks some of the script's stages.
gpu-check:
	PYTHON='$(PYTHON)' RESULTS='$(RESULTS)' FASTCNN_COMMIT='$(COMMIT)' bash .ci/gpu-check $(STAGES)

# Installs the requirement $(1). The kernels compile while torch downloads.
define install
$(BIN)/python -m pip install --no-compile torch $(REQUIRE) & \
  $(BIN)/python -m pip install --no-deps --editable .; status=$$?; wait $$! && exit $$status
$(BIN)/python -m pip install --no-compile --only-deps '$(1)' $(REQUIRE)
touch $@
endef

# The install is editable, so only the build's inputs call for another.
$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/python
	$(call install,.[dev])

# Only the kernels that this machine runs.
$(DEMO_INSTALLED): export FASTCNN_BUILD_ISAS ?= native
$(DEMO_INSTALLED): export TORCH_CUDA_ARCH_LIST ?= native
$(DEMO_INSTALLED): export FASTCNN_BUILD ?= $(if $(shell nvidia-smi -L 2>/dev/null),,cpu)
$(DEMO_INSTALLED): $(BUILD_INPUTS) | $(BIN)/python
	$(call install,.)

$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps $(VENV)
