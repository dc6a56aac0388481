# `make run` and `make test` need only Python 3.11+ and make: they build .venv from uv.lock.
#
#   CUDA=1 or 0         the CUDA build of TensorFlow; by default, where there is an NVIDIA GPU
#   EXTRAS="jax torch"  more frameworks (jax-cuda for JAX on a GPU)
#   ARGS="..."          passed to snakemake, pytest or the benchmarks

PYTHON ?= python3
CUDA ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),1,0)
EXTRAS ?=
ARGS ?=

UV_VERSION := $(shell grep -A1 '^name = "uv"' uv.lock | tail -n1 | cut -d'"' -f2)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

ifeq ($(CUDA),1)
TENSORFLOW := --extra cuda
OTHER_TENSORFLOW := tensorflow_cpu
else ifeq ($(shell uname -sm),Linux x86_64)
TENSORFLOW := --extra tensorflow --group tensorflow-cpu --no-install-package tensorflow
OTHER_TENSORFLOW := tensorflow
else
TENSORFLOW := --extra tensorflow
endif

.PHONY: run setup test test-slow test-cluster lint format locks bench

run: setup
	@$(BIN)/trainmark run $(ARGS)

$(BIN)/uv:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("trainmark needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

# The two builds of TensorFlow share their files, so one goes before the other comes.
setup: $(BIN)/uv
	@if ls -d .venv/lib/*/site-packages/$(OTHER_TENSORFLOW)-*.dist-info >/dev/null 2>&1; then \
		$(BIN)/uv pip uninstall --quiet --python $(BIN)/python tensorflow tensorflow-cpu; fi
	$(BIN)/uv sync --quiet --frozen --inexact --compile-bytecode --python $(BIN)/python \
		$(TENSORFLOW) $(addprefix --extra ,$(EXTRAS)) $(addprefix --group ,$(GROUPS))

test: setup
	$(BIN)/pytest -n 3 --dist loadfile -m "not slow and not cluster" $(ARGS)

test-slow bench: EXTRAS += jax torch
test-slow bench: GROUPS := trainers
test-slow: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "slow and not cluster" $(ARGS)

test-cluster: setup
	.ci/install-cluster
	$(BIN)/pytest -m cluster $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/uv lock --check
	envs/export --check

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/snakefmt Snakefile workflow/rules
	$(BIN)/python -m trainmark.workflow.schema >config/README.md

locks: $(BIN)/uv
	$(BIN)/uv lock
	envs/export

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)
