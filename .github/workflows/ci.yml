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

      # PyPI's torch brings gigabytes of CUDA libraries.
      - name: Make room on the disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      # Without it, the tests that compile the CUDA kernels would be skipped.
      - name: Install nvcc
        run: make .venv/has-nvcc

      # GCC's sanitizers can fail to start under the kernel's default of 32 bits.
      - name: Lower address randomization for the sanitizers
        run: sudo sysctl vm.mmap_rnd_bits=28

      - run: .ci/run
