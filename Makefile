# Every target does its own set-up in .venv, and repeats only what is out of date.
#
#   make train     trains the example; ARGS="--help" lists its flags
#   make test      runs the C++ and Python tests; ARGS go to pytest
#   make test-cpp  runs the C++ ones alone, SANITIZE=ON under ASan and UBSan; likewise test-python
#   make test-clients  runs others' models, such as MaxText, and their checkpoint libraries with
#                  narrowbit (test-client-models, test-client-checkpoints); needs Python 3.12
#   make bench     times each workload beside its peer
#   make page      rewrites the performance page; ARGS name new results to merge in
#   make docs      builds the manual into build/site
#   make lint      checks formatting, lints and types
#   make format    rewrites the sources in the project's style
#   make build     only builds and installs the package
#   make wheel     builds a wheel for every supported GPU, which replaces the one in dist/

PYTHON ?= python3
VENV ?= .venv
CLIENTS_PYTHON ?= python3.12
CLIENTS_VENV ?= build/clients-venv
ifneq ($(filter wheel,$(MAKECMDGOALS)),)
  BUILD ?= build/wheel
  CUDA_ARCHS ?= 80 89 90 100 120
endif
# A folder for each toolkit, since CMake forgets its flags when a compiler changes.
BUILD ?= build/make-$(if $(CUDA_ARCHS),$(notdir $(CUDA_ROOT)),cpu)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
SANITIZE ?= OFF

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
# The program itself, since its launcher in $(BIN) does not run in pip's isolated builds.
CMAKE ?= $(SITE_PACKAGES)/cmake/data/bin/cmake

# Prerequisites that stand for extras of pyproject.toml.
extras = $(addprefix $(VENV)/.extra-,$(1))
comma = ,

# CMAKE_OPTIONS adds settings of the form NAME=VALUE.
CUDA_OPTIONS = NARROWBIT_CUDA=$(if $(CUDA_ARCHS),ON,OFF) $(CMAKE_OPTIONS)
ifneq ($(CUDA_ARCHS),)
  TOOLKIT := $(if $(NVCC),,$(VENV)/.toolkit-links)
  CUDA_ROOT = $(if $(NVCC),$(abspath $(realpath $(NVCC))/../..),$(CUDA_WHEELS))
  # sm_100 keeps its PTX, which the driver compiles for sm_110 and for GPUs yet to come.
  CUDA_TARGETS = $(patsubst 100-real,100,$(CUDA_ARCHS:=-real))
  CUDA_OPTIONS += CMAKE_CUDA_COMPILER=$(CUDA_ROOT)/bin/nvcc \
                  CMAKE_CUDA_ARCHITECTURES="$(subst $() ,;,$(CUDA_TARGETS))"
endif
CONFIGURE = $(CMAKE) -S . -G Ninja $(addprefix -D,$(CUDA_OPTIONS)) -DPython_EXECUTABLE=$(BIN)/python
# clang-tidy cannot read nvcc's command lines.
CLANG_CUDA_FLAGS = -xcuda -std=c++20 --cuda-host-only --cuda-path=$(CUDA_ROOT) \
                   -I$(CURDIR)/include -I$(CURDIR)/src -isystem $(CUDA_ROOT)/include/cccl \
                   -Wno-unknown-cuda-version

CPP_FILES = $(filter %.h %.cc %.cu %.cuh,$(shell find examples include src tests -type f))

.DEFAULT_GOAL := build
.PHONY: train test test-cpp test-python test-clients test-client-models test-client-checkpoints \
        bench page docs lint format build wheel tools
# Two pips must not write to one environment. The build and the tests are parallel within.
.NOTPARALLEL:

train: $(call extras,examples) build
	$(BIN)/python examples/train.py $(ARGS)

test: test-cpp test-python

# The example is built as a user's project is, against the installed package.
test-cpp: tools
	$(CONFIGURE) -B $(BUILD) -DNARROWBIT_TESTS=ON -DNARROWBIT_SANITIZE=$(SANITIZE)
	$(CMAKE) --build $(BUILD) --parallel $(JOBS)
	$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --verbose --no-tests=error
	$(CMAKE) --install $(BUILD) --prefix $(abspath $(BUILD))/installed
	$(CMAKE) -S examples/cpp -B $(BUILD)/example -G Ninja \
	  -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/installed $(CUDA_ROOT:%=-DCUDAToolkit_ROOT=%)
	$(CMAKE) --build $(BUILD)/example
	$(BUILD)/example/example

