# TORCH picks the torch version, as in `make test TORCH=2.16.0`. Each version gets its own environment.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
# A build of torch for CUDA brings its own Triton. One for the CPU gets the release that the other has.
TRITON_2.11 := ==3.6.*
TRITON_2.12 := ==3.7.*
TRITON_2.13 := ==3.7.*
TRITON ?= $(TRITON_$(basename $(TORCH)))

.PHONY: fuzz test lowest lint install

fuzz: install
	$(BIN)/fusefuzz run --time 2m --exit-zero $(ARGS)

test: install
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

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
	$(BIN)/pip install --quiet --no-compile "torch==$(TORCH)" --editable ".[dev]"
	$(BIN)/pip show --quiet triton 2>/dev/null || $(BIN)/pip install --quiet --no-compile --only-binary :all: "triton$(TRITON)" \
		|| echo "Triton has no wheel for this machine, so fake-cuda will run no kernels."
	# On all cores, where pip would use one. A few of torch's files are for other versions of Python.
	-$(BIN)/python -m compileall -qq -j 0 fuzzer oracles $(VENV)/lib
	touch $@
