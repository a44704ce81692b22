PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
PYTEST := pytest -n 2 --dist loadgroup

# With it, each worker that a test or benchmark starts would compile flowlet again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-lowest test-newest test-long soak lint reference demo bench race kafka

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

test: $(READY)
	$(BIN)/$(PYTEST)

test-lowest: $(READY)
	$(BIN)/python -m tests.environments lowest .venv-lowest
	.venv-lowest/bin/$(PYTEST)

test-newest: $(READY)
	$(BIN)/python -m tests.environments newest .venv-newest $(NEWEST_PYTHON)
	.venv-newest/bin/$(PYTEST)

# One at a time, and one that fails does not keep the others from running.
soak: $(READY)
	$(MAKE) --jobs 1 --keep-going test-newest test-lowest test-long

test-long: $(READY)
	$(BIN)/pytest -m soak --timeout 3600

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.boundaries

reference: $(READY)
	$(BIN)/python -m tests.reference

demo: $(READY)
	$(BIN)/python -m examples.flights.demo

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

race: $(READY)
	$(BIN)/python -m benchmarks.race

kafka: $(READY)
	$(BIN)/python -m tests.kafka.broker
