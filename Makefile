PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SCRATCH ?= build
# PYTHON only makes the environment. One that exists keeps its own Python.
VENV_PYTHON := $(if $(wildcard $(BIN)/pip),$(BIN)/python,$(PYTHON))
# The versions to install. With `PINS=`, every requirement comes in its newest release.
PYTHON_VERSION := $(shell $(VENV_PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
PINS ?= constraints/python$(PYTHON_VERSION).txt
PYTHON_VERSIONS := 3.11 3.12 3.13 3.14
PYTEST := -m pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal

# uv compiles no byte code, so Python must keep its own. The tests start dozens of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-programs test-store lint install compile compile-tpu accelerator pins
.PHONY: fuzz sanitize sanitize-build floors floors-install installs from-wheel from-git

install: $(READY)

$(READY): setup.py $(PINS) $(wildcard jaxdata/native/*)
	[ -e $(BIN)/pip ] || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PINS:%=--constraint=%) uv
	$(BIN)/uv pip install --quiet --python=$(BIN)/python --reinstall-package=jaxdata \
		$(PINS:%=--constraints=%) $(PINS:%=--build-constraints=%) --editable '.[all,dev]'
	touch $@

constraints/python%.txt:
	$(error jaxdata supports Python $(PYTHON_VERSIONS), and $(VENV_PYTHON) is $*. Choose another with PYTHON=)

# Pins the newest versions that work together, for each Python.
pins: $(READY)
	for version in $(PYTHON_VERSIONS); do \
		$(BIN)/uv pip compile --quiet --upgrade --python-version=$$version --no-annotate \
			--extra=all --extra=dev --custom-compile-command='make pins' \
			--output-file=constraints/python$$version.txt setup.py || exit; \
	done

demo: $(READY)
	$(BIN)/python scripts/make_extra.py --data=sample --out=build/demo/extra.npz --overwrite
	$(BIN)/python scripts/train.py --data=sample --extra=build/demo/extra.npz
	$(BIN)/jaxdata bench --data=sample --seconds=1

test: $(READY)
	$(BIN)/python $(PYTEST) -m 'not programs'

test-programs: $(READY)
	$(BIN)/python $(PYTEST) -m programs

# Runs the device tests and the benchmark on the JAX that PYTHON has, such as one with CUDA, and
# without TensorFlow. JAX= asks for another, and BENCHMARK= gives the script its flags.
ACCELERATOR := $(SCRATCH)/accelerator/bin/python
# Only one process at a time can use a TPU.
WORKERS := import jax; print(0 if jax.default_backend() == "tpu" else "auto")

accelerator:
	$(PYTHON) .ci/overlay.py $(SCRATCH)/accelerator
	JAXDATA_TENSORFLOW=none $(ACCELERATOR) -m pip install --quiet --no-compile \
		--editable '.[train]' pytest pytest-xdist $(JAX:%='%')
	PYTHONPATH="$(CURDIR)" $(ACCELERATOR) scripts/benchmarks/accelerator.py $(BENCHMARK)
	JAXDATA_TEST_PLATFORM= XLA_PYTHON_CLIENT_PREALLOCATE=false $(ACCELERATOR) $(PYTEST) \
		--numprocesses=$$($(ACCELERATOR) -c '$(WORKERS)') tests/device

# Runs the tests against SeaweedFS, a real S3 server. WEED may name one that is installed already.
WEED ?= $(SCRATCH)/seaweedfs/bin/weed

$(SCRATCH)/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix=$(abspath $(SCRATCH))/seaweedfs --channel=conda-forge seaweedfs

test-store: $(READY) $(WEED)
	JAXDATA_TEST_WEED=$(abspath $(WEED)) $(BIN)/python -m pytest --quiet tests/streaming/test_servers.py -k real_store

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs the kernels' tests under AddressSanitizer and UBSan. It needs GCC on Linux, and works in a
# copy of the tree so that the normal build stays as it is.
SANITIZED := $(SCRATCH)/sanitize
SANITIZER_CC := gcc -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZE_TESTS ?= tests/host/test_jpegs.py tests/host/test_transforms.py tests/host/test_decoding.py \
	tests/host/test_pngs.py tests/host/test_masks.py tests/host/test_views.py tests/host/test_tape.py \
	tests/host/test_batches.py tests/host/test_runtime.py tests/formats/test_first_load.py tests/test_fuzz.py \
	tests/host/test_large_jpegs.py tests/host/test_webp.py tests/ops/test_geometry.py tests/ops/test_resizing.py \
	tests/host/test_maps.py
# These tests measure or limit the process's memory, which AddressSanitizer changes.
MEMORY_TESTS := spare_memory or memory_cap
# These spend their time in JAX's compiler or in other processes, on kernels that the rest cover.
OTHER_TESTS := devices_draws or resident or border_between or follows_timm or cuda or deterministic \
	or mix_resume or each_copy or runs_in_jax
# Python is not built with ASan, so ASan is preloaded, with the C++ library whose exceptions it wraps.
# Python frees little at exit, so leaks are not reported.
SANITIZER_ENV = \
	LD_PRELOAD="$(shell gcc -print-file-name=libasan.so) $(shell gcc -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2:quarantine_size_mb=16 \
	UBSAN_OPTIONS=print_stacktrace=1

sanitize-build: $(READY)
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED)
	cp -R jaxdata tests setup.py pyproject.toml README.md $(SANITIZED)
	cd $(SANITIZED) && CC="$(SANITIZER_CC)" $(abspath $(BIN))/python setup.py --quiet build_ext --inplace

# A report goes to standard error as the process dies, so pytest must not capture that.
sanitize: sanitize-build
	cd $(SANITIZED) && JAXDATA_FUZZ=$${JAXDATA_FUZZ:-150} $(SANITIZER_ENV) $(abspath $(BIN))/python $(PYTEST) \
		--capture=sys --max-worker-restart=0 -k "not ($(MEMORY_TESTS) or $(OTHER_TESTS))" $(SANITIZE_TESTS) \
		2> stderr.txt || { cat stderr.txt; exit 1; }

# Fuzzes the decoders with libFuzzer, each for SECONDS. TARGETS may name some of png, jpeg and webp.
# It needs Linux, and clang with its runtime libraries.
SECONDS = 4

fuzz: $(READY)
	$(BIN)/python tests/fuzz/run.py --folder=$(SCRATCH)/fuzz --seconds=$(SECONDS) $(TARGETS)

# Installs every requirement at the lower bound that setup.py gives it, and runs the tests that lean
# on those libraries. They use the normal build of the kernels, which must suit every TensorFlow.
FLOORS := $(SCRATCH)/floors
FLOORS_TESTS ?= tests/test_requirements.py tests/host/test_decoding.py tests/host/test_big_hosts.py \
	tests/host/test_pngs.py tests/host/test_jpegs.py tests/formats tests/storage tests/data/test_writer.py tests/test_datasets.py \
	tests/test_state.py tests/streaming/test_hub.py \
	tests/scripts/test_training.py::test_generated_data_has_each_classs_mean_and_trains_a_resident_model

# These tests of killed writers take long, and are about jaxdata's own logic.
NOT_AT_FLOORS := tests/storage/test_faults.py

floors-install: $(READY)
	rm -rf $(FLOORS) && $(BIN)/python -m venv --without-pip $(FLOORS)
	$(BIN)/python .ci/floors.py > $(FLOORS)/requirements.txt
	$(BIN)/uv pip install --quiet --python=$(FLOORS) --requirements=$(FLOORS)/requirements.txt

floors: floors-install
	PYTHONPATH="$(CURDIR)" $(FLOORS)/bin/python $(PYTEST) $(NOT_AT_FLOORS:%=--ignore=%) $(FLOORS_TESTS)

# Installs the last commit, unpinned, in clean environments, and streams there from another folder.
INSTALLS := $(abspath $(SCRATCH))/installs
WHEEL_PYTHON ?= $(PYTHON)
GIT_PYTHON ?= $(PYTHON)

installs: from-wheel from-git

# Where it finds no compiler, setup.py takes one from the ziglang package.
from-wheel: $(READY)
	rm -rf $(INSTALLS)/$@ && $(WHEEL_PYTHON) -m venv $(INSTALLS)/$@
	CC=no-such-compiler $(INSTALLS)/$@/bin/pip wheel --quiet --no-deps --no-cache-dir \
		--wheel-dir=$(INSTALLS)/$@ git+file://$(CURDIR)
	$(BIN)/uv pip install --quiet --python=$(INSTALLS)/$@ $(INSTALLS)/$@/jaxdata-*.whl
	cd / && $(INSTALLS)/$@/bin/python $(CURDIR)/.ci/installed.py tensorflow
	cd / && $(INSTALLS)/$@/bin/jaxdata bench --data=sample --seconds=0.2

# This environment has tensorflow-cpu already, which must stay its only TensorFlow.
from-git: $(READY)
	rm -rf $(INSTALLS)/$@ && $(GIT_PYTHON) -m venv $(INSTALLS)/$@
	$(BIN)/uv pip install --quiet --python=$(INSTALLS)/$@ tensorflow-cpu jax
	$(INSTALLS)/$@/bin/pip install --quiet --no-compile git+file://$(CURDIR)
	cd / && $(INSTALLS)/$@/bin/python $(CURDIR)/.ci/installed.py tensorflow-cpu

# Compiles the device code for accelerators that need not be here, and fails past a bound. The
# compilers match the installed JAX, and stay out of the environment, where JAX would load them.
COMPILERS := $(SCRATCH)/compilers
INSTALL_INTO = $(BIN)/uv pip install --quiet --python=$(BIN)/python --target
JAXLIB = $(shell $(BIN)/python -c 'import importlib.metadata as m; print(m.version("jaxlib"))')
LIBTPU = $(shell $(BIN)/python -c 'import importlib.metadata as m; print(*m.requires("jax"))' \
	| grep -o 'libtpu[^;]*' | head -1)

# This compiles for an H100. For a TPU it counts the gathers in what JAX would hand the compiler.
compile: $(READY)
	$(INSTALL_INTO) $(COMPILERS)/gpu jax-cuda13-plugin==$(JAXLIB) 'nvidia-cuda-nvcc==13.*'
	PYTHONPATH="$(CURDIR):$(COMPILERS)/gpu" $(BIN)/python scripts/compile_check.py --targets=tpu_lowered,gpu

# This compiles for a TPU v5e, and is the only check of scratch memory there.
compile-tpu: $(READY)
	$(INSTALL_INTO) $(COMPILERS)/tpu '$(LIBTPU)'
	PYTHONPATH="$(CURDIR):$(COMPILERS)/tpu" $(BIN)/python scripts/compile_check.py --targets=tpu
