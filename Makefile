PYTHON ?= python3
MODEL ?= openai-community/gpt2
PROMPT ?= A two-stroke engine is
SM ?= 90
BIN := .venv/bin

# These reach the shell as variables, so that no character in them is ever read as a command.
$(foreach name,MODEL PROMPT TARGET OUT SM TENSORRT_ROOT,$(eval override $(name) := $$(value $(name))))
export MODEL PROMPT TARGET OUT SM TENSORRT_ROOT

.PHONY: plugins gpu-check export test test-full lint sweep bench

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

plugins: .venv/has-export
	$(BIN)/python -m twostroke.plugins --sm "$$SM" $${TENSORRT_ROOT:+--tensorrt-root "$$TENSORRT_ROOT"} build/plugins

# Installs nothing, so that it runs where there is no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

test: lint
	$(BIN)/pytest -n 2

test-full: lint
	$(BIN)/pytest -n 2 -m "full or not full"

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: .venv/has-dev
	$(BIN)/python -m tests.sweep

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.callers
	$(BIN)/python -m benchmarks.encoders
	$(BIN)/python -m benchmarks.quality

.venv/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[$*]"
	touch $@

# Without a GPU, only TensorRT-RTX can build engines, and pycuda is of no use.
.venv/tensorrt: .venv/has-export
	if nvidia-smi >/dev/null 2>&1; then $(MAKE) .venv/has-gpu; package=tensorrt; else package=tensorrt-rtx; fi; \
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt $$package
	touch $@
