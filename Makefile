PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark setup system-packages

demo: setup  ## Train the example on two nodes of the sandbox
	$(BIN)/hpslurm submit examples/ddp/train.yaml --cluster sandbox --follow

test: lint  ## Run every check. The tests run shellcheck on rendered scripts.
	$(BIN)/pytest --numprocesses 3

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/shellcheck hpslurm/agent/step.sh scripts/* .ci/run

benchmark: setup  ## Time the commands against their imports
	$(BIN)/python benchmarks/commands.py

setup: $(VENV)/installed

system-packages:
	@scripts/install-system-packages $(PYTHON)

$(VENV)/installed: pyproject.toml requirements-dev.txt | system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
