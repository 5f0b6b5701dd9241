# Each target makes the virtual environment that it needs, and renews it when pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin
PADDLE_BIN := .venv-paddle/bin

# The driver's major CUDA version, or nothing without a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))
TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu
comma := ,

.DEFAULT_GOAL := run
include seaweedfs.mk

.PHONY: run test test-main test-paddle test-gpu lint stress stress-fuzz stress-kills stress-soak bench bench-gpu

run: .venv/.base
	$(BIN)/python examples/quickstart.py $(ARGS)

test: test-main test-paddle

test-main: .venv/.test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --ignore tests/paddle $(ARGS)

test-paddle: .venv-paddle/.test
	$(PADDLE_BIN)/python -m pytest -q tests/paddle

test-gpu: .venv/.test
	$(BIN)/python -m pytest -q -m gpu --ignore tests/paddle $(ARGS)

# With -j, the parts run side by side.
stress: stress-fuzz stress-kills stress-soak

stress-fuzz: .venv/.test
	$(BIN)/python -m tests.stress.fuzz --inputs 1000000

stress-kills: .venv/.test
	$(BIN)/python -m tests.stress.kills --kills 1000

stress-soak: .venv/.test
	$(BIN)/python -m tests.stress.soak --seconds 600

bench: .venv/.test
	for name in host engine files views training serving map_tensor; do $(BIN)/python -m benchmarks.$$name || exit; done

bench-gpu: .venv/.test
	$(BIN)/python -m benchmarks.gpu $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.training --place cuda:0)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[examples$(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))]"
	$(BIN)/python -m compileall -q src
	touch $@

# Without a GPU, take a CPU build of PyTorch: one that pip already knows of, else PyTorch's own.
.venv/.test: .venv/.base
ifeq ($(CUDA),)
	$(BIN)/python -m pip install -q "$(TORCH)+cpu" 2>/dev/null \
	|| $(BIN)/python -m pip install -q "$(TORCH)" --index-url $(TORCH_CPU_INDEX) \
	|| $(BIN)/python -m pip install -q "$(TORCH)"
else
	$(BIN)/python -m pip install -q "$(TORCH)" "jax[$(GPU_EXTRA)]"
endif
	$(BIN)/python -m pip install -q -e ".[test,remote,plot]"
	touch $@

.venv-paddle/.test: pyproject.toml
	test -x $(PADDLE_BIN)/python || $(PYTHON) -m venv .venv-paddle
	$(PADDLE_BIN)/python -m pip install -q -e ".[test-paddle]"
	touch $@
