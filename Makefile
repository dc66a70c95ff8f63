PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The newest run of `make bench`, or else the committed one.
RUN ?= $(or $(lastword $(sort $(wildcard results/latest/*))),results/quick)

.PHONY: help bench bench-full plots test lint microbench

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-12s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

bench: $(READY) ## Check, time and plot the quick grid, into results/latest/
	$(BIN)/regrad bench quick $(ARGS)

bench-full: $(READY) ## The headline grid: ResNet-18 at batch 64, with accuracy
	$(BIN)/regrad bench full $(ARGS)

plots: $(READY) ## Draw a run's report and figures again (RUN=folder)
	$(BIN)/regrad report $(RUN)

test: $(READY) ## Run the tests
	$(BIN)/pytest -q $(ARGS)

lint: $(READY) ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

microbench: $(READY) ## Time single layers with pytest-benchmark
	$(BIN)/pytest -q tests/benchmarks --benchmark-enable --benchmark-warmup=on \
		--benchmark-warmup-iterations=2 --benchmark-max-time=0.3 \
		--benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
