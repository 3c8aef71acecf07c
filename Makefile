PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
RECORD ?= build/gpu

.PHONY: install run test test-quick test-thorough test-gpu lint format soak quality bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/unbroken train edm --workers 2

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not ray and not slow and not thorough and not gpu'

test-thorough: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m thorough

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

soak: install
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak_faults

quality: install
	$(BIN)/python -m benchmarks.quality

$(INSTALLED)-peers: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

bench: $(INSTALLED)-peers
	$(BIN)/python -m benchmarks $(ONLY)
