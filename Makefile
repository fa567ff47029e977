PYTHON ?= python3
MODEL ?= openai-community/gpt2
PROMPT ?= A two-stroke engine is
SM ?= 90
PORT ?= 8000
MAKEFLAGS += --no-print-directory
JOBS ?= $(shell nproc)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
CMAKE := cmake -S cpp --log-level=WARNING -DCMAKE_PREFIX_PATH="$$PWD/build/cpp-dependencies" -DTENSORRT_ROOT="$$TENSORRT_ROOT"

# These reach the shell as variables, so that no character in them is ever read as a command.
TEXTS := MODEL PROMPT TARGET OUT PORT SM TENSORRT_ROOT PYTHON_VERSION REPORT
$(foreach name,$(TEXTS),$(eval override $(name) := $$(value $(name))))
export $(TEXTS)

.PHONY: cpp cpp-tests plugins gpu-wheels gpu-check export serve test test-full lint sweep sweep-encoders soak serve-proof
.PHONY: bench bench-serving bench-models

export: .venv/has-export $(if $(filter tensorrt,$(TARGET)),.venv/tensorrt)
	@set -e; out="$${OUT:-bundles/$$(basename -- "$$MODEL")}"; \
	$(BIN)/twostroke export "$$MODEL" -o "$$out" $${TARGET:+--target "$$TARGET"} --force; \
	target=$$(sed -n 's/^  "target": "\(.*\)",$$/\1/p' "$$out/manifest.json"); \
	if [ $$target = tensorrt ]; then $(BIN)/twostroke build "$$out"; fi; \
	if ! $(BIN)/twostroke doctor | grep -q "run a $$target bundle *yes"; then \
	    echo "This machine cannot run $$target (see twostroke doctor). What follows runs the graphs on the CPU."; \
	    where="--backend onnxruntime --device cpu"; \
	fi; \
	$(BIN)/twostroke parity "$$out" $$where; \
	$(BIN)/twostroke generate "$$out" "$$PROMPT" $$where --max-new-tokens 48

serve: .venv/has-export .venv/has-serve
	@set -e; out=bundles/smollm2; \
	test -d $$out || $(BIN)/twostroke export HuggingFaceTB/SmolLM2-135M-Instruct -o $$out; \
	exec $(BIN)/twostroke serve $$out --port "$$PORT"

cpp: build/cpp-dependencies/complete
	$(CMAKE) -B build/cpp
	cmake --build build/cpp --parallel $(JOBS)

cpp-tests: build/cpp-dependencies/complete
	$(CMAKE) -B build/cpp -DTWOSTROKE_TESTS=ON
	$(CMAKE) -B build/cpp-sanitized -DTWOSTROKE_TESTS=ON -DTWOSTROKE_SANITIZE=ON
	cmake --build build/cpp --parallel $(JOBS)
	cmake --build build/cpp-sanitized --parallel $(JOBS)

build/cpp-dependencies/complete: .venv/has-cpp scripts/cpp_dependencies.py
	$(BIN)/python scripts/cpp_dependencies.py $(@D)
	touch $@

plugins: .venv/has-export
	$(BIN)/python -m twostroke.plugins --sm "$$SM" $${TENSORRT_ROOT:+--tensorrt-root "$$TENSORRT_ROOT"} build/plugins

gpu-wheels:
	$(PYTHON) scripts/gpu_wheels.py $${PYTHON_VERSION:+--python-version "$$PYTHON_VERSION"} build/wheels

# It needs no network, and leaves the machine's packages as they are. Its onnxruntime-gpu must not be hidden by ours.
gpu-check: CHECKER = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check: PIP = $(CHECKER) -m pip --quiet --disable-pip-version-check
gpu-check:
	@if [ -d build/wheels ]; then \
	    rm -rf build/site; \
	    if $(PIP) install --no-index --no-deps --no-compile --target build/site build/wheels/*.whl; then \
	        if $(PIP) show onnxruntime-gpu 2>/dev/null; then rm -rf build/site/onnxruntime*; fi; \
	        export PYTHONPATH="$$PWD/build/site$${PYTHONPATH:+:$$PYTHONPATH}"; \
	    else echo "warning: going on without build/wheels. Run make gpu-wheels for this machine's Python." >&2; fi; \
	fi; \
	$(CHECKER) -m benchmarks.gpu $${REPORT:+"--report=$$REPORT"}

test: lint cpp-tests
	$(BIN)/pytest -n 2 --dist worksteal

test-full: lint cpp-tests
	$(BIN)/pytest -n 2 --dist worksteal -m "full or not full"

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: .venv/has-dev
	$(BIN)/python -m tests.sweep

sweep-encoders: .venv/has-dev
	$(BIN)/python -m tests.sweep_encoders

soak: .venv/has-dev
	$(BIN)/python -m tests.server.soak

serve-proof: .venv/has-dev
	$(BIN)/python -m tests.server.outside

bench: .venv/has-bench cpp
	$(BIN)/python -m benchmarks.encoders minilm bert
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.cpp

bench-serving: .venv/has-bench
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.http_serving
	$(BIN)/python -m benchmarks.callers

bench-models: .venv/has-bench
	$(BIN)/python -m benchmarks.encoders
	$(BIN)/python -m benchmarks.hybrids
	$(BIN)/python -m benchmarks.quality

.venv/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[$*]"
	touch $@

# The recipes of docs/gpu-setup.md. Without a GPU, only TensorRT-RTX can build engines, and pycuda is of no use.
.venv/tensorrt: .venv/has-export
	@set -e; package=tensorrt-rtx; \
	if nvidia-smi >/dev/null 2>&1; then \
	    $(BIN)/python scripts/install_pycuda.py; \
	    $(INSTALL) --editable ".[gpu]"; \
	    package=tensorrt; \
	fi; \
	if [ "$$($(BIN)/python -c 'from twostroke.cuda_driver import driver_cuda; print(driver_cuda())')" = 12 ]; \
	then $(INSTALL) $$package-cu12; \
	else $(INSTALL) --editable ".[nvcc]" $$package; fi
	touch $@
