# Every target does its own set-up in .venv, and repeats only what is out of date.
#
#   make train     trains the example; ARGS="--help" lists its flags
#   make test      runs the C++ and Python tests; ARGS go to pytest
#   make bench     times each workload beside its peer
#   make page      rewrites the performance page; ARGS name new results to merge in
#   make docs      builds the manual into build/site
#   make lint      checks formatting, lints and types
#   make format    rewrites the sources in the project's style
#   make build     only builds and installs the package

PYTHON ?= python3
VENV ?= .venv
# A folder for each toolkit, since CMake forgets its flags when a compiler changes.
BUILD ?= build/make-$(if $(CUDA_ARCHS),$(notdir $(CUDA_ROOT)),cpu)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

# The compute capabilities of this machine's NVIDIA GPUs, such as 90.
GPUS := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
                       | grep -Ex '[0-9]+\.[0-9]+' | tr -d .))
# What to build the CUDA library for. If empty, it is not built.
CUDA_ARCHS ?= $(GPUS)
# CUDA 13's compiler. If empty, it comes from NVIDIA's wheels.
NVCC ?= $(shell for nvcc in $$(command -v nvcc) /usr/local/cuda/bin/nvcc; do \
                  $$nvcc --version 2>/dev/null | grep -q 'release 13' && echo $$nvcc && break; done)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
SITE_PACKAGES = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
CUDA_WHEELS = $(SITE_PACKAGES)/nvidia/cu13

# Prerequisites that stand for extras of pyproject.toml.
extras = $(addprefix $(VENV)/.extra-,$(1))

CMAKE_FLAGS = -DNARROWBIT_XLA=ON -DPython_EXECUTABLE=$(BIN)/python \
              -DNARROWBIT_TESTS=$(if $(filter test lint,$(MAKECMDGOALS)),ON,OFF) \
              -DNARROWBIT_CUDA=$(if $(CUDA_ARCHS),ON,OFF)
ifneq ($(CUDA_ARCHS),)
  TOOLKIT := $(if $(NVCC),,$(VENV)/.toolkit-links)
  CUDA_ROOT = $(if $(NVCC),$(abspath $(realpath $(NVCC))/../..),$(CUDA_WHEELS))
  CMAKE_FLAGS += -DCMAKE_CUDA_COMPILER=$(CUDA_ROOT)/bin/nvcc \
                 -DCMAKE_CUDA_ARCHITECTURES="$(subst $() ,;,$(CUDA_ARCHS:=-real))"
endif
# clang-tidy cannot read nvcc's command lines.
CLANG_CUDA_FLAGS = -xcuda -std=c++20 --cuda-host-only --cuda-path=$(CUDA_ROOT) \
                   -I$(CURDIR)/include -I$(CURDIR)/src -isystem $(CUDA_ROOT)/include/cccl \
                   -Wno-unknown-cuda-version

CPP_FILES = $(filter %.h %.cc %.cu %.cuh,$(shell find include src tests -type f))

.DEFAULT_GOAL := build
.PHONY: train test bench page docs lint format build configure
# Two pips must not write to one environment. The build and the tests are parallel within.
.NOTPARALLEL:

train: $(call extras,examples) build
	$(BIN)/python examples/train.py $(ARGS)

# Workers share the GPU, so none may claim most of its memory at the start, as JAX would.
test: $(call extras,test) build
	$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -n $(JOBS) --maxprocesses 8 $(ARGS)

bench: $(call extras,examples) build
	$(BIN)/python benchmarks/run.py $(ARGS)

page: $(call extras,examples)
	$(BIN)/python benchmarks/page.py $(ARGS)

docs: $(call extras,docs)
	$(BIN)/zensical build --strict --clean

lint: $(call extras,examples lint) configure
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy python examples
	$(BIN)/mypy benchmarks
	$(BIN)/run-clang-tidy.py -quiet -hide-progress -j $(JOBS) -p $(BUILD) \
	  '^$(CURDIR)/(src|tests)/.*\.cc$$'
ifneq ($(CUDA_ARCHS),)
	find src -name '*.cu' | \
	  xargs -P $(JOBS) -I {} $(BIN)/clang-tidy --quiet {} -- $(CLANG_CUDA_FLAGS)
endif

format: $(call extras,lint)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

build: configure
	$(BIN)/cmake --build $(BUILD) --parallel $(JOBS)
	$(BIN)/cmake --install $(BUILD) --component python --prefix python

configure: $(call extras,build $(if $(GPUS),cuda)) $(TOOLKIT)
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja $(CMAKE_FLAGS)

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "narrowbit needs Python 3.11 or later; name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'scikit-build-core>=1.0'
	@touch $@

# pip only puts python/ on the path. `build` compiles, once for both the package and the C++ tests.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.created
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[$*]' \
	  --config-settings wheel.cmake=false --config-settings editable.mode=inplace
	@touch $@

# NVIDIA's wheels lack the folder and the unversioned names that CMake looks for.
$(VENV)/.toolkit-links: $(call extras,cuda-toolkit)
	ln -sfn lib $(CUDA_WHEELS)/lib64
	cd $(CUDA_WHEELS)/lib && for library in *.so.13; do ln -sf $$library $${library%.13}; done
	@touch $@
