# Each target makes the virtual environment that it needs, and renews it when pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin
PADDLE_BIN := .venv-paddle/bin
CUDA_BIN := .venv-cuda/bin
SYCL_BIN := .venv-sycl/bin
VLLM ?= 0.32.0
VLLM_ENV := .venv-vllm-$(VLLM)
VLLM_BIN := $(VLLM_ENV)/bin
WEED := .tools/seaweedfs/bin/weed
AZURITE := .tools/azurite/node_modules/.bin/azurite-blob

# Compiling all of PyTorch, JAX and the rest takes minutes, so Python compiles what is imported, and must keep it.
INSTALL := -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

# The driver's major CUDA version, or nothing without a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))
TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu
STANDIN_TORCH := torch==2.14.1
STANDIN_SOURCES := $(addprefix tests/cuda_standin/,build.sh runtime.cpp torch_kernels.cpp launch.h kernel.h ptx.py startup.py)
STANDIN_PYTEST := $(CUDA_BIN)/python -m pytest -q -n 2 --require-gpu --ignore tests/paddle
# Where kernels read or write host memory: batches of small arrays, rows of a table, and the backend's contract.
HOST_POINTER_TESTS := tests/devices/test_backend_contract.py tests/engine/test_small_arrays.py tests/sparse/test_rows.py \
	tests/devices/test_cuda.py::test_many_small_arrays_at_every_alignment
# These install the package, or start trainers, servers and other Pythons. `make test ALL=1` includes them.
SLOW_TESTS := tests/promises/test_install.py tests/stores/test_saves_at_exit.py tests/states/test_resume.py \
	tests/training/test_processes.py tests/publish/test_under_load.py tests/writers/test_plug_ins.py \
	$(addprefix tests/integrations/,test_dcp_ranks.py test_serve_example.py test_transformers.py)
LAB_TESTS := tests/devices tests/engine tests/io tests/sparse tests/streams tests/tensor tests/training
WITHOUT_CUPY_TESTS := tests/devices tests/training/test_on_cuda.py -k "not lightning and not jax"
BENCHMARKS := checkpoint_cost ranks first_load host engine files views training trainer jax_state serving small_calls \
	publishing parts map_tensor scaling
comma := ,

.DEFAULT_GOAL := run

.PHONY: run test test-main test-paddle test-gpu lint stress stress-mirror stress-ranks stress-fuzz stress-kills stress-soak bench bench-gpu
.PHONY: test-cuda test-cuda-main test-cuda-standin test-cuda-modes test-cuda-programs
.PHONY: test-accelerator test-lab test-without-cupy test-sycl test-vllm test-seaweedfs test-azurite

run: .venv/.base
	$(BIN)/python examples/quickstart.py $(ARGS)

test: test-main test-paddle

# A third worker uses the time in which the others wait. Reordering would leave the slowest files for last.
test-main: .venv/.test
	$(BIN)/python -m pytest -q -n 3 --dist loadfile --no-loadscope-reorder --ignore tests/paddle \
		$(if $(ALL),,$(addprefix --ignore ,$(SLOW_TESTS))) $(ARGS)

test-paddle: .venv-paddle/.test
	$(PADDLE_BIN)/python -m pytest -q tests/paddle

test-gpu: .venv/.test
	$(BIN)/python -m tests.gpu $(ARGS)

# The real CuPy and PyTorch on the CUDA stand-in, which is not a GPU: see tests/cuda_standin/README.md.
test-cuda: test-cuda-standin test-cuda-main test-cuda-modes test-cuda-programs

test-cuda-standin: .venv-cuda/.standin
	$(STANDIN_PYTEST) tests/cuda_standin

test-cuda-main: .venv-cuda/.standin
	$(STANDIN_PYTEST) -m gpu $(ARGS)

test-cuda-modes: .venv-cuda/.standin
	CUDA_STANDIN_PEER_ACCESS=0 $(STANDIN_PYTEST) -m "gpu and two_gpus" tests/devices
	CUDA_STANDIN_HOST_POINTERS=0 $(STANDIN_PYTEST) -m gpu $(HOST_POINTER_TESTS)

test-cuda-programs: .venv-cuda/.standin
	@echo "These programs run on the CUDA stand-in. The timings that they print mean nothing."
	report=$$(HF_HUB_OFFLINE=1 $(CUDA_BIN)/python examples/quickstart.py) && echo "$$report" | grep "onto cuda:0"
	$(CUDA_BIN)/python -m benchmarks.gpu --small
	$(CUDA_BIN)/python -m benchmarks.training --place cuda:0 --small

# The backends on PyTorch. Neither `lab` nor the stand-in is hardware.
test-accelerator: test-lab test-without-cupy

test-lab: .venv/.test
	$(BIN)/python -m tests.accelerator.lab
	TEST_ON_LAB=1 LAB_HANDLES=1 $(BIN)/python -m pytest -q -n 2 -m lab tests/accelerator $(LAB_TESTS) $(ARGS)

test-without-cupy: .venv-cuda/.standin
	PYTHONPATH=$(CURDIR)/tests/accelerator/without_cupy $(STANDIN_PYTEST) -m gpu tests/accelerator $(WITHOUT_CUPY_TESTS) $(ARGS)

