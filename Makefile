PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test test-quick test-thorough lint format soak quality bench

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
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not ray and not slow'

test-thorough: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --thorough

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

quality: install
	$(BIN)/python -m benchmarks.quality

$(INSTALLED)-peers: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

bench: $(INSTALLED)-peers
	$(BIN)/python -m benchmarks $(ONLY)
