# Every target does all of its own set-up, in .venv.
PYTHON ?= python3
HAS_GPU := $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo yes)
# ON, OFF, or AUTO to build the CUDA kernels where nvcc is found. Without a GPU, only a wheel has them by default.
WHEEL_CUDA := $(or $(HEMIBIT_CUDA),AUTO)
DEV_CUDA := $(or $(HEMIBIT_CUDA),$(if $(HAS_GPU),AUTO,OFF))
# native compiles for this machine's GPU alone. A wheel always has all.
CUDA_ARCHITECTURES ?= $(if $(HAS_GPU),native,all)
# ON fails the build on warnings, register spills and serialized wgmma.
STRICT ?= OFF

BIN := .venv/bin
BUILD := build/dev
export PATH := $(CURDIR)/$(BIN):$(PATH)

PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# The arguments are the build folder, HEMIBIT_CUDA and the architectures.
pip_build = --quiet --no-build-isolation --no-deps -Cbuild-dir=$1 -Ccmake.define.HEMIBIT_CUDA=$2 \
            -Ccmake.define.HEMIBIT_CUDA_ARCHITECTURES=$3 -Ccmake.define.HEMIBIT_STRICT=$(STRICT)
# A wheel reuses the development build if that has the same kernels, as it has in CI.
WHEEL_BUILD := $(if $(filter $(WHEEL_CUDA)-all,$(DEV_CUDA)-$(CUDA_ARCHITECTURES)),$(BUILD),build/wheel)
# The workers share the cores, so their idle OpenMP threads must sleep instead of spinning.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
VLLM := build/vllm
# The tests import vLLM in many processes, so Python must keep what it has compiled.
VLLM_PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(VLLM)/bin/python -m pytest --numprocesses 2 --dist loadfile
QUICK_TESTS := fpx fp8 sparse rowwise rowwise_lookup linear module embedding checkpoint files layers
# These tests run torch.compile or start another Python, which takes seconds.
SLOW_TESTS := compile or environment or process or importing
test_file = $(or $(shell find tests/python -name test_$1.py),$(error there is no test_$1.py))
CXX_FILES = $(shell find examples include src tests tools -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo quick test test-vllm sanitize lint format build wheel racecheck-wheel check-wheel example

demo: build
	$(BIN)/hemibit compare --fallback-shape tiny

quick: build
	$(PYTEST) -q -m 'not gpu and not hub' -k 'not ($(SLOW_TESTS))' \
	  $(foreach name,$(QUICK_TESTS),$(call test_file,$(name)))

test: build
	$(BIN)/ctest --test-dir $(BUILD) --verbose --no-tests=ignore
	$(PYTEST)

# The newest vLLM starts no engine on a CPU, so it runs only the tests that load models without one.
test-vllm: build $(VLLM)/ready.stamp
	$(VLLM_PYTEST) tests/vllm
	PYTHONPATH=$(VLLM)/newest VLLM_TARGET_DEVICE=cpu $(VLLM_PYTEST) tests/vllm --ignore tests/vllm/test_engine.py

sanitize: .venv/test.stamp
	$(BIN)/cmake -S . -B build/sanitize -G Ninja -DHEMIBIT_CUDA=OFF -DHEMIBIT_TESTS=ON -DHEMIBIT_SANITIZE=ON
	$(BIN)/cmake --build build/sanitize --parallel $$(nproc)
	$(BIN)/ctest --test-dir build/sanitize --verbose --no-tests=error

lint: example .venv/lint.stamp
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/run-clang-tidy.py -quiet -p $(BUILD) '\.cpp$$'
	$(BIN)/run-clang-tidy.py -quiet -p build/example/build -header-filter=examples/

format: .venv/lint.stamp
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

build: .venv/test.stamp
	@echo "Building hemibit; the first build takes several minutes."
	$(BIN)/pip install $(call pip_build,$(BUILD),$(DEV_CUDA),$(CUDA_ARCHITECTURES)) \
	  -Ccmake.define.HEMIBIT_TESTS=ON --editable .
	@cat $(BUILD)/notices.txt

wheel: .venv/test.stamp
	rm -f dist/hemibit-*.whl
	$(BIN)/pip wheel $(call pip_build,$(WHEEL_BUILD),$(WHEEL_CUDA),all) --wheel-dir dist .
	@cat $(WHEEL_BUILD)/notices.txt

racecheck-wheel: .venv/test.stamp
	rm -rf dist/racecheck
	$(BIN)/pip wheel $(call pip_build,build/racecheck,$(WHEEL_CUDA),all) \
	  -Ccmake.define.HEMIBIT_RACECHECK=ON --wheel-dir dist/racecheck .

check-wheel: wheel
	scripts/check_wheel.sh $(BIN)/python dist/hemibit-*.whl

# The installed package is moved before use, to show that it can be.
example: build
	rm -rf build/example
	$(BIN)/cmake --install $(BUILD) --component cpp --prefix build/example/installed
	mv build/example/installed build/example/moved
	$(BIN)/cmake -S examples/cpp -B build/example/build -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DCMAKE_PREFIX_PATH=$(CURDIR)/build/example/moved \
	  -DCMAKE_CXX_FLAGS='-Wall -Wextra' -DCMAKE_COMPILE_WARNING_AS_ERROR=$(STRICT)
	$(BIN)/cmake --build build/example/build
	build/example/build/on_cpu

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hemibit needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Only the headers of nvidia-cutlass are used, so its own dependencies are left out.
.venv/test.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing PyTorch and the build tools into .venv."
	$(PIP_INSTALL) cmake ninja $$($(BIN)/python scripts/requirements.py build run transformers plot test | grep -v cutlass)
	$(PIP_INSTALL) --no-deps $$($(BIN)/python scripts/requirements.py build | grep cutlass)
	@touch $@

.venv/lint.stamp: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) $$($(BIN)/python scripts/requirements.py lint)
	@touch $@

$(VLLM)/ready.stamp: scripts/vllm_env.sh .venv/test.stamp
	@echo "Installing vLLM into $(VLLM), and compiling its CPU operators."
	rm -rf $(VLLM)
	scripts/vllm_env.sh $(BIN)/python $(VLLM)
	@touch $@
