# `make demo` needs Python 3.10 or later and Rust 1.89 or later, and installs the rest.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# The demo has an environment of its own, so that it never sees torch.
DEMO := .venv-demo
DEV ?= .venv
UV_INSTALL := $(DEV)/bin/uv pip install --quiet --system-certs
LOWEST := .venv-lowest
LOWEST_TESTS := tests/config tests/gguf tests/cli/test_commands.py tests/cli/test_terminal.py \
	tests/engine/test_llm.py tests/text/test_schemas.py tests/models/test_sentencepiece.py \
	$(patsubst %,tests/media/test_%.py,audio images video) \
	$(patsubst %,tests/server/test_%.py,batch generation media_requests status_routes structured) \
	$(patsubst %,tests/torch_backend/test_%.py,ahead_of_time rehearsal sampler) \
	tests/distributed/test_ray.py::test_ranks_on_ray_give_the_logits_of_one
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find rust python -name '*.rs' -o -name '*.py' -o -name Cargo.toml)

export PYO3_PYTHON := $(abspath $(DEV))/bin/python

.PHONY: demo build test test-lowest test-gpu lint format dist clean

demo: $(DEMO)/installed
	$(DEMO)/bin/snugllm generate $(MODEL) --prompt "The capital of France is" \
		--max-tokens 32 --temperature 0

$(DEMO)/installed: $(SOURCES)
	$(PYTHON) -m venv $(DEMO)
	env -u PYO3_PYTHON $(DEMO)/bin/pip install --quiet .
	touch $@

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --upgrade pip "uv~=0.14.0"
	$(UV_INSTALL) --compile-bytecode --python $(DEV)/bin/python \
		--requirements pyproject.toml --all-extras --group dev
	touch $@

build: $(DEV)/installed
	VIRTUAL_ENV=$(abspath $(DEV)) $(DEV)/bin/maturin develop --release --locked
	@# An installed wheel has bytecode, and start-up time and memory depend on it.
	$(DEV)/bin/python -m compileall -q python

test: build
	cargo test --workspace --locked
	@# A restarted worker would run the test that hung or crashed again.
	$(DEV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --max-worker-restart 0

# The oldest releases that pyproject.toml allows, under some tests of each dependency.
test-lowest: build $(LOWEST)/installed
	PYTHONPATH=$(abspath python) $(LOWEST)/bin/pytest $(LOWEST_TESTS)

$(LOWEST)/installed: $(DEV)/installed
	$(PYTHON) -m venv --clear $(LOWEST)
	$(UV_INSTALL) --python $(LOWEST)/bin/python --resolution lowest-direct \
		--requirements pyproject.toml --all-extras
	$(DEV)/bin/uv pip freeze --python $(LOWEST)/bin/python > $(LOWEST)/held.txt
	$(UV_INSTALL) --python $(LOWEST)/bin/python --constraints $(LOWEST)/held.txt \
		openai pytest pytest-timeout safetensors
	touch $@

# The tests marked `gpu`, and then the measurements. It needs no network once it is built.
test-gpu: build
	$(DEV)/bin/python benches/gpu.py

lint: $(DEV)/installed
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	PYTHONPATH=python $(DEV)/bin/lint-imports --no-cache
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

format: $(DEV)/installed
	$(DEV)/bin/ruff check --fix-only
	$(DEV)/bin/ruff format
	cargo fmt --all

dist: $(DEV)/installed
	$(DEV)/bin/maturin build --release --sdist --out dist

clean:
	rm -rf $(DEMO) $(DEV) $(LOWEST) dist target python/snugllm/*.so
