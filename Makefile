PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIOME := npx --yes @biomejs/biome@2.6.11
BIN := $(VENV)/bin
NATIVE := $(wildcard native/*/*.cpp native/*/*.h)
CXX_FILES := $(NATIVE) $(wildcard tests/*/*.cpp tests/*/*.h benchmarks/*.cpp)
MARKS ?= slow or not slow
# Status 5 says that ARGS chose no test of this kind.
pytest = $(BIN)/python -m pytest -q $(1) $(ARGS) || [ $$? = 5 ]

.PHONY: demo test lint format test-native test-pythons test-conda test-attach test-gpu test-aarch64 stress fuzz bench install

demo: install
	$(BIN)/tapeline run --force -o demo.tape examples/train_transformer.py

test: install $(VENV)/hta
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(call pytest,-n auto --maxprocesses 8 --dist loadfile -m "not alone and ($(MARKS))")
	$(call pytest,-m "alone and ($(MARKS))")

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIOME) ci --error-on-warnings
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIOME) check --write
	@$(BIN)/clang-format -i $(CXX_FILES)

# The core's own tests, under the sanitizers. TSan needs a fixed address space on recent kernels.
test-native: build/core-address build/core-thread
	build/core-address
	setarch -R build/core-thread

# As one file, the standard headers are parsed once.
CORE_AS_ONE := $(addprefix -include ,$(wildcard native/core/*.cpp))
build/core-address: SANITIZERS = address,undefined
build/core-thread: SANITIZERS = thread
build/core-%: tests/native/core_test.cpp $(wildcard native/core/*)
	mkdir -p build
	$(CXX) -std=c++20 -O1 -g1 -Wall -Wextra -Werror -fsanitize=$(SANITIZERS) \
		-fno-sanitize-recover=all -Inative $(CORE_AS_ONE) $< -o $@ -pthread -ldl

# Each Python has its own frame layout. Both targets need micromamba.
test-pythons:
	tests/run_in_conda.sh python=3.12
	tests/run_in_conda.sh python=3.13

SPECS ?= python=3.14
test-conda:
	tests/run_in_conda.sh $(SPECS)

# Attaching needs Python 3.14. The command also runs on this Python, against jobs on that one.
ATTACH_TESTS = OTHER_TAPELINE=$(abspath $(BIN))/tapeline TESTS="tests/cli/test_attach.py $(ARGS)" \
	tests/run_in_conda.sh python=3.14
test-attach: install
	$(ATTACH_TESTS)

stress: install
	STRESS=1 $(BIN)/python -m pytest -m stress $(ARGS)
	STRESS=1 MARKS="stress or slow" $(ATTACH_TESTS)

# On a machine with an NVIDIA GPU, with the torch that $(PYTHON) has. Needs no network.
test-gpu:
	PYTHON=$(PYTHON) tests/run_on_gpu.sh $(ARGS)

fuzz: install
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

bench: install
	$(BIN)/python benchmarks/run.py $(ARGS)

test-aarch64:
	mkdir -p build
	aarch64-linux-gnu-g++ -std=c++20 -O2 -static -Wall -Wextra -Werror -Inative \
		tests/native/core_test.cpp native/core/*.cpp -o build/core-aarch64 -pthread
	qemu-aarch64 build/core-aarch64

install: $(VENV)/.built

$(VENV)/.tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/pip install --quiet $(TORCH) --group dev
	touch $@

$(VENV)/.built: $(VENV)/.tools CMakeLists.txt native/python/write_opcodes.py $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation -C build-dir=build/{wheel_tag} --editable .
	touch $@

$(VENV)/hta: tests/hta-requirements.txt $(VENV)/.tools
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ --requirement $<
