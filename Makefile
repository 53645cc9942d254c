# Each target builds .venv first if need be.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest

.PHONY: install reproduce test test-slow test-slurm gpu-check lint types record

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,transformers,lm-eval,wandb]'
	touch $@

install: $(INSTALLED)

reproduce: $(INSTALLED)
	$(BIN)/yuriibench reproduce

test: $(INSTALLED)
	$(PYTEST) --numprocesses 2 --dist worksteal -m 'not slow and not slurm and not gpu'

# Needs the model hub, for GPT-2 and its tokenizer.
test-slow: $(INSTALLED)
	$(PYTEST) --numprocesses 2 --dist worksteal -m 'slow and not slurm'

# Needs slurm/local-slurm.sh up, and its env.
test-slurm: $(INSTALLED)
	$(PYTEST) -m slurm

gpu-check: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "gpu-check needs a CUDA GPU")'
	$(PYTEST) -m gpu
	mkdir -p results
	$(BIN)/yuriibench bench --only steps --repeats 3 --json | tee results/gpu-bench.json
	test -s results/gpu-bench.json

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(INSTALLED)
	$(BIN)/mypy

# Only after a change that is meant to move the losses. Give the reason in the commit.
record: $(INSTALLED)
	$(PYTEST) --quiet --regen-all tests/harness/test_goldens.py::test_losses_are_the_recorded_ones
	$(BIN)/python -m tools.record_quick