# Workers share the GPU, so none may claim most of its memory at the start, as JAX would.
test-python: $(call extras,test) build
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -n $(JOBS) --maxprocesses 8 --dist worksteal $(ARGS)

# The clients pin their own JAX, and must not get the settings of tests/conftest.py.
CLIENTS_PYTEST = PYTHONPATH=$(CURDIR)/python JAX_PLATFORMS=cpu $(<D)/bin/python -m pytest \
                 --confcutdir tests/clients
test-clients: test-client-models test-client-checkpoints

test-client-models: $(CLIENTS_VENV)/.installed build
	$(CLIENTS_PYTEST) tests/clients --ignore tests/clients/checkpoints $(ARGS)

# PyTorch gets an environment apart from the models' TensorFlow and their pins.
test-client-checkpoints: $(CLIENTS_VENV)-checkpoints/.installed build
	$(CLIENTS_PYTEST) tests/clients/checkpoints $(ARGS)

bench: $(call extras,examples) build
	$(BIN)/python benchmarks/run.py $(ARGS)

page: $(call extras,examples)
	$(BIN)/python benchmarks/page.py $(ARGS)

docs: $(call extras,docs)
	$(BIN)/zensical build --strict --clean

# clang-tidy gets a folder of its own, since it cannot read GCC's precompiled headers.
lint: $(call extras,examples lint) tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy python examples
	$(BIN)/mypy benchmarks
	$(CONFIGURE) -B $(BUILD)-lint -DNARROWBIT_XLA=ON -DNARROWBIT_TESTS=ON \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	$(BIN)/run-clang-tidy.py -quiet -hide-progress -j $(JOBS) -p $(BUILD)-lint \
	  '^$(CURDIR)/(src|tests)/.*\.cc$$'
ifneq ($(CUDA_ARCHS),)
	find src -name '*.cu' | \
	  xargs -P $(JOBS) -I {} $(BIN)/clang-tidy --quiet {} -- $(CLANG_CUDA_FLAGS)
	$(BIN)/clang-tidy --quiet examples/cpp/*.cc -- -std=c++20 -Iinclude -isystem $(CUDA_ROOT)/include
endif

format: $(call extras,lint)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

build: $(call extras,build $(if $(GPUS),cuda)) tools
	$(CONFIGURE) -B $(BUILD) -DNARROWBIT_XLA=ON -DNARROWBIT_TESTS=OFF
	$(CMAKE) --build $(BUILD) --parallel $(JOBS)
	$(CMAKE) --install $(BUILD) --component python --prefix python

# auditwheel finds the oldest glibc that will do, and tags the wheel. JAX brings cuBLASLt.
wheel: $(call extras,wheel) tools
	rm -rf $(BUILD)/untagged
	CMAKE_EXECUTABLE=$(CMAKE) CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  $(BIN)/pip wheel --verbose --no-deps --wheel-dir $(BUILD)/untagged . -C build-dir=$(BUILD) \
	  $(addprefix -C cmake.define.,$(CUDA_OPTIONS) NARROWBIT_TESTS=OFF)
	rm -f dist/narrowbit-*.whl
	$(BIN)/auditwheel repair --exclude libcublasLt.so.13 --wheel-dir dist $(BUILD)/untagged/*.whl

# What the C++ code needs, which does not include JAX.
tools: $(VENV)/.created $(TOOLKIT)

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "narrowbit needs Python 3.11 or later; name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'cmake>=3.25' ninja 'scikit-build-core>=1.0'
	@touch $@

# pip only puts python/ on the path. `build` compiles, once for both the package and the C++ tests.
# A target such as .extra-test,lint installs several extras in one run of pip.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.created
	$(BIN)/pip install --quiet --no-compile --no-build-isolation --editable '.[$*]' \
	  --config-settings wheel.cmake=false --config-settings editable.mode=inplace
	@touch $@ $(call extras,$(subst $(comma), ,$*))

$(CLIENTS_VENV)/.installed: tests/clients/requirements.txt
$(CLIENTS_VENV)-checkpoints/.installed: tests/clients/checkpoints/requirements.txt
$(CLIENTS_VENV)/.installed $(CLIENTS_VENV)-checkpoints/.installed:
	$(CLIENTS_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

# NVIDIA's wheels lack the folder and the unversioned names that CMake looks for.
$(VENV)/.toolkit-links: $(call extras,cuda-toolkit)
	ln -sfn lib $(CUDA_WHEELS)/lib64
	cd $(CUDA_WHEELS)/lib && for library in *.so.13; do ln -sf $$library $${library%.13}; done
	@touch $@
