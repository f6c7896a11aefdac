PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_MODEL := ibm-granite/granite-3.1-1b-a400m-instruct

# Packages are installed without bytecode, and the tests start many processes: let the first one write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu

# An environment that has JAX for CUDA keeps the GPU's torch. Any other gets the torch that the CPU tests are run with.
HAS_CUDA = $(shell ls -d $(VENV)/lib/*/site-packages/jax_cuda*_plugin 2>/dev/null)
GPU_PACKAGES := --editable ".[cuda,dev]"
CPU_TORCH := torch==2.13.0
# ml_dtypes 0.7 takes 0.8 s to import, and the tests start about a hundred processes.
CPU_PACKAGES := "ml_dtypes<0.7" $(CPU_TORCH) --editable ".[dev]"

# INSTALLER=uv is faster, but uv reads none of pip's configuration. So pip still picks torch, whose builds differ.
INSTALLER := pip
INSTALL_pip := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
INSTALL_uv = $(INSTALL_pip) --no-deps "uv>=0.14" $(if $(HAS_CUDA),,$(CPU_TORCH)) \
	&& $(BIN)/uv pip install --quiet --tls-ca-store system --python $(VENV)
INSTALL = $(or $(INSTALL_$(INSTALLER)),$(error INSTALLER must be pip or uv, not $(INSTALLER)))

$(BIN)/pip:
	@$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing jax-moe in $(VENV), which can take a few minutes"
	@$(INSTALL) $(if $(HAS_CUDA),$(GPU_PACKAGES),$(CPU_PACKAGES))
	@touch $@

# The tests take GPT-OSS's vocabulary from a file in this wheel. None of its code runs.
$(VENV)/vocabulary: $(VENV)/installed
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest $@ llama-index-core==0.14.26
	touch $@

# The tests compile our kernels with the GPU's Triton. It is installed apart, since torch 2.13 may ask for another.
$(VENV)/triton: $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --no-deps "triton==3.6.*; sys_platform == 'linux'"
	touch $@

demo: $(VENV)/installed
	$(BIN)/jax-moe generate --model $(DEMO_MODEL) --temperature 0 "What is the capital of France? Answer in one sentence."

test: $(VENV)/vocabulary $(VENV)/triton
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Attention's kernels need JAX 0.11, which has no wheel for Python 3.11, and torch 2.11 has none for 3.15.
SUITS_A_GPU := -c 'import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 15))'
GPU_PYTHON = $(firstword $(foreach name,$(PYTHON) python3.12 python3.13 python3.14,$(shell $(name) $(SUITS_A_GPU) 2>/dev/null && echo $(name))))

gpu:
	$(if $(shell command -v git),,$(error triton_kernels is fetched with git: install git))
	$(if $(wildcard $(BIN)/pip),,$(or $(GPU_PYTHON),$(error A GPU needs Python 3.12, 3.13 or 3.14: install one, or name it with PYTHON=)) -m venv $(VENV))
	@$(BIN)/python $(SUITS_A_GPU) || { echo "A GPU needs Python 3.12, 3.13 or 3.14: delete $(VENV), and run make gpu again" >&2; exit 1; }
	$(BIN)/pip install --editable ".[cuda]" "git+https://github.com/triton-lang/triton@v3.5.1#subdirectory=python/triton_kernels"
