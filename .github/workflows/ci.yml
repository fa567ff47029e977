name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04 # it has g++ and CMake
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt

      - name: Cache the models that the tests download
        uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: hub-${{ hashFiles('tests/helpers.py', 'tests/test_encoders.py') }}
          restore-keys: hub-

      # make goes on with this environment. PyPI's torch would fill gigabytes of the disk with CUDA libraries, and without
      # nvcc the tests that compile the CUDA kernels would be skipped.
      - name: Install torch's CPU build and nvcc
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
          .venv/bin/pip install --constraint constraints.txt --editable ".[nvcc]"

      # GCC's sanitizers can fail to start under the kernel's default of 32 bits.
      - name: Lower address randomization for the sanitizers
        run: sudo sysctl vm.mmap_rnd_bits=28

      - run: .ci/run
