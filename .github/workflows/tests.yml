# Runs the tests on each system, with the CPU and the simulator. A test whose tool is absent skips.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      COOPMAT_TEST_DEVICES: cpu,sim:sm_90a,sim:vulkan
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --editable ".[test]"
      - run: python -m coopmat doctor --device cpu
      - run: python -m pytest --numprocesses auto --quiet -rfEs
