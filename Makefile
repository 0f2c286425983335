# TORCH picks the torch version, as in `make test TORCH=2.16.0`. Each version gets its own environment.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin

.PHONY: fuzz test lowest lint install

fuzz: install
	$(BIN)/fusefuzz run --time 2m --exit-zero $(ARGS)

test: install
	$(BIN)/pytest -n auto $(ARGS)

lowest: install
	.ci/lowest $(BIN)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[dev]"
	$(BIN)/python -m compileall -q fuzzer oracles
	touch $@
