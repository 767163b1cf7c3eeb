PYTHON ?= python3
# Which Mooncake build to install: mooncake (no CUDA), cuda12 or cuda13.
MOONCAKE ?= mooncake
GPU_PYTHON ?= 3.12
MICROMAMBA ?= micromamba
# Test files that run at once. Fleet tests mostly wait, so three share two cores well.
TEST_JOBS ?= 3

BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest -n $(TEST_JOBS) --dist loadfile

.PHONY: install demo test test-full matrix lint bench peers llama routers gpu-deps

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stoker needs Python 3.11 or later: set PYTHON")'
	@echo "Installing into .venv; the first time takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) -c constraints.txt -e '.[$(MOONCAKE)]'
	$(BIN)/python -m compileall -q console node_agent engine kernels
	@touch $@

.venv/installed-dev: .venv/installed
	$(PIP_INSTALL) -c constraints.txt -e '.[dev]'
	@touch $@

demo: install
	@$(BIN)/stoker demo

test: .venv/installed-dev
	$(PYTEST) -m 'not full'

# The oldest Triton that Stoker supports, which the kernels are also compiled with.
.triton-3.6/installed: | .venv/installed
	$(PIP_INSTALL) --upgrade --no-deps --no-compile --target $(@D) 'triton==3.6.*'
	@touch $@

llama: .llama/installed

# conda-forge's llama-server, which the tests of external workers run.
.llama/installed:
	@command -v $(MICROMAMBA) >/dev/null || { echo "llama-server is installed with micromamba, which is missing: put it on PATH, or set MICROMAMBA" >&2; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge 'llama.cpp >=9222,<10000 cpu_*'
	@touch $@

# In the order of their names: xdist's own would start the files with one long test last.
test-full: .venv/installed-dev .triton-3.6/installed .llama/installed
	$(PYTEST) -m full --no-loadscope-reorder

# Every pair of features, one fleet at a time. SEED draws other rows.
matrix: .venv/installed-dev
	$(BIN)/pytest tests/matrix --verbose --matrix $(SEED)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every benchmark, which takes hours, or those that ONLY names. TRACE is the path of Mooncake's conversation_trace.jsonl.
bench: .venv/installed-dev peers llama routers
	$(BIN)/python benchmarks/everything.py $(ONLY) $(if $(TRACE),--trace $(TRACE))

peers: .peers/installed

# llama.cpp, compiled for this processor. It takes a C++ compiler and a few minutes.
.peers/installed: | .venv/installed
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF' $(PIP_INSTALL) --upgrade --no-deps \
		--no-cache-dir --no-binary llama-cpp-python --target $(@D) llama-cpp-python diskcache
	@touch $@

routers: .routers/sglang-router/installed .routers/vllm-router/installed

# The peers of benchmarks/external_routing.py, each with its own dependencies.
.routers/%/installed: | .venv/installed
	$(PIP_INSTALL) --upgrade --no-compile --target $(@D) $*
	@touch $@

# What a GPU host with torch, Triton and transformers, but no network, still lacks for benchmarks/gpu.py and its tests.
gpu-deps: install
	rm -rf .gpu-deps
	$(PIP_INSTALL) -c constraints.txt --target .gpu-deps --no-compile --only-binary :all: \
		--python-version $(GPU_PYTHON) $(foreach each,_2_31 _2_28 2014,--platform manylinux$(each)_x86_64) \
		aiohttp llguidance msgspec nvidia-ml-py pillow prometheus-client psutil sqlite-utils tomli-w xxhash \
		hypothesis jsonschema openai pytest pytest-asyncio pytest-timeout
	rm -rf .gpu-deps/pip
