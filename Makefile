PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# With it, each worker that a test or benchmark starts would compile flowlet again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test soak lint reference demo bench race kafka

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup

soak: $(READY)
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
