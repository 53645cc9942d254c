# Each target first installs what it needs into .venv.
PYTHON ?= python3
# Which build of torch to install, such as cpu or cu126. Without it, pip takes its default build, which on
# Linux brings about 3 GB of CUDA 13 libraries. Later targets keep the build that is installed.
TORCH ?=
TORCH_INDEX ?= https://download.pytorch.org/whl/$(TORCH)
LOWEST ?= .venv-lowest
TINYSTORIES ?= ../shared/data/tinystories

.DEFAULT_GOAL := install
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest
# These empty files record what .venv holds: a chosen torch, the package alone, or the package with every extra.
CHOSEN_TORCH := $(if $(TORCH),.venv/.torch-$(TORCH))
RUNTIME := .venv/.runtime
INSTALLED := .venv/.installed

.PHONY: install reproduce test test-slow test-slurm test-lowest gpu-check cuda-codegen full-size soak lint types record

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The version names the build, so pip fails if that build does not exist instead of taking another one.
.venv/.torch-%: constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) --extra-index-url $(TORCH_INDEX) "$$(grep '^torch==' constraints.txt)+$*"
	rm -f .venv/.torch-*
	touch $@

$(RUNTIME): pyproject.toml constraints.txt $(CHOSEN_TORCH) | $(BIN)/pip
	$(PIP_INSTALL) --editable .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt $(CHOSEN_TORCH) | $(BIN)/pip
	$(PIP_INSTALL) --editable '.[dev,transformers,lm-eval,wandb]'
	touch $(RUNTIME) $@

install: $(INSTALLED)

reproduce: $(RUNTIME)
	$(BIN)/yuriibench reproduce

test: $(INSTALLED)
	$(PYTEST) --numprocesses 2 --dist worksteal -m 'not slow and not slurm'

# Needs the model hub, for GPT-2 and its tokenizer.
test-slow: $(INSTALLED)
	$(PYTEST) --numprocesses 2 --dist worksteal -m 'slow and not slurm'

# Needs slurm/local-slurm.sh up, and its env.
test-slurm: $(INSTALLED)
	$(PYTEST) --numprocesses 3 --dist worksteal -m slurm

# Runs the tests in a second environment, with each dependency at its lower bound from pyproject.toml.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed -nE 's/.*"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/lowest.txt --editable '.[test,transformers,lm-eval,wandb]'
	$(LOWEST)/bin/pytest -m 'not slow and not slurm' $(TESTS)

# Installs nothing, so it works offline: make gpu-check PYTHON=.venv/bin/python [PARTS="small bench"]
gpu-check:
	$(PYTHON) -m tools.gpu_check $(PARTS)

cuda-codegen: $(INSTALLED)
	$(BIN)/python -m tools.cuda_codegen

# Needs slurm/local-slurm.sh up, its env, and TinyStories or an excerpt of it. docs/development.md has its time and memory.
full-size: $(INSTALLED)
	$(BIN)/python -m tools.full_size $(TINYSTORIES)

# Needs slurm/local-slurm.sh up, and its env.
soak: $(INSTALLED)
	$(BIN)/python -m tests.slurm.soak

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(INSTALLED)
	$(BIN)/mypy

# Only after a change that is meant to move the losses. Give the reason in the commit.
record: $(INSTALLED)
	$(PYTEST) --quiet --regen-all tests/harness/test_goldens.py::test_losses_are_the_recorded_ones
	$(BIN)/python -m tools.record_quick
