name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      # PyPI's build of PyTorch brings gigabytes of CUDA, which these runners cannot use.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # one test installs from the repository's Git URL
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
          cache: pip
      - run: .ci/run

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install ".[torch]" hypothesis pytest pytest-timeout scipy shapely
      - run: voxloom doctor --compile
      - run: python -m voxloom.compat all -c "import spconv.pytorch, MinkowskiEngine"
      - run: >-
          pytest -q -k "not triton" tests/frameworks/test_suite.py tests/nn/test_layers.py tests/io/test_las.py
          tests/io/test_arrays.py tests/registration/test_register.py tests/compat/test_spconv.py
