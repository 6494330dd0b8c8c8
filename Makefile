PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-all lint models docs check-install gpu-check

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev models
	$(BIN)/pytest -q -n auto --maxprocesses 8

test-slow: $(VENV)/installed-dev models
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m slow

test-all: test test-slow

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests themselves are offline. Without this download, those on real weights are skipped.
models: $(VENV)/installed
	-$(BIN)/python -c "from skylift.models.hubs import fetch; fetch('HuggingFaceTB/SmolLM2-135M-Instruct', weights=True)"

docs: $(VENV)/installed
	$(BIN)/python scripts/reference.py

# Installs nothing, so run it in the environment where Skylift's dependencies are.
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

check-install: models
	PYTHON=$(PYTHON) scripts/check-install.sh

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