# The runtime's wheel does not register itself with OpenCL.
test-sycl: .venv-sycl/.test
	OCL_ICD_FILENAMES=$(CURDIR)/.venv-sycl/lib/libintelocl.so $(SYCL_BIN)/python -m pytest -q tests/sycl

# The vLLM plug-in in the vLLM team's own package, on the CPU. Its environment takes 3 GB, so .ci/run leaves it out.
test-vllm: $(VLLM_ENV)/.test
	$(VLLM_BIN)/python -m pytest -q tests/vllm_plugin $(ARGS)

# The S3 tests against SeaweedFS, which unlike moto checks signatures. It needs micromamba.
# The tests start it on loopback with telemetry off, and stop it: see tests/stores/servers.py.
test-seaweedfs: .venv/.test $(WEED)
	ASYNCTENSOR_TEST_WEED=$(WEED) $(BIN)/python -m pytest -q tests/stores tests/writers $(ARGS)

# The same for az://, in Microsoft's emulator: see tests/stores/azurite.py. It needs npm.
test-azurite: .venv/.test $(AZURITE)
	$(BIN)/python $(INSTALL) -e ".[test-azurite]"
	ASYNCTENSOR_TEST_AZURITE=$(AZURITE) $(BIN)/python -m pytest -q tests/writers \
		$(addprefix tests/stores/test_,contract.py races.py remote_dcp.py torch_format_on_s3.py) $(ARGS)

# With -j, the parts run side by side.
stress: stress-fuzz stress-kills stress-soak stress-ranks stress-mirror

stress-fuzz: stress-fuzz-from-0 stress-fuzz-from-500000

stress-fuzz-from-%: .venv/.test
	$(BIN)/python -m tests.stress.fuzz --first $* --inputs 500000

stress-kills: .venv/.test
	$(BIN)/python -m tests.stress.kills --kills 1000

stress-ranks: .venv/.test
	$(BIN)/python -m tests.integrations.whole_run fsdp hsdp tp --torchrun
	$(BIN)/python -m tests.integrations.whole_run fsdp hsdp --torchrun --s3

stress-mirror: .venv/.test
	$(BIN)/python -m tests.stress.mirrored

stress-soak: .venv/.test
	$(BIN)/python -m tests.stress.soak --seconds 600

bench: .venv/.test
	$(BIN)/python $(INSTALL) -e ".[bench]"
	status=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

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
	$(BIN)/python $(INSTALL) -e ".[examples$(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))]"
	touch $@

# Without a GPU, take a CPU build of PyTorch: one that pip already knows of, else PyTorch's own.
.venv/.test: .venv/.base
ifeq ($(CUDA),)
	$(BIN)/python $(INSTALL) "$(TORCH)+cpu" 2>/dev/null \
	|| $(BIN)/python $(INSTALL) "$(TORCH)" --index-url $(TORCH_CPU_INDEX) \
	|| $(BIN)/python $(INSTALL) "$(TORCH)"
else
	$(BIN)/python $(INSTALL) "$(TORCH)" "jax[$(GPU_EXTRA)]"
endif
	$(BIN)/python $(INSTALL) -e ".[test,remote,plot]"
	touch $@

.venv-cuda/.test: pyproject.toml
	test -x $(CUDA_BIN)/python || $(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/python $(INSTALL) "$(STANDIN_TORCH)" -e ".[test,remote,plot]"
	touch $@

.venv-cuda/.standin: .venv-cuda/.test $(STANDIN_SOURCES)
	tests/cuda_standin/build.sh .venv-cuda
	touch $@

.venv-sycl/.test: pyproject.toml
	test -x $(SYCL_BIN)/python || $(PYTHON) -m venv .venv-sycl
	$(SYCL_BIN)/python $(INSTALL) -e ".[test-sycl]"
	touch $@

.venv-paddle/.test: pyproject.toml
	test -x $(PADDLE_BIN)/python || $(PYTHON) -m venv .venv-paddle
	$(PADDLE_BIN)/python $(INSTALL) -e ".[test-paddle]"
	touch $@

$(VLLM_ENV)/.test: pyproject.toml
	test -x $(VLLM_BIN)/python || $(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_BIN)/python -m pip install -q "$(TORCH)+cpu" 2>/dev/null \
	|| $(VLLM_BIN)/python -m pip install -q "$(TORCH)" --index-url $(TORCH_CPU_INDEX)
	$(VLLM_BIN)/python -m pip install -q --no-deps "vllm==$(VLLM)"
	$(VLLM_BIN)/python tests/vllm_plugin/requirements.py > $(VLLM_ENV)/requirements.txt
	$(VLLM_BIN)/python -m pip install -q --no-warn-conflicts -r $(VLLM_ENV)/requirements.txt -e . pytest pytest-asyncio pytest-timeout
	touch $@

$(WEED):
	micromamba create -y -q -p $(CURDIR)/.tools/seaweedfs -c conda-forge seaweedfs

$(AZURITE):
	npm install --no-audit --no-fund --ignore-scripts --prefix .tools/azurite azurite@3
