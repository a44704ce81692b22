PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
BARE := .venv/bare
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --editable
# One more than the cores of a small machine, since many tests wait for a server.
PYTEST := pytest -n 3 --dist loadgroup

# With it, each worker that a test or benchmark starts would compile flowlet again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-lowest test-newest test-long soak lint reference demo bench race kafka

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@ $(BARE)

# flowlet alone, without the development tools.
$(BARE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) .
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

demo: $(BARE)
	$(BIN)/python -m examples.flights.demo

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

race: $(READY)
	$(BIN)/python -m benchmarks.race

kafka: $(READY)
	$(BIN)/python -m tests.kafka.broker
