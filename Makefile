# Every target sets up its own environment in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
CORE := CMakeLists.txt $(wildcard hf_lowbit/native/csrc/*)
# Two workers share the cores, so idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-gpu lint architectures model-cards

demo: $(VENV)/.package
	$(BIN)/hf-lowbit generate $(DEMO_MODEL) "Why is the sky blue?" --max-new-tokens 96 --compare

test: $(VENV)/.tools $(VENV)/.package
	$(PYTEST)

test-slow: $(VENV)/.tools $(VENV)/.package
	$(PYTEST) -m slow

test-gpu: $(VENV)/.tools $(VENV)/.package
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	$(BIN)/pytest -m "gpu and not slow"
	$(BIN)/hf-lowbit bench --kernels --output build/kernel-bench

architectures: $(VENV)/.tools $(VENV)/.package
	$(BIN)/python tests/sweep.py docs/architectures.md

model-cards: $(VENV)/.tools $(VENV)/.package
	PATH=$(abspath $(BIN)):$$PATH model_cards/generate.sh "$(TEXT)" "$(SPEECH)"

lint: $(VENV)/.tools $(VENV)/.package
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.package: $(VENV)/.torch pyproject.toml $(CORE)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.package
