# Every target does all of its own set-up, in .venv.
PYTHON ?= python3
# ON, OFF, or AUTO to build the CUDA kernels where nvcc is found.
export HEMIBIT_CUDA ?= AUTO
# ON fails the build on warnings, register spills and serialized wgmma.
STRICT ?= OFF

BIN := .venv/bin
BUILD := build/dev
export PATH := $(CURDIR)/$(BIN):$(PATH)

PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PIP_BUILD := --quiet --no-build-isolation --no-deps -Cbuild-dir=$(BUILD) \
             -Ccmake.define.HEMIBIT_TESTS=ON -Ccmake.define.HEMIBIT_STRICT=$(STRICT)
CXX_FILES = $(shell find examples include src tests tools -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test sanitize lint format build wheel racecheck-wheel check-wheel example

demo: build
	$(BIN)/hemibit compare --fallback-shape tiny

test: build
	$(BIN)/ctest --test-dir $(BUILD) --verbose --no-tests=ignore
	$(BIN)/pytest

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
	$(BIN)/pip install $(PIP_BUILD) --editable .
	@cat $(BUILD)/notices.txt

wheel: .venv/test.stamp
	rm -f dist/hemibit-*.whl
	$(BIN)/pip wheel $(PIP_BUILD) --wheel-dir dist .
	@cat $(BUILD)/notices.txt

racecheck-wheel: .venv/test.stamp
	rm -rf dist/racecheck
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps -Cbuild-dir=build/racecheck \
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
