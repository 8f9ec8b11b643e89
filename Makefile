# The everyday commands. Each installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
ARGS ?=
# How many tests run at once. Each starts several ranks.
JOBS ?= auto
BACKENDS ?= all
EXTRAS ?= test lint

COMMA := ,
BIN := $(VENV)/bin
PINS := $(foreach requirement,$(TORCH),'$(requirement)')
PYTEST := $(BIN)/python -m pytest --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal
ENGINE := $(wildcard csrc/*/*.[ch] cuda/*.[ch] cuda/*.cu)
C_FILES := $(ENGINE) $(shell find tests -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu')
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wvla -Wno-sign-conversion -Werror
NVCC ?= $(firstword $(wildcard $(VENV)/lib/*/site-packages/nvidia/*/bin/nvcc) \
	$(shell command -v nvcc))

.PHONY: help install demo test test-backends test-libraries test-packages gpu-check sanitize bench lint format clean

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 20

install: $(VENV)/.torch ## install at once what the other commands would; EXTRAS chooses
	$(call install,$(EXTRAS))

demo: $(VENV)/.built ## train a small GPT on two ranks
	$(BIN)/torchrun --standalone --nproc-per-node 2 examples/train_gpt.py --device cpu $(ARGS)

test: $(VENV)/.built $(VENV)/.test ## run the everyday tests; with ARGS=--slow, the others too
	$(PYTEST) $(ARGS)

test-backends: $(VENV)/.built $(VENV)/.test ## run the training suite on every backend that needs no GPU
	$(PYTEST) --backend $(BACKENDS) $(ARGS)

test-libraries: $(VENV)/.built $(VENV)/.test $(VENV)/.titan ## test with Transformers, TRL, torchtitan and others; downloads three models
	$(BIN)/python -m pytest tests/libraries $(ARGS)
	$(BIN)/python -m pytest tests/training/test_tensor_subclasses.py --slow --backend shm -k torchao

test-packages: $(VENV)/.built $(VENV)/.test $(VENV)/.lint ## install and train in fresh environments; try other Pythons, clang and aarch64
	$(BIN)/python -m pytest tests/packaging $(ARGS)

gpu-check: ## prove and time the GPU path in under ten minutes; offline if PYTHON has a CUDA torch
	@if $(PYTHON) -c 'import torch; assert torch.version.cuda' 2>/dev/null; then \
		PYTHON=$(PYTHON) tests/gpu-check $(ARGS); \
	else \
		$(MAKE) $(VENV)/.test && PYTHON=$(BIN)/python tests/gpu-check $(ARGS); \
	fi

sanitize: $(VENV)/.built $(VENV)/.test ## run only the C tests, under the sanitizers
	$(BIN)/python -m pytest --slow tests/c $(ARGS)

bench: $(VENV)/.built ## time a step beside FSDP2, DDP and the baseline
	$(BIN)/python -m benchmarks.step $(ARGS)

lint: $(VENV)/.lint ## check formatting, warnings and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	@include=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
	numpy=$$($(BIN)/python -c 'import numpy; print(numpy.get_include())'); \
	for file in $(filter %.c,$(C_FILES)); do \
		case $$file in csrc/python/*) extra=-Wno-unused-parameter;; *) extra=;; esac; \
		$(CC) -std=c11 -D_GNU_SOURCE -O2 $(WARNINGS) -Wstrict-prototypes $$extra \
			-Icsrc -I. -isystem $$include -isystem $$numpy -c $$file -o /dev/null || exit 1; \
	done
	@torch=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch; \
	$(CXX) -std=c++20 $(WARNINGS) -I. -isystem $$torch/include -fsyntax-only \
		$(filter %.cpp,$(C_FILES))
	$(if $(NVCC),$(NVCC) --std=c++17 -Werror all-warnings --cubin cuda/kernels.cu -o /dev/null)
	$(BIN)/mypy

format: $(VENV)/.lint ## format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_FILES)

clean: ## remove what was built, but not the environment
	rm -rf build dist fsdpc/*.so *.egg-info $(VENV)/.built

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(PINS)
	touch $@

# Builds the package and installs these extras. Each torchvision asks for its own torch, so pip is
# told to keep the installed one.
define install
$(BIN)/python -m pip install --quiet --editable '.$(if $(1),[$(subst $() ,$(COMMA),$(1))])' \
	"$$($(BIN)/python -m pip list --format freeze | grep '^torch==')"
touch $(addprefix $(VENV)/.,built $(1))
endef

$(VENV)/.built: $(VENV)/.torch pyproject.toml setup.py $(ENGINE)
	$(call install)

# Torchtitan's pins clash with Transformers', so it gets an environment on top of the other.
$(VENV)/.titan: $(VENV)/.libraries
	$(BIN)/python -m venv $(VENV)/titan
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		>$$(echo $(VENV)/titan/lib/*/site-packages)/below.pth
	$(VENV)/titan/bin/python -m pip install --quiet --no-warn-conflicts torchtitan
	touch $@

$(addprefix $(VENV)/.,test lint nvidia libraries): $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(call install,$*)
