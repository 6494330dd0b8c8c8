PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= $(VENV)-cuda
NPU_VERSIONS ?= 2.7.1 2.13.0
ANY_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-vision test-all test-gpu test-npu-wheel lint models docs check-install dry-run gpu-check

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev models
	$(BIN)/pytest -q -n auto --maxprocesses 8

test-slow: $(VENV)/installed-dev $(VENV)/transformers-4/installed $(VENV)/vllm-wheel/installed $(VENV)/trackers/installed \
		$(VENV)/quantisers/installed $(VENV)/llama.cpp/installed models
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m 'slow and not vision' $(if $(THIRD),--third $(THIRD))

test-vision: $(VENV)/installed-dev $(VENV)/torchvision/installed
	PYTHONPATH=$(abspath $(VENV)/torchvision) $(BIN)/pytest -q -n auto --maxprocesses 8 -m vision \
		$$(grep -rl --include='test_*.py' tiny_media tests)

test-all: test test-slow test-vision

# Installs nothing, like gpu-check.
test-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(ANY_PYTHON) -m pytest -q --device cuda $(or $(ARGS),tests/parity)

# The real torch_npu on a CPU, with empty libraries for CANN. It needs Linux and gcc, but no NPU.
test-npu-wheel: $(NPU_VERSIONS:%=$(VENV)/npu-%/installed) $(VENV)/installed-dev
	for folder in $(abspath $(NPU_VERSIONS:%=$(VENV)/npu-%)); do \
		TORCH_DEVICE_BACKEND_AUTOLOAD=0 LD_LIBRARY_PATH=$$folder/empty PYTHONPATH=tests:$$folder \
		$(BIN)/pytest -q --disable-warnings -p doubles.npu_wheel tests/accelerator/test_wheel.py || exit; \
	done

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

# It needs Linux on x86-64, Python 3.11 or later and g++, but no GPU.
dry-run: $(CUDA_VENV)/installed
	HF_HUB_OFFLINE=1 PYTHONPATH=benchmarks $(CUDA_VENV)/bin/python -m dry_run $(ARGS)

# Installs nothing, so run it in the environment where Skylift's dependencies are.
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(ANY_PYTHON) benchmarks/gpu_check.py $(ARGS)

check-install: models
	PYTHON=$(PYTHON) scripts/check-install.sh

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# For the test that transformers 4 reads our exports. It shares torch and all else with the environment around it.
$(VENV)/transformers-4/installed: | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
	touch $@

# For the tests that we read AWQ and GPTQ as their own libraries do. Only the files with their layers are imported.
$(VENV)/quantisers/installed: | $(VENV)/installed
ifeq ($(shell uname -sm),Linux x86_64)
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps autoawq==0.2.9
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps --only-binary auto-gptq --python-version 3.11 auto-gptq==0.7.1
endif
	mkdir -p $(@D) && touch $@

# A torch_npu, and its torch unless the environment has that one. They share all else with the environment.
$(VENV)/npu-%/installed: scripts/empty_libraries.py | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps torch-npu==$* \
		$$($(BIN)/pip show torch | grep -q '^Version: $*' || echo torch==$*)
	PYTHONPATH=$(@D) $(BIN)/python scripts/empty_libraries.py $(@D)/empty torch torch_npu
	touch $@

# For the test that vLLM's request models take our requests: its wheel, and what those models import. vLLM never runs.
$(VENV)/vllm-wheel/installed: | $(VENV)/installed
ifeq ($(shell uname),Linux)
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps --only-binary vllm vllm==0.36.0
	$(BIN)/pip install --quiet --upgrade --target $(@D) aiohttp cachetools cbor2 fastapi msgspec openai oss-harmony \
		prometheus-client py-cpuinfo pybase64 uvloop
endif
	mkdir -p $(@D) && touch $@

# For the tests of video and of the processors that need it. It stays out of the environment, as in a default install.
$(VENV)/torchvision/installed: scripts/torchvision_on_cpu.py | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps -c constraints.txt torchvision
	$(BIN)/python scripts/torchvision_on_cpu.py $(@D)
	touch $@

# For the test of docs/walkthrough.md: llama.cpp's server and converter. Without micromamba, those steps are skipped.
$(VENV)/llama.cpp/installed: scripts/install-llama-cpp.sh | $(VENV)/installed
	scripts/install-llama-cpp.sh $(@D) $(BIN)/python
	touch $@

# For the tests of the trackers. They stay out of the `dev` extra, since they need an older protobuf.
$(VENV)/trackers/installed: | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) -c constraints.txt wandb swanlab mlflow-skinny
	touch $@

$(CUDA_VENV)/installed: pyproject.toml constraints-dry-run.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet -r constraints-dry-run.txt -e .
	touch $@
