# Each target sets up what it needs. `demo` keeps its own environment, which has no PyTorch.
PYTHON ?= python3
PROMPT ?= Why is the sky blue?
export PROMPT

NATIVE := CMakeLists.txt $(wildcard native/*.* native/*/*.*)
SOURCES := $(shell find src -name '*.py')
# The tests use the programs that .ci/install-peers puts in build/peers, if it has run.
PEERS := $(CURDIR)/build/peers
export LLAMA_CPP ?= $(wildcard $(PEERS)/llama.cpp)
export ZOD ?= $(wildcard $(PEERS)/node_modules)
# Bytecode is always kept, or each of the hundreds of processes that the tests start would compile its imports again.
DEV := PYTHONDONTWRITEBYTECODE= PATH="$(CURDIR)/.venv-dev/bin:$$PATH:$(PEERS)/programs/bin"

.PHONY: demo test lint full dist race gpu-test gpu-bench clean

demo: .venv/installed
	@.venv/bin/tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "$$PROMPT" --bits 8 --max-tokens 300

test: .venv-dev/installed
	$(DEV) pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv-dev/installed
	$(DEV) ruff check .
	$(DEV) ruff format --check .
	$(DEV) lint-imports --no-cache --no-logo
	$(DEV) mypy
	$(DEV) mypy --platform win32 --cache-dir .mypy_cache/win32 src/tokenloom/system

full: lint build/agents/installed
	@for tool in clang++ aarch64-linux-gnu-g++ qemu-aarch64 qemu-x86_64 bochs soffice micromamba; do command -v $$tool >/dev/null || { \
	  echo "$$tool is missing. Install micromamba, and on Debian: apt-get install clang g++-aarch64-linux-gnu qemu-user bochs bochs-term libreoffice-calc-nogui"; \
	  exit 1; }; done
	@test -x build/bochs/bochs || bochs --help 2>&1 | grep -q 'Emulator [3-9]' || tests/native/unpack_bochs.sh
	$(DEV) pytest -q -n auto --maxprocesses 4 --dist loadgroup --full --timeout 3600 $(ARGS)

# From a clone, so that nothing uncommitted gets in. The wheel is built from the sdist.
dist:
	rm -rf dist build/release
	git clone --quiet . build/release/source
	$(PYTHON) -m venv build/release/tools
	build/release/tools/bin/pip install --quiet build twine
	build/release/tools/bin/python -m build --outdir dist build/release/source
	build/release/tools/bin/twine check --strict dist/*

# IK_LLAMA_BENCH is the path of ik_llama.cpp's llama-bench.
LLAMA_BENCH ?= llama-bench
race: .venv-dev/installed
	$(DEV) pip install --quiet openvino-genai
	$(DEV) python -m benchmarks.race $(LLAMA_BENCH) $(IK_LLAMA_BENCH) $(ARGS)

# These two use the Python that has your CUDA build of PyTorch, and no network.
gpu-test:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist worksteal tests/backends/torch \
	  tests/compat/test_devices.py tests/test_generation.py tests/test_concurrency.py tests/checkpoint/test_every_format.py \
	  tests/loading/test_placement.py -k "not same_bits" $(ARGS)

gpu-bench:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

clean:
	rm -rf .venv .venv-dev build dist

# The coding agents and the JavaScript client that `make full` runs against the server.
build/agents/installed: tests/clients/package.json
	mkdir -p build/agents
	cp $< build/agents
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix build/agents
	@touch $@

.venv/installed: pyproject.toml $(NATIVE) $(SOURCES)
	@echo "Building Tokenloom. This takes a minute or two."
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet .
	@touch $@

.venv-dev/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-dev
	$(DEV) pip install --quiet scikit-build-core nanobind cmake ninja wheel
	$(DEV) pip install --quiet --no-compile --no-build-isolation --config-settings build-dir=build/extension \
	  --editable '.[dev]'
	@touch $@
