PYTHON ?= python3
MODEL ?= openai-community/gpt2
PROMPT ?= A two-stroke engine is
BIN := .venv/bin

# These reach the shell as variables, so that no character in them is ever read as a command.
$(foreach name,MODEL PROMPT TARGET OUT,$(eval override $(name) := $$(value $(name))))
export MODEL PROMPT TARGET OUT

.PHONY: export test test-full lint sweep bench

export: .venv/has-export
	@set -e; out="$${OUT:-bundles/$$(basename -- "$$MODEL")}"; \
	$(BIN)/twostroke export "$$MODEL" -o "$$out" $${TARGET:+--target "$$TARGET"} --force; \
	$(BIN)/twostroke parity "$$out" --backend onnxruntime; \
	$(BIN)/twostroke generate "$$out" "$$PROMPT" --backend onnxruntime --max-new-tokens 48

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

.venv/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[$*]"
	touch $@
