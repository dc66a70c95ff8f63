PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The newest run of `make bench`, or else the committed one.
RUN ?= $(or $(lastword $(sort $(wildcard results/latest/[0-9]*))),results/tour)
PAPER ?= all
BOARD := results/latest/leaderboard
TESTS := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
# The GPU targets install nothing: they run the checkout with $(PYTHON)'s own packages.
CHECKOUT := PYTHONPATH=$(CURDIR)/methods:$(CURDIR)/suite
IN_PLACE := $(CHECKOUT) timeout 480 $(PYTHON)

.PHONY: help bench bench-full reproduce leaderboard plots test test-all test-oldest lint docs microbench calibrate test-gpu bench-gpu

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-12s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

bench: $(READY) ## A tour: check, time, train and plot a few cells, into results/latest/
	$(BIN)/regrad bench tour $(ARGS)

bench-full: $(READY) ## The sparse rules on ResNet-18 at batch 64, with accuracy
	$(BIN)/regrad bench full $(ARGS)

reproduce: $(READY) ## Test the papers' claims (PAPER=name, ARGS="--data nips17=folder")
	$(BIN)/regrad reproduce $(PAPER) $(ARGS)

leaderboard: $(READY) ## Train the entries that lack a record, and publish (DATA=folder, ARGS=--fresh)
	$(BIN)/regrad leaderboard --all $(if $(DATA),--data "$(DATA)") --out $(BOARD) $(ARGS)
	$(if $(findstring --dry-run,$(ARGS)),,$(BIN)/python docs/leaderboard.py $(BOARD))

plots: $(READY) ## Draw a run's report and figures again (RUN=folder)
	$(BIN)/regrad report $(RUN)

test: $(READY) ## Run every kind of test, without the slow sweeps
	$(TESTS) -m "not slow" $(ARGS)

test-all: $(READY) ## Run all the tests
	$(TESTS) $(ARGS)

test-oldest: ## Run all the tests on the lowest versions that pyproject.toml allows, in .venv-oldest/
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) tests/oldest_versions.py > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install --editable '.[dev]' --constraint .venv-oldest/pins.txt
	$(MAKE) test-all BIN=.venv-oldest/bin READY=

lint: $(READY) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY) ## Build these docs and the API reference, into site/
	$(BIN)/mkdocs build --strict

microbench: $(READY) ## Time single layers with pytest-benchmark
	$(BIN)/pytest -q tests/benchmarks --benchmark-enable --benchmark-warmup=on \
		--benchmark-warmup-iterations=2 --benchmark-max-time=0.3 \
		--benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

calibrate: $(READY) ## Test the stopwatch and `compare`, and time the report, on a quiet machine
	$(BIN)/python tests/benchmarks/report_time.py
	$(BIN)/python tests/benchmarks/calibration.py $(ARGS)

# Most of the time goes into compiling kernels, so it is shared out if pytest-xdist is installed.
test-gpu: ## Test the Triton kernels on a GPU, with the installed torch
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA GPU")'
	OMP_NUM_THREADS=1 $(IN_PLACE) -m pytest -q -o addopts=--import-mode=importlib \
		$$($(PYTHON) -c 'import xdist; print("-n auto --maxprocesses 12")' 2>/dev/null) \
		tests/regrad/kernels/test_cuda_*.py tests/regrad/methods/test_contract.py \
		tests/regrad/kernels/packing/test_packing_builds.py \
		-k 'test_cuda_ or fused_cuda or on_a_gpu' $(ARGS)

bench-gpu: ## Time the Triton kernels against cuDNN and cuBLAS, into results/latest/
	$(CHECKOUT) $(PYTHON) -m regrad_bench.cli bench gpu $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
