# The front door. `make` and `make demo` need a C compiler and CMake; the other targets also need Python 3.10 or later.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
PREFIX ?= /usr/local
CMAKE_FLAGS ?=

TOOLS = $(abspath $(VENV))/bin
IN_VENV = PATH="$(CURDIR)/build:$(TOOLS):$$PATH"
C_FILES = $(shell find include src tests bench examples -name '*.[ch]' | sort)

.PHONY: all configure install wheel test test-c test-python test-oldest demo example lint format sanitize without-lab clean

all: configure
	cmake --build build -j $(JOBS) --target shardcheck

configure:
	cmake -S . -B build -DCMAKE_INSTALL_PREFIX="$(PREFIX)" $(CMAKE_FLAGS)

install: all
	cmake --install build

# auditwheel checks the wheel, and gives it its tag.
WHEEL_TOOLS = $(CURDIR)/build/wheel/tools/bin
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel/tools
	$(WHEEL_TOOLS)/pip install --quiet --disable-pip-version-check auditwheel patchelf
	$(WHEEL_TOOLS)/pip wheel --quiet --disable-pip-version-check -w build/wheel .
	PATH="$(WHEEL_TOOLS):$$PATH" auditwheel repair --only-plat --plat manylinux_2_28_$$(uname -m) -w dist build/wheel/*.whl

$(VENV)/.installed: requirements-test.txt
	$(PYTHON) -m venv $(VENV)
	$(TOOLS)/python -m pip install --quiet --disable-pip-version-check -r requirements-test.txt
	touch $@

test: test-c test-python

test-c: configure
	cmake --build build -j $(JOBS)
	cd build && ctest --output-on-failure -j $(JOBS)

test-python: all $(VENV)/.installed
	$(IN_VENV) OMP_NUM_THREADS=1 python -m pytest -n $(JOBS) --dist worksteal --durations 10

# The capture on the oldest PyTorch that we support. Not in CI: its own environment is a second download of 2.5 GB.
# It has no `fully_shard`, selective checkpoints or public DTensor, and on a CPU no loss scaling or capturable optimizer.
OLDEST_VENV ?= build-oldest
$(OLDEST_VENV)/.installed:
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet --disable-pip-version-check 'torch==2.2.*' 'numpy<2' pytest safetensors
	touch $@

test-oldest: all $(OLDEST_VENV)/.installed
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/python -m pytest tests/e2e/capture --ignore tests/e2e/capture/test_graphs.py \
		-k 'not fsdp and not selective and not overflow_is_no_step and not blockwise_muon and not pooling'

demo:
	@MAKE="$(MAKE)" sh examples/demo.sh

example: all $(VENV)/.installed
	$(IN_VENV) sh examples/finetune.sh

lint: configure $(VENV)/.installed
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/mypy
	@$(TOOLS)/clang-format --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -n 4 -P $(JOBS) $(TOOLS)/clang-tidy --quiet -p build

format: $(VENV)/.installed
	$(TOOLS)/ruff format .
	@$(TOOLS)/clang-format -i $(C_FILES)

# The C tests under AddressSanitizer and UBSan, then those with threads under ThreadSanitizer.
THREADED_TESTS = $(basename $(notdir $(wildcard tests/unit/c/test_base.c tests/unit/c/test_engine*.c)))
sanitize:
	cmake -S . -B build-asan -DSHARDCHECK_SANITIZE=address,undefined $(CMAKE_FLAGS)
	cmake --build build-asan -j $(JOBS) --target c_tests
	cd build-asan && ctest --output-on-failure -j $(JOBS)
	cmake -S . -B build-tsan -DSHARDCHECK_SANITIZE=thread $(CMAKE_FLAGS)
	cmake --build build-tsan -j $(JOBS) --target $(THREADED_TESTS)
	for test in $(THREADED_TESTS); do build-tsan/$$test || exit 1; done

# The core must not need the laboratory. Unoptimised, since only the link is in question.
without-lab:
	cmake -S . -B build-core -DSHARDCHECK_LAB=OFF -DCMAKE_BUILD_TYPE=None $(CMAKE_FLAGS)
	cmake --build build-core -j $(JOBS) --target shardcheck
	build-core/shardcheck compare tests/golden/format2 tests/golden/format2/test

clean:
	rm -rf build build-core build-asan build-tsan
