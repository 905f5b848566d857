PYTHON ?= python3
VENV ?= .venv
# The extra with JAX's build for the hardware: cuda12, cuda13, tpu, or nothing for the CPU.
ACCELERATOR ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/cuda\1/p')
RUN := $(VENV)/bin/python
EXPERIMENTS := $(sort $(basename $(notdir $(wildcard experiments/questions/[a-z]*.py))))

.DEFAULT_GOAL := help
.PHONY: help demo test test-slow lint fashion fashion-cnn gpt2 shakespeare experiments bench bench-check
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / {printf "  %-14s %s\n", $$1, $$2}' Makefile
	@echo "Experiments: $(EXPERIMENTS)"
	@echo "Each target sets up $(VENV) first. Pass options to a script with ARGS='--help'."

demo: $(VENV)/.experiments ## Check a network's gradients, then train it on digits in three ways
	@$(RUN) -m experiments.demo

# These tests spend most of their time compiling small programs, which LLVM need not optimise.
# Several workers that each ran PyTorch on all cores would wait for each other.
test: export OMP_NUM_THREADS = 1
test: export XLA_FLAGS += --xla_backend_optimization_level=0
test: $(VENV)/.experiments $(VENV)/.dev ## Run the tests
	$(RUN) -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-slow: $(VENV)/.experiments $(VENV)/.dev ## Run the long tests
	$(RUN) -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m 'slow or ci' $(ARGS)

lint: $(VENV)/.experiments $(VENV)/.dev ## Run ruff and strict mypy
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

fashion: $(VENV)/.experiments ## Train an MLP on Fashion-MNIST
	@$(RUN) -m experiments.fashion $(ARGS)

fashion-cnn: $(VENV)/.experiments ## Train a two-convolution network on Fashion-MNIST
	@$(RUN) -m experiments.fashion_cnn $(ARGS)

gpt2: $(VENV)/.experiments $(VENV)/.gpt2 ## Load DistilGPT2, match its gradients, and continue a prompt
	@$(RUN) -m experiments.gpt2 $(ARGS)

shakespeare: $(VENV)/.experiments ## Train a small GPT on Shakespeare, or on a text of yours
	@$(RUN) -m experiments.shakespeare $(ARGS)

experiments: $(EXPERIMENTS:%=experiment-%) ## Run every experiment and draw its figure

experiment-%: $(VENV)/.experiments ## Run the experiment named %
	@$(RUN) -m experiments.questions.$*

bench: $(VENV)/.experiments $(VENV)/.bench ## Race training and checking against the peers
	@$(RUN) -m experiments.speed $(ARGS)

bench-check: $(VENV)/.experiments $(VENV)/.bench $(VENV)/.libraries $(VENV)/.kernels ## Score the checker beside JAX's and PyTorch's
	@$(RUN) -m experiments.checkers $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.experiments: $(ACCELERATOR:%=$(VENV)/.%)

EXTRAS := experiments dev bench libraries kernels gpt2 cuda12 cuda13 tpu
$(EXTRAS:%=$(VENV)/.%): $(VENV)/.%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	@touch $@
