PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RECORD ?= build/gpu
# One process more than the two cores that we test on, since many tests wait for other processes.
TEST_PROCESSES ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadgroup --durations 25

.PHONY: install bytecode run test test-quick test-thorough test-gpu lint format soak \
	quality bench

install: $(INSTALLED)

# The tests compare FID with torch-fidelity's. They need none of the torchvision that it would bring.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps torch-fidelity
	touch $@

run: install
	$(BIN)/unbroken train edm --workers 2

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile our code again.
bytecode: install
	$(BIN)/python -m compileall -q -x tests/data/ platform train_fns tune_spaces tests

test: bytecode
	$(PYTEST)

test-quick: bytecode
	$(PYTEST) -m 'not ray and not slow and not thorough and not soak and not gpu'

test-thorough: bytecode
	$(PYTEST) -m thorough

# Installs nothing, since a machine with a GPU may have its own torch and no network.
# PART=speed runs only tests/gpu/test_<n>_speed.py.
test-gpu: PYTHON = $(if $(wildcard $(INSTALLED)),$(BIN)/python,python3)
test-gpu:
	PYTHONPATH="$(CURDIR)/platform:$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m pytest -m gpu --tb=short --record="$(RECORD)" $(if $(PART),-k "_$(PART).py")

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

soak: bytecode
	$(PYTEST) -m soak
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak_faults
	$(BIN)/python -m benchmarks.soak_histories

quality: install
	$(BIN)/python -m benchmarks.quality

$(INSTALLED)-peers: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

bench: $(INSTALLED)-peers
	$(BIN)/python -m benchmarks $(ONLY)
