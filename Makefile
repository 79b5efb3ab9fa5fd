# Add keys to train, bench or tensorboard with ARGS, as in: make train ARGS="data.path=book.txt"
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# The tests' models are too small to use two threads, so two processes take one each. Tests start hundreds of
# processes, so bytecode is kept even where the environment turns that off.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadgroup
# torch.compile is ready sooner without SIMD kernels, and without a pool of processes that each import torch.
PYTEST := TORCHINDUCTOR_VEC_ISA_OK=0 TORCHINDUCTOR_COMPILE_THREADS=1 $(PYTEST)

.PHONY: install train test test-all check every-test lint bench gpu-check tensorboard docs

train: .venv/.installed
	$(BIN)/python -m gptlab.train experiment=quickstart $(ARGS)

install: .venv/.installed

test test-all check every-test: export PYTHONDONTWRITEBYTECODE =
test: lint
	$(PYTEST) -m "not slow and not cuda"

test-all: .venv/.installed-test-all
	$(PYTEST) -m "slow and not cuda"

# What test and test-all do, but in one session of pytest, which pays for its imports and fixtures once.
check: .venv/.installed-test-all
	@$(MAKE) --no-print-directory -j 2 lint every-test

every-test: .venv/.installed-test-all
	$(PYTEST) -m "not cuda"

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.installed
	$(BIN)/python -m gptlab.bench $(ARGS)

# A rented machine often has its own torch and no network. Without a .venv, use its Python if that has
# all that is needed.
NEEDED := torch, lightning, hydra, tensorboard, tokenizers, filelock, psutil, pynvml, rich, platformdirs, webencodings, pytest, xdist, hypothesis
ifneq ($(filter gpu-check,$(MAKECMDGOALS)),)
OWN_PYTHON := $(if $(wildcard .venv),,$(shell $(PYTHON) -c "import $(NEEDED)" 2>/dev/null && echo $(PYTHON)))
endif
GPU_PYTHON := $(or $(OWN_PYTHON),$(BIN)/python)

# The most valuable first. The first is meant to take under 5 minutes, and each other under 8.
# Choose with: make gpu-check PARTS="first pretrain"
PARTS ?= first finetune generate resume large hybrid finetune-tiers tiers pretrain pretrain-speed finetune-speed memory
FIGURES ?= outputs/gpu-check/$(shell $(GPU_PYTHON) -c "import time; print(time.strftime('%Y-%m-%d_%H-%M-%S'))")
BENCH = $(GPU_PYTHON) -m gptlab.bench
# Tiny models leave the card nearly idle, so their tests share it. Those that fill it go one at a time.
CUDA_TESTS = OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -m cuda -v -n logical --maxprocesses 8
TIER_TESTS = $(GPU_PYTHON) -m pytest -m cuda -v -s -k tiers
FIRST_TESTS := tests/hf/test_recorded.py tests/engine/test_recorded_steps.py tests/training/test_stand_in.py
part-first = ($(BENCH) suite=chat base=random-qwen3-0.6b out=$$figures/chat $(ARGS); status=$$?; \
	$(BENCH) suite=host out=$$figures/host && $(CUDA_TESTS) $(FIRST_TESTS) && exit $$status)
part-finetune = $(CUDA_TESTS) tests/hf $(addprefix --ignore ,$(FIRST_TESTS)) -k "not tiers"
part-finetune-tiers = $(TIER_TESTS) tests/hf
part-large = $(BENCH) suite=chat base=random-qwen3-8b out=$$figures/large $(ARGS)
part-hybrid = $(BENCH) suite=chat base=random-qwen3.5-0.8b out=$$figures/hybrid $(ARGS)
part-pretrain = $(CUDA_TESTS) $(addprefix --ignore ,tests/hf $(FIRST_TESTS)) -k "not (resume or out_of_memory or tiers)"
part-resume = $(CUDA_TESTS) tests/training -k "resume or out_of_memory"
part-finetune-speed = $(BENCH) suite=finetune base=random-tinyllama out=$$figures/finetune $(ARGS)
part-tiers = $(TIER_TESTS) tests/training
part-pretrain-speed = $(BENCH) suite=gpu out=$$figures/pretrain $(ARGS)
part-generate = $(BENCH) suite=generate base=random-qwen3-0.6b out=$$figures/generate $(ARGS)
part-memory = $(BENCH) suite=memory out=$$figures/memory $(ARGS)

# A part that fails does not stop the next. Each writes its log as it goes, so a machine that is lost loses little.
gpu-check: SHELL := bash
gpu-check: $(if $(OWN_PYTHON),,.venv/.installed-test)
	$(foreach part,$(PARTS),$(if $(part-$(part)),,$(error There is no part $(part). The Makefile's PARTS lists them)))
	@$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs an NVIDIA GPU, and torch finds none. On a CPU, use make test and make bench.')"
	@set -o pipefail; export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1; figures=$(FIGURES); mkdir -p $$figures; failed=; \
	$(foreach part,$(PARTS),$(part-$(part)) 2>&1 | tee $$figures/$(part).log || failed="$$failed $(part)";) \
	echo "The figures are in $$figures. Failed:$${failed:- none}"; [ -z "$$failed" ]

tensorboard: .venv/.installed
	$(BIN)/tensorboard --logdir outputs $(ARGS)

docs: .venv/.installed
	$(BIN)/python -m gptlab.config.reference > docs/config.md
	$(BIN)/python -m gptlab.reporting.fits > docs/fits.md

.venv/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 11) else 'gptlab needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv

.venv/.installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/python -m gptlab.install
	@touch $@

.venv/.installed-test: .venv/.installed
	$(INSTALL) -e ".[test]"
	@touch $@

.venv/.installed-test-all: .venv/.installed
	$(INSTALL) -e ".[test,test-all]"
	@# Apart, since other libraries would take Triton for a sign of a GPU. Its kernels' tests need none.
	$(INSTALL) --no-deps --upgrade --target .venv/triton "triton==3.6.0; sys_platform == 'linux'"
	@touch .venv/.installed-test $@
